//! Routes to pod CIDRs: one global resource each, in the network's project.

mod names;
mod plan;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use kubemoor_model::{
    Change, CloudError, ErrorClass, Lane, Part, Permit, Plan, ProviderId, Reconciler, Scope,
    StepCheck, Subject,
    routes::{
        HopStyle, NewRoute, NextHop, Rivals, RouteCheck, RouteEdit, RouteIntent, RouteStatus, Ties,
        decide,
    },
};
use serde_json::{Value, json};

use self::{plan::Step, table::Table};
use crate::{
    api::{Method, is_code},
    config::Config,
    instances::{Breadth, Instance, Presence},
    network::{Network, Networking},
    project::Project,
};

const LIST: Method = Method::new("routes.list", "routes_list");
const INSERT: Method = Method::new("routes.insert", "routes_create");
const DELETE: Method = Method::new("routes.delete", "routes_delete");
const PRIORITY: u32 = 1000;

pub(crate) struct GceRoutes {
    project: Arc<Project>,
    networking: Arc<Networking>,
    /// `node-instance-prefix`.
    instance_prefix: String,
    /// `node-tags`.
    node_tags: Vec<String>,
    rivals: Rivals,
}

impl Network {
    fn routes_path(&self) -> String {
        format!("projects/{}/global/routes", self.project)
    }
}

impl GceRoutes {
    pub(crate) fn new(project: Arc<Project>, networking: Arc<Networking>, config: &Config) -> Self {
        Self {
            project,
            networking,
            instance_prefix: config.instance_prefix.clone(),
            node_tags: config.balancing.node_tags.clone(),
            rivals: Rivals::default(),
        }
    }

    /// Where the config tells what the cluster's instances look like, a route to a living one that
    /// is no Node's and looks otherwise is another cluster's.
    async fn mark_strangers(&self, table: &mut Table, intent: &RouteIntent, ties: &Ties<'_>) {
        if self.instance_prefix.is_empty() && self.node_tags.is_empty() {
            return;
        }
        let edits = decide(&table.routes, HopStyle::Machine, intent, &BTreeSet::new()).edits;
        let mut doomed = Vec::from_iter(edits.into_iter().filter_map(|edit| edit.remove));
        doomed.retain(|it| intent.covers(it.destination) && !it.blackhole && !ties.is_familiar(it));
        let ids = doomed.iter().filter_map(|route| match &route.next_hop {
            NextHop::Machine(id) => Some(id.clone()),
            _ => None,
        });
        let ids = Vec::from_iter(BTreeSet::from_iter(ids));
        let reading = self.project.instances(&ids, Breadth::Wanted).await;
        let strange = reading.found.iter().filter(|(_, it)| !self.looks_ours(it));
        let strange = strange.map(|(id, _)| (id, "is not one of this cluster's"));
        let unread = reading.failed.iter().map(|(id, _)| (id, "can't be read"));
        let doubts = BTreeMap::from_iter(strange.chain(unread));
        let doomed = BTreeSet::from_iter(doomed.iter().map(|route| &route.name));
        for route in (table.routes.iter_mut()).filter(|it| doomed.contains(&it.name)) {
            if let hop @ NextHop::Machine(id) = &route.next_hop
                && let Some(doubt) = doubts.get(id)
            {
                route.next_hop = NextHop::Other(format!("{hop}, which {doubt}"));
            }
        }
    }

    fn looks_ours(&self, instance: &Instance) -> bool {
        let prefix = &self.instance_prefix;
        (!prefix.is_empty() && instance.name.starts_with(prefix))
            || (self.node_tags.iter()).any(|tag| instance.tags.items.contains(tag))
    }

    /// Before a route makes way for one to the same instance, that had better exist.
    async fn confirm_exists(&self, id: &ProviderId) -> Result<(), CloudError> {
        match self.project.instance(id).await? {
            Presence::Exists(_) => Ok(()),
            Presence::Absent(statement) => Err(CloudError::new(ErrorClass::NotFound, statement)),
        }
    }
}

#[async_trait]
impl Reconciler for GceRoutes {
    type Intent = RouteIntent;
    type Observed = Table;
    type Step = Step;

    fn scopes(&self, _: &RouteIntent) -> Vec<Scope> {
        let project = self
            .networking
            .host
            .as_ref()
            .unwrap_or(&self.project.handle);
        vec![Scope::Shared(format!("the routes of project {project}"))]
    }

    async fn observe(&self, _: &Scope, intent: &RouteIntent) -> Result<Table, CloudError> {
        let network = self.networking.network().await?;
        let prefix = names::prefix(&intent.cluster_name);
        // All of them, as a new route must keep clear of anyone's.
        let (api, path) = (&self.project.api, network.routes_path());
        let listed = api.list(LIST, &path, None, table::FIELDS).await?;
        let ties = Ties::new(intent);
        let mut table = Table::new(listed, network, self.project.id().await?, &prefix, &ties);
        self.rivals.mark(&mut table.routes, &ties);
        self.mark_strangers(&mut table, intent, &ties).await;
        Ok(table)
    }

    fn plan(
        &self,
        intent: &RouteIntent,
        table: &Table,
        held: &BTreeSet<Subject>,
    ) -> Plan<Step, RouteStatus> {
        plan::plan(intent, table, held)
    }

    fn changes(&self, step: &Step) -> Vec<Change> {
        let resource = format!("{}/{}", step.network.routes_path(), step.name);
        vec![step.edit.change(resource)]
    }

    /// Each route is a resource with operations of its own, so a slow one holds up no other.
    fn lane(&self, Step { edit, .. }: &Step) -> Lane {
        let old = edit.remove.as_ref().map(|old| old.destination);
        let destination = edit.add.as_ref().map(|new| new.destination).or(old);
        Lane::of(Part::Rest).on(destination.unwrap_or_default().to_string())
    }

    fn checker<'a>(&'a self, intent: &'a RouteIntent, table: &'a Table) -> StepCheck<'a, Step> {
        let check = RouteCheck::new(intent, &table.routes);
        Box::new(move |step| {
            let RouteEdit { remove, add, .. } = &step.edit;
            let added = add.as_ref().map(|new| (new.destination, &new.next_hop));
            check.check_write(remove.as_slice(), added)
        })
    }

    async fn apply(&self, step: &Step, permit: &Permit) -> Result<(), CloudError> {
        let (api, path) = (&self.project.api, step.network.routes_path());
        let new = step.edit.add.as_ref();
        if let Some(old) = &step.edit.remove {
            if let NextHop::Machine(id) = &old.next_hop
                && new.is_some_and(|new| new.next_hop == old.next_hop)
            {
                self.confirm_exists(id).await?;
            }
            let path = format!("{path}/{}", old.name);
            api.delete(DELETE, &path, permit).await?;
        }
        match new {
            Some(new) => {
                api.insert(INSERT, &path, &resource(step, new)?, permit)
                    .await
            }
            None => Ok(()),
        }
    }

    fn means_full(&self, error: &CloudError) -> bool {
        is_code(&error.code, "quotaExceeded")
    }
}

fn resource(step: &Step, route: &NewRoute) -> Result<Value, CloudError> {
    let instance = match &route.next_hop {
        NextHop::Machine(id) => id.as_gce(),
        _ => None,
    };
    let instance = instance
        .ok_or_else(|| CloudError::new(ErrorClass::Invalid, "the next hop is no GCE instance"))?;
    let mut next_hop = format!("zones/{}/instances/{}", instance.zone, instance.name);
    // A partial link is read in the route's project, which in a shared VPC is the host's.
    if instance.project != &*step.network.project {
        next_hop = format!("projects/{}/{next_hop}", instance.project);
    }
    Ok(json!({
        "name": step.name,
        "description": table::DESCRIPTION,
        "network": step.network.link,
        "destRange": route.destination,
        "nextHopInstance": next_hop,
        "priority": PRIORITY,
    }))
}

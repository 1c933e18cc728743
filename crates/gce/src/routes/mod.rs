//! Routes to pod CIDRs: one global resource each, in the network's project.

mod names;
mod plan;
mod table;

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use kubemoor_model::{
    Change, CloudError, ErrorClass, Permit, Plan, ProviderId, Reconciler, Scope, Subject,
    routes::{NewRoute, NextHop, RouteIntent, RouteStatus},
};
use serde_json::{Value, json};

use self::{plan::Step, table::Table};
use crate::{
    api::{Method, is_code},
    instances::Presence,
    names::is_resource_name,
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
}

impl Network {
    fn routes_path(&self) -> String {
        format!("projects/{}/global/routes", self.project)
    }
}

impl GceRoutes {
    pub(crate) fn new(project: Arc<Project>, networking: Arc<Networking>) -> Self {
        Self {
            project,
            networking,
        }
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
        let marked = format!("description eq {}", table::DESCRIPTION);
        let filter = match is_resource_name(prefix.trim_end_matches('-')) {
            true => format!("(name eq {prefix}.*) ({marked})"),
            false => marked,
        };
        let (api, path) = (&self.project.api, network.routes_path());
        let listed = api.list(LIST, &path, Some(&filter), table::FIELDS).await?;
        Ok(Table::new(
            listed,
            network,
            self.project.id().await?,
            &prefix,
        ))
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

    fn check(&self, intent: &RouteIntent, step: &Step, _: &Table) -> Result<(), String> {
        intent.check_removals(&step.edit.remove)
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

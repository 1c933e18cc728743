//! Routes to pod CIDRs, in the named route table or else in each one with the cluster's tag.

mod plan;
mod writes;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use async_trait::async_trait;
use kubemoor_model::{
    Change, CloudError, ErrorClass, Lane, Part, Permit, Plan, Reconciler, Scope, StepCheck,
    Subject,
    routes::{Rivals, RouteCheck, RouteIntent, RouteStatus, Ties},
};
use parking_lot::Mutex;

use crate::{
    api::{Ec2, Filter, RouteTable, RouteTarget},
    cluster::ClusterFinder,
    machines::Found,
};
use plan::{Hop, Step, Table};
use writes::RouteWrites;

pub(crate) struct Routes {
    ec2: Arc<Ec2>,
    cluster: Arc<ClusterFinder>,
    /// `RouteTableID`.
    configured_table: Option<String>,
    /// By the table's ID.
    rivals: Mutex<HashMap<String, Rivals>>,
    writes: RouteWrites,
}

impl Routes {
    pub(crate) fn new(
        ec2: Arc<Ec2>,
        cluster: Arc<ClusterFinder>,
        configured_table: Option<String>,
    ) -> Self {
        Self {
            ec2,
            cluster,
            configured_table,
            rivals: Mutex::default(),
            writes: RouteWrites::default(),
        }
    }

    async fn tables(&self) -> Result<Vec<RouteTable>, CloudError> {
        let unusable = |message| CloudError::new(ErrorClass::Invalid, message);
        if let Some(id) = &self.configured_table {
            let tables = self
                .ec2
                .route_tables(Filter::new("route-table-id", [id]))
                .await?;
            let table = tables.into_iter().find(|table| table.route_table_id == *id);
            return table.map(|it| vec![it]).ok_or_else(|| {
                unusable(format!(
                    "the RouteTableID {id} is not in this account and region"
                ))
            });
        }
        let cluster = self.cluster.get().await?;
        let remedy = "or set RouteTableID in the cloud config";
        let Some(tag) = cluster.id.as_ref().map(|id| id.tag_key()) else {
            return Err(unusable(format!(
                "no route table can be found without a cluster ID; set KubernetesClusterID, {remedy}"
            )));
        };
        let vpc = &cluster.vpc;
        let mut tables = self.ec2.route_tables(Filter::new("vpc-id", [vpc])).await?;
        tables.retain(|table| cluster.marks(&table.tag_set));
        if tables.is_empty() {
            return Err(unusable(format!(
                "no route table in {vpc} is tagged {tag}; tag one, {remedy}"
            )));
        }
        tables.sort_by(|a, b| a.route_table_id.cmp(&b.route_table_id));
        Ok(tables)
    }

    async fn enable_forwarding(&self, hop: &Hop, permit: &Permit) -> Result<(), CloudError> {
        // Upstream's policy allows only this call, so it comes first even where it may not do.
        let by_instance = RouteTarget::Instance(&hop.instance);
        match (
            self.ec2
                .disable_source_dest_check(by_instance, permit)
                .await,
            &hop.interface,
        ) {
            (Err(error), Some(interface)) if error.class == ErrorClass::Invalid => {
                let by_interface = RouteTarget::Interface(interface);
                self.ec2.disable_source_dest_check(by_interface, permit).await.map_err(|error| CloudError {
                    message: format!(
                        "{} has several interfaces, and the source/destination check of {interface} must be off: {error}",
                        hop.instance
                    ),
                    ..error
                })
            }
            (outcome, _) => outcome,
        }
    }
}

#[async_trait]
impl Reconciler for Routes {
    type Intent = RouteIntent;
    type Observed = Vec<Table>;
    type Step = Step;

    fn scopes(&self, _: &RouteIntent) -> Vec<Scope> {
        let name = self.configured_table.as_deref().unwrap_or("of the cluster");
        vec![Scope::Shared(format!("route table {name}"))]
    }

    async fn observe(&self, _: &Scope, intent: &RouteIntent) -> Result<Vec<Table>, CloudError> {
        let mut tables = Vec::from_iter(self.tables().await?.iter().map(Table::of));
        let (ties, mut ids) = (Ties::new(intent), BTreeSet::new());
        for table in &mut tables {
            (self.rivals.lock().entry(table.id.clone()).or_default())
                .mark(&mut table.routes, &ties);
            self.writes.complete(&table.id, &mut table.routes);
            ids.extend(table.instances_in_question(intent, &ties));
        }
        if !ids.is_empty() {
            let ids: Vec<_> = ids.iter().map(String::as_str).collect();
            let found = Found::by_filter(&self.ec2, "instance-id", &ids).await;
            let cluster = self.cluster.get().await.ok();
            for table in &mut tables {
                table.note_instances(&found, cluster, &ties);
            }
        }
        Ok(tables)
    }

    fn plan(
        &self,
        intent: &RouteIntent,
        tables: &Vec<Table>,
        held: &BTreeSet<Subject>,
    ) -> Plan<Step, RouteStatus> {
        plan::plan(tables, intent, held)
    }

    fn changes(&self, step: &Step) -> Vec<Change> {
        vec![step.change.clone()]
    }

    /// The resource is one destination in one table, so a slow write holds up no other route.
    fn lane(&self, step: &Step) -> Lane {
        Lane::of(Part::Rest).on(&step.change.resource)
    }

    fn checker<'a>(&'a self, intent: &'a RouteIntent, seen: &'a Vec<Table>) -> StepCheck<'a, Step> {
        let check_of = |it: &'a Table| (&it.id, RouteCheck::new(intent, &it.routes));
        let checks: HashMap<_, _> = seen.iter().map(check_of).collect();
        Box::new(move |step| {
            let check = checks.get(&step.table);
            let check = check.ok_or_else(|| format!("{} was not read", step.table))?;
            let added =
                (step.add.as_ref()).map(|(to, hop)| (*to, plan::to_instance(&hop.instance)));
            let added = added.as_ref().map(|(to, hop)| (*to, hop));
            check.check_write(step.remove.as_slice(), added)
        })
    }

    async fn apply(&self, step: &Step, permit: &Permit) -> Result<(), CloudError> {
        // First, so that a route is never seen before its instance forwards.
        if let Some((_, hop)) = step.add.as_ref().filter(|(_, hop)| hop.checks_source_dest) {
            self.enable_forwarding(hop, permit).await?;
        }
        // A repair is a deletion and a creation, as ReplaceRoute is outside upstream's policy.
        if let Some(route) = &step.remove {
            match self
                .ec2
                .delete_route(&step.table, route.destination, permit)
                .await
            {
                Err(error) if error.code == "InvalidRoute.NotFound" => {}
                outcome => outcome?,
            }
        }
        let Some((destination, hop)) = &step.add else {
            self.writes.record(step, false);
            return Ok(());
        };
        let target = hop
            .interface
            .as_deref()
            .map_or(RouteTarget::Instance(&hop.instance), RouteTarget::Interface);
        let outcome = (self.ec2)
            .create_route(&step.table, *destination, target, permit)
            .await;
        self.writes.record(step, outcome.is_ok());
        outcome.map_err(|error| CloudError {
            message: format!("{} (in {})", error.message, step.table),
            ..error
        })
    }

    fn means_full(&self, error: &CloudError) -> bool {
        error.code == "RouteLimitExceeded"
    }
}

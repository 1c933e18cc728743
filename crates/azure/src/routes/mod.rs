//! Routes to pod CIDRs: one table, written whole, once for a round.

mod subnet;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use ipnet::IpNet;
use kubemoor_model::{
    Change, CloudError, ConfigError, ErrorClass, Permit, Plan, Reconciler, RouteStatus, Scope,
    StepCheck, Subject,
    routes::{
        HopStyle, NextHop, Rivals, Route, RouteCheck, RouteDecision, RouteEdit, RouteIntent, Ties,
        decide,
    },
};
use serde_json::Value;
use subnet::Subnets;
use table::{Table, route_name};

use crate::{
    arm::{Api, Arm, Expected, Target, means_over_limit},
    config::Settings,
    tags::Tags,
};

/// The table that the config names, and what is remembered of it.
pub(crate) struct TableSetting {
    name: String,
    id: String,
    /// Needed only to create it.
    location: Option<String>,
    tags: Tags,
    subnets: Subnets,
    rivals: Rivals,
}

impl TableSetting {
    pub(crate) fn read(
        settings: &Settings,
        subscription: &str,
        home_group: &str,
    ) -> Result<Option<Self>, ConfigError> {
        let Some(name) = settings.name("routeTableName")? else {
            return Ok(None);
        };
        let subscription = settings
            .name("networkResourceSubscriptionID")?
            .unwrap_or(subscription);
        let group = settings
            .name("routeTableResourceGroup")?
            .unwrap_or(home_group);
        // A table in another group is someone else's to tag.
        let is_at_home = group.to_lowercase() == home_group;
        Ok(Some(Self {
            subnets: Subnets::named_in(settings, subscription, home_group),
            rivals: Rivals::default(),
            name: name.to_owned(),
            id: format!(
                "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Network/routeTables/{name}"
            ),
            location: settings.text("location")?.map(str::to_owned),
            tags: if is_at_home {
                Tags::read(settings)?
            } else {
                Tags::default()
            },
        }))
    }
}

pub(crate) struct AzureRoutes {
    pub(crate) arm: Arc<Arm>,
    pub(crate) table: TableSetting,
}

pub(crate) struct Observed {
    /// The table, if it exists.
    table: Option<Table>,
    routes: Vec<Route>,
    /// The ranges of the network's subnets, read only for a pod CIDR outside the cluster CIDR.
    subnets: Option<Vec<IpNet>>,
}

impl Observed {
    /// The table's routes, and a subnet's own wherever such a pod CIDR meets one. The cluster CIDR
    /// itself may lie in a subnet, as Azure lets a route take the place of the network's.
    fn routes(&self, intent: &RouteIntent) -> Vec<Route> {
        let mut routes = self.routes.clone();
        for range in self.subnets.iter().flatten() {
            let met = outside_blocks(intent).filter(|it| range.contains(it) || it.contains(range));
            routes.extend(met.map(|block| Route {
                name: String::new(),
                destination: if range.contains(&block) {
                    block
                } else {
                    *range
                },
                next_hop: NextHop::Local,
                blackhole: false,
                named_for: None,
                signed: false,
            }));
        }
        routes
    }
}

fn outside_blocks(intent: &RouteIntent) -> impl Iterator<Item = IpNet> {
    let blocks = intent.nodes.iter().flat_map(|node| &node.pod_cidrs);
    blocks.copied().filter(|block| !intent.covers(*block))
}

/// One write of the whole table.
pub(crate) struct Replacement {
    table: Table,
    expected: Expected,
    edits: Vec<RouteEdit>,
}

impl AzureRoutes {
    async fn read_table(&self, scope: &Scope) -> Result<Option<Table>, CloudError> {
        let target = Target::new("route_tables_get", Api::Network, &self.table.id);
        let table = match self.arm.get(&target).await {
            Ok(document) => Table(document),
            Err(error) if matches!(error.code.as_str(), "ResourceNotFound" | "NotFound") => {
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let doubt = match table.state().to_lowercase().as_str() {
            _ if !table.is_intelligible() => "came back in an unknown shape",
            // It lists routes that may yet fail.
            "updating" | "creating" | "deleting" => "is being changed by another operation",
            _ => return Ok(Some(table)),
        };
        Err(CloudError::new(
            ErrorClass::Transient,
            format!("{scope} {doubt}"),
        ))
    }
}

#[async_trait]
impl Reconciler for AzureRoutes {
    type Intent = RouteIntent;
    type Observed = Observed;
    type Step = Replacement;

    fn scopes(&self, _: &RouteIntent) -> Vec<Scope> {
        vec![Scope::Shared(format!("route table {}", self.table.name))]
    }

    async fn observe(&self, scope: &Scope, intent: &RouteIntent) -> Result<Observed, CloudError> {
        let table = self.read_table(scope).await?;
        let mut routes = table.as_ref().map(Table::routes).unwrap_or_default();
        let ties = Ties::new(intent);
        self.table.rivals.mark(&mut routes, &ties);
        mark_appliances(&mut routes, intent, &ties);
        let mut subnets = None;
        if outside_blocks(intent).next().is_some() {
            subnets = self.table.subnets.ranges(&self.arm).await;
        }
        Ok(Observed {
            table,
            routes,
            subnets,
        })
    }

    fn plan(
        &self,
        intent: &RouteIntent,
        observed: &Observed,
        held: &BTreeSet<Subject>,
    ) -> Plan<Replacement, RouteStatus> {
        let created = Table::empty(self.table.location.as_deref().unwrap_or_default());
        let present = observed.table.as_ref().unwrap_or(&created);
        let RouteDecision {
            mut edits,
            mut reports,
        } = decide(&observed.routes(intent), HopStyle::Address, intent, held);
        if observed.table.is_none() && self.table.location.is_none() {
            let why = format!(
                "route table {} does not exist, and the cloud config has no location to create it in",
                self.table.name
            );
            reports.extend(
                edits
                    .drain(..)
                    .map(|edit| (edit.subject, RouteStatus::Refused(why.clone()))),
            );
        }
        let names = node_names(intent);
        edits.retain(|edit| !deletes_an_appliance(edit, &names));
        edits.retain(|edit| {
            let mut added = edit.add.iter();
            observed.subnets.is_some() || added.all(|new| intent.covers(new.destination))
        });
        drop_name_clashes(present, &mut edits, &mut reports);
        if edits.is_empty() {
            return Plan {
                stages: Vec::new(),
                reports,
            };
        }
        let mut table = present.edited(&edits);
        self.table.tags.apply(&mut table.0);
        let expected = match (
            &observed.table,
            present.0.get("etag").and_then(Value::as_str),
        ) {
            (None, _) => Expected::Absent,
            (Some(_), Some(etag)) => Expected::Etag(etag.to_owned()),
            (Some(_), None) => Expected::Anything,
        };
        Plan {
            stages: vec![vec![Replacement {
                table,
                expected,
                edits,
            }]],
            reports,
        }
    }

    fn changes(&self, step: &Replacement) -> Vec<Change> {
        let describe = |edit: &RouteEdit| {
            let old_name = || edit.remove.as_ref().map(|route| route.name.clone());
            let name = edit
                .add
                .as_ref()
                .map(route_name)
                .or_else(old_name)
                .unwrap_or_default();
            edit.change(format!("routeTables/{}/routes/{name}", self.table.name))
        };
        step.edits.iter().map(describe).collect()
    }

    fn checker<'a>(
        &'a self,
        intent: &'a RouteIntent,
        observed: &'a Observed,
    ) -> StepCheck<'a, Replacement> {
        Box::new(move |step| {
            let absent = Table::empty("");
            let before = observed.table.as_ref().unwrap_or(&absent);
            let gained = step.table.lost_in(before);
            let added = gained.iter().map(|it| (it.destination, &it.next_hop));
            let (table, mut lost) = (observed.routes(intent), before.lost_in(&step.table));
            // The read has found out more about whose some routes are than their entries say.
            let by_name = BTreeMap::from_iter(table.iter().rev().map(|it| (&it.name, it)));
            for route in &mut lost {
                if let Some(seen) = by_name.get(&route.name) {
                    route.next_hop = seen.next_hop.clone();
                }
            }
            RouteCheck::new(intent, &table).check_write(&lost, added)
        })
    }

    async fn apply(&self, step: &Replacement, permit: &Permit) -> Result<(), CloudError> {
        let target = Target::new(
            "route_tables_create_or_update",
            Api::Network,
            &self.table.id,
        );
        self.arm
            .put(&target, &step.table.0, &step.expected, permit)
            .await
    }

    fn means_full(&self, error: &CloudError) -> bool {
        error.class == ErrorClass::Invalid && means_over_limit(&error.code)
    }
}

/// A route to a firewall looks just like one to a deleted machine, but for its name. It is not
/// ours even if a Node asks for its destination.
fn mark_appliances(routes: &mut [Route], intent: &RouteIntent, ties: &Ties) {
    let names = node_names(intent);
    for route in routes {
        if let NextHop::Address(ip) = route.next_hop
            && !is_named_for_a_node(route, &names)
            && !ties.is_a_nodes(route)
        {
            route.next_hop = NextHop::Other(format!("{ip}, under the name {}", route.name));
        }
    }
}

/// The names of the Nodes, present or departed, in lower case.
fn node_names(intent: &RouteIntent) -> HashSet<String> {
    let nodes = intent.nodes.iter().chain(&intent.departed);
    nodes.map(|node| node.name.to_ascii_lowercase()).collect()
}

/// Upstream once gave a route just the name of its Node.
fn is_named_for_a_node(route: &Route, names: &HashSet<String>) -> bool {
    route.signed || route.named_for.is_some() || names.contains(&route.name.to_ascii_lowercase())
}

/// A route that an operator made and named stays, though it was a Node's.
fn deletes_an_appliance(edit: &RouteEdit, names: &HashSet<String>) -> bool {
    let is_a_nodes = |route: &Route| is_named_for_a_node(route, names);
    edit.add.is_none() && !edit.remove.as_ref().is_some_and(is_a_nodes)
}

/// Leaves out each new route whose name belongs to a route that stays.
fn drop_name_clashes(
    table: &Table,
    edits: &mut Vec<RouteEdit>,
    reports: &mut BTreeMap<Subject, RouteStatus>,
) {
    let mut taken = table.names();
    for route in edits.iter().filter_map(|edit| edit.remove.as_ref()) {
        taken.remove(&route.name.to_lowercase());
    }
    edits.retain(|edit| {
        let clash = edit
            .add
            .as_ref()
            .map(route_name)
            .filter(|name| !taken.insert(name.to_lowercase()));
        if let Some(name) = &clash {
            let why = format!("another route already has the name {name}");
            reports.insert(edit.subject.clone(), RouteStatus::Refused(why));
        }
        clash.is_none()
    });
}

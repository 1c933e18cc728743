//! Routes to pod CIDRs: one table, written whole, once for a round.

mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use kubemoor_model::{
    Change, CloudError, ConfigError, ErrorClass, Permit, Plan, Reconciler, RouteStatus, Scope,
    Subject,
    routes::{HopStyle, Route, RouteDecision, RouteEdit, RouteIntent, decide},
};
use serde_json::Value;
use table::{Table, route_name};

use crate::{
    arm::{Api, Arm, Expected, Target, means_over_limit},
    config::Settings,
    tags::Tags,
};

/// The table that the config names.
pub(crate) struct TableSetting {
    name: String,
    id: String,
    /// Needed only to create it.
    location: Option<String>,
    tags: Tags,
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

/// The table, if it exists.
pub(crate) struct Observed(Option<Table>);

/// One write of the whole table.
pub(crate) struct Replacement {
    table: Table,
    expected: Expected,
    edits: Vec<RouteEdit>,
}

#[async_trait]
impl Reconciler for AzureRoutes {
    type Intent = RouteIntent;
    type Observed = Observed;
    type Step = Replacement;

    fn scopes(&self, _: &RouteIntent) -> Vec<Scope> {
        vec![Scope::Shared(format!("route table {}", self.table.name))]
    }

    async fn observe(&self, scope: &Scope, _: &RouteIntent) -> Result<Observed, CloudError> {
        let target = Target::new("route_tables_get", Api::Network, &self.table.id);
        let table = match self.arm.get(&target).await {
            Ok(document) => Table(document),
            Err(error) if matches!(error.code.as_str(), "ResourceNotFound" | "NotFound") => {
                return Ok(Observed(None));
            }
            Err(error) => return Err(error),
        };
        let doubt = match table.state().to_lowercase().as_str() {
            _ if !table.is_intelligible() => "came back in an unknown shape",
            // It lists routes that may yet fail.
            "updating" | "creating" | "deleting" => "is being changed by another operation",
            _ => return Ok(Observed(Some(table))),
        };
        Err(CloudError::new(
            ErrorClass::Transient,
            format!("{scope} {doubt}"),
        ))
    }

    fn plan(
        &self,
        intent: &RouteIntent,
        observed: &Observed,
        held: &BTreeSet<Subject>,
    ) -> Plan<Replacement, RouteStatus> {
        let created = Table::empty(self.table.location.as_deref().unwrap_or_default());
        let present = observed.0.as_ref().unwrap_or(&created);
        let RouteDecision {
            mut edits,
            mut reports,
        } = decide(&present.routes(), HopStyle::Address, intent, held);
        if observed.0.is_none() && self.table.location.is_none() {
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
        edits.retain(|edit| !deletes_an_appliance(edit, intent));
        drop_name_clashes(present, &mut edits, &mut reports);
        if edits.is_empty() {
            return Plan {
                stages: Vec::new(),
                reports,
            };
        }
        let mut table = present.edited(&edits);
        self.table.tags.apply(&mut table.0);
        let expected = match (&observed.0, present.0.get("etag").and_then(Value::as_str)) {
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

    fn check(
        &self,
        intent: &RouteIntent,
        step: &Replacement,
        observed: &Observed,
    ) -> Result<(), String> {
        let lost = observed.0.as_ref().map(|table| table.lost_in(&step.table));
        intent.check_removals(lost.iter().flatten())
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

/// A route to a firewall looks just like one to a deleted machine, but for its name.
fn deletes_an_appliance(edit: &RouteEdit, intent: &RouteIntent) -> bool {
    let is_a_nodes = |route: &Route| {
        let mut nodes = intent.nodes.iter();
        route.named_for.is_some() || nodes.any(|node| node.name.eq_ignore_ascii_case(&route.name))
    };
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

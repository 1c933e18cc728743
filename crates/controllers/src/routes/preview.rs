//! What the route controller would do.

use std::collections::BTreeSet;

use futures::future::join_all;
use kubemoor_model::{RouteStatus, Subject};

use super::{
    RouteSettings, Routes,
    condition::{self, Network},
    set_condition,
};
use crate::{
    cluster::Events,
    inspect::{Pass, Unknown},
    scope_worker::{Report, Source},
};

pub(crate) async fn rehearse(pass: &Pass, settings: &RouteSettings) {
    let Pass {
        context, cluster, ..
    } = pass;
    let accounts = context
        .accounts
        .iter()
        .filter(|(_, inventory)| inventory.outage().is_none());
    let all: Vec<_> = accounts
        .filter_map(|(number, inventory)| Routes::new(context, number, inventory, settings))
        .collect();
    join_all(all.iter().map(|routes| rehearse_account(pass, routes))).await;
    for node in context.index.snapshot() {
        set_condition(cluster, &node, |node| {
            condition::is_stuck(node).then_some(Network::UNMANAGED)
        })
        .await;
    }
}

async fn rehearse_account(pass: &Pass, routes: &Routes) {
    routes.locator.start(pass.max_age).await;
    let intent = routes.intent();
    for scope in routes.reconciler.scopes_of(&intent) {
        let observation = match routes.reconciler.clone().read(&scope, &intent).await {
            Ok(observation) => observation,
            Err(error) => {
                return pass.cannot_read(Unknown::cloud(
                    format!("the routes of {}", routes.account),
                    &error,
                ));
            }
        };
        let mut plan = observation.plan(&intent, &BTreeSet::new());
        let served = pass.take_in(plan.stages);
        for node in &intent.nodes {
            let subject = Subject::Node(node.name.clone());
            let Some(status) = plan.reports.get_mut(&subject) else {
                continue;
            };
            let cidrs: Vec<_> = node.pod_cidrs.iter().map(ToString::to_string).collect();
            let said = match &*status {
                RouteStatus::Routed => "routed to its machine".into(),
                RouteStatus::Waiting(why) | RouteStatus::Refused(why) => {
                    format!("not routed: {why}")
                }
                RouteStatus::Unknown(why) => format!("unknown: {why}"),
            };
            // The condition follows once the route is made.
            if matches!(status, RouteStatus::Waiting(_)) && served.contains(&subject) {
                *status = RouteStatus::Routed;
            }
            pass.sheet().routes.insert(
                subject,
                format!("{} in {scope}: {said}", cidrs.join(" and ")),
            );
        }
        routes.report(
            &scope,
            &intent,
            Ok(Report {
                reports: plan.reports,
                complaints: Default::default(),
            }),
        );
    }
    let events = Events::new(pass.cluster.clone(), "route_controller");
    for node in pass.context.index.snapshot() {
        routes.tell_node(&pass.cluster, &events, node).await;
    }
}

//! A planner that is broken on purpose is stopped by the checker.

use kubemoor_model::services::{BalancerProvider, Balancers};
use kubemoor_rig::Tampered;

use super::*;
use crate::balancer::{GceBalancers, Intent};

/// Serves a private Service of each kind, and lets the broken planner loose on it.
async fn is_stopped(mislead: fn(&GceBalancers, &mut Intent), objection: &str) {
    for mut service in [service(1), internal(1)] {
        let mut project = Project::new().await;
        service.source_ranges = vec!["192.0.2.0/24".into()];
        project.serve(&service).await;
        let before = project.resources();
        let opened = crate::connect::open_project(options(&project.gce, "")).await;
        let (account, networking, config) = opened.unwrap();
        let provider = GceBalancers::new(account, networking, config.balancing);
        project.balancers = Balancers::new(Tampered { provider, mislead }, None);
        let error = project.settle().await.unwrap_err();
        assert!(error.message.contains(objection), "{error}");
        assert_eq!(project.resources(), before);
    }
}

#[tokio::test]
async fn a_live_address_is_not_dropped() {
    let as_leaving = |_: &_, intent: &mut Intent| {
        (Arc::make_mut(&mut intent.services).values_mut()).for_each(|it| it.leaving = true);
    };
    is_stopped(as_leaving, "would lose its address").await;
}

#[tokio::test]
async fn the_backends_are_not_dropped() {
    is_stopped(
        |_, intent| intent.nodes = [].into(),
        "would lose its backend",
    )
    .await;
}

#[tokio::test]
async fn a_source_limit_is_not_dropped() {
    let as_open = |provider: &GceBalancers, intent: &mut Intent| {
        for wanted in Arc::make_mut(&mut intent.services).values_mut() {
            Arc::make_mut(&mut wanted.service).source_ranges.clear();
            wanted.parsed = Arc::new(provider.parse(&wanted.service));
        }
    };
    is_stopped(as_open, "which it does not allow").await;
}

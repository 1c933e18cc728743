//! Services and Nodes that change.

use std::collections::BTreeSet;

use kubemoor_model::{
    Scope,
    services::{Exclusion, Protocol, Service},
};
use kubemoor_sim::{Balancing, CallKind, Cloud, gce::Gce};
use serde_json::json;

use super::*;

/// Edits that leave the IP as it is.
fn edits(base: &Service) -> Vec<Service> {
    let base = || base.clone();
    vec![
        with_ports(base(), Protocol::Tcp, &[80, 443]),
        with_ports(base(), Protocol::Udp, &[80]),
        local(base(), 31000),
        local(base(), 31001),
        Service {
            client_ip_affinity: true,
            ..base()
        },
        Service {
            source_ranges: vec!["192.0.2.0/24".into()],
            ..base()
        },
        annotated(base(), GLOBAL_ACCESS, "true"),
        annotated(base(), SHARE, "true"),
        annotated(
            with_ports(base(), Protocol::Udp, &[1, 3, 5, 7, 9, 11]),
            SHARE,
            "true",
        ),
        local(base(), 31000),
    ]
}

#[tokio::test]
async fn edits_keep_the_ip_and_undoing_them_leaves_no_trace() {
    for base in [
        service(1),
        internal(1),
        annotated(service(1), TIER, "Standard"),
    ] {
        let mut rig = Rig::new().await;
        let ip = rig.serve(&base).await;
        let first = rig.resources();
        for edited in edits(&base) {
            assert_eq!(rig.serve(&edited).await, ip);
        }
        rig.serve(&base).await;
        assert_eq!(rig.resources(), first);
    }
}

#[tokio::test]
async fn the_ip_changes_when_the_service_asks_for_that() {
    let mut rig = Rig::new().await;
    reserve(&rig.gce, "203.0.113.9");
    let before = rig.resources();
    let mut seen = BTreeSet::new();
    for (asking, prefix) in [
        (service(1), "198.19."),
        (annotated(service(1), TIER, "Standard"), "198.19."),
        (with_ip(service(1), "203.0.113.9"), "203.0.113.9"),
        (local(internal(1), 31000), "10.132."),
        (annotated(internal(1), SUBNET, "balancers"), "10.10."),
        (with_ip(internal(1), "10.132.5.5"), "10.132.5.5"),
        (service(1), "198.19."),
    ] {
        let ip = rig.serve(&asking).await;
        assert!(ip.starts_with(prefix) && seen.insert(ip.clone()), "{ip}");
        assert_eq!(rig.current(&asking).finalizers.len(), 1);
    }
    // The rule, the pool, the check and two firewalls.
    assert_eq!(rig.resources().len(), before.len() + 5);
    rig.put(local(internal(1), 31000));
    rig.delete_all(&before).await;
}

#[tokio::test]
async fn an_ip_that_the_user_has_promoted_is_used_and_never_released() {
    let mut rig = Rig::new().await;
    let mut before = rig.resources();
    let ip = rig.serve(&service(1)).await;
    reserve(&rig.gce, &ip);
    before.extend(
        rig.resources()
            .into_iter()
            .filter(|(path, _)| path.contains("/user-")),
    );
    let rule = format!("{REGION}/forwardingRules/{}", service(1).balancer_name());
    assert_eq!(rig.serve(&local(service(1), 31000)).await, ip);
    rig.gce.set_resource(&rule, None);
    assert_eq!(rig.serve(&service(1)).await, ip);
    rig.delete_all(&before).await;
}

#[tokio::test]
async fn a_node_change_touches_only_backends() {
    let mut rig = Rig::new().await;
    let ips = [
        rig.serve(&service(1)).await,
        rig.serve(&internal(2)).await,
        rig.serve(&internal(3)).await,
    ];
    let mut nodes = rig.intent.nodes.to_vec();
    // The only Node of its zone leaves, one loses its provider ID, and one has no instance.
    nodes[1].exclusion = Some(Exclusion::Labelled);
    nodes[2].provider_id = None;
    let added = rig.gce.add_machines(2);
    rig.gce.delete_machine(&added[0].node_name).unwrap();
    nodes.extend(added.iter().map(node));
    rig.intent.nodes = nodes.into();
    rig.writes();
    rig.settle().await.unwrap();

    let expected = [
        &rig.machines[0],
        &rig.machines[2],
        &rig.machines[3],
        &added[1],
    ];
    let expected = BTreeSet::from(expected.map(|machine| machine.node_name.clone()));
    for ip in ips {
        assert_eq!(rig.gce.serving(&ip).unwrap().backends, expected);
    }
    let calls = rig.gce.server().log().calls().into_iter();
    let mut writes: Vec<_> = calls
        .filter(|c| c.kind == CallKind::Write)
        .map(|c| c.operation)
        .collect();
    writes.sort();
    let expected = [
        "instanceGroups.addInstances",
        "instanceGroups.removeInstances",
        "regionBackendServices.update",
        "regionBackendServices.update",
        "targetPools.addInstance",
        "targetPools.removeInstance",
    ];
    assert_eq!(writes, expected);
}

#[tokio::test]
async fn a_large_cluster_is_added_in_batches() {
    let mut rig = Rig::new().await;
    rig.intent.nodes = rig.gce.add_machines(1300).iter().map(node).collect();
    let ip = rig.serve(&service(1)).await;
    assert_eq!(rig.gce.serving(&ip).unwrap().backends.len(), 1300);
    assert_eq!(count_of(&rig.gce, "targetPools.addInstance"), 2);
    assert_eq!(count_of(&rig.gce, "instances.list"), 3);
}

#[tokio::test]
async fn the_first_plan_lists_all_that_is_then_done() {
    let mut rig = Rig::new().await;
    for (mut new, finalizer) in [(service(1), "l4-netlb-v1"), (internal(2), "l4-ilb-v1")] {
        new.finalizers
            .push(format!("gke.networking.io/{finalizer}"));
        rig.put(new.clone());
        let (reconciler, scope) = (
            rig.balancers.reconciler.clone(),
            Scope::of_service(&new.subject()),
        );
        let observed = reconciler.read(&scope, &rig.intent).await.unwrap();
        let stages = observed.plan(&rig.intent, &BTreeSet::new()).stages;
        let planned = stages.into_iter().flatten().flat_map(|step| step.changes);
        rig.settle().await.unwrap();
        let planned = Vec::from_iter(planned.map(|change| change.to_string()));
        assert_eq!(
            planned,
            Vec::from_iter(rig.applied.drain(..).map(|change| change.to_string()))
        );
    }
}

#[tokio::test]
async fn the_subnet_is_found_without_the_config() {
    let network = format!("{GLOBAL}/networks/moor");
    for (mode, reservations) in [
        (json!({"name": "moor", "autoCreateSubnetworks": true}), 2),
        (json!({"name": "moor", "IPv4Range": "10.132.0.0/16"}), 0),
    ] {
        let gce = Gce::start().await.unwrap();
        gce.set_resource(&network, Some(mode));
        let mut rig = Rig::on(gce, "subnetwork-name = \"\"").await;
        let ip = rig.serve(&internal(1)).await;
        assert!(ip.starts_with("10.132."));
        assert_eq!(
            rig.serve(&with_ports(internal(1), Protocol::Udp, &[53]))
                .await,
            ip
        );
        assert_eq!(count_of(&rig.gce, "addresses.insert"), reservations);
    }
}

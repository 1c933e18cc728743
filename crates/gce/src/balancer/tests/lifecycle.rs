//! Services that change.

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
        let mut project = Project::new().await;
        let ip = project.serve(&base).await;
        let first = project.resources();
        for edited in edits(&base) {
            assert_eq!(project.serve(&edited).await, ip);
        }
        project.serve(&base).await;
        assert_eq!(project.resources(), first);
    }
}

#[tokio::test]
async fn the_ip_changes_when_the_service_asks_for_that() {
    let mut project = Project::new().await;
    reserve(&project.gce, "203.0.113.9");
    let before = project.resources();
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
        let ip = project.serve(&asking).await;
        assert!(ip.starts_with(prefix) && seen.insert(ip.clone()), "{ip}");
        assert_eq!(project.current(&asking).finalizers.len(), 1);
    }
    // The rule, the pool, the check and two firewalls.
    assert_eq!(project.resources().len(), before.len() + 5);
    project.put(local(internal(1), 31000));
    project.clear(&before).await;
}

#[tokio::test]
async fn an_ip_that_the_user_has_promoted_is_used_and_never_released() {
    let mut project = Project::new().await;
    let mut before = project.resources();
    let ip = project.serve(&service(1)).await;
    reserve(&project.gce, &ip);
    before.extend(
        project
            .resources()
            .into_iter()
            .filter(|(path, _)| path.contains("/user-")),
    );
    let rule = format!("{REGION}/forwardingRules/{}", service(1).balancer_name());
    assert_eq!(project.serve(&local(service(1), 31000)).await, ip);
    project.gce.set_resource(&rule, None);
    assert_eq!(project.serve(&service(1)).await, ip);
    project.clear(&before).await;
}

#[tokio::test]
async fn the_first_plan_lists_all_that_is_then_done() {
    let mut project = Project::new().await;
    for (mut new, finalizer) in [(service(1), "l4-netlb-v1"), (internal(2), "l4-ilb-v1")] {
        new.finalizers
            .push(format!("gke.networking.io/{finalizer}"));
        project.put(new.clone());
        let planned = project.planned().await.unwrap().into_iter();
        project.settle().await.unwrap();
        let planned = Vec::from_iter(planned.map(|change| change.to_string()));
        assert_eq!(
            planned,
            Vec::from_iter(project.applied.drain(..).map(|change| change.to_string()))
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
        let mut project = Project::on(gce, "subnetwork-name = \"\"").await;
        let ip = project.serve(&internal(1)).await;
        assert!(ip.starts_with("10.132."));
        assert_eq!(
            project
                .serve(&with_ports(internal(1), Protocol::Udp, &[53]))
                .await,
            ip
        );
        assert_eq!(count_of(&project.gce, "addresses.insert"), reservations);
    }
}

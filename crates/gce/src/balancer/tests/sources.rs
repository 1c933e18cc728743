//! No Service is open to more sources than it asks for, wherever the writes stop.

use std::net::Ipv4Addr;

use kubemoor_sim::{Fault, Filtering, gce::Layout};
use serde_json::json;

use super::*;

pub(super) const FRIEND: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub(super) const STRANGER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
pub(super) const RESERVED: &str = "203.0.113.9";

fn from(ranges: &[&str], service: Service) -> Service {
    let source_ranges = ranges.iter().map(|range| (*range).into()).collect();
    Service {
        source_ranges,
        ..service
    }
}

pub(super) fn private(service: Service) -> Service {
    from(&["192.0.2.0/24"], service)
}

pub(super) fn firewall_of(service: &Service) -> String {
    format!("{GLOBAL}/firewalls/k8s-fw-{}", service.balancer_name())
}

fn is_shut(project: &Project, ip: &str) -> bool {
    !project.gce.admits(FRIEND, ip, 80) && !project.gce.admits(STRANGER, ip, 80)
}

fn is_private(project: &Project, ip: &str) -> bool {
    project.gce.admits(FRIEND, ip, 80) && !project.gce.admits(STRANGER, ip, 80)
}

#[tokio::test]
async fn a_rebuild_that_is_stuck_does_not_hold_up_a_narrowing() {
    let failing = |operation| Fault::status(400).on_operation(operation);
    for base in [service(1), internal(1)] {
        for stuck in [
            failing("addresses.insert"),
            failing("addresses.list"),
            failing("firewalls.patch").after(1),
        ] {
            let mut project = Project::new().await;
            let ip = project.serve(&base).await;
            assert!(project.gce.admits(STRANGER, &ip, 80));
            project.gce.server().inject(stuck);
            project.put(private(with_ports(base.clone(), Protocol::Tcp, &[80, 443])));
            assert!(project.settle().await.is_err());
            assert!(is_private(&project, &ip));
        }
    }
}

#[tokio::test]
async fn a_new_source_never_reaches_a_port_that_goes_as_it_comes() {
    for base in [service(1), internal(1)] {
        for ports in [&[443][..], &[79, 81]] {
            let mut project = Project::new().await;
            let old = with_ports(base.clone(), Protocol::Tcp, &[79, 80, 81]);
            let ip = project.serve(&private(old)).await;
            // Only the first write of a firewall gets through.
            let stuck = Fault::status(400).on_operation("firewalls.patch").after(1);
            project.gce.server().inject(stuck);
            let new = with_ports(base.clone(), Protocol::Tcp, ports);
            project.put(from(&["198.51.100.0/24"], new));
            project.run(1).await;
            assert!(!project.gce.admits(STRANGER, &ip, 80));
            project.settle().await.ok();
            assert!(is_shut(&project, &ip), "{ports:?}");

            project.gce.server().clear_faults();
            project.settle().await.unwrap();
            assert!(project.gce.admits(STRANGER, &ip, ports[0]));
        }
    }
}

#[tokio::test]
async fn asking_for_anothers_ip_does_not_open_it() {
    for (make, ip) in [
        (service as fn(u16) -> Service, RESERVED),
        (internal, "10.132.5.5"),
    ] {
        for is_served in [false, true] {
            let mut project = Project::new().await;
            reserve(&project.gce, RESERVED);
            project.serve(&private(with_ip(make(1), ip))).await;
            if is_served {
                project.serve(&make(2)).await;
            }
            project.put(with_ip(make(2), ip));
            project.settle().await.unwrap();
            assert!(project.refusals()[0].contains(ip));
            assert!(is_private(&project, ip));
        }
    }
}

#[tokio::test]
async fn an_ip_is_not_given_up_while_its_firewall_stays() {
    let elsewhere = with_ip(service(1), "203.0.113.10");
    for next in [None, Some(internal(1)), Some(elsewhere)] {
        let mut project = Project::new().await;
        reserve(&project.gce, RESERVED);
        reserve(&project.gce, "203.0.113.10");
        project.serve(&with_ip(service(1), RESERVED)).await;
        let firewall = format!("/firewalls/k8s-fw-{}", service(1).balancer_name());
        let stuck = Fault::status(400).on_kind(CallKind::Write);
        project.gce.server().inject(stuck.on_path(&firewall));
        match next {
            Some(edited) => project.put(edited),
            None => project.delete(&service(1).subject()),
        }
        assert!(project.settle().await.is_err());
        assert!(project.gce.serving(RESERVED).is_some());

        project.gce.server().clear_faults();
        project.settle().await.unwrap();
        project.serve(&private(with_ip(service(2), RESERVED))).await;
        assert!(is_private(&project, RESERVED));
    }
}

#[tokio::test]
async fn an_unusable_range_is_left_out_and_with_none_left_nobody_is_admitted() {
    for base in [service(1), internal(1)] {
        let mut project = Project::new().await;
        let before = project.resources();
        let ip = project.serve(&base).await;
        for unusable in ["2001:db8::/32", "office"] {
            project
                .serve(&from(&[unusable, "192.0.2.7/24"], base.clone()))
                .await;
            assert!(is_private(&project, &ip) && project.events()[0].message.contains(unusable));
            project.put(from(&[unusable], base.clone()));
            project.settle().await.unwrap();
            assert!(is_shut(&project, &ip) && project.ip(&base) == ip);
        }
        project.clear(&before).await;

        project.put(from(&["office"], base.clone()));
        project.settle().await.unwrap();
        assert!(is_shut(&project, &project.ip(&base)) && project.has_event("InvalidSourceRanges"));
    }
}

#[tokio::test]
async fn more_ranges_than_a_firewall_holds_still_narrow() {
    let mut project = Project::new().await;
    let ip = project.serve(&service(1)).await;
    let mut many = private(service(1));
    let host = |number: u32| format!("{}/32", Ipv4Addr::from_bits(0x0a00_0000 + 2 * number));
    many.source_ranges.extend((0..5000).map(host));
    project.serve(&many).await;
    assert!(is_private(&project, &ip) && project.events()[0].message.contains(&host(4999)));

    many.source_ranges.extend((5000..10_000).map(host));
    project.put(many);
    project.settle().await.unwrap();
    assert!(is_shut(&project, &ip) && project.refusals()[0].contains("limit"));
}

#[tokio::test]
async fn a_refused_service_is_narrowed_and_never_opened_wider() {
    let spoilers: [fn(Service) -> Service; 3] = [
        |it| with_ports(it, Protocol::Sctp, &[80]),
        |it| annotated(it, TYPE, "doubtful"),
        |it| with_ip(annotated(it, TYPE, "External"), "203.0.113.1"),
    ];
    for base in [service(1), internal(1)] {
        for spoil in spoilers {
            let mut project = Project::new().await;
            project.serve(&base).await;
            for (ranges, admitted) in [
                (&["10.0.0.0/8"][..], "10.0.0.0/8"),
                (&[], "10.0.0.0/8"),
                (&["10.1.0.0/16", "192.0.2.0/24"], "10.1.0.0/16"),
                (&["10.0.0.0/8"], "10.1.0.0/16"),
                (&["192.0.2.0/24"], "nobody"),
            ] {
                project.put(spoil(from(ranges, base.clone())));
                project.settle().await.unwrap();
                let exposure = project.reports[&base.subject()].exposure.as_ref().unwrap();
                assert_eq!(exposure.sources.to_string(), admitted);
                assert!(project.refusals().len() == 1 && is_shut(&project, &project.ip(&base)));
            }
        }
    }
}

/// Old versions of upstream named it after the balancer alone, and gave it no destination.
#[tokio::test]
async fn a_refused_services_old_firewall_is_narrowed_and_leaves_others_ips() {
    let mut project = Project::new().await;
    let ip = project.serve(&internal(1)).await;
    let other = project.serve(&from(&["10.0.0.0/8"], internal(2))).await;
    let (path, name) = (firewall_of(&internal(1)), internal(1).balancer_name());
    let mut old = project.resources()[&path].clone();
    old.as_object_mut().unwrap().remove("destinationRanges");
    old["name"] = name.as_str().into();
    project.gce.set_resource(&path, None);
    project
        .gce
        .set_resource(&format!("{GLOBAL}/firewalls/{name}"), Some(old));
    assert!(!is_shut(&project, &other));
    project.put(private(with_ports(internal(1), Protocol::Sctp, &[80])));
    project.settle().await.unwrap();
    assert!(is_private(&project, &ip) && is_shut(&project, &other));
}

#[tokio::test]
async fn ranges_that_a_shared_vpc_forbids_get_no_new_address_until_its_administrator_acts() {
    let layout = Layout {
        project: "moor-gce",
        network_project: "moor-host",
    };
    let mut project = Project::on(Gce::start_with(layout).await.unwrap(), "").await;
    let served = project.serve(&service(1)).await;
    let forbidden = Fault::status(403).on_kind(CallKind::Write);
    project.gce.server().inject(forbidden.on_path("/firewalls"));
    project.put(private(service(1)));
    project.settle().await.unwrap();
    assert!(project.has_event("SourceRangesIgnored") && project.ip(&service(1)) == served);

    let new = private(service(2));
    project.put(new.clone());
    project.settle().await.unwrap();
    assert!(
        project.current(&new).ingress.is_empty() && project.refusals()[0].contains("host project")
    );

    let (resources, name) = (project.resources(), new.balancer_name());
    let ip = resources[&format!("{REGION}/forwardingRules/{name}")]["IPAddress"]
        .as_str()
        .unwrap();
    let in_host = |service: &Service| firewall_of(service).replace("moor-gce", "moor-host");
    let model = resources[&in_host(&service(1))]
        .to_string()
        .replace(&served, ip);
    let mut made: Value = serde_json::from_str(&model.replace("web-1", "web-2")).unwrap();
    (made["name"], made["sourceRanges"]) =
        (format!("k8s-fw-{name}").into(), json!(["192.0.2.0/24"]));
    project.gce.set_resource(&in_host(&new), Some(made));
    project.settle().await.unwrap();
    assert!(project.ip(&new) == ip && is_private(&project, ip));
}

//! No Service is open to more sources than it asks for, wherever the writes stop.

use std::net::Ipv4Addr;

use kubemoor_sim::{Fault, Filtering};

use super::*;

const FRIEND: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const STRANGER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const RESERVED: &str = "203.0.113.9";

fn from(ranges: &[&str], service: Service) -> Service {
    let source_ranges = ranges.iter().map(|range| (*range).into()).collect();
    Service {
        source_ranges,
        ..service
    }
}

fn private(service: Service) -> Service {
    from(&["192.0.2.0/24"], service)
}

fn is_private(project: &Project, ip: &str) -> bool {
    project.gce.admits(FRIEND, ip, 80) && !project.gce.admits(STRANGER, ip, 80)
}

#[tokio::test]
async fn a_rebuild_that_is_stuck_does_not_hold_up_a_narrowing() {
    for base in [service(1), internal(1)] {
        let mut project = Project::new().await;
        let ip = project.serve(&base).await;
        assert!(project.gce.admits(STRANGER, &ip, 80));
        let stuck = Fault::status(400).on_operation("addresses.insert");
        project.gce.server().inject(stuck);
        project.put(private(with_ports(base, Protocol::Tcp, &[80, 443])));
        assert!(project.settle().await.is_err());
        assert!(is_private(&project, &ip));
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
            assert!(project.settle().await.is_err());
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
async fn ipv6_ranges_neither_block_a_narrowing_nor_mean_everyone() {
    let mut project = Project::new().await;
    let ip = project.serve(&service(1)).await;
    project
        .serve(&from(&["2001:db8::/32", "192.0.2.0/24"], service(1)))
        .await;
    assert!(is_private(&project, &ip));
    project.put(from(&["2001:db8::/32"], service(1)));
    project.settle().await.unwrap();
    assert!(project.refusals()[0].contains("IPv6") && is_private(&project, &ip));
}

#[tokio::test]
async fn a_refused_service_is_narrowed_but_never_opened_to_all() {
    for base in [service(1), internal(1)] {
        let mut project = Project::new().await;
        let ip = project.serve(&base).await;
        let refused = with_ports(base.clone(), Protocol::Sctp, &[80]);
        for edited in [private(refused.clone()), refused] {
            project.put(edited);
            project.settle().await.unwrap();
            assert!(project.refusals()[0].contains("SCTP") && is_private(&project, &ip));
            let exposure = project.reports[&base.subject()].exposure.as_ref().unwrap();
            assert_eq!(exposure.sources.to_string(), "192.0.2.0/24");
        }
    }
}

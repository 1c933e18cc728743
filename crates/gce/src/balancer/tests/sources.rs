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

fn is_private(rig: &Rig, ip: &str) -> bool {
    rig.gce.admits(FRIEND, ip, 80) && !rig.gce.admits(STRANGER, ip, 80)
}

#[tokio::test]
async fn a_rebuild_that_is_stuck_does_not_hold_up_a_narrowing() {
    for base in [service(1), internal(1)] {
        let mut rig = Rig::new().await;
        let ip = rig.serve(&base).await;
        assert!(rig.gce.admits(STRANGER, &ip, 80));
        let stuck = Fault::status(400).on_operation("addresses.insert");
        rig.gce.server().inject(stuck);
        rig.put(private(with_ports(base, Protocol::Tcp, &[80, 443])));
        assert!(rig.settle().await.is_err());
        assert!(is_private(&rig, &ip));
    }
}

#[tokio::test]
async fn asking_for_anothers_ip_does_not_open_it() {
    for (make, ip) in [
        (service as fn(u16) -> Service, RESERVED),
        (internal, "10.132.5.5"),
    ] {
        for is_served in [false, true] {
            let mut rig = Rig::new().await;
            reserve(&rig.gce, RESERVED);
            rig.serve(&private(with_ip(make(1), ip))).await;
            if is_served {
                rig.serve(&make(2)).await;
            }
            rig.put(with_ip(make(2), ip));
            assert!(rig.settle().await.is_err());
            assert!(is_private(&rig, ip));
        }
    }
}

#[tokio::test]
async fn an_ip_is_not_given_up_while_its_firewall_stays() {
    let elsewhere = with_ip(service(1), "203.0.113.10");
    for next in [None, Some(internal(1)), Some(elsewhere)] {
        let mut rig = Rig::new().await;
        reserve(&rig.gce, RESERVED);
        reserve(&rig.gce, "203.0.113.10");
        rig.serve(&with_ip(service(1), RESERVED)).await;
        let firewall = format!("/firewalls/k8s-fw-{}", service(1).balancer_name());
        let stuck = Fault::status(400).on_kind(CallKind::Write);
        rig.gce.server().inject(stuck.on_path(&firewall));
        match next {
            Some(edited) => rig.put(edited),
            None => rig.delete(&service(1)),
        }
        assert!(rig.settle().await.is_err());
        assert!(rig.gce.serving(RESERVED).is_some());

        rig.gce.server().clear_faults();
        rig.settle().await.unwrap();
        rig.serve(&private(with_ip(service(2), RESERVED))).await;
        assert!(is_private(&rig, RESERVED));
    }
}

#[tokio::test]
async fn ipv6_ranges_neither_block_a_narrowing_nor_mean_everyone() {
    let mut rig = Rig::new().await;
    let ip = rig.serve(&service(1)).await;
    rig.serve(&from(&["2001:db8::/32", "192.0.2.0/24"], service(1)))
        .await;
    assert!(is_private(&rig, &ip));
    rig.put(from(&["2001:db8::/32"], service(1)));
    rig.settle().await.unwrap();
    assert!(rig.refusals[0].contains("IPv6") && is_private(&rig, &ip));
}

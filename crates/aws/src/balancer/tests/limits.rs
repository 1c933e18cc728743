//! Quotas on rules, targets and balancers, and other refusals that last.

use super::*;

/// The Service with `count` source ranges of this prefix length.
fn with_ranges(service: Service, count: u8, length: u8) -> Service {
    Service {
        source_ranges: (0..count)
            .map(|n| format!("100.{}.0.0/{length}", 2 * n))
            .collect(),
        ..service
    }
}

const CLIENT: [u8; 4] = [100, 2, 0, 1];

#[tokio::test]
async fn a_full_group_gets_room_from_the_rules_for_a_port_that_has_gone() {
    for (config, kind, ports) in [
        ("", NLB, port(80, 31000)),
        ("", CLASSIC, port(81, 30001)),
        (MANAGED, NLB, port(81, 31000)),
    ] {
        let mut rig = AwsRig::start(config).await;
        let web = with_ranges(service(1, &[kind]), 22, 24);
        rig.serve(&web).await;
        rig.writes();
        let (front, ports) = (ports.port, vec![ports]);
        let moved = Service { ports, ..web };
        rig.put(moved.clone());
        rig.serve_all().await;
        assert_eq!(rig.errors, []);
        assert!(rig.admits(&moved, CLIENT, front) && !rig.admits(&moved, OUTSIDER, front));
    }
}

#[tokio::test]
async fn rules_that_carry_clients_make_room_only_if_their_successors_then_fit() {
    for kind in [CLASSIC, NLB] {
        let mut rig = AwsRig::start("").await;
        let ranges = |count, length| with_ranges(service(1, &[kind]), count, length);
        rig.serve(&ranges(20, 24)).await;
        let before = rig.state();
        let error = rig.offer(&ranges(70, 16)).await.unwrap_err();
        assert_eq!(error.code, "RulesPerSecurityGroupLimitExceeded");
        assert_eq!(rig.state(), before);

        let wider = ranges(20, 16);
        rig.put(wider.clone());
        rig.serve_all().await;
        assert!(rig.admits(&wider, CLIENT, 80) && rig.admits(&wider, [100, 2, 9, 1], 80));
        assert!(!rig.node_rules().contains("/24"));
    }
}

#[tokio::test]
async fn what_traffic_does_not_need_withholds_no_address() {
    let log = [
        ("access-log-enabled", "true"),
        ("access-log-s3-bucket-name", "denied"),
    ];
    let crowded = with_ranges(service(1, &[NLB]), 40, 24);
    for (web, code) in [
        (service(1, &log), "InvalidConfigurationRequest"),
        (
            service(1, &[NLB, log[0], log[1]]),
            "InvalidConfigurationRequest",
        ),
        // There is room for its clients' rules, and not for those of path MTU discovery.
        (crowded, "RulesPerSecurityGroupLimitExceeded"),
    ] {
        let mut rig = AwsRig::start("").await;
        let error = rig.offer(&web).await.unwrap_err();
        assert_eq!((error.class, &*error.code), (ErrorClass::Invalid, code));
        assert!(matches!(rig.report(&web).status, ServiceStatus::Served(_)));
        assert!(rig.admits(&web, CLIENT, 80));
    }
}

#[tokio::test]
async fn a_full_target_group_gets_room_from_the_nodes_that_leave() {
    let (mut rig, web) = (AwsRig::start("").await, service(1, &[NLB]));
    rig.cloud.set_target_limit(3);
    rig.serve(&web).await;
    rig.machines = rig.cloud.add_machines(3);
    rig.rig.intent.nodes = nodes(&rig.machines);
    rig.cloud.server().inject(
        Fault::new(kubemoor_sim::Effect::Delay(Duration::from_millis(200)))
            .on_operation("DeregisterTargets"),
    );
    rig.run(20).await;
    assert_eq!(
        (rig.errors[0].class, &*rig.errors[0].code),
        (ErrorClass::Busy, "TooManyTargets")
    );
    assert!(
        rig.serve(&web)
            .await
            .backends
            .contains(&rig.machines[0].node_name)
    );

    rig.machines.extend(rig.cloud.add_machines(1));
    rig.rig.intent.nodes = nodes(&rig.machines);
    assert_eq!(
        rig.offer(&web).await.unwrap_err().class,
        ErrorClass::Invalid
    );
}

#[tokio::test]
async fn the_quota_of_balancers_stops_only_the_service_that_is_over_it() {
    let mut rig = AwsRig::start("").await;
    (1..=20).for_each(|n| rig.put(service(n, &[])));
    rig.serve_all().await;
    rig.put(service(22, &[NLB]));
    let error = rig.offer(&service(21, &[])).await.unwrap_err();
    assert_eq!(
        (error.class, &*error.code),
        (ErrorClass::Invalid, "TooManyLoadBalancers")
    );
    let served = (rig.reports.values()).filter(|it| matches!(it.status, ServiceStatus::Served(_)));
    assert_eq!(served.count(), 21);
}

#[tokio::test]
async fn a_balancer_that_is_protected_from_deletion_keeps_working() {
    let (mut rig, web) = (AwsRig::start("").await, service(1, &[NLB]));
    rig.serve(&web).await;
    rig.edit(&format!("network/{}", web.balancer_name()), |it| {
        it["_attributes"]["deletion_protection.enabled"] = "true".into();
    });
    rig.put_leaving(&web);
    let error = rig.settle().await.unwrap_err();
    assert_eq!(
        (error.class, &*error.code),
        (ErrorClass::Invalid, "OperationNotPermitted")
    );
    assert!(rig.admits(&web, INSIDER, 80));
}

//! Who may connect while a Service changes.

use super::*;

#[tokio::test]
async fn a_new_port_never_has_the_old_sources_and_no_welcome_client_is_cut_off() {
    let mut rig = AwsRig::start("").await;
    let open = service(1, &[NLB]);
    // The new port has the old one's node port, and so its rule on the Nodes.
    let moved = narrowed(Service {
        ports: vec![port(81, 30001)],
        ..open.clone()
    });
    rig.serve(&open).await;
    // One write at a time gets through.
    for round in 0..30 {
        let failure = Fault::status(400).on_kind(CallKind::Write).after(1);
        rig.cloud.server().inject(failure);
        let is_done = rig.offer(&moved).await.is_ok();
        rig.cloud.server().clear_faults();
        assert!(!rig.admits(&moved, OUTSIDER, 81), "{round}");
        assert!([80, 81].iter().any(|it| rig.admits(&moved, INSIDER, *it)));
        if is_done {
            break;
        }
    }
    assert!(rig.admits(&moved, INSIDER, 81) && !rig.admits(&moved, INSIDER, 80));
}

#[tokio::test]
async fn a_change_that_aws_rejects_does_not_keep_the_old_sources_in() {
    let missing = format!("{CERTIFICATE}-missing");
    for kind in [("type", ""), NLB] {
        let mut rig = AwsRig::start("").await;
        rig.serve(&service(1, &[kind])).await;
        let broken = narrowed(service(1, &[kind, ("ssl-cert", &missing)]));
        rig.offer(&broken).await.unwrap_err();
        assert!(rig.admits(&broken, INSIDER, 80) && !rig.admits(&broken, OUTSIDER, 80));
    }
}

#[tokio::test]
async fn a_node_port_is_not_served_while_its_last_holder_keeps_it_open() {
    let mut rig = AwsRig::start("").await;
    let on = |n, node_port| Service {
        ports: vec![port(80, node_port)],
        ..service(n, &[NLB])
    };
    rig.serve(&on(1, 30001)).await;
    // The first Service moves on, but can't give its rule up.
    rig.reject("RevokeSecurityGroupIngress");
    rig.put(on(1, 31001));
    let heir = narrowed(on(2, 30001));
    rig.offer(&heir).await.unwrap_err();
    let status = &rig.report(&heir).status;
    assert!(matches!(status, ServiceStatus::Waiting(why) if why.contains("give up")));
    rig.cloud.server().clear_faults();
    assert!(!rig.admits(&heir, OUTSIDER, 80));
    rig.serve(&on(1, 31001)).await;
    rig.serve(&heir).await;
    assert!(rig.admits(&heir, INSIDER, 80) && !rig.admits(&heir, OUTSIDER, 80));
}

#[tokio::test]
async fn ranges_that_cannot_be_enforced_earn_a_warning() {
    let mut rig = AwsRig::start("").await;
    rig.cloud.set_allowed("DescribeTargetGroupAttributes", true);
    rig.cloud.set_allowed("ModifyTargetGroupAttributes", true);
    let group = rig.cloud.add_security_group("supplied", None);
    let hidden = (
        "target-group-attributes",
        "preserve_client_ip.enabled=false",
    );
    for (service, warnings) in [
        (service(1, &[("security-groups", &group)]), 1),
        (service(2, &[NLB, hidden]), 1),
        (service(3, &[NLB]), 0),
    ] {
        let service = narrowed(service);
        rig.serve(&service).await;
        let events = rig.report(&service).events.iter();
        let ignored = events.filter(|it| it.reason == EventReason::SourceRangesIgnored);
        assert_eq!(ignored.count(), warnings);
    }
}

#[tokio::test]
async fn a_refused_service_still_follows_its_sources() {
    for (config, kind) in [
        ("", ("type", "")),
        ("", NLB),
        ("NLBSecurityGroupMode=Managed", NLB),
    ] {
        let other_kind = if kind == NLB { ("type", "") } else { NLB };
        // The parser refuses the first edit, and the planner the second.
        for edit in [refused(service(1, &[kind])), service(1, &[other_kind])] {
            let mut rig = AwsRig::start(config).await;
            rig.serve(&service(1, &[kind])).await;
            assert_eq!(rig.reported_sources(&edit), "anyone");
            rig.writes();
            let status = rig.offer(&narrowed(edit.clone())).await.unwrap();
            assert!(matches!(status, ServiceStatus::Refused(_)), "{status:?}");
            assert!(rig.admits(&edit, INSIDER, 80) && !rig.admits(&edit, OUTSIDER, 80));
            assert!(rig.reported_sources(&edit).ends_with("192.0.2.0/24"));
            assert!(
                rig.writes()
                    .iter()
                    .all(|it| it.ends_with("SecurityGroupIngress"))
            );
        }
    }
}

#[tokio::test]
async fn the_report_has_the_sources_that_get_through_and_not_those_of_the_spec() {
    let mut rig = AwsRig::start("").await;
    let group = rig.cloud.add_security_group("supplied", None);
    let supplied = narrowed(service(1, &[("security-groups", &group)]));
    rig.serve(&supplied).await;
    assert_eq!(rig.reported_sources(&supplied), "nobody");
    assert!(!rig.admits(&supplied, INSIDER, 80));

    let mut state = rig.state();
    state.get_mut(&format!("group/{group}")).unwrap()["_rules"] = serde_json::json!([
        ["tcp", "1", "100", "198.51.100.0/24", null],
        ["tcp", "443", "443", "0.0.0.0/0", null],
    ]);
    rig.cloud.set_balancer_resources(state);
    rig.serve(&supplied).await;
    assert_eq!(rig.reported_sources(&supplied), "198.51.100.0/24");
    assert!(rig.admits(&supplied, OUTSIDER, 80) && !rig.admits(&supplied, INSIDER, 80));
    assert_eq!(
        rig.report(&supplied).resources,
        [
            format!("Classic Load Balancer {}", supplied.balancer_name()),
            format!("security group supplied ({group})"),
        ]
    );

    // The Nodes' rules for health checks let the balancer's own subnets in as well.
    let network = narrowed(service(2, &[NLB]));
    rig.serve(&network).await;
    let sources = &rig.report(&network).exposure.as_ref().unwrap().sources;
    assert!(
        sources.ranges().count() > 1 && !sources.is_open(),
        "{sources}"
    );
    for range in sources.ranges() {
        let ipnet::IpNet::V4(range) = range else {
            panic!("{range}")
        };
        assert!(rig.admits(&network, range.addr().octets(), 80), "{range}");
    }
}

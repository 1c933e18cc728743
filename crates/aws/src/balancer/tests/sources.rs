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
    rig.inherit(&supplied).await;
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

const FILTERS: [(&str, (&str, &str)); 3] = [("", CLASSIC), ("", NLB), (MANAGED, NLB)];

fn limited(service: &Service, ranges: &[&str]) -> Service {
    let source_ranges = ranges.iter().map(|it| it.to_string()).collect();
    Service {
        source_ranges,
        ..service.clone()
    }
}

impl AwsRig {
    /// Whether the insider and the outsider get to port 80.
    fn admitted(&self, service: &Service) -> [bool; 2] {
        [INSIDER, OUTSIDER].map(|source| self.admits(service, source, 80))
    }
}

#[tokio::test]
async fn a_range_that_cannot_be_used_is_left_out_and_opens_nothing() {
    for (config, kind) in FILTERS {
        let mut rig = AwsRig::start(config).await;
        let web = service(1, &[kind]);
        for (ranges, admitted, word) in [
            (&["192.0.2.0/24", "office"][..], [true, false], "office"),
            (&["192.0.2.0/24", "198.51.100.7/24"], [true, true], ""),
            (&["office"], [false, false], "office"),
            (&["2001:db8::/32"], [false, false], "IPv6"),
        ] {
            rig.serve(&web).await;
            rig.serve(&limited(&web, ranges)).await;
            assert_eq!(rig.admitted(&web), admitted, "{ranges:?}");
            let said = rig.said(&web, EventReason::InvalidSourceRanges);
            assert!(
                said.contains(word) && said.is_empty() == word.is_empty(),
                "{said}"
            );
        }
    }
}

#[tokio::test]
async fn a_refused_service_is_never_opened_wider() {
    for (config, kind) in FILTERS {
        let mut rig = AwsRig::start(config).await;
        rig.serve(&narrowed(service(1, &[kind]))).await;
        let web = refused(service(1, &[kind]));
        for ranges in [
            &[][..],
            &["0.0.0.0/0"],
            &["192.0.2.0/24", "198.51.100.0/24"],
        ] {
            rig.assert_refused(&limited(&web, ranges), "sessionAffinity")
                .await;
        }
        rig.offer(&limited(&web, &["192.0.2.0/28", "198.51.100.0/24"]))
            .await
            .unwrap();
        assert_eq!(rig.admitted(&web), [true, false]);
        assert!(!rig.admits(&web, [192, 0, 2, 99], 80));
    }
}

#[tokio::test]
async fn more_ranges_than_fit_still_narrow() {
    let many = (0..2000).map(|n| format!("100.{}.{}.0/24", n / 100, n % 100 * 2));
    let many = Vec::from_iter(many);
    for (config, kind) in FILTERS {
        let mut rig = AwsRig::start(config).await;
        let web = service(1, &[kind]);
        rig.serve(&web).await;
        let huge = Service {
            source_ranges: many.clone(),
            ..web.clone()
        };
        rig.put(huge.clone());
        rig.settle().await.unwrap_err();
        assert_eq!(rig.admitted(&web), [false, false]);
        rig.offer(&huge).await.unwrap();
        assert!(rig.admits(&web, [100, 0, 0, 1], 80));
        rig.assert_refused(&huge, "limit of 1000 rules").await;
    }
}

#[tokio::test]
async fn a_group_that_another_service_has_filled_keeps_no_service_open() {
    let mut rig = AwsRig::start("").await;
    let web = service(1, &[NLB]);
    rig.serve(&web).await;
    rig.serve(&service(2, &[NLB])).await;
    rig.cloud
        .set_rule_limit(rig.state()[NODE_GROUP]["_rules"].as_array().unwrap().len());
    let error = rig.offer(&narrowed(web.clone())).await.unwrap_err();
    assert_eq!(error.code, "RulesPerSecurityGroupLimitExceeded");
    assert_eq!(rig.admitted(&web), [true, false]);
}

#[tokio::test]
async fn a_narrowing_that_fails_holds_back_only_new_ports() {
    for kind in [CLASSIC, NLB] {
        let mut rig = AwsRig::start("").await;
        rig.serve(&service(1, &[kind])).await;
        rig.reject("RevokeSecurityGroupIngress");
        let edit = narrowed(Service {
            ports: vec![port(80, 30001), port(81, 30081)],
            ..service(1, &[kind, ("cross-zone-load-balancing-enabled", "true")])
        });
        rig.writes();
        for _ in 0..4 {
            rig.offer(&edit).await.unwrap_err();
        }
        assert!(
            rig.writes()
                .contains(&"ModifyLoadBalancerAttributes".to_owned())
        );
        assert_eq!(
            rig.cloud.serving(&rig.host(&edit)).unwrap().ports,
            [80].into()
        );
    }
}

#[tokio::test]
async fn an_open_group_is_given_up_whatever_else_is_wrong() {
    for key in ["security-groups", "extra-security-groups"] {
        let bad_attribute = narrowed(service(1, &[("connection-idle-timeout", "99")]));
        for edit in [refused(narrowed(service(1, &[]))), bad_attribute] {
            let mut rig = AwsRig::start("").await;
            let open = rig.group_for("open", "0.0.0.0/0");
            rig.serve(&service(1, &[(key, &open)])).await;
            rig.reject("ModifyLoadBalancerAttributes");
            rig.put(edit.clone());
            for _ in 0..3 {
                rig.settle().await.ok();
                assert!(!format!("{:?}", rig.errors).contains("safety check"));
            }
            assert_eq!(
                rig.admitted(&edit),
                [true, false],
                "{key}: {:?}",
                rig.errors
            );
        }
    }
}

#[tokio::test]
async fn giving_up_an_open_group_counts_as_access_and_so_is_never_forgone() {
    for key in ["security-groups", "extra-security-groups"] {
        let mut rig = AwsRig::start("").await;
        let open = rig.group_for("open", "0.0.0.0/0");
        rig.serve(&service(1, &[(key, &open)])).await;
        rig.put(narrowed(service(1, &[])));
        let steps = rig.steps().await.into_iter();
        let swaps = steps.filter(|it| it.changes[0].reason == "its security groups differ");
        let parts = Vec::from_iter(swaps.map(|it| it.lane.part()));
        assert_eq!(parts, [kubemoor_model::Part::Access]);
    }
}

//! A Service from its creation, through edits, to its deletion.

use kubemoor_sim::Trouble;

use super::*;

/// Each differs from the one before in several ways.
fn history(kind: (&str, &str)) -> Vec<Service> {
    let tls = [
        kind,
        ("ssl-cert", CERTIFICATE),
        ("ssl-negotiation-policy", "Strict"),
        ("proxy-protocol", "*"),
    ];
    let tuned = [
        kind,
        ("cross-zone-load-balancing-enabled", "true"),
        ("healthcheck-protocol", "HTTP"),
        ("healthcheck-unhealthy-threshold", "4"),
        ("target-node-labels", "pool=edge"),
    ];
    vec![
        service(1, &[kind]),
        Service {
            ports: vec![port(80, 30001), port(443, 30443)],
            ..service(1, &tls)
        },
        Service {
            source_ranges: vec!["192.0.2.0/24".into()],
            ports: vec![port(443, 31443)],
            ..service(1, &tuned)
        },
        Service {
            local_traffic: true,
            health_check_node_port: Some(32000),
            ..service(1, &[kind])
        },
    ]
}

#[tokio::test]
async fn a_service_keeps_its_address_through_changes_and_leaves_nothing() {
    for kind in [("type", ""), NLB] {
        let mut rig = AwsRig::start("NLBSecurityGroupMode=Managed").await;
        let (before, history) = (rig.state(), history(kind));
        for (service, backends) in history.iter().zip([3, 3, 2, 3]) {
            let serving = rig.serve(service).await;
            assert_eq!(
                serving.ports,
                service.ports.iter().map(|it| it.port).collect()
            );
            assert_eq!(serving.backends.len(), backends);
            let groups = rig
                .state()
                .into_keys()
                .filter(|key| key.starts_with("target-group"));
            assert_eq!(
                groups.count(),
                if kind == NLB { service.ports.len() } else { 0 }
            );
            assert_eq!(
                rig.node_rules().contains("30443"),
                kind == NLB && service.ports.len() == 2
            );
            assert!(!rig.writes().contains(&"DeleteLoadBalancer".to_owned()));
            rig.restart();
            rig.serve(service).await;
            assert!(rig.writes().is_empty());
        }
        // Its spec no longer says what was built.
        rig.remove(&[Service {
            ports: Vec::new(),
            ..service(1, &[("type", "external")])
        }])
        .await;
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn a_classic_balancer_follows_its_subnets_groups_and_tags() {
    for may_read_tags in [false, true] {
        let mut rig = AwsRig::start("").await;
        rig.cloud.set_allowed("DescribeTags", may_read_tags);
        let supplied = rig.cloud.add_security_group("supplied", Some("owned"));
        let before = rig.state();
        rig.serve(&service(1, &[("subnets", "public-a,public-b")]))
            .await;
        let moved = service(
            1,
            &[
                ("subnets", "public-plain,public-c"),
                ("security-groups", &supplied),
                ("additional-resource-tags", "team=a"),
            ],
        );
        rig.serve(&moved).await;
        let state = rig.state();
        let balancer = &state[&format!("classic/{}", moved.balancer_name())];
        assert_eq!(
            balancer["Subnets"],
            serde_json::json!(["subnet-00000000000000002", "subnet-0a00000000000000c"])
        );
        assert_eq!(balancer["_tags"]["team"], "a");
        assert_eq!(state.len(), before.len() + 1);
        assert!(rig.node_rules().contains(&supplied));
        rig.restart();
        rig.remove(&[service(1, &[])]).await;
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn a_wrong_account_proves_nothing_gone() {
    let mut rig = AwsRig::start("").await;
    rig.serve(&service(1, &[])).await;
    rig.cloud.set_trouble(Trouble::WrongAccount);
    rig.intent.services = Arc::default();
    rig.put_leaving(&service(1, &[]));
    rig.settle().await.unwrap();
    let status = &rig.report(&service(1, &[])).status;
    assert!(matches!(status, ServiceStatus::Unknown(_)), "{status:?}");
}

#[tokio::test]
async fn an_invalid_service_is_told_why_and_keeps_what_it_has() {
    let mut rig = AwsRig::start("").await;
    rig.serve(&service(1, &[])).await;
    rig.writes();
    let plain = || service(1, &[]);
    let udp = ServicePort {
        protocol: Protocol::Udp,
        ..port(53, 30053)
    };
    for (invalid, word) in [
        (service(1, &[NLB]), "type cannot change"),
        (service(1, &[("subnets", "nowhere")]), "nowhere"),
        (service(1, &[("proxy-protocol", "yes")]), "proxy-protocol"),
        (
            service(1, &[("healthcheck-interval", "1")]),
            "healthcheck-interval",
        ),
        (
            service(1, &[("access-log-enabled", "yes")]),
            "access-log-enabled",
        ),
        (
            Service {
                ports: vec![port(80, 30001), udp],
                ..plain()
            },
            "mixed",
        ),
        (
            Service {
                client_ip_affinity: true,
                ..plain()
            },
            "sessionAffinity",
        ),
    ] {
        let outcome = rig.offer(&invalid).await;
        assert!(
            matches!(&outcome, Ok(ServiceStatus::Refused(why)) if why.message.contains(word)),
            "{outcome:?}"
        );
    }
    assert!(rig.writes().is_empty());
}

#[tokio::test]
async fn a_leaked_balancer_of_the_other_kind_is_named_and_goes_with_the_service() {
    for (config, leaked, kind) in [
        ("", CLASSIC, NLB),
        (MANAGED, CLASSIC, NLB),
        (MANAGED, NLB, CLASSIC),
    ] {
        let mut rig = AwsRig::start(config).await;
        let (empty, web) = (rig.state(), service(1, &[kind]));
        rig.serve(&service(1, &[leaked])).await;
        let mut twin = rig.state();
        let rules = twin.remove(NODE_GROUP).unwrap()["_rules"].clone();
        rig.cloud.set_balancer_resources(empty.clone());
        rig.intent.services = Arc::default();
        rig.restart();
        rig.serve(&web).await;
        let status = rig.report(&web).status.clone();
        twin.extend(rig.state());
        rig.cloud.set_balancer_resources(twin);
        (rules.as_array().unwrap().iter()).for_each(|rule| rig.add_rule(NODES, rule.clone()));

        rig.restart();
        rig.writes();
        assert_eq!(rig.offer(&web).await.unwrap(), status);
        assert_eq!(rig.writes(), [""; 0]);
        assert!(
            rig.said(&web, EventReason::ImmutableSetting)
                .contains("also has")
        );
        // The published one counts, so the kind still can't change.
        rig.assert_refused(&service(1, &[leaked]), "type cannot change")
            .await;
        rig.remove(&[web]).await;
        assert_eq!(rig.state(), empty);
    }
}

#[tokio::test]
async fn another_controllers_service_is_released_without_any_right() {
    let mut rig = AwsRig::start("").await;
    rig.serve(&service(2, &[NLB])).await;
    rig.cloud.set_trouble(Trouble::Denied);
    let [theirs, once_ours] = [1, 2].map(|n| service(n, &[("type", "external")]));
    rig.put_leaving(&theirs);
    rig.put_leaving(&once_ours);
    assert_eq!(rig.settle().await.unwrap_err().class, ErrorClass::Denied);
    assert!(matches!(
        rig.report(&theirs).status,
        ServiceStatus::LeftToOthers(_)
    ));
    assert!(rig.intent.services.contains_key(&once_ours.subject()));
}

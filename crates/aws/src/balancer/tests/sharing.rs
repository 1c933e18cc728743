//! What Services share with each other, with the user and with other clusters.

use kubemoor_sim::Effect;

use super::*;

#[tokio::test]
async fn short_pages_are_followed_and_another_cluster_keeps_all_it_has() {
    let mut rig = AwsRig::start("").await;
    for choice in 0..160 {
        let edit = rig.cloud.meddle(choice);
        assert!(!edit.contains("refused"), "{edit}");
    }
    let theirs = rig.cloud.belongings();
    for kind in ["i-", "route/", "classic/", "target-group/", NODE_GROUP] {
        assert!(theirs.keys().any(|name| name.starts_with(kind)), "{kind}");
    }
    assert_eq!(rig.cloud.held_for_services(), [""; 0]);

    let services = [1, 2, 3, 4].map(|n| Service {
        source_ranges: vec!["192.0.2.0/24".into()],
        ports: vec![port(80, 30000 + n), port(443, 31000 + n)],
        ..service(n, &[[("type", ""), NLB][n as usize % 2]])
    });
    services.iter().for_each(|it| rig.put(it.clone()));
    let built = rig.serve_all().await;
    for host in &built {
        let admits = |source: [u8; 4], port| rig.cloud.admits(source.into(), host, port);
        assert!(admits([192, 0, 2, 7], 80) && admits([192, 0, 2, 7], 443));
        assert!(!admits([192, 0, 3, 7], 80) && !admits([192, 0, 2, 7], 81));
    }
    let held = rig.cloud.held_for_services();
    for kind in ["classic/", "network/", "target-group/", NODE_GROUP] {
        assert!(held.iter().any(|name| name.starts_with(kind)), "{kind}");
    }

    rig.cloud.server().inject(Fault::new(Effect::Partial));
    rig.restart();
    rig.writes();
    assert_eq!(rig.serve_all().await, built);
    let calls = rig.cloud.server().log().calls();
    let pages = calls
        .iter()
        .filter(|it| it.operation == "DescribeListeners");
    assert_eq!(pages.count(), 4);
    assert_eq!(rig.writes(), [""; 0]);
    rig.remove(&services).await;
    assert_eq!(rig.cloud.held_for_services(), [""; 0]);
    assert_eq!(rig.cloud.belongings(), theirs);
}

#[tokio::test]
async fn a_users_rule_for_a_group_outlives_the_annotations_that_attached_it() {
    for is_deleted in [false, true] {
        let mut rig = AwsRig::start("").await;
        let [old, new, extra] =
            ["old", "new", "extra"].map(|name| rig.cloud.add_security_group(name, None));
        let both = [
            ("security-groups", &*old),
            ("extra-security-groups", &extra),
        ];
        rig.serve(&service(1, &both)).await;

        rig.add_rule(NODES, all_from(&extra));

        let replaced = service(1, &[("security-groups", &new)]);
        if is_deleted {
            rig.remove(&[replaced]).await;
        } else {
            rig.serve(&replaced).await;
        }
        assert!(rig.node_rules().contains(&extra), "{}", rig.node_rules());
        assert!(!rig.node_rules().contains(&old));
        assert_eq!(rig.node_rules().contains(&new), !is_deleted);
    }
}

#[tokio::test]
async fn shared_rules_stay_until_their_last_user_goes() {
    for kind in [("type", ""), NLB] {
        let mut rig = AwsRig::start("").await;
        let common = rig.cloud.add_security_group("common", Some("owned"));
        rig.config =
            format!("ElbSecurityGroup={common}\nClusterServiceLoadBalancerHealthProbeMode=Shared");
        rig.restart();
        let (before, services) = (rig.state(), [1, 2, 3].map(|n| service(n, &[kind])));
        for service in &services {
            rig.serve(service).await;
        }
        rig.remove(&services[..1]).await;
        let rules = rig.node_rules();
        let kept = if kind == NLB {
            vec!["10256", "nlb/mtu"]
        } else {
            vec![common.as_str()]
        };
        assert!(kept.iter().all(|part| rules.contains(part)), "{rules}");
        rig.writes();
        rig.restart();
        rig.serve_all().await;
        assert!(rig.writes().is_empty());
        rig.remove(&services[1..]).await;
        assert_eq!(rig.state(), before);
    }
}

/// The `n`th write of each change is its last. A new process then finds the Service deleted, with
/// a spec that says nothing of either state.
#[tokio::test]
async fn a_shared_rule_does_not_outlive_an_interrupted_change() {
    let mut rig = AwsRig::start("").await;
    let [a, b] = ["a", "b"].map(|name| rig.cloud.add_security_group(name, Some("shared")));
    let with = |group| service(1, &[("security-groups", group)]);
    for (from, to) in [
        (with(&a), with(&b)),
        (with(&a), service(1, &[])),
        (service(1, &[]), with(&b)),
    ] {
        for n in 0.. {
            rig.serve(&from).await;
            let failure = Fault::status(400).on_kind(CallKind::Write).after(n);
            rig.cloud.server().inject(failure);
            let survived = rig.offer(&to).await.is_ok();
            rig.cloud.server().clear_faults();
            let rules = rig.state()[NODE_GROUP]["_rules"].clone();
            assert!(!survived || n >= 3 && rules[1].is_null(), "{n}: {rules}");
            rig.restart();
            rig.remove(&[service(1, &[])]).await;
            assert_eq!(rig.cloud.held_for_services(), [""; 0], "after write {n}");
            if survived {
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_rule_that_was_kept_for_another_service_goes_when_that_one_wants_it_no_more() {
    let mut rig = AwsRig::start("").await;
    let group = rig.cloud.add_security_group("common", Some("shared"));
    let classic = [("security-groups", group.as_str())];
    let network = [NLB, ("healthcheck-port", "8080")];
    for (shared, word) in [(&classic[..], group.as_str()), (&network[..], "8080")] {
        rig.serve(&service(1, shared)).await;
        // The second Service wants the rule, but gets nothing of its own built.
        rig.reject("CreateLoadBalancer");
        rig.reject("CreateTargetGroup");
        rig.put(service(2, shared));
        rig.put_leaving(&service(1, shared));
        rig.settle().await.unwrap_err();
        assert_eq!(
            rig.report(&service(1, shared)).status,
            ServiceStatus::Removed
        );
        rig.cloud.server().clear_faults();
        assert!(rig.node_rules().contains(word));
        rig.restart();
        rig.remove(&[service(2, &[])]).await;
        assert_eq!(rig.cloud.held_for_services(), [""; 0]);
    }
}

#[tokio::test]
async fn an_inherited_health_rule_goes_even_if_a_restart_hides_who_used_it() {
    let mut rig = AwsRig::start("").await;
    let probing = |n, port| service(n, &[NLB, ("healthcheck-port", port)]);
    rig.serve(&probing(1, "8080")).await;
    rig.serve(&probing(2, "8080")).await;
    rig.remove(&[probing(1, "8080")]).await;
    let failure = Fault::status(400).on_operation("RevokeSecurityGroupIngress");
    rig.cloud.server().inject(failure);
    rig.offer(&probing(2, "9090")).await.unwrap_err();
    rig.cloud.server().clear_faults();
    rig.restart();
    rig.serve(&probing(2, "9090")).await;
    assert!(!rig.node_rules().contains("8080"));
}

#[tokio::test]
async fn naming_the_workers_group_revokes_no_rule_of_the_control_plane() {
    let mut rig = AwsRig::start("").await;
    let control_plane = rig.cloud.add_security_group("control-plane", Some("owned"));
    rig.add_rule(&control_plane, all_from(NODES));
    rig.add_rule(NODES, all_from(&control_plane));
    let before = rig.state();
    for group in [NODES, &control_plane] {
        let web = service(1, &[("security-groups", group)]);
        rig.serve(&web).await;
        let key = format!("group/{control_plane}");
        assert_eq!(rig.state()[&key], before[&key]);
        rig.remove(&[web]).await;
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn our_rule_goes_after_a_reordering_and_from_a_group_without_a_tag() {
    for kind in [CLASSIC, NLB] {
        let mut rig = AwsRig::start(MANAGED).await;
        rig.edit(NODE_GROUP, |it| it["_tags"] = json!({}));
        let [a, b] = ["a", "b"].map(|name| rig.group_for(name, "0.0.0.0/0"));
        let before = rig.state();
        for order in [format!("{a},{b}"), format!("{b},{a}"), b.clone()] {
            let web = service(1, &[kind, ("security-groups", &order)]);
            rig.serve(&web).await;
            assert!(rig.admits(&web, INSIDER, 80));
            assert_eq!(
                rig.node_rules().matches("sg-").count(),
                usize::from(kind == CLASSIC)
            );
        }
        rig.restart();
        rig.remove(&[service(1, &[])]).await;
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn a_shared_rule_goes_with_its_last_user_though_no_node_is_left() {
    let mut rig = AwsRig::start("").await;
    let group = rig.cloud.add_security_group("supplied", None);
    let before = rig.state();
    let [first, last] = [1, 2].map(|n| service(n, &[("security-groups", &group)]));
    rig.serve(&first).await;
    rig.serve(&last).await;
    rig.remove(&[first]).await;
    assert!(rig.node_rules().contains(&group));
    // The machines stay in the Nodes' group, which so may be another cluster's.
    rig.edit_nodes(Vec::clear);
    rig.restart();
    rig.remove(&[last]).await;
    assert_eq!(rig.state(), before);
}

#[tokio::test]
async fn a_rule_that_the_first_release_marked_goes_with_its_last_user() {
    let mut rig = AwsRig::start("").await;
    let group = rig.cloud.add_security_group("supplied", None);
    let before = rig.state();
    rig.add_rule(NODES, all_from(&group));
    rig.add_rule(
        NODES,
        json!(["icmp", "3", "4", group, "kubemoor.io/rule/elb/changing"]),
    );
    let (rules, web) = (rig.node_rules(), service(1, &[("security-groups", &group)]));
    rig.serve(&web).await;
    assert_eq!(rig.node_rules(), rules);
    rig.remove(&[web]).await;
    assert_eq!(rig.state(), before);
}

#[tokio::test]
async fn an_unused_target_group_with_the_old_name_is_known_by_its_port_and_targets() {
    let mut rig = AwsRig::start("").await;
    let (before, web) = (rig.state(), service(1, &[NLB]));
    rig.serve(&web).await;
    let mut state = rig.state();
    let (_, group) = state
        .iter()
        .find(|(key, _)| key.starts_with("target-group/"))
        .unwrap();
    let old = group
        .to_string()
        .replace(group["TargetGroupName"].as_str().unwrap(), "k8s-tg-old");
    state.insert(
        "target-group/k8s-tg-old".into(),
        serde_json::from_str(&old).unwrap(),
    );
    rig.cloud.set_balancer_resources(state);
    rig.restart();
    rig.remove(&[web]).await;
    assert_eq!(rig.state(), before);
}

#[tokio::test]
async fn a_path_mtu_rule_goes_from_a_group_that_the_nodes_have_left() {
    for leave_together in [false, true] {
        let mut rig = AwsRig::start("").await;
        let services = [1, 2].map(|n| narrowed(service(n, &[NLB])));
        rig.serve(&services[0]).await;
        if leave_together {
            rig.serve(&services[1]).await;
        }
        // The machines stay in the old group, so no Service may sweep it of what isn't its own.
        rig.replace_nodes();
        if !leave_together {
            // This one never has a rule there, so none may be kept for it.
            rig.put(services[1].clone());
        }
        rig.serve_all().await;
        assert_eq!(rig.node_rules().contains("nlb/mtu"), leave_together);
        rig.remove(&services).await;
        assert_eq!(rig.cloud.held_for_services(), [""; 0]);
    }
}

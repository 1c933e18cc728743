//! What a Service can do to what is another's by naming it.

use super::*;

#[tokio::test]
async fn another_services_group_is_not_attached_and_goes_with_its_owner() {
    for kind in [CLASSIC, NLB] {
        let mut rig = AwsRig::start(MANAGED).await;
        let (before, owner) = (rig.state(), service(1, &[kind]));
        rig.serve(&owner).await;
        let group = rig.own_group(&owner);
        for (n, annotations) in [
            (2, [CLASSIC, ("security-groups", &group)]),
            (3, [CLASSIC, ("extra-security-groups", &group)]),
            (4, [NLB, ("security-groups", &group)]),
        ] {
            rig.assert_refused(&service(n, &annotations), "belongs to another Service")
                .await;
        }
        rig.remove(&[owner]).await;
        assert_eq!(rig.state().len(), before.len());
        rig.remove(&[2, 3, 4].map(|n| service(n, &[]))).await;
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn a_group_must_be_a_group_of_this_vpc_and_no_other_clusters() {
    let mut rig = AwsRig::start("").await;
    let theirs = rig.cloud.add_security_group("theirs", None);
    rig.edit(&format!("group/{theirs}"), |it| {
        it["_tags"] = json!({"kubernetes.io/cluster/blog": "owned"})
    });
    rig.serve(&service(1, &[])).await;
    for (group, word) in [
        ("0.0.0.0/0", "is no security group"),
        ("sg-0123", "is no security group"),
        (&theirs, "the cluster blog"),
    ] {
        rig.assert_refused(&service(1, &[("security-groups", group)]), word)
            .await;
    }
}

#[tokio::test]
async fn the_nodes_are_not_opened_to_the_machines_of_a_supplied_group() {
    let mut rig = AwsRig::start("").await;
    let (front, lab) = (
        rig.group_for("front", "0.0.0.0/0"),
        rig.group_for("lab", "0.0.0.0/0"),
    );
    let machine = rig.cloud.add_machines(1).remove(0).node_name;
    (rig.cloud)
        .edit_instance(&machine, |it| it.groups = vec![lab.clone()])
        .unwrap();
    let web = service(1, &[("security-groups", &lab)]);
    rig.assert_refused(&web, "has instances").await;
    rig.assert_refused(
        &service(1, &[("security-groups", &format!("{front},{lab}"))]),
        "has instances",
    )
    .await;
    // Beside the balancer's own group, it gets no rule on the Nodes.
    rig.serve(&service(1, &[("extra-security-groups", &lab)]))
        .await;
    rig.assert_refused(&web, "has instances").await;
    assert!(!rig.node_rules().contains(&lab));

    rig.add_rule(NODES, all_from(&lab));
    rig.serve(&web).await;
}

#[tokio::test]
async fn a_health_check_opens_no_port_of_the_system_or_of_another_namespace() {
    let mut rig = AwsRig::start("").await;
    rig.serve(&Service {
        namespace: "pay".into(),
        ..service(1, &[])
    })
    .await;
    let probing = |port| service(2, &[NLB, ("healthcheck-port", port)]);
    for port in ["22", "2379", "10250", "30001"] {
        rig.assert_refused(&probing(port), "only an operator").await;
    }
    rig.serve(&probing("10254")).await;
    rig.assert_refused(&probing("6443"), "only an operator")
        .await;

    rig.add_rule(NODES, json!(["tcp", "6443", "6443", "10.0.0.0/8", null]));
    rig.serve(&probing("6443")).await;
    rig.edit(NODE_GROUP, |it| {
        it["_rules"]
            .as_array_mut()
            .unwrap()
            .retain(|rule| rule[3] != "10.0.0.0/8")
    });
    rig.serve(&probing("6443")).await;
    assert!(
        rig.said(&probing("6443"), EventReason::DoubtfulAnnotation)
            .contains("stays open")
    );
}

#[tokio::test]
async fn tags_cannot_say_whose_a_resource_is() {
    for kind in [CLASSIC, NLB] {
        let mut rig = AwsRig::start(MANAGED).await;
        let tags = "team=a,kubernetes.io/cluster/blog=owned,KubernetesCluster=blog,elbv2.k8s.aws/cluster=blog,karpenter.sh/discovery=blog";
        let (before, web) = (
            rig.state(),
            service(1, &[kind, ("additional-resource-tags", tags)]),
        );
        rig.serve(&web).await;
        let state = format!("{:?}", rig.state());
        assert!(state.contains("team") && !state.contains("blog"), "{state}");
        assert!(
            rig.said(&web, EventReason::IgnoredAnnotation)
                .contains("whose a resource is")
        );
        rig.remove(&[web]).await;
        assert_eq!(rig.state(), before);
    }
}

#[tokio::test]
async fn an_address_is_kept_for_the_older_service_that_names_it() {
    let mut rig = AwsRig::start("").await;
    let naming = |n: u16, subnet| Service {
        created: Some(jiff::Timestamp::from_second(n.into()).unwrap()),
        ..service(
            n,
            &[NLB, ("subnets", subnet), ("eip-allocations", "eipalloc-01")],
        )
    };
    rig.assert_refused(&naming(1, "misspelt"), "misspelt").await;
    rig.assert_refused(&naming(2, "public-a"), "an older Service")
        .await;
}

#[tokio::test]
async fn more_ports_than_aws_takes_are_refused_before_any_write() {
    let mut rig = AwsRig::start("").await;
    let ports = (1..=51).map(|n| port(n, 31000 + n)).collect();
    rig.assert_refused(
        &Service {
            ports,
            ..service(1, &[NLB])
        },
        "at most 50",
    )
    .await;
}

#[tokio::test]
async fn a_stuck_service_does_not_lead_its_clients_to_the_next_holder_of_its_node_port() {
    for (kind, is_refused) in [(CLASSIC, true), (CLASSIC, false), (NLB, true), (NLB, false)] {
        let mut rig = AwsRig::start("").await;
        let missing = format!("{CERTIFICATE}-missing");
        rig.serve(&service(1, &[kind])).await;
        rig.put(Service {
            ports: vec![port(80, 31001)],
            client_ip_affinity: is_refused,
            ..service(1, &[kind, ("ssl-cert", &missing)])
        });
        rig.settle().await.ok();
        // The next holder may be of the type NodePort, which no planner sees.
        rig.settle().await.ok();
        assert!(!rig.admits(&service(1, &[]), OUTSIDER, 80));
        let heir = narrowed(Service {
            ports: vec![port(80, 30001)],
            ..service(2, &[NLB])
        });
        rig.put(heir.clone());
        for _ in 0..3 {
            rig.settle().await.ok();
            assert!(
                !format!("{:?}", rig.errors).contains("safety check"),
                "{:?}",
                rig.errors
            );
        }
        assert!(!rig.admits(&service(1, &[]), OUTSIDER, 80));
        assert!(rig.admits(&heir, INSIDER, 80) && !rig.admits(&heir, OUTSIDER, 80));
    }
}

#[tokio::test]
async fn another_clusters_subnet_is_not_used() {
    let mut rig = AwsRig::start("").await;
    for (n, kind) in [(1, CLASSIC), (2, NLB)] {
        rig.assert_refused(
            &service(n, &[kind, ("subnets", "public-other")]),
            "the cluster blog",
        )
        .await;
    }
}

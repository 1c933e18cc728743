//! How many calls each kind of work makes, and that reading less hides nothing.
//!
//! How many Services share a call depends on the machine's speed, so those counts have only a bound.

use kubemoor_model::{
    Permit, Scope, Subject,
    services::{BalancerProvider, Wanted},
};

use super::*;

type Counts = BTreeMap<String, usize>;

/// The reads and the writes since the last time that this was asked.
fn calls(rig: &AwsRig) -> (Counts, Counts) {
    let (log, mut reads, mut writes) = (rig.cloud.server().log(), Counts::new(), Counts::new());
    for call in log.calls() {
        let counts = match call.kind {
            CallKind::Write => &mut writes,
            _ => &mut reads,
        };
        *counts.entry(call.operation).or_default() += 1;
    }
    log.reset();
    (reads, writes)
}

fn counts<const N: usize>(pairs: [(&str, usize); N]) -> Counts {
    pairs.map(|(name, count)| (name.to_owned(), count)).into()
}

fn total(counts: &Counts) -> usize {
    counts.values().sum()
}

async fn serving(count: u16, annotations: &[(&str, &str)]) -> AwsRig {
    let mut rig = AwsRig::start("").await;
    rig.cloud.lift_limits();
    (1..=count).for_each(|n| rig.put(service(n, annotations)));
    rig.serve_all().await;
    rig
}

/// Reads the Services a few at a time, and holds that none has anything to write.
async fn check_in_turn(rig: &AwsRig) {
    let reconciler = &rig.balancers.reconciler;
    for scopes in reconciler.scopes_of(&rig.intent).chunks(8) {
        let reads = scopes
            .iter()
            .map(|it| reconciler.clone().read(it, &rig.intent));
        for read in futures::future::join_all(reads).await {
            assert!(
                read.unwrap()
                    .plan(&rig.intent, &BTreeSet::new())
                    .stages
                    .is_empty()
            );
        }
    }
}

async fn join(rig: &mut AwsRig) {
    rig.machines.extend(rig.cloud.add_machines(1));
    let all = nodes(&rig.machines);
    rig.edit_nodes(|nodes| *nodes = all.to_vec());
    rig.follow_nodes().await.unwrap();
}

fn backends(rig: &AwsRig, service: &Service) -> usize {
    rig.cloud
        .serving(&rig.host(service))
        .unwrap()
        .backends
        .len()
}

#[tokio::test]
async fn a_hundred_classic_balancers_are_built_and_checked_with_few_reads() {
    let mut rig = serving(100, &[]).await;
    let (reads, writes) = calls(&rig);
    assert_eq!(total(&writes), 600);
    assert!(!reads.contains_key("DescribeLoadBalancerAttributes"));
    // That is a fifth of what upstream reads.
    assert!(total(&reads) <= 200, "{reads:?}");

    for is_restart in [false, true] {
        if is_restart {
            rig.restart();
        }
        check_in_turn(&rig).await;
        let (mut reads, _) = calls(&rig);
        assert_eq!(reads.remove("DescribeLoadBalancerAttributes"), Some(100));
        assert!(total(&reads) <= 30, "{reads:?}");
    }
}

#[tokio::test]
async fn a_network_balancer_costs_only_the_reads_that_have_no_listing() {
    let mut rig = serving(40, &[NLB]).await;
    let (mut reads, _) = calls(&rig);
    assert_eq!(reads.remove("DescribeListeners"), Some(40));
    // A new target group is read once more, as a cluster with our ID may have one of that name.
    assert_eq!(reads.remove("DescribeTargetHealth"), Some(80));
    assert!(!reads.contains_key("DescribeLoadBalancerAttributes"));
    assert!(total(&reads) <= 80, "{reads:?}");

    rig.restart();
    check_in_turn(&rig).await;
    let expected = counts([
        ("DescribeAvailabilityZones", 1),
        ("DescribeInstances", 1),
        ("DescribeListeners", 40),
        ("DescribeLoadBalancerAttributes", 40),
        ("DescribeLoadBalancers", 2),
        ("DescribeRouteTables", 1),
        ("DescribeSecurityGroups", 1),
        ("DescribeSubnets", 1),
        ("DescribeTargetGroups", 1),
        ("DescribeTargetHealth", 40),
    ]);
    assert_eq!(calls(&rig).0, expected);
}

#[tokio::test]
async fn the_tags_of_classic_balancers_are_read_together() {
    let mut rig = serving(40, &[("additional-resource-tags", "team=shop")]).await;
    rig.cloud.set_allowed("DescribeTags", true);
    rig.assert_at_rest().await;
    rig.serve_all().await;
    assert!((2..=20).contains(&calls(&rig).0["DescribeTags"]));
}

#[tokio::test]
async fn a_node_that_joins_or_leaves_costs_only_calls_for_backends() {
    for (kind, read, [register, deregister], each_time) in [
        (
            CLASSIC,
            "DescribeLoadBalancers",
            [
                "RegisterInstancesWithLoadBalancer",
                "DeregisterInstancesFromLoadBalancer",
            ],
            2..=20,
        ),
        (
            NLB,
            "DescribeTargetHealth",
            ["RegisterTargets", "DeregisterTargets"],
            40..=40,
        ),
    ] {
        let mut rig = serving(40, &[kind]).await;
        let shared = [
            "DescribeInstances",
            "DescribeAvailabilityZones",
            "DescribeSecurityGroups",
            "DescribeSubnets",
            "DescribeRouteTables",
        ];
        // A removal rests on a fresh read, so the members are read before it as well as after.
        for (write, times, members) in [(register, 1, 4), (deregister, 2, 3)] {
            calls(&rig);
            if write == register {
                join(&mut rig).await;
            } else {
                rig.edit_nodes(|nodes| nodes.truncate(3));
                rig.follow_nodes().await.unwrap();
            }
            let (mut reads, writes) = calls(&rig);
            assert_eq!(writes, counts([(write, 40)]));
            let of_shared = shared.iter().filter_map(|it| reads.get(*it));
            assert!(of_shared.sum::<usize>() <= 20, "{write}: {reads:?}");
            let bounds = times * each_time.start()..=times * each_time.end();
            assert!(bounds.contains(&reads[read]), "{write}: {reads:?}");
            reads.retain(|name, _| name != read && !shared.contains(&name.as_str()));
            assert_eq!(reads, Counts::new(), "{write}");
            assert_eq!(backends(&rig, &service(40, &[])), members);
        }
    }
}

#[tokio::test]
async fn a_node_that_joins_gets_the_rule_that_someone_has_revoked() {
    for kind in [CLASSIC, NLB] {
        let mut rig = serving(1, &[kind]).await;
        let before = rig.node_rules();
        rig.edit(NODE_GROUP, |it| it["_rules"] = json!([]));
        calls(&rig);
        join(&mut rig).await;
        assert_eq!(rig.node_rules(), before);
        assert!(rig.admits(&service(1, &[]), OUTSIDER, 80));
    }
}

#[tokio::test]
async fn an_edit_reads_as_much_among_many_services_as_among_few() {
    for kind in [CLASSIC, NLB] {
        let mut made = Vec::new();
        for count in [2, 30] {
            let mut rig = serving(count, &[kind]).await;
            let web = with_ports(service(1, &[kind]), &[port(8080, 30001)]);
            rig.put(web.clone());
            calls(&rig);
            let (reconciler, permit) = (&rig.balancers.reconciler, Permit::unlimited());
            let scope = Scope::Service(web.subject());
            loop {
                let read = reconciler.clone().read(&scope, &rig.intent).await.unwrap();
                let stages = read.plan(&rig.intent, &BTreeSet::new()).stages;
                let Some(due) = stages.first() else { break };
                for step in due {
                    step.apply(&permit).await.unwrap();
                }
            }
            let (reads, writes) = calls(&rig);
            assert!(rig.admits(&web, OUTSIDER, 8080) && !rig.admits(&web, OUTSIDER, 80));
            // A listing would ask for both kinds of balancer, and for the target groups.
            let rounds = reads["DescribeSecurityGroups"];
            assert_eq!(reads["DescribeLoadBalancers"], rounds, "{reads:?}");
            assert_eq!(reads.contains_key("DescribeTargetGroups"), kind == NLB);
            assert_eq!(reads["DescribeLoadBalancerAttributes"], 1);
            made.push((rounds, writes));
        }
        assert_eq!(made[0], made[1]);
    }
}

#[tokio::test]
async fn a_balancer_that_has_gone_behind_an_edit_is_built_again() {
    for kind in [CLASSIC, NLB] {
        let mut rig = serving(1, &[kind]).await;
        let mut state = rig.state();
        state.retain(|key, _| !key.starts_with("classic/") && !key.starts_with("network/"));
        rig.cloud.set_balancer_resources(state);
        let web = narrowed(service(1, &[kind]));
        rig.put(web.clone());
        rig.serve_all().await;
        assert!(rig.admits(&web, INSIDER, 80) && !rig.admits(&web, OUTSIDER, 80));
    }
}

#[tokio::test]
async fn a_narrowing_sees_a_group_that_someone_has_attached_since_the_last_read() {
    let mut rig = serving(1, &[]).await;
    let (web, open) = (
        narrowed(service(1, &[])),
        rig.group_for("open", "0.0.0.0/0"),
    );
    rig.edit(&format!("classic/{}", web.balancer_name()), |it| {
        it["SecurityGroups"]
            .as_array_mut()
            .unwrap()
            .push(open.into());
    });
    rig.put(web.clone());
    rig.run(0).await;
    assert!(
        rig.report(&web)
            .resources
            .iter()
            .any(|it| it.contains("group open"))
    );
    rig.serve_all().await;
    assert!(!rig.admits(&web, OUTSIDER, 80));
}

#[tokio::test]
async fn an_older_listing_is_no_ground_for_a_write() {
    let mut rig = serving(2, &[]).await;
    let (whole, intent) = (rig.state(), rig.intent.clone());
    rig.edit(NODE_GROUP, |it| it["_rules"] = json!([]));
    rig.restart();
    let reconciler = &rig.balancers.reconciler;
    let scopes = reconciler.scopes_of(&intent);
    for (scope, has_steps) in scopes.iter().zip([true, false]) {
        let read = reconciler.clone().read(scope, &intent).await.unwrap();
        let stages = read.plan(&intent, &BTreeSet::new()).stages;
        assert_eq!(!stages.is_empty(), has_steps);
        rig.cloud.set_balancer_resources(whole.clone());
    }
}

#[tokio::test]
async fn one_service_that_is_read_alone_lists_no_other_balancers() {
    for kind in [CLASSIC, NLB] {
        let rig = serving(21, &[kind]).await;
        let (provider, web) = (balancers(&rig.cloud, ""), service(1, &[kind]));
        let parse = |(subject, it): (&Subject, &Wanted)| {
            let wanted = Wanted {
                parsed: Arc::new(provider.parse(&it.service)),
                service: it.service.clone(),
                leaving: false,
                revision: 0,
            };
            (subject.clone(), wanted)
        };
        let intent = ServiceIntent {
            cluster_name: rig.intent.cluster_name.clone(),
            cluster_id: String::new(),
            services: Arc::new(rig.intent.services.iter().map(parse).collect()),
            nodes: rig.intent.nodes.clone(),
            nodes_revision: 0,
        };
        let wanted = &intent.services[&web.subject()];
        let seen = provider.observe(&intent, wanted).await.unwrap();
        assert_eq!(seen.vpc.balancers().count(), 1);
        let plan = provider.plan(&intent, wanted, &seen, &BTreeSet::new());
        assert!(plan.stages.is_empty());
        let (alone, listed) = (&plan.reports[&web.subject()], rig.report(&web));
        assert_eq!(
            (&alone.status, &alone.resources),
            (&listed.status, &listed.resources)
        );
    }
}

#[tokio::test]
async fn waiting_for_an_instance_costs_few_of_elbs_reads() {
    let (mut rig, web) = (AwsRig::start("").await, service(1, &[NLB]));
    rig.cloud.stop_machine(&rig.machines[0].node_name).unwrap();
    rig.serve(&web).await;
    rig.writes();
    for (seconds, reads) in [(1, 0), (2, 0), (4, 0), (30, 1)] {
        pass(seconds).await;
        rig.serve_all().await;
        let log = rig.cloud.server().log();
        assert_eq!(log.count_of("DescribeTargetHealth"), reads);
    }
}

#[tokio::test]
async fn waiting_for_ec2_to_list_a_rule_reads_only_security_groups() {
    for kind in [CLASSIC, NLB] {
        let (mut rig, web) = (AwsRig::start("").await, service(1, &[kind]));
        rig.cloud.set_listing_lag(Duration::from_secs(9));
        rig.put(web.clone());
        rig.serve_all().await;
        assert!(rig.report(&web).awaits_cloud);
        calls(&rig);
        check_in_turn(&rig).await;
        assert_eq!(calls(&rig).0, counts([("DescribeSecurityGroups", 1)]));
    }
}

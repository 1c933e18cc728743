//! How many calls the work takes.

use std::pin::pin;

use futures::{future::join_all, poll};
use kubemoor_model::Permit;

use super::*;

#[tokio::test]
async fn a_hundred_services_share_their_writes_and_reads() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    (0..100).for_each(|number| azure.want(&format!("web-{number}"), "TCP/80"));
    azure.settle().await;
    azure.assert_all_served();
    // The IPs, the balancer, the security group, two models and four machines.
    assert_eq!(azure.count(CallKind::Write), 108);

    azure.restart();
    azure.settle().await;
    assert_eq!(azure.count(CallKind::Write), 0);
    // The first pass also looks for private link services.
    assert!(azure.count(CallKind::Read) <= 11);
    azure.cloud.server().log().reset();
    azure.settle().await;
    assert!(azure.count(CallKind::Read) <= 10);

    azure.want("late", "TCP/80");
    let plan = azure.plan().await;
    assert_eq!(Vec::from_iter(plan.stages.iter().map(Vec::len)), [1, 2]);
}

impl AzureRig {
    /// Follows a change of the Nodes, and gives the type of resource in each read and in each write.
    async fn calls_after(&mut self, edit: impl FnOnce(&mut Vec<BackendNode>)) -> [Vec<String>; 2] {
        self.cloud.server().log().reset();
        self.edit_nodes(edit);
        self.follow_nodes().await.unwrap();
        let calls = self.cloud.server().log().calls();
        [CallKind::Read, CallKind::Write].map(|kind| {
            let paths = calls.iter().filter(|it| it.kind == kind);
            let types = paths.filter_map(|it| it.request.path.split('/').nth(7));
            Vec::from_iter(types.map(str::to_owned))
        })
    }
}

#[tokio::test]
async fn a_node_that_joins_or_leaves_costs_calls_only_for_backends() {
    for (corpus, written) in [
        (&BY_INTERFACE, "virtualMachineScaleSets"),
        (&BY_ADDRESS, "loadBalancers"),
    ] {
        let mut costs = Vec::new();
        for services in [1, 60] {
            let mut azure = AzureRig::start(corpus).await;
            let late = azure.intent.nodes[0].clone();
            azure.edit_nodes(|nodes| drop(nodes.remove(0)));
            (0..services).for_each(|number| azure.want(&format!("web-{number}"), "TCP/80"));
            azure.settle().await;

            let joining = azure.calls_after(|nodes| nodes.insert(0, late)).await;
            assert_eq!(azure.backends("web-0").len(), 4);
            let leaving = azure.calls_after(|nodes| drop(nodes.remove(0))).await;
            assert_eq!(azure.backends("web-0").len(), 3);
            for [reads, writes] in [&joining, &leaving] {
                let is_for_backends =
                    |it: &String| it == "loadBalancers" || it.starts_with("virtualMachine");
                assert!(
                    reads.iter().all(is_for_backends) && reads.len() <= 8,
                    "{reads:?}"
                );
                assert!(
                    !writes.is_empty() && writes.iter().all(|it| it == written),
                    "{writes:?}"
                );
            }
            costs.push([joining, leaving].map(|calls| calls.map(|it| it.len())));
        }
        assert_eq!(costs[0], costs[1]);
    }
}

#[tokio::test]
async fn everything_is_read_for_a_node_that_security_rules_must_list_or_beside_an_edit() {
    let is_full =
        |[reads, _]: [Vec<String>; 2]| reads.iter().any(|it| it == "networkSecurityGroups");
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    azure.want("web", &format!("TCP/80 {TO_NODES}"));
    assert!(is_full(azure.calls_after(|nodes| drop(nodes.pop())).await));

    let address = format!("\"{}\"", azure.intent.nodes[0].internal_ips[0]);
    assert!(azure.security_rules().contains(&address));
    assert!(is_full(
        azure.calls_after(|nodes| drop(nodes.remove(0))).await
    ));
    assert!(!azure.security_rules().contains(&address));
}

#[tokio::test]
async fn public_ips_are_listed_again_unless_only_ports_or_sources_have_changed() {
    let mut azure = AzureRig::start(&BY_ADDRESS).await;
    (0..3).for_each(|number| azure.want(&format!("web-{number}"), "TCP/80"));
    azure.settle().await;
    let listings = |azure: &AzureRig| {
        let log = azure.cloud.server().log();
        let count = log.count_of("PublicIPAddresses_List");
        log.reset();
        count
    };
    azure.plan().await;
    listings(&azure);

    azure.edit("web-0", |it| it.ports[0].port = 81);
    azure.edit("web-1", |it| it.source_ranges = vec!["192.0.2.0/24".into()]);
    while let Some(due) = azure.plan().await.stages.first() {
        for step in due {
            step.apply(&Permit::unlimited()).await.unwrap();
        }
    }
    assert_eq!(azure.ports("web-0"), [81]);
    assert_eq!(listings(&azure), 0);

    let causes: [fn(&mut AzureRig); 5] = [
        |_check_for_drift| {},
        |azure| azure.want("web-0", "TCP/81 azure-dns-label-name=shop"),
        |azure| azure.edit("web-1", |it| it.load_balancer_ip = Some("192.0.2.1".into())),
        |azure| azure.delete("web-1"),
        |azure| azure.want("late", "TCP/80"),
    ];
    for cause in causes {
        cause(&mut azure);
        azure.plan().await;
        assert_eq!(listings(&azure), 1);
        azure.settle().await;
        azure.plan().await;
        listings(&azure);
    }
}

#[tokio::test]
async fn an_ip_whose_creation_is_still_to_be_sent_is_not_sought() {
    let mut azure = AzureRig::start(&BY_ADDRESS).await;
    (0..20).for_each(|number| azure.want(&format!("web-{number}"), "TCP/80"));
    let (plan, permit) = (azure.plan().await, Permit::unlimited());
    let creations = plan.stages[0].iter().map(|step| step.apply(&permit));
    let mut creations = pin!(join_all(creations));
    assert!(poll!(&mut creations).is_pending());
    azure.plan().await;
    let log = azure.cloud.server().log();
    assert_eq!(log.count_of("PublicIPAddresses_Get"), 0);

    assert!(creations.await.iter().all(Result::is_ok));
    azure.settle().await;
    azure.assert_all_served();
}

use std::sync::Arc;

use ipnet::IpNet;
use kubemoor_model::{EventReason, PodRange};
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::Instant;

use super::deference::Deference;
use super::{
    IpamSettings,
    plan::{Allocator, overlaps},
};
use crate::cluster::NodeRecord;

const DEFAULT_SIZE: PodRange = PodRange::Sized { v4: None, v6: None };

fn cidrs(list: &str) -> Vec<IpNet> {
    list.split_terminator(',')
        .map(|cidr| cidr.parse().unwrap())
        .collect()
}

fn allocator(cluster: &str, services: &str) -> Allocator {
    Allocator::new(IpamSettings {
        cluster_cidrs: cidrs(cluster),
        service_cidrs: cidrs(services),
        mask_v4: 24,
        mask_v6: 64,
        defers: false,
        asks_cloud: false,
    })
}

fn node(number: usize, pod_cidrs: Vec<IpNet>) -> Arc<NodeRecord> {
    let name: Arc<str> = format!("node-{number}").into();
    Arc::new(NodeRecord {
        uid: name.clone(),
        name,
        pod_cidrs,
        ..NodeRecord::default()
    })
}

/// What the last of `nodes` is granted, or the reason of its Event.
fn grant(
    allocator: &mut Allocator,
    nodes: &[Arc<NodeRecord>],
    range: &PodRange,
) -> Result<Vec<IpNet>, EventReason> {
    let granted = allocator.round(nodes).grant(nodes.last().unwrap(), range);
    granted
        .map(|grant| grant.cidrs)
        .map_err(|event| event.reason)
}

#[test]
fn blocks_go_round_and_skip_what_is_taken() {
    let mut allocator = allocator("10.0.0.0/22", "10.0.1.16/28");
    let mut next = |nodes: &[_]| grant(&mut allocator, nodes, &DEFAULT_SIZE);
    assert_eq!(next(&[node(0, vec![])]), Ok(cidrs("10.0.0.0/24")));
    let second = node(1, cidrs("10.0.2.0/24"));
    assert_eq!(next(&[node(1, vec![])]), Ok(second.pod_cidrs.clone()));
    let mut nodes = vec![second, node(2, vec![])];
    assert_eq!(next(&nodes), Ok(cidrs("10.0.3.0/24")));
    assert_eq!(
        next(&nodes),
        Ok(cidrs("10.0.3.0/24")),
        "a retry gets the same block"
    );
    nodes.push(node(3, vec![]));
    assert_eq!(next(&nodes), Ok(cidrs("10.0.0.0/24")));
    nodes.push(node(4, vec![]));
    assert_eq!(next(&nodes), Err(EventReason::CIDRNotAvailable));
}

#[test]
fn dual_stack_is_all_or_nothing_in_the_flags_order() {
    let mut allocator = allocator("fd00::/62,255.255.255.0/24", "");
    let mut nodes = vec![node(0, cidrs("255.255.255.0/24")), node(1, vec![])];
    assert_eq!(
        grant(&mut allocator, &nodes, &DEFAULT_SIZE),
        Err(EventReason::CIDRNotAvailable)
    );
    nodes.remove(0);
    assert_eq!(
        grant(&mut allocator, &nodes, &DEFAULT_SIZE),
        Ok(cidrs("fd00::/64,255.255.255.0/24"))
    );
}

#[test]
fn a_clouds_ranges_are_taken_whole_and_never_twice() {
    let assigned = PodRange::Assigned(cidrs("10.4.0.0/24,fd00::/112"));
    let adopt =
        |services, nodes: &[_], range| grant(&mut allocator("10.4.0.0/14", services), nodes, range);
    let new = [node(0, vec![])];
    assert_eq!(adopt("", &new, &assigned), Ok(cidrs("10.4.0.0/24")));
    assert_eq!(
        adopt("fd01::/112,10.96.0.0/12", &new, &assigned),
        Ok(cidrs("fd00::/112,10.4.0.0/24"))
    );
    let with_holder = [node(1, cidrs("10.4.0.0/24")), node(0, vec![])];
    assert_eq!(
        adopt("", &with_holder, &assigned),
        Err(EventReason::CIDRAssignmentFailed)
    );
    assert_eq!(
        adopt("", &new, &PodRange::Assigned(vec![])),
        Err(EventReason::CIDRNotAvailable)
    );
}

#[test]
fn a_node_that_grabs_the_range_starves_no_other() {
    let next = |held: &[&str], range: &PodRange| {
        let nodes = held.iter().chain(&[""]).enumerate();
        let nodes: Vec<_> = nodes
            .map(|(number, held)| node(number, cidrs(held)))
            .collect();
        grant(&mut allocator("10.0.0.0/22", ""), &nodes, range)
    };
    for grab in ["0.0.0.0/0", "10.0.0.0/22"] {
        assert_eq!(
            next(&[grab, "10.0.0.0/24"], &DEFAULT_SIZE),
            Ok(cidrs("10.0.1.0/24"))
        );
        let alias = PodRange::Assigned(cidrs("10.0.3.0/24"));
        assert_eq!(next(&[grab], &alias), Ok(cidrs("10.0.3.0/24")));
    }
    // What it grabs around an older Node's block is given out, but last.
    let mut held = vec!["10.0.0.0/24", "10.0.0.0/23", "10.0.2.0/24"];
    assert_eq!(next(&held, &DEFAULT_SIZE), Ok(cidrs("10.0.3.0/24")));
    held.push("10.0.3.0/24");
    assert_eq!(next(&held, &DEFAULT_SIZE), Ok(cidrs("10.0.1.0/24")));
    // A later Node can't have an honest, wide block shared out.
    held.swap(0, 1);
    assert_eq!(
        next(&held, &DEFAULT_SIZE),
        Err(EventReason::CIDRNotAvailable)
    );
    let whole = PodRange::Sized {
        v4: Some(22),
        v6: None,
    };
    assert_eq!(next(&[], &whole), Err(EventReason::CIDRAssignmentFailed));
}

#[test]
fn a_machines_own_range_is_not_waited_for_for_ever() {
    let mut waiting = node(1, vec![]);
    let registered = jiff::Timestamp::now() - jiff::SignedDuration::from_mins(4);
    Arc::make_mut(&mut waiting).created = Some(registered);
    let (range, nodes) = (
        cidrs("10.4.0.0/24"),
        [node(0, cidrs("10.4.0.0/24")), waiting],
    );
    let alias = PodRange::Assigned(range.clone());
    assert_eq!(
        grant(&mut allocator("10.4.0.0/14", ""), &nodes, &alias),
        Ok(range)
    );
}

#[test]
fn both_nodes_of_an_overlap_are_told() {
    let held = ["10.0.0.0/22", "10.0.1.0/24", "10.0.3.0/24", "10.0.4.0/24"];
    let nodes: Vec<_> = (0..)
        .zip(held)
        .map(|(number, held)| node(number, cidrs(held)))
        .collect();
    let told: Vec<_> = overlaps(&nodes)
        .iter()
        .map(|(node, _)| node.name.to_string())
        .collect();
    assert_eq!(told, ["node-1", "node-0", "node-2"]);
}

#[derive(Clone, Debug)]
enum Happening {
    Join,
    Leave(usize),
    /// A write is sent for a Node. It lands later, or never.
    Send(usize, u8),
    Land(usize),
    /// The new process fences off the writes that are still on their way.
    Restart,
}

fn any_happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        4 => Just(Happening::Join),
        2 => (0..99_usize).prop_map(Happening::Leave),
        8 => (0..99_usize, 22..27_u8).prop_map(|(node, length)| Happening::Send(node, length)),
        4 => (0..99_usize).prop_map(Happening::Land),
        1 => Just(Happening::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_block_is_given_twice(story in prop::collection::vec(any_happening(), 0..120)) {
        let (cluster, services) = ("10.0.0.0/21,fd00::/60", "10.0.2.0/25");
        let mut ours = allocator(cluster, services);
        let (mut nodes, mut on_the_way) = (Vec::new(), Vec::<(Arc<str>, Vec<IpNet>)>::new());
        for (number, happening) in story.into_iter().enumerate() {
            match happening {
                Happening::Join => nodes.push(node(number, vec![])),
                Happening::Leave(which) if !nodes.is_empty() => drop(nodes.remove(which % nodes.len())),
                Happening::Send(which, length) if !nodes.is_empty() => {
                    let node = &nodes[which % nodes.len()];
                    let range = PodRange::Sized { v4: Some(length), v6: None };
                    if node.pod_cidrs.is_empty() && let Ok(grant) = ours.round(&nodes).grant(node, &range) {
                        on_the_way.push((node.uid.clone(), grant.cidrs));
                    }
                }
                Happening::Land(which) if !on_the_way.is_empty() => {
                    let (uid, cidrs) = on_the_way.remove(which % on_the_way.len());
                    if let Some(node) = nodes.iter_mut().find(|n| n.uid == uid && n.pod_cidrs.is_empty()) {
                        Arc::make_mut(node).pod_cidrs = cidrs;
                    }
                }
                Happening::Restart => (ours, on_the_way) = (allocator(cluster, services), Vec::new()),
                _ => {}
            }
            let mut seen = cidrs(services);
            for cidr in nodes.iter().flat_map(|node| &node.pod_cidrs) {
                prop_assert!(cidrs(cluster).iter().any(|range| range.contains(cidr)));
                prop_assert!(!seen.iter().any(|other| other.contains(cidr) || cidr.contains(other)));
                seen.push(*cidr);
            }
        }
    }
}

#[test]
fn no_block_is_given_while_another_allocator_gives_them() {
    let (mut deference, start) = (Deference::default(), Instant::now());
    let holds = |deference: &mut Deference, nodes: &[Arc<NodeRecord>], second| {
        let now = start + std::time::Duration::from_secs(second);
        deference.observe(nodes, now);
        let lacking = nodes.iter().filter(|node| node.pod_cidrs.is_empty());
        let mut ours = Vec::from_iter(lacking.map(|node| (node, ())));
        let end = deference.hold_back(&mut ours, now);
        (ours.len(), end.map(|end| (end - start).as_secs()))
    };
    let (block, waiting) = (cidrs("10.0.0.0/24"), |number| node(number, vec![]));
    assert_eq!(holds(&mut deference, &[waiting(0)], 0), (0, Some(2)));
    // That no other allocator served the first Node says nothing of the next.
    assert_eq!(
        holds(&mut deference, &[waiting(0), waiting(1)], 2),
        (1, Some(4))
    );
    deference.note_offered(&waiting(0), &block);
    let nodes = [node(0, block.clone()), waiting(1), waiting(2)];
    assert_eq!(holds(&mut deference, &nodes, 3), (0, Some(4)));

    // Another allocator serves the second Node, and then stops.
    assert_eq!(
        holds(&mut deference, &[node(1, block), waiting(2)], 5),
        (0, Some(35))
    );
    assert_eq!(
        holds(&mut deference, &[waiting(2), waiting(3)], 35),
        (1, Some(37))
    );
}

#[test]
fn a_node_with_another_allocators_block_is_told_only_of_a_differing_alias_range() {
    for (held, assigned, is_foreign, is_told) in [
        ("10.4.0.0/24", "10.4.0.0/24,fd00::/112", false, false),
        ("10.4.0.0/24", "", true, false),
        ("10.4.0.0/24,fd01::/64", "fd00::/112", true, false),
        ("10.4.0.0/24", "10.5.0.0/24", true, true),
    ] {
        let (node, range) = (node(0, cidrs(held)), PodRange::Assigned(cidrs(assigned)));
        assert_eq!(
            super::plan::is_foreign_to(&node, &range),
            is_foreign,
            "{assigned}"
        );
        assert_eq!(
            super::plan::mismatch(&node, &range).is_some(),
            is_told,
            "{assigned}"
        );
    }
}

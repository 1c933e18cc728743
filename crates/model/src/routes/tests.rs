use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{Address, AddressKind};

fn cidr(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn machine(number: u8) -> Machine {
    let mut machine = Machine::new(ProviderId::aws("zone", &format!("i-{number}")));
    machine.addresses = vec![Address::new(
        AddressKind::InternalIp,
        format!("10.0.0.{number}"),
    )];
    machine
}

fn hop(style: HopStyle, number: u8) -> NextHop {
    match style {
        HopStyle::Machine => NextHop::Machine(ProviderId::aws("zone", &format!("i-{number}"))),
        HopStyle::Address => NextHop::Address([10, 0, 0, number].into()),
    }
}

fn node(number: u8, pod_cidrs: Vec<IpNet>, target: Target) -> RouteNode {
    RouteNode {
        name: format!("node-{number}"),
        uid: number.to_string(),
        pod_cidrs,
        target,
    }
}

fn managed(number: u8, pod_cidr: &str) -> RouteNode {
    node(
        number,
        vec![cidr(pod_cidr)],
        Target::Machine(machine(number).into(), Power::Running),
    )
}

fn intent(nodes: Vec<RouteNode>) -> RouteIntent {
    RouteIntent {
        cluster_name: "c".into(),
        cluster_cidrs: vec![cidr("10.244.0.0/16")],
        nodes,
    }
}

fn route(destination: &str, next_hop: NextHop) -> Route {
    let destination = cidr(destination);
    Route {
        name: String::new(),
        destination,
        next_hop,
        blackhole: false,
        named_for: None,
    }
}

fn changes(routes: &[Route], intent: &RouteIntent) -> Vec<String> {
    let edits = decide(routes, HopStyle::Address, intent, &BTreeSet::new()).edits;
    edits
        .iter()
        .map(|edit| edit.change("route").to_string())
        .collect()
}

#[test]
fn stale_routes_go_and_wrong_ones_are_repaired() {
    let via = |number| hop(HopStyle::Address, number);
    let named = |name: &str, route| Route {
        named_for: Some(name.into()),
        ..route
    };
    let routes = [
        named("node-1", route("10.244.1.0/24", via(1))),
        named("NODE-10", route("10.244.10.0/24", via(10))),
        named("node-2", route("10.244.2.0/24", via(99))),
        named("node-0", route("10.244.4.0/24", via(4))),
    ];
    let nodes = [10, 2, 3, 4].map(|number| managed(number, &format!("10.244.{number}.0/24")));
    assert_eq!(
        changes(&routes, &intent(nodes.into())),
        [
            "delete route for node/node-1: no Node has the pod CIDR 10.244.1.0/24",
            "update route for node/node-2: the route to 10.244.2.0/24 leads to 10.0.0.99, not 10.0.0.2",
            "create route for node/node-3: its pod CIDR 10.244.3.0/24 has no route",
            "update route for node/node-4: the route to 10.244.4.0/24 is named for another Node",
        ]
    );
}

#[test]
fn a_blackhole_is_repaired_unless_its_machine_is_stopped() {
    let routes = [Route {
        blackhole: true,
        ..route("10.244.1.0/24", hop(HopStyle::Machine, 1))
    }];
    let mut node = managed(1, "10.244.1.0/24");
    assert_eq!(changes(&routes, &intent(vec![node.clone()])).len(), 1);
    node.target = Target::Machine(machine(1).into(), Power::Stopped);
    assert_eq!(changes(&routes, &intent(vec![node])), [""; 0]);
}

#[test]
fn of_two_nodes_with_one_cidr_the_routed_one_keeps_it() {
    let routes = [route("10.244.1.0/24", hop(HopStyle::Address, 2))];
    let intent = intent(vec![
        managed(1, "10.244.1.0/24"),
        managed(2, "10.244.1.0/24"),
    ]);
    let decision = decide(&routes, HopStyle::Address, &intent, &BTreeSet::new());
    assert_eq!(decision.edits, []);
    let reports = Vec::from_iter(decision.reports.into_values());
    assert!(matches!(
        reports[..],
        [RouteStatus::Refused(_), RouteStatus::Routed]
    ));
}

/// Few enough to collide often: inside, outside and around the cluster CIDR, and nested.
fn any_cidr() -> impl Strategy<Value = IpNet> {
    let odd = [
        "0.0.0.0/0",
        "10.244.0.0/15",
        "10.244.0.0/22",
        "10.244.1.128/25",
        "10.245.1.0/24",
        "fd00::/64",
    ];
    prop_oneof![
        3 => (0..8).prop_map(|block| cidr(&format!("10.244.{block}.0/24"))),
        1 => prop::sample::select(odd.to_vec()).prop_map(cidr),
    ]
}

fn any_route(style: HopStyle) -> impl Strategy<Value = Route> {
    (any_cidr(), 0..8_u8, prop::bool::weighted(0.2), 0..6).prop_map(
        move |(destination, to, blackhole, named_for)| Route {
            name: String::new(),
            destination,
            next_hop: match to {
                6 => NextHop::LostMachine,
                7 => NextHop::Other("a gateway".into()),
                _ => hop(style, to),
            },
            blackhole,
            named_for: (style == HopStyle::Address).then(|| format!("node-{named_for}")),
        },
    )
}

fn any_intent() -> impl Strategy<Value = RouteIntent> {
    let shape = (prop::collection::btree_set(any_cidr(), 0..3), 0..8);
    prop::collection::vec(shape, 0..6).prop_map(|shapes| {
        let nodes = (0..).zip(shapes).map(|(number, (cidrs, kind))| {
            let machine = machine(number);
            let target = match kind {
                0 if number % 2 == 0 => Target::OtherAccount,
                0 => Target::Elsewhere,
                1 => Target::Unknown {
                    provider_id: Some(machine.provider_id),
                    cause: "?".into(),
                },
                2 => Target::Machine(machine.into(), Power::Stopped),
                _ => Target::Machine(machine.into(), Power::Running),
            };
            node(number, Vec::from_iter(cidrs), target)
        });
        intent(nodes.collect())
    })
}

fn any_table() -> impl Strategy<Value = (HopStyle, Vec<Route>)> {
    prop::sample::select(vec![HopStyle::Machine, HopStyle::Address])
        .prop_flat_map(|style| (Just(style), prop::collection::vec(any_route(style), 0..10)))
}

#[test]
fn what_our_node_left_goes_though_its_block_is_now_anothers() {
    let block = "10.244.1.0/24";
    let with = |target| intent(vec![node(7, vec![cidr(block)], target)]);
    let (intent, unmanaged) = (with(Target::OtherAccount), with(Target::Elsewhere));
    let goes = |route: Route| {
        let planned = !changes(std::slice::from_ref(&route), &intent).is_empty();
        assert_eq!(planned, intent.check_removal(&route).is_ok(), "{route:?}");
        assert!(unmanaged.check_removal(&route).is_err());
        assert!(changes(&[route], &unmanaged).is_empty());
        planned
    };
    let named_for = |name: &str| Route {
        named_for: Some(name.into()),
        ..route(block, hop(HopStyle::Address, 1))
    };
    let signed = |name: &str, to| Route {
        name: name.into(),
        ..route(block, NextHop::Machine(ProviderId::gce("p", "z", to)))
    };
    assert!(goes(named_for("node-1")) && !goes(named_for("node-7")));
    assert!(goes(signed("c-1", "node-1")));
    assert!(!goes(signed("c-1", "node-7")) && !goes(signed("c-7", "node-1")));
    assert!(goes(route(block, NextHop::LostMachine)));
    // It may lead to a gateway for that Node.
    assert!(!goes(route(block, hop(HopStyle::Machine, 1))));
}

fn is_foreign(route: &Route, intent: &RouteIntent) -> bool {
    let to = route.destination;
    let may_be_its = |node: &&RouteNode| match (&node.target, &route.named_for) {
        (Target::Machine(..), _) => false,
        (Target::Unknown { .. } | Target::Elsewhere, _) => true,
        (Target::OtherAccount, Some(name)) => *name == node.name,
        (Target::OtherAccount, None) => route.next_hop != NextHop::LostMachine,
    };
    let not_ours = intent.nodes.iter().filter(may_be_its);
    !intent.cluster_cidrs[0].contains(&to)
        || matches!(route.next_hop, NextHop::Other(_))
        || (not_ours.flat_map(|node| &node.pod_cidrs)).any(|c| c.contains(&to) || to.contains(c))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn one_plan_settles_a_table_and_spares_foreign_routes(
        (style, before) in any_table(),
        intent in any_intent(),
    ) {
        let mut table = before.clone();
        for edit in decide(&before, style, &intent, &BTreeSet::new()).edits {
            if let Some(old) = edit.remove {
                prop_assert!(!is_foreign(&old, &intent), "{old:?}");
                prop_assert_eq!(intent.check_removal(&old), Ok(()));
                table.remove(table.iter().position(|route| *route == old).unwrap());
            }
            table.extend(edit.add.map(|new| Route {
                named_for: (style == HopStyle::Address).then_some(new.node_name),
                ..route(&new.destination.to_string(), new.next_hop)
            }));
        }
        let again = decide(&table, style, &intent, &BTreeSet::new());
        prop_assert_eq!(again.edits, []);
        for (number, node) in (0..).zip(&intent.nodes) {
            if again.reports.get(&Subject::Node(node.name.clone())) == Some(&RouteStatus::Routed) {
                let works = |r: &Route, to| r.destination == to && r.next_hop == hop(style, number) && !r.blackhole;
                prop_assert!(node.pod_cidrs.iter().all(|to| table.iter().any(|r| works(r, *to))));
            }
        }
        for route in before.iter().filter(|route| is_foreign(route, &intent)) {
            prop_assert!(intent.check_removal(route).is_err(), "{route:?}");
        }
    }
}

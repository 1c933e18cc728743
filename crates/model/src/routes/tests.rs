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
        departed: Vec::new(),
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
        signed: false,
    }
}

fn may_remove(intent: &RouteIntent, table: &[Route], route: &Route) -> Result<(), String> {
    RouteCheck::new(intent, table).check_write(std::slice::from_ref(route), None)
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

/// A Node whose machine bears its name.
fn honest(number: u8, pod_cidr: &str) -> RouteNode {
    let mut machine = machine(number);
    (machine.addresses).push(Address::new(
        AddressKind::Hostname,
        format!("node-{number}"),
    ));
    node(
        number,
        vec![cidr(pod_cidr)],
        Target::Machine(machine.into(), Power::Running),
    )
}

fn gateway(destination: &str) -> Route {
    route(destination, NextHop::Other("a gateway".into()))
}

#[test]
fn a_block_gets_no_route_that_would_take_anothers_traffic() {
    let table = [
        route("10.244.1.0/24", hop(HopStyle::Machine, 1)),
        route("172.31.0.0/16", NextHop::Local),
        gateway("0.0.0.0/0"),
        gateway("10.0.0.0/8"),
        gateway("10.244.0.0/15"),
        gateway("10.244.64.0/20"),
        gateway("10.244.200.0/24"),
        gateway("10.244.9.9/32"),
        gateway("192.168.0.0/16"),
    ];
    let outcome = |block: &str| {
        // The first has its route, and the second is older and has none yet.
        let nodes = [(1, "10.244.1.0/24"), (2, "10.244.2.0/24"), (3, block)];
        let intent = intent(nodes.map(|(number, block)| honest(number, block)).into());
        let mut decision = decide(&table, HopStyle::Machine, &intent, &BTreeSet::new());
        assert!(
            decision.edits.iter().all(|edit| edit.remove.is_none()),
            "{block}"
        );
        assert_eq!(
            decision
                .edits
                .iter()
                .filter(|it| it.subject.to_string() == "node/node-2")
                .count(),
            1
        );
        let checked = RouteCheck::new(&intent, &table)
            .check_write(&[], Some((cidr(block), &hop(HopStyle::Machine, 3))));
        (decision.reports.pop_last().unwrap().1, checked)
    };
    for (block, cause) in [
        ("0.0.0.0/0", "contains the cluster CIDR"),
        ("10.244.0.0/16", "contains the cluster CIDR"),
        ("128.0.0.0/1", "wider than a /16"),
        ("10.244.1.128/25", "of Node node-1"),
        ("10.244.2.0/23", "of Node node-2"),
        ("10.0.0.0/24", "the address of Node node-1"),
        ("10.0.0.3/32", "the address of a Node's machine"),
        ("172.31.7.0/24", "own network"),
        ("8.8.8.0/24", "not private"),
        ("10.244.200.0/25", "leads 10.244.200.0/24 to a gateway"),
        ("10.244.200.0/23", "leads 10.244.200.0/24 to a gateway"),
        ("192.168.5.0/24", "leads 192.168.0.0/16 to a gateway"),
    ] {
        let (status, checked) = outcome(block);
        assert!(
            matches!(&status, RouteStatus::Refused(why) if why.contains(cause)),
            "{block}: {status:?}"
        );
        assert!(checked.is_err(), "{block}");
    }
    for block in [
        "10.244.3.0/24",
        "10.244.9.0/24",
        "10.244.65.0/24",
        "10.245.1.0/24",
        "10.7.0.0/22",
        "172.20.1.0/24",
    ] {
        assert!(
            matches!(outcome(block), (RouteStatus::Waiting(_), Ok(()))),
            "{block}"
        );
    }
}

#[test]
fn an_unmanaged_node_that_grabs_everything_freezes_no_route() {
    let routes = [
        route("10.244.1.0/24", hop(HopStyle::Address, 99)),
        route("10.244.7.0/24", hop(HopStyle::Address, 7)),
    ];
    for grab in [
        "0.0.0.0/0",
        "10.244.0.0/16",
        "10.244.0.0/17",
        "10.244.1.0/24",
    ] {
        let liar = node(2, vec![cidr(grab)], Target::Elsewhere);
        let intent = intent(vec![honest(1, "10.244.1.0/24"), liar]);
        assert_eq!(changes(&routes, &intent).len(), 2, "{grab}");
        assert_eq!(
            RouteCheck::new(&intent, &routes).check_write(&routes, None),
            Ok(())
        );
    }
}

#[test]
fn outside_the_cluster_cidr_a_route_goes_only_on_proof() {
    let goes = |route: &Route, nodes: &[RouteNode], departed: &[RouteNode]| {
        let departed = departed.to_vec();
        let intent = RouteIntent {
            departed,
            ..intent(nodes.to_vec())
        };
        let table = std::slice::from_ref(route);
        let edits = decide(table, HopStyle::Machine, &intent, &BTreeSet::new()).edits;
        let planned = edits.iter().any(|edit| edit.remove.is_some());
        assert_eq!(
            planned,
            may_remove(&intent, table, route).is_ok(),
            "{route:?}"
        );
        planned
    };
    let (block, all) = ("10.9.0.0/24", "0.0.0.0/0");
    let plain = |to| route(to, hop(HopStyle::Machine, 1));
    let signed = |to| Route {
        name: "c-uid".into(),
        signed: true,
        ..plain(to)
    };
    assert!(goes(&plain(block), &[], &[honest(1, block)]));
    assert!(goes(
        &route(block, NextHop::LostMachine),
        &[],
        &[honest(1, block)]
    ));
    assert!(goes(&plain(all), &[honest(1, all)], &[]));
    assert!(goes(&signed(all), &[], &[]));
    assert!(goes(&signed(block), &[honest(1, "10.244.1.0/24")], &[]));
    // Another cluster's, and an operator's by way of a Node.
    assert!(!goes(&signed(block), &[], &[]));
    assert!(!goes(&plain(block), &[honest(1, "10.244.1.0/24")], &[]));
    // A Node that names a NAT instance and its route.
    assert!(!goes(&plain(all), &[managed(1, all)], &[]));
    assert!(!goes(&plain(block), &[], &[managed(1, block)]));
}

#[test]
fn a_departed_node_is_reported_while_a_route_may_have_been_its_own() {
    let block = "10.9.0.0/24";
    let is_reported = |route: Route, present: Vec<RouteNode>| {
        let intent = RouteIntent {
            departed: vec![honest(1, block)],
            ..intent(present)
        };
        let reports = decide(&[route], HopStyle::Machine, &intent, &BTreeSet::new()).reports;
        let report = reports.get(&Subject::Node(intent.departed[0].name.clone()));
        report == Some(&RouteStatus::Leftover)
    };
    let via = |number| hop(HopStyle::Machine, number);
    assert!(is_reported(route(block, via(1)), vec![]));
    assert!(is_reported(route(block, NextHop::LostMachine), vec![]));
    assert!(is_reported(route("10.8.0.0/24", via(1)), vec![]));
    assert!(is_reported(route(block, via(1)), vec![honest(2, block)]));
    assert!(!is_reported(route(block, via(2)), vec![honest(2, block)]));
    assert!(!is_reported(route("10.8.0.0/24", via(2)), vec![]));
}

#[test]
fn a_cluster_of_one_node_keeps_its_route_to_the_whole_range() {
    let routes = [route("10.244.0.0/16", hop(HopStyle::Address, 1))];
    assert_eq!(
        changes(&routes, &intent(vec![honest(1, "10.244.0.0/16")])),
        [""; 0]
    );
}

#[test]
fn a_route_that_comes_back_is_someone_elses() {
    let (rivals, intent) = (Rivals::default(), intent(Vec::new()));
    let deletions = |mut routes: Vec<Route>| {
        rivals.mark(&mut routes, &Ties::new(&intent));
        changes(&routes, &intent).len()
    };
    let table = || vec![route("10.244.7.0/24", hop(HopStyle::Address, 7))];
    let reads = [table(), table(), Vec::new(), table(), table()];
    assert_eq!(reads.map(deletions), [1, 1, 0, 0, 0]);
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
            signed: style == HopStyle::Address && to < 7,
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
        assert_eq!(
            planned,
            may_remove(&intent, &[], &route).is_ok(),
            "{route:?}"
        );
        assert!(may_remove(&unmanaged, &[], &route).is_err());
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

/// Whether the route is plainly not ours. A pod CIDR that is contested protects nothing for sure.
fn is_foreign(route: &Route, intent: &RouteIntent) -> bool {
    let to = route.destination;
    let meet = |a: &IpNet, b: &IpNet| a.contains(b) || b.contains(a);
    let may_be_its = |node: &&RouteNode| match (&node.target, &route.named_for) {
        (Target::Machine(..), _) => false,
        (Target::Unknown { .. } | Target::Elsewhere, _) => true,
        (Target::OtherAccount, Some(name)) => *name == node.name,
        (Target::OtherAccount, None) => route.next_hop != NextHop::LostMachine,
    };
    let is_uncontested = |block: &&IpNet| {
        let all = intent.nodes.iter().flat_map(|node| &node.pod_cidrs);
        intent.covers(**block) && all.filter(|other| meet(other, block)).count() == 1
    };
    let not_ours = intent.nodes.iter().filter(may_be_its);
    let mut protected = not_ours
        .flat_map(|node| &node.pod_cidrs)
        .filter(is_uncontested);
    matches!(route.next_hop, NextHop::Other(_))
        || match intent.covers(to) {
            true => protected.any(|block| meet(block, &to)),
            // No machine here bears its Node's name.
            false => !route.signed,
        }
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
            let removed = edit.remove.clone();
            if let Some(old) = edit.remove {
                prop_assert!(!is_foreign(&old, &intent), "{old:?}");
                prop_assert_eq!(may_remove(&intent, &before, &old), Ok(()));
                table.remove(table.iter().position(|route| *route == old).unwrap());
            }
            if let Some(new) = &edit.add {
                let added = Some((new.destination, &new.next_hop));
                prop_assert_eq!(RouteCheck::new(&intent, &before).check_write(removed.as_slice(), added), Ok(()));
            }
            table.extend(edit.add.map(|new| Route {
                signed: style == HopStyle::Address,
                named_for: (style == HopStyle::Address).then_some(new.node_name),
                ..route(&new.destination.to_string(), new.next_hop)
            }));
        }
        let again = decide(&table, style, &intent, &BTreeSet::new());
        prop_assert_eq!(again.edits, []);
        let mut routed = Vec::<IpNet>::new();
        for (number, node) in (0..).zip(&intent.nodes) {
            if again.reports.get(&Subject::Node(node.name.clone())) == Some(&RouteStatus::Routed) {
                let works = |r: &Route, to| r.destination == to && r.next_hop == hop(style, number) && !r.blackhole;
                prop_assert!(node.pod_cidrs.iter().all(|to| table.iter().any(|r| works(r, *to))));
                for to in &node.pod_cidrs {
                    prop_assert!(!to.contains(&intent.cluster_cidrs[0]));
                    prop_assert!(!routed.iter().any(|it| it.contains(to) || to.contains(it)));
                    routed.push(*to);
                }
            }
        }
        for route in before.iter().filter(|route| is_foreign(route, &intent)) {
            prop_assert!(may_remove(&intent, &before, route).is_err(), "{route:?}");
        }
    }
}

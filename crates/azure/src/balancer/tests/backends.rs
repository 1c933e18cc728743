//! Pools follow the Nodes.

use super::*;

#[tokio::test]
async fn pools_follow_the_nodes_and_can_change_their_type() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    let backends = |azure: &AzureRig| {
        Vec::from_iter(
            azure
                .cloud
                .serving(&azure.ingress("web")[0])
                .unwrap()
                .backends,
        )
        .join(" ")
    };
    let abroad = azure.cloud.add_vms(
        &Pool {
            group: "annex".into(),
            ..Pool::new("far", Placement::Standalone)
        },
        1,
    );
    azure.edit_nodes(|nodes| nodes.push(node(&abroad[0])));
    azure.want("web", "TCP/80");
    azure.settle().await;
    assert_eq!(backends(&azure), "flex000000 plain-0 set000000 set000001");

    azure.edit_nodes(|nodes| {
        nodes[0].exclusion = Some(Exclusion::Labelled);
        nodes.remove(2);
    });
    azure.settle().await;
    assert_eq!(backends(&azure), "flex000000 set000001");

    for (pool_type, expected) in [
        ("nodeIP", "far-0 flex000000 set000001"),
        ("nodeIPConfiguration", "flex000000 set000001"),
    ] {
        azure.config["loadBalancerBackendPoolConfigurationType"] = pool_type.into();
        azure.restart();
        azure.settle().await;
        azure.assert_all_served();
        assert_eq!(backends(&azure), expected);
    }
}

#[tokio::test]
async fn exclusion_never_empties_a_pool() {
    for corpus in [&BY_INTERFACE, &BY_ADDRESS] {
        let mut azure = AzureRig::start(corpus).await;
        azure.want("web", "TCP/80");
        azure.settle().await;
        azure.edit_nodes(|nodes| {
            nodes
                .iter_mut()
                .for_each(|node| node.exclusion = Some(Exclusion::Labelled))
        });
        azure.settle().await;
        assert_eq!(azure.applied, []);
    }
}

#[tokio::test]
async fn a_machine_that_cannot_join_holds_up_no_service() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    let refusal = Fault::status(400)
        .on_method("PUT")
        .on_path("virtualMachineScaleSets/set");
    azure.cloud.server().inject(refusal);
    azure.want("web", "TCP/80");
    // The first pass fails on the model, the second on the instance that it had held back.
    azure.settle().await;
    azure.settle().await;
    azure.settle().await;
    assert!(!azure.errors.is_empty());
    let backends = azure
        .cloud
        .serving(&azure.ingress("web")[0])
        .unwrap()
        .backends;
    assert_eq!(Vec::from_iter(backends), ["flex000000", "plain-0"]);
}

#[tokio::test]
async fn machines_that_a_listing_lacks_join_before_the_address_is_published() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    let machines = azure.cloud.add_machines(6);
    azure.edit_nodes(|nodes| *nodes = machines.iter().map(node).collect());
    let partial = Fault::new(Effect::Partial).on_operation("VirtualMachineScaleSetVMs_List");
    azure.cloud.server().inject(partial);
    azure.want("web", "TCP/80");
    azure.settle().await;
    let serving = azure.cloud.serving(&azure.ingress("web")[0]).unwrap();
    assert_eq!(serving.backends.len(), 6);
}

#[tokio::test]
async fn a_service_is_told_of_a_machine_that_cannot_join() {
    let mut azure = AzureRig::small().await;
    let refusal = Fault::status(403).on_operation("NetworkInterfaces_CreateOrUpdate");
    azure.cloud.server().inject(refusal);
    azure.want("web", "TCP/80");
    azure.settle().await;
    assert!(azure.refusal("web").contains("networkInterfaces/"));

    let machines = azure.cloud.add_machines(1);
    azure.edit_nodes(|nodes| nodes.push(node(&machines[0])));
    azure.settle().await;
    assert_eq!(azure.backends("web").len(), 1);
    let warning = &azure.report("web").events[0];
    assert_eq!(warning.reason, EventReason::UpdateLoadBalancerFailed);
    assert!(warning.message.contains("plain-0") && warning.message.contains("403"));
}

fn put_behind_another_balancer(azure: &AzureRig, node: &str) {
    let pool = format!("{ID_START}/loadBalancers/egress/backendAddressPools/outbound");
    (azure.cloud).set_resource(&format!("machine/{node}"), json!([[pool], []]));
}

#[tokio::test]
async fn a_machine_behind_another_balancer_is_named_and_an_empty_pool_gets_no_address() {
    let mut azure = AzureRig::small().await;
    put_behind_another_balancer(&azure, "plain-0");
    azure.want("web", "TCP/80");
    azure.settle().await;
    let cause = "plain-0: its machine is in loadBalancers/egress/backendAddressPools/outbound";
    assert!(
        azure.refusal("web").contains(cause),
        "{}",
        azure.refusal("web")
    );
    assert_eq!(azure.ingress("web"), [""; 0]);

    let machine = azure.cloud.add_machines(1).remove(0);
    azure.edit_nodes(|nodes| nodes.push(node(&machine)));
    azure.settle().await;
    assert_eq!(azure.backends("web"), [&*machine.node_name]);
    assert!(azure.report("web").events[0].message.contains(cause));
    let (_, place) = (azure.report("web").backends.as_ref().unwrap().iter().next()).unwrap();
    assert!(matches!(&place.membership, Membership::Blocked(why) if why.contains("egress")));
    assert!(!place.is_member);

    // An address that clients know stays, though no Node is left behind it.
    put_behind_another_balancer(&azure, &machine.node_name);
    azure.settle().await;
    azure.assert_all_served();
    assert!(
        azure.report("web").events[0]
            .message
            .contains(&machine.node_name)
    );
}

#[tokio::test]
async fn the_report_has_the_members_that_get_the_traffic() {
    for (corpus, expected) in [(&BY_INTERFACE, 2), (&BY_ADDRESS, 4)] {
        let mut azure = AzureRig::start(corpus).await;
        azure.cloud.stop_machine("set000001").unwrap();
        azure.edit_nodes(|nodes| nodes[2].provider_id = None);
        azure.want("web", "TCP/80");
        azure.settle().await;
        let report = azure.report("web");
        let members = report.backends.as_ref().unwrap().members();
        let members = BTreeSet::from_iter(members.map(|node| node.name.to_string()));
        assert_eq!(Vec::from_iter(members), azure.backends("web"));
        assert_eq!(
            (azure.backends("web").len(), &report.events[..]),
            (expected, &[][..])
        );
    }
}

#[tokio::test]
async fn a_draining_node_is_neither_added_nor_removed() {
    for corpus in [&BY_INTERFACE, &BY_ADDRESS] {
        let mut azure = AzureRig::start(corpus).await;
        azure.edit_nodes(|nodes| nodes[0].exclusion = Some(Exclusion::Draining));
        azure.want("web", "TCP/80 azure-disable-load-balancer-floating-ip=true");
        azure.settle().await;
        azure.edit_nodes(|nodes| nodes[1].exclusion = Some(Exclusion::Draining));
        azure.settle().await;
        assert_eq!(azure.applied, []);
        assert_eq!(
            azure.backends("web"),
            ["flex000000", "plain-0", "set000001"]
        );
        let (_, place) = (azure.report("web").backends.as_ref().unwrap().iter().nth(1)).unwrap();
        assert!(place.is_member && matches!(place.membership, Membership::Keep(_)));
    }
}

#[tokio::test]
async fn new_nodes_get_the_traffic_of_a_service_that_is_refused() {
    let words = "TCP/80 range=192.0.2.0/24 azure-disable-load-balancer-floating-ip=true";
    for (corpus, fault) in [
        (&BY_INTERFACE, "SCTP/9"),
        (&BY_INTERFACE, "azure-pip-name=absent"),
        (&BY_ADDRESS, "azure-load-balancer-tcp-idle-timeout=1"),
    ] {
        let mut azure = AzureRig::start(corpus).await;
        azure.want("web", words);
        azure.settle().await;
        azure.want("web", &format!("{words} {fault}"));
        let old = format!("\"{}\"", azure.intent.nodes[0].internal_ips[0]);
        let machine = azure.cloud.add_machines(1).remove(0);
        azure.edit_nodes(|nodes| *nodes = vec![node(&machine)]);
        azure.run(0).await;
        azure.refusal("web");
        azure.settle().await;
        assert_eq!(azure.backends("web"), [&*machine.node_name], "{fault}");
        assert_eq!(azure.admits("web"), [true, false], "{fault}");
        assert!(!azure.security_rules().contains(&old), "{fault}");
    }
}

#[tokio::test]
async fn each_set_and_each_vm_has_a_lane_of_its_own() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    let nodes = azure.intent.nodes.to_vec();
    azure.edit_nodes(|nodes| nodes.truncate(1));
    azure.want("web", "TCP/80");
    azure.want("inner", "TCP/80 internal");
    azure.want("labelled", "TCP/80");
    azure.settle().await;
    azure.edit_nodes(|all| *all = nodes);
    azure.want("web", "TCP/80 range=192.0.2.0/24");
    azure.want("inner", "TCP/81 internal");
    azure.want("labelled", "TCP/80 azure-dns-label-name=shop");
    let stage = azure.plan().await.stages.remove(0);
    let lanes = |part| {
        Vec::from_iter(
            stage
                .iter()
                .map(|it| &it.lane)
                .filter(|it| it.part() == part),
        )
    };
    let [access, backends, rest] = [Part::Access, Part::Backends, Part::Rest].map(lanes);
    // An instance, two interfaces and the flexible set's model; the IP and the internal balancer.
    assert_eq!([access.len(), backends.len(), rest.len()], [1, 4, 2]);
    for lane in stage.iter().map(|step| &step.lane) {
        assert!(
            backends
                .iter()
                .all(|it| *it == lane || !(lane.waits_for(it) || it.waits_for(lane)))
        );
        assert!(access[0] == lane || !access[0].waits_for(lane));
    }
}

#[tokio::test]
async fn a_machine_that_is_slow_to_join_holds_up_no_narrowing_and_no_new_service() {
    let mut azure = AzureRig::small().await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    let machine = azure.cloud.add_machines(1).remove(0);
    azure.edit_nodes(|nodes| nodes.push(node(&machine)));
    azure.want("web", "TCP/80 range=192.0.2.0/24");
    azure.want("late", "TCP/80");
    // The machine's write never lands, and each plan's other steps go if their lanes are free.
    for _ in 0..6 {
        let stage = azure.plan().await.stages.remove(0).into_iter();
        let (slow, others): (Vec<_>, Vec<_>) =
            stage.partition(|it| it.lane.part() == Part::Backends);
        for step in others {
            assert!(!slow.iter().any(|it| step.lane.waits_for(&it.lane)));
            step.apply(&Permit::unlimited()).await.unwrap();
        }
    }
    azure.run(0).await;
    azure.assert_all_served();
    assert_eq!(azure.backends("late"), ["plain-0"]);
    assert_eq!(azure.admits("web"), [true, false]);
}

#[tokio::test]
async fn an_unknown_ipv6_address_leaves_the_rules_only_once_nothing_in_the_subnet_has_it() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    azure.want(
        "web",
        "TCP/80 IPv6 azure-disable-load-balancer-floating-ip=true",
    );
    azure.settle().await;
    let nodes = azure.intent.nodes.clone();
    let is_listed = |azure: &AzureRig, at: usize| {
        let ipv6 = nodes[at].internal_ips.iter().find(|ip| ip.is_ipv6());
        (azure.security_rules()).contains(&format!("\"{}\"", ipv6.unwrap()))
    };
    assert!((0..nodes.len()).all(|at| is_listed(&azure, at)));

    // While no controller runs, one machine goes, and two others lose only their Nodes.
    azure.cloud.delete_machine(&nodes[0].name).unwrap();
    azure.edit_nodes(|nodes| drop(nodes.drain(..3)));
    azure.restart();
    let thinned = Fault::new(Effect::Partial).on_path("networkInterfaces");
    azure.cloud.server().inject(thinned);
    azure.settle().await;
    assert_eq!(
        [0, 1, 2, 3].map(|at| is_listed(&azure, at)),
        [false, true, true, true]
    );
}

#[tokio::test]
async fn the_last_service_takes_any_number_of_departed_nodes_addresses_with_it() {
    let mut azure = AzureRig::small().await;
    let before = azure.security_rules();
    let machines = azure.cloud.add_machines(100);
    azure.edit_nodes(|nodes| nodes.extend(machines.iter().map(node)));
    azure.want("web", "TCP/80 azure-disable-load-balancer-floating-ip=true");
    azure.settle().await;
    for machine in &machines {
        azure.cloud.delete_machine(&machine.node_name).unwrap();
    }
    azure.edit_nodes(|nodes| nodes.truncate(nodes.len() - machines.len()));
    azure.restart();
    azure.delete_all().await;
    assert_eq!(azure.security_rules(), before);
}

#[tokio::test]
async fn an_additional_ip_leaves_no_entry_wherever_the_controller_stops() {
    const ADDITIONAL: &str = "TCP/80 azure-additional-public-ips=203.0.113.77";
    for budget in 1..8 {
        let mut azure = AzureRig::small().await;
        azure.want("web", ADDITIONAL);
        azure.run(budget).await;
        let is_published = azure.ingress("web").iter().any(|it| it == "203.0.113.77");
        assert!(is_published || !azure.security_rules().contains("203.0.113.77"));
    }
    let mut azure = AzureRig::small().await;
    azure.want(
        "web",
        &format!("{ADDITIONAL} azure-disable-load-balancer-floating-ip=true"),
    );
    azure.settle().await;
    assert!(azure.security_rules().contains("203.0.113.77"));
    azure.edit_nodes(Vec::clear);
    azure.restart();
    azure.delete_all().await;
    assert!(!azure.security_rules().contains("203.0.113.77"));
}

#[tokio::test]
async fn a_departed_node_is_remembered_for_as_long_as_it_is_in_a_pool() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    azure.want("web", "TCP/80");
    azure.settle().await;
    let before = azure.backends("web").len();
    azure.edit_nodes(|nodes| drop(nodes.pop()));
    for _ in 0..3 {
        assert!(!azure.planned().await.unwrap().is_empty());
        advance(601).await;
    }
    azure.settle().await;
    assert_eq!(azure.backends("web").len(), before - 1);
}

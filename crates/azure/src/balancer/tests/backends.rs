//! Pools follow the Nodes.

use super::*;

#[tokio::test]
async fn pools_follow_the_nodes_and_can_change_their_type() {
    let mut site = Site::start(&BY_INTERFACE).await;
    let backends = |site: &Site| {
        Vec::from_iter(
            site.cloud
                .serving(&site.ingress("web")[0])
                .unwrap()
                .backends,
        )
        .join(" ")
    };
    let abroad = site.cloud.add_vms(
        &Pool {
            group: "annex".into(),
            ..Pool::new("far", Placement::Standalone)
        },
        1,
    );
    site.edit_nodes(|nodes| nodes.push(node(&abroad[0])));
    site.want("web", "TCP/80");
    site.settle().await;
    assert_eq!(backends(&site), "flex000000 plain-0 set000000 set000001");

    site.edit_nodes(|nodes| {
        nodes[0].exclusion = Some(Exclusion::Labelled);
        nodes.remove(2);
    });
    site.settle().await;
    assert_eq!(backends(&site), "flex000000 set000001");

    for (pool_type, expected) in [
        ("nodeIP", "far-0 flex000000 set000001"),
        ("nodeIPConfiguration", "flex000000 set000001"),
    ] {
        site.config["loadBalancerBackendPoolConfigurationType"] = pool_type.into();
        site.restart();
        site.settle().await;
        site.assert_all_served();
        assert_eq!(backends(&site), expected);
    }
}

#[tokio::test]
async fn exclusion_never_empties_a_pool() {
    for corpus in [&BY_INTERFACE, &BY_ADDRESS] {
        let mut site = Site::start(corpus).await;
        site.want("web", "TCP/80");
        site.settle().await;
        site.edit_nodes(|nodes| {
            nodes
                .iter_mut()
                .for_each(|node| node.exclusion = Some(Exclusion::Labelled))
        });
        site.settle().await;
        assert_eq!(site.applied, []);
    }
}

#[tokio::test]
async fn a_machine_that_cannot_join_holds_up_no_service() {
    let mut site = Site::start(&BY_INTERFACE).await;
    let refusal = Fault::status(400)
        .on_method("PUT")
        .on_path("virtualMachineScaleSets/set");
    site.cloud.server().inject(refusal);
    site.want("web", "TCP/80");
    // The first pass fails on the model, the second on the instance that it had held back.
    site.settle().await;
    site.settle().await;
    site.settle().await;
    assert!(!site.errors.is_empty());
    let backends = site
        .cloud
        .serving(&site.ingress("web")[0])
        .unwrap()
        .backends;
    assert_eq!(Vec::from_iter(backends), ["flex000000", "plain-0"]);
}

#[tokio::test]
async fn machines_that_a_listing_lacks_join_before_the_address_is_published() {
    let mut site = Site::start(&BY_INTERFACE).await;
    let machines = site.cloud.add_machines(6);
    site.edit_nodes(|nodes| *nodes = machines.iter().map(node).collect());
    let partial = Fault::new(Effect::Partial).on_operation("VirtualMachineScaleSetVMs_List");
    site.cloud.server().inject(partial);
    site.want("web", "TCP/80");
    site.settle().await;
    let serving = site.cloud.serving(&site.ingress("web")[0]).unwrap();
    assert_eq!(serving.backends.len(), 6);
}

#[tokio::test]
async fn a_service_is_told_of_a_machine_that_cannot_join() {
    let mut site = Site::small().await;
    let refusal = Fault::status(403).on_operation("NetworkInterfaces_CreateOrUpdate");
    site.cloud.server().inject(refusal);
    site.want("web", "TCP/80");
    site.settle().await;
    assert!(site.refusal("web").contains("networkInterfaces/"));

    let machines = site.cloud.add_machines(1);
    site.edit_nodes(|nodes| nodes.push(node(&machines[0])));
    site.settle().await;
    assert_eq!(site.backends("web").len(), 1);
    let warning = &site.report("web").events[0];
    assert_eq!(warning.reason, EventReason::UpdateLoadBalancerFailed);
    assert!(warning.message.contains("plain-0") && warning.message.contains("403"));
}

fn put_behind_another_balancer(site: &Site, node: &str) {
    let pool = format!("{ID_START}/loadBalancers/egress/backendAddressPools/outbound");
    (site.cloud).set_resource(&format!("machine/{node}"), json!([[pool], []]));
}

#[tokio::test]
async fn a_machine_behind_another_balancer_is_named_and_an_empty_pool_gets_no_address() {
    let mut site = Site::small().await;
    put_behind_another_balancer(&site, "plain-0");
    site.want("web", "TCP/80");
    site.settle().await;
    let cause = "plain-0: its machine is in loadBalancers/egress/backendAddressPools/outbound";
    assert!(
        site.refusal("web").contains(cause),
        "{}",
        site.refusal("web")
    );
    assert_eq!(site.ingress("web"), [""; 0]);

    let machine = site.cloud.add_machines(1).remove(0);
    site.edit_nodes(|nodes| nodes.push(node(&machine)));
    site.settle().await;
    assert_eq!(site.backends("web"), [&*machine.node_name]);
    assert!(site.report("web").events[0].message.contains(cause));

    // An address that clients know stays, though no Node is left behind it.
    put_behind_another_balancer(&site, &machine.node_name);
    site.settle().await;
    site.assert_all_served();
    assert!(
        site.report("web").events[0]
            .message
            .contains(&machine.node_name)
    );
}

#[tokio::test]
async fn the_report_has_the_members_that_get_the_traffic() {
    for (corpus, expected) in [(&BY_INTERFACE, 2), (&BY_ADDRESS, 4)] {
        let mut site = Site::start(corpus).await;
        site.cloud.stop_machine("set000001").unwrap();
        site.edit_nodes(|nodes| nodes[2].provider_id = None);
        site.want("web", "TCP/80");
        site.settle().await;
        let report = site.report("web");
        let members = report.backends.as_ref().unwrap().members();
        let members = BTreeSet::from_iter(members.map(|node| node.name.to_string()));
        assert_eq!(Vec::from_iter(members), site.backends("web"));
        assert_eq!(
            (site.backends("web").len(), &report.events[..]),
            (expected, &[][..])
        );
    }
}

#[tokio::test]
async fn a_draining_node_is_neither_added_nor_removed() {
    for corpus in [&BY_INTERFACE, &BY_ADDRESS] {
        let mut site = Site::start(corpus).await;
        site.edit_nodes(|nodes| nodes[0].exclusion = Some(Exclusion::Draining));
        site.want("web", "TCP/80 azure-disable-load-balancer-floating-ip=true");
        site.settle().await;
        site.edit_nodes(|nodes| nodes[1].exclusion = Some(Exclusion::Draining));
        site.settle().await;
        assert_eq!(site.applied, []);
        assert_eq!(site.backends("web"), ["flex000000", "plain-0", "set000001"]);
        let (_, place) = (site.report("web").backends.as_ref().unwrap().iter().nth(1)).unwrap();
        assert!(place.is_member && matches!(place.membership, Membership::Keep(_)));
    }
}

#[tokio::test]
async fn new_nodes_get_the_traffic_of_a_service_that_is_refused() {
    let words = "TCP/80 range=192.0.2.0/24 azure-disable-load-balancer-floating-ip=true";
    for (corpus, fault) in [
        (&BY_INTERFACE, "SCTP/9"),
        (&BY_INTERFACE, "azure-pip-name=absent"),
        (&BY_ADDRESS, "range=office"),
    ] {
        let mut site = Site::start(corpus).await;
        site.want("web", words);
        site.settle().await;
        site.want("web", &format!("{words} {fault}"));
        let old = format!("\"{}\"", site.intent.nodes[0].internal_ips[0]);
        let machine = site.cloud.add_machines(1).remove(0);
        site.edit_nodes(|nodes| *nodes = vec![node(&machine)]);
        site.run(0).await;
        site.refusal("web");
        site.settle().await;
        assert_eq!(site.backends("web"), [&*machine.node_name], "{fault}");
        assert_eq!(site.admits("web"), [true, false], "{fault}");
        assert!(!site.security_rules().contains(&old), "{fault}");
    }
}

#[tokio::test]
async fn each_set_and_each_vm_has_a_lane_of_its_own() {
    let mut site = Site::start(&BY_INTERFACE).await;
    let nodes = site.intent.nodes.to_vec();
    site.edit_nodes(|nodes| nodes.truncate(1));
    site.want("web", "TCP/80");
    site.want("inner", "TCP/80 internal");
    site.want("labelled", "TCP/80");
    site.settle().await;
    site.edit_nodes(|all| *all = nodes);
    site.want("web", "TCP/80 range=192.0.2.0/24");
    site.want("inner", "TCP/81 internal");
    site.want("labelled", "TCP/80 azure-dns-label-name=shop");
    let stage = site.plan().await.stages.remove(0);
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

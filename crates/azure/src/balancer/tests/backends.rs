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
        assert_eq!(site.made, []);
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
    let Standing::Settled(ServiceOutcome::Served { remarks, .. }) =
        &site.standings[&subject("web")]
    else {
        unreachable!("{:?}", site.standings);
    };
    assert!(remarks[0].warning && remarks[0].message.contains("403"));
}

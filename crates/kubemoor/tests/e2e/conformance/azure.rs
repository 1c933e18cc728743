//! What only Azure has.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{core::v1::Namespace, discovery::v1::EndpointSlice};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use kubemoor_lab::{Rights, ServiceFixture, eventually, until};
use kubemoor_sim::{AzureCloud, CallKind, Cloud, NextHop, Placement, Pool};
use serde_json::{Value, json};

use super::{
    dialect::Dialect,
    scene::{Scene, annotated},
};
use crate::services::node_of;

type AzureScene<'a> = Scene<'a, AzureCloud>;

const LINK: &str = "service.beta.kubernetes.io/azure-pls-create";

pub(super) async fn a_node_that_joins_costs_no_read_of_addresses_or_rules(
    scene: &mut AzureScene<'_>,
) -> Result<()> {
    let address = scene.serve(ServiceFixture::new("web")).await?;
    scene.wait_empty_plan().await?;
    let log = scene.cloud.server().log();
    let others = || {
        let kinds = ["/publicIPAddresses", "/networkSecurityGroups"];
        log.count_where(|call| kinds.iter().any(|it| call.request.path.contains(it)))
    };
    let before = others();
    scene.join(2).await?;
    scene.wait_backends(&address, &[80], &[0, 1, 2]).await?;
    ensure!(others() == before, "{:?}", log.summary());
    Ok(())
}

pub(super) async fn a_private_link_keeps_its_connections_through_edits(
    scene: &mut AzureScene<'_>,
) -> Result<()> {
    let annotate = async |key: &str, value: &str| {
        let edit = json!({"metadata": {"annotations": {key: value}}});
        scene.lab.edit_service("linked", edit).await
    };
    let service = annotated("linked", &[AzureCloud::INTERNAL, (LINK, "true")]);
    let address = &scene.serve(service).await?;
    let link = || scene.cloud.private_link(address);
    until("a private link service", || link().is_some()).await?;
    scene.cloud.connect_private_link(address)?;
    let name = link().context("it has gone")?.name;

    annotate("service.beta.kubernetes.io/azure-pls-visibility", "*").await?;
    scene.add_port("linked").await?;
    scene.wait_empty_plan().await?;
    let said = scene.explain("linked").await?;
    ensure!(said["details"].to_string().contains(&name), "{said:#}");
    // Each of these could only be had with a new private link service.
    annotate("service.beta.kubernetes.io/azure-pls-name", "other").await?;
    let no_floating = "service.beta.kubernetes.io/azure-disable-load-balancer-floating-ip";
    let public = json!({AzureCloud::INTERNAL.0: null, no_floating: "true"});
    let edit = json!({"metadata": {"annotations": public}});
    scene.lab.edit_service("linked", edit).await?;
    scene
        .wait_event("linked", "SyncLoadBalancerFailed", &name)
        .await?;
    scene.join(2).await?;
    scene.wait_backends(address, &[80, 81], &[0, 1, 2]).await?;
    ensure!(link().is_some_and(|it| it.name == name && it.connections == 1));
    Ok(())
}

pub(super) async fn services_follow_their_selectors_over_several_balancers(
    scene: &mut AzureScene<'_>,
) -> Result<()> {
    let pool = Pool::new("edge-vmss", Placement::Uniform);
    let machines = scene.cloud.add_vms(&pool, 2).into_iter();
    let edge = Vec::from_iter(machines.map(|it| scene.adopt(it)));
    let selector = json!({"matchLabels": {"tier": "edge"}});
    let config = json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": [
            {"name": "kubernetes", "primaryVMSet": "pool0-vmss"},
            {
                "name": "edge", "primaryVMSet": pool.name,
                "serviceLabelSelector": selector, "serviceNamespaceSelector": selector,
            },
        ],
    });
    for machine in &edge {
        scene.join(*machine).await?;
    }

    // Upstream's role may not read Namespaces, and a Service is then not placed by guess.
    scene.restart_with_config(&config).await?;
    let web = json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"namespace": "default", "name": "web", "labels": {"tier": "edge"}},
        "spec": {"type": "LoadBalancer"},
    });
    scene.lab.create_service(web.into()).await?;
    scene
        .wait_event("web", "SyncLoadBalancerFailed", "Namespace default")
        .await?;
    let rights = Rights::default().allow("", "namespaces", "get");
    scene.grant("namespace-reader", rights).await?;
    let label = |tier: Option<&str>| json!({"metadata": {"labels": {"tier": tier}}});
    let namespaces = Api::<Namespace>::all(scene.lab.client());
    let patch = Patch::Merge(label(Some("edge")));
    namespaces
        .patch("default", &PatchParams::default(), &patch)
        .await?;
    scene.restart_with_config(&config).await?;
    // A scale set stays behind its own balancer only while that has a Service.
    let plain = &scene.serve(ServiceFixture::new("plain")).await?;
    let address = &scene.lab.wait_address("web").await?;
    scene.wait_backends(plain, &[80], &[0, 1]).await?;
    scene.wait_backends(address, &[80], &edge).await?;
    let said = scene.explain("web").await?;
    ensure!(said["details"].to_string().contains("edge"), "{said:#}");

    // A `Local` Service has a pool of just the Nodes with its endpoints.
    let local = json!({"spec": {"externalTrafficPolicy": "Local"}});
    scene.lab.edit_service("web", local).await?;
    for machine in &edge {
        set_endpoint(scene, &scene.machines[*machine].node_name).await?;
        scene.wait_backends(address, &[80], &[*machine]).await?;
    }
    scene.wait_empty_plan().await?;
    let log = scene.cloud.server().log();
    scene.pause().await?;
    log.reset();
    scene.resume()?;
    let note = json!({"metadata": {"annotations": {"example.com/note": "restarted"}}});
    until("its first read", || log.count(CallKind::Read) > 0).await?;
    scene.edit_and_wait("web", note).await?;
    ensure!(log.count(CallKind::Write) == 0, "{:?}", log.summary());

    let mut back = label(None);
    back["spec"] = json!({"externalTrafficPolicy": "Cluster"});
    scene.lab.edit_service("web", back).await?;
    scene
        .wait_backends(address, &[80], &[0, 1, edge[0], edge[1]])
        .await?;
    ensure!(scene.cloud.balancer_of(address).as_deref() == Some("kubernetes"));
    ensure!(scene.lab.wait_address("web").await? == *address);
    Ok(())
}

async fn set_endpoint(scene: &AzureScene<'_>, node: &str) -> Result<()> {
    let slice: Value = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "web", "labels": {"kubernetes.io/service-name": "web"}},
        "endpoints": [{"addresses": ["10.244.1.5"], "nodeName": node}],
    });
    let slices = Api::<EndpointSlice>::namespaced(scene.lab.client(), "default");
    slices
        .patch("web", &PatchParams::apply("test"), &Patch::Apply(slice))
        .await?;
    Ok(())
}

pub(super) async fn a_network_in_another_tenant_gets_balancers_and_routes(
    scene: &mut AzureScene<'_>,
) -> Result<()> {
    scene.restart_with_routes().await?;
    let machine = &scene.machines[2];
    let node = node_of(machine).pod_cidr("10.244.7.0/24");
    scene.lab.create_node(node).await?;
    let address = scene.serve(ServiceFixture::new("abroad")).await?;
    scene.wait_backends(&address, &[80], &[0, 1, 2]).await?;
    scene.narrow("abroad", &address).await?;
    eventually("the Node's route", async || {
        let (routes, hop) = (
            scene.cloud.routes(),
            NextHop::Machine(machine.node_name.clone()),
        );
        ensure!(routes.iter().any(|it| it.next_hop == hop), "{routes:?}");
        Ok(())
    })
    .await
}

//! What must survive: others' things, and a Service's own when it is invalid or a write fails.

use kubemoor_sim::{Balancing, CallKind, Cloud, Fault};
use serde_json::{Value, json};

use super::{Site, corpus::BY_INTERFACE, peer::ID_START};
use crate::tests::{NO_METADATA, changed, try_connect};

const BALANCER: &str = "cluster-rg/loadBalancers/kubernetes";
const GROUP: &str = "cluster-rg/networkSecurityGroups/nsg";

#[tokio::test]
async fn deleting_after_a_crash_at_any_step_leaves_nothing() {
    let mut site = Site::start(&BY_INTERFACE).await;
    site.edit_nodes(|nodes| nodes.retain(|node| ["set000000", "plain-0"].contains(&&*node.name)));
    let before = site.cloud.balancer_resources();
    for words in [
        "TCP/80",
        "TCP/80 internal range=10.0.0.0/8",
        "TCP/80 azure-pip-name=by-name azure-disable-load-balancer-floating-ip=true",
    ] {
        for steps in 0.. {
            site.want("web", words);
            let is_built = site.run(steps).await;
            site.restart();
            site.delete("web");
            site.run(steps).await;
            site.restart();
            site.delete_all().await;
            site.assert_resources(&before);
            if is_built {
                break;
            }
        }
    }
}

#[tokio::test]
async fn what_is_not_ours_survives() {
    let mut site = Site::start(&BY_INTERFACE).await;
    site.want("theirs", "TCP/80");
    site.intent.cluster_name = "neighbour".into();
    let nodes = std::mem::take(&mut site.intent.nodes);
    site.settle().await;
    site.intent = kubemoor_model::services::ServiceIntent {
        cluster_name: "kubernetes".into(),
        nodes,
        ..Default::default()
    };
    site.want("first", "TCP/22");
    site.settle().await;

    let mut resources = site.cloud.balancer_resources();
    let append = |list: &mut Value, item| list.as_array_mut().unwrap().push(item);
    let link = |path: &str| json!({"id": format!("{ID_START}/{path}")});
    let mut balancer = resources.remove(BALANCER).unwrap();
    balancer["tags"] = json!({"cost": "7"});
    let parts = &mut balancer["properties"];
    parts["novelty"] = json!({"from": 2030});
    append(
        &mut parts["backendAddressPools"],
        json!({"name": "egress", "properties": {"backendIPConfigurations": []}}),
    );
    append(
        &mut parts["frontendIPConfigurations"],
        json!({"name": "egress", "properties": {"privateIPAllocationMethod": "Dynamic", "publicIPAddress": link("publicIPAddresses/by-name")}}),
    );
    let outbound = json!({"frontendIPConfigurations": [link("loadBalancers/kubernetes/frontendIPConfigurations/egress")], "backendAddressPool": link("loadBalancers/kubernetes/backendAddressPools/egress")});
    append(
        &mut parts["outboundRules"],
        json!({"name": "egress", "properties": outbound}),
    );
    site.cloud.set_resource(BALANCER, balancer);
    let mut group = resources.remove(GROUP).unwrap();
    let mut rule = group["properties"]["securityRules"][1].clone();
    (rule["name"], rule["properties"]["priority"]) = (json!("office"), json!(502));
    append(&mut group["properties"]["securityRules"], rule);
    site.cloud.set_resource(GROUP, group);

    let before = site.cloud.balancer_resources();
    site.want("web", "TCP/80");
    site.want("lodger", "TCP/443 azure-pip-name=by-name");
    site.settle().await;
    site.assert_all_served();
    site.delete("web");
    site.delete("lodger");
    site.settle().await;
    site.assert_resources(&before);

    site.delete_all().await;
    let after = site.cloud.balancer_resources();
    assert_eq!(
        after[BALANCER]["properties"]["outboundRules"],
        before[BALANCER]["properties"]["outboundRules"]
    );
    assert_eq!(
        after[GROUP]["properties"]["securityRules"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[tokio::test]
async fn an_invalid_or_rejected_service_keeps_what_it_has_and_holds_up_no_other() {
    let mut site = Site::start(&BY_INTERFACE).await;
    site.want("web", "TCP/80 range=192.0.2.0/24");
    site.settle().await;
    let before = site.cloud.balancer_resources();
    for (words, cause) in [
        ("range=192.0.2.1/24", "loadBalancerSourceRanges"),
        ("azure-allowed-ip-ranges=office", "azure-allowed-ip-ranges"),
        ("azure-allowed-ip-ranges=", "azure-allowed-ip-ranges"),
        (
            "azure-load-balancer-internal=True",
            "azure-load-balancer-internal",
        ),
        ("azure-load-balancer-tcp-idle-timeout=3", "tcp-idle-timeout"),
        ("azure-pls-create=true", "azure-pls-create"),
        ("azure-pip-name=absent", "no public IP absent"),
        ("azure-load-balancer-resource-group=nowhere", "nowhere"),
        (
            "internal azure-load-balancer-internal-subnet=absent",
            "subnets/absent",
        ),
        ("internal ip=192.0.2.1", "is not in"),
        ("SCTP/9", "SCTP"),
    ] {
        site.want("web", &format!("TCP/81 {words}"));
        site.settle().await;
        assert!(
            site.refusal("web").contains(cause),
            "{}",
            site.refusal("web")
        );
        assert_eq!(site.made, []);
    }
    site.want("other", "TCP/80");
    site.settle().await;
    assert_eq!(site.ports("other"), [80]);
    site.delete("other");
    site.settle().await;
    for words in [
        "TCP/81/http azure-load-balancer-health-probe-request-path=no-slash",
        "TCP/81 internal ip=10.224.0.4",
        "TCP/81 azure-dns-label-name=No_Good",
    ] {
        site.want("web", words);
        site.settle().await;
        assert_eq!(site.errors.len(), 1, "{words}");
        site.assert_resources(&before);
    }
}

#[tokio::test]
async fn a_write_that_failed_late_is_repeated_before_the_address_is_published() {
    for steps in 0..3 {
        let mut site = Site::start(&BY_INTERFACE).await;
        site.want("web", "TCP/80");
        site.run(steps).await;
        site.cloud.fail_next_operation("InternalServerError");
        site.settle().await;
        assert_eq!((site.errors.len(), site.ingress("web").len()), (1, 0));
        site.settle().await;
        site.assert_all_served();
        assert_eq!(site.count(CallKind::Write), 10);
    }
}

#[tokio::test]
async fn one_error_names_every_refused_key() {
    let site = Site::start(&BY_INTERFACE).await;
    let refused = json!({
        "loadBalancerSku": "Basic",
        "loadBalancerBackendPoolConfigurationType": "podIP",
        "multipleStandardLoadBalancerConfigurations": [{"name": "kubernetes"}],
        "networkResourceTenantID": "another",
    });
    let error = try_connect(
        &site.cloud,
        &changed(site.config.clone(), refused.clone()),
        &[],
        NO_METADATA,
    )
    .err()
    .unwrap()
    .to_string();
    assert!(
        refused
            .as_object()
            .unwrap()
            .keys()
            .all(|key| error.contains(key)),
        "{error}"
    );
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

//! The security group lets in whom a Service allows, and nobody else.

use super::*;

#[tokio::test]
async fn sources_are_shut_out_even_if_the_balancer_cannot_be_written() {
    let mut site = Site::small().await;
    site.want("web", "TCP/80");
    site.settle().await;
    let refusal = Fault::status(400).on_operation("LoadBalancers_CreateOrUpdate");
    site.cloud.server().inject(refusal);
    site.want("web", "TCP/80 TCP/443 range=192.0.2.0/24");
    site.settle().await;
    let admits = |source| site.cloud.admits(source, &site.ingress("web")[0], 80);
    assert_eq!([FRIEND, STRANGER].map(admits), [true, false]);
}

#[tokio::test]
async fn an_internal_service_forwards_only_once_others_are_denied() {
    let mut site = Site::small().await;
    let deny = "azure-deny-all-except-load-balancer-source-ranges=true";
    site.want(
        "web",
        &format!("TCP/80 internal ip=10.224.200.9 range=10.1.0.0/16 {deny}"),
    );
    while !site.run(1).await {
        let ports = site.cloud.serving("10.224.200.9").unwrap().ports;
        assert!(ports.is_empty() || site.security_rules().contains("deny-all"));
    }
    assert_eq!(site.ports("web"), [80]);
}

#[tokio::test]
async fn a_nodes_old_address_leaves_the_security_group() {
    let mut site = Site::small().await;
    site.want("web", "TCP/80 azure-disable-load-balancer-floating-ip=true");
    site.settle().await;
    let old = format!("\"{}\"", site.intent.nodes[0].internal_ips[0]);
    assert!(site.security_rules().contains(&old));
    site.edit_nodes(|nodes| nodes[0].internal_ips[0] = [10, 224, 9, 9].into());
    site.settle().await;
    let rules = site.security_rules();
    assert!(rules.contains("10.224.9.9") && !rules.contains(&old));
}

#[tokio::test]
async fn an_unknown_address_leaves_the_security_group_only_once_nothing_has_it() {
    let mut site = Site::small().await;
    site.want("web", "TCP/80 azure-disable-load-balancer-floating-ip=true");
    site.settle().await;
    let node = site.intent.nodes[0].clone();
    let address = format!("\"{}\"", node.internal_ips[0]);
    site.edit_nodes(|nodes| drop(nodes.remove(0)));
    site.restart();
    site.settle().await;
    assert!(site.security_rules().contains(&address));

    site.cloud.delete_machine(&node.name).unwrap();
    site.restart();
    site.settle().await;
    assert!(!site.security_rules().contains(&address));
}

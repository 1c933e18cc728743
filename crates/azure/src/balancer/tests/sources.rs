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

#[tokio::test]
async fn a_service_that_is_refused_is_narrowed_and_never_widened() {
    let to_nodes = "azure-disable-load-balancer-floating-ip=true";
    for (kind, fault) in [
        ("", "azure-pls-create=true"),
        (
            "azure-additional-public-ips=203.0.113.7",
            "azure-pip-name=absent",
        ),
        (to_nodes, "azure-load-balancer-internal=True"),
    ] {
        let mut site = Site::small().await;
        site.want("web", &format!("TCP/80 {kind}"));
        site.settle().await;
        assert_eq!(site.admits("web"), [true, true]);
        for (ranges, expected) in [
            ("range=203.0.113.0/24", [false, true]),
            ("range=192.0.2.0/24", [true, false]),
            ("", [true, false]),
        ] {
            site.want("web", &format!("TCP/80 TCP/81 {kind} {fault} {ranges}"));
            site.settle().await;
            site.refusal("web");
            assert_eq!(site.admits("web"), expected, "{fault} {ranges}");
            assert_eq!(site.ports("web"), [80]);
            assert!(!site.security_rules().contains("Internet"));
        }
    }
}

#[tokio::test]
async fn a_refused_internal_service_gets_the_deny_rule_that_it_asks_for() {
    let mut site = Site::small().await;
    let sources = |site: &Site| {
        site.report("web")
            .exposure
            .clone()
            .unwrap()
            .sources
            .to_string()
    };
    site.want("web", "TCP/80 internal");
    site.settle().await;
    assert_eq!(sources(&site), "VirtualNetwork");
    let deny = "azure-deny-all-except-load-balancer-source-ranges=true";
    site.want(
        "web",
        &format!("TCP/80 internal range=10.1.0.0/16 {deny} azure-pls-create=true"),
    );
    site.settle().await;
    assert_eq!(sources(&site), "10.1.0.0/16");
    assert!(site.security_rules().contains("deny-all"));
}

#[tokio::test]
async fn sources_are_shut_out_even_if_the_ip_cannot_be_written() {
    let mut site = Site::small().await;
    site.want("web", "TCP/80");
    site.settle().await;
    site.want(
        "web",
        "TCP/80 range=192.0.2.0/24 azure-dns-label-name=No_Good",
    );
    site.settle().await;
    assert_eq!((site.errors.len(), site.admits("web")), (1, [true, false]));
}

#[tokio::test]
async fn the_report_counts_the_rules_that_someone_else_wrote() {
    let mut site = Site::small().await;
    site.want("web", "TCP/80 range=192.0.2.0/24");
    site.settle().await;
    for (priority, access, source, expected) in [
        (300, "Allow", "*", [true, true]),
        (200, "Deny", "*", [false, false]),
        (100, "Allow", "203.0.113.9", [false, true]),
    ] {
        let mut group = site.cloud.balancer_resources().remove(GROUP).unwrap();
        let rule = json!({"name": format!("office-{priority}"), "properties": {
            "priority": priority, "access": access, "direction": "Inbound", "protocol": "*",
            "sourceAddressPrefix": source, "destinationAddressPrefix": "*", "destinationPortRange": "1-1024",
        }});
        (group["properties"]["securityRules"].as_array_mut().unwrap()).push(rule);
        site.cloud.set_resource(GROUP, group);
        site.settle().await;
        assert_eq!(site.admits("web"), expected);
    }
}

//! Services come, change and go.

use super::*;

#[tokio::test]
async fn an_update_keeps_the_address_unless_it_asks_for_another() {
    let mut site = Site::start(&BY_INTERFACE).await;
    let before = site.cloud.balancer_resources();
    for (words, keeps_address) in [
        ("TCP/80 IPv6", false),
        (
            "TCP/81 UDP/53 IPv6 IPv4 Local azure-dns-label-name=web",
            true,
        ),
        (
            "TCP/81 IPv6 range=2001:db8:1::/48 azure-disable-load-balancer-floating-ip=true",
            true,
        ),
        (
            "TCP/81 IPv6 azure-pip-ip-tags=RoutingPreference=Internet",
            false,
        ),
        ("TCP/81 azure-pip-name=by-name", false),
        ("TCP/81 azure-load-balancer-resource-group=ips", false),
        ("TCP/81 internal range=10.0.0.0/8", false),
        (
            "TCP/81 internal azure-load-balancer-internal-subnet=nodes ClientIP",
            true,
        ),
        ("TCP/81 internal ip=10.224.200.9", false),
        ("TCP/82 internal", true),
        (
            "TCP/82 internal azure-load-balancer-internal-subnet=front",
            false,
        ),
        ("TCP/82", false),
    ] {
        site.want("web", words);
        let old = site.ingress("web");
        site.settle().await;
        site.assert_all_served();
        assert_eq!(
            site.ingress("web")
                .iter()
                .any(|address| old.contains(address)),
            keeps_address,
            "{words}"
        );
    }
    site.delete_all().await;
    site.assert_resources(&before);
}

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
async fn a_crash_at_any_step_of_a_move_between_groups_leaks_no_ip() {
    let mut site = Site::small().await;
    let before = site.cloud.balancer_resources();
    for steps in 1..4 {
        site.want("web", "TCP/80 azure-load-balancer-resource-group=ips");
        site.settle().await;
        site.want("web", "TCP/80");
        assert!(!site.run(steps).await);
        site.restart();
        site.delete_all().await;
        site.assert_resources(&before);
    }
}

#[tokio::test]
async fn a_service_that_changes_at_any_step_leaves_nothing() {
    let mut site = Site::small().await;
    let before = site.cloud.balancer_resources();
    for (first, second) in [
        ("azure-pip-name=by-name", "azure-pip-name=by-spec"),
        ("internal range=10.0.0.0/8", "internal ip=10.224.200.9"),
    ] {
        for steps in 1..4 {
            site.want("web", &format!("TCP/80 {first}"));
            site.run(steps).await;
            site.forget_status("web");
            site.want("web", &format!("TCP/80 {second}"));
            site.settle().await;
            site.assert_all_served();
            site.delete_all().await;
            site.assert_resources(&before);
        }
    }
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
        assert_eq!(site.applied, []);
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
async fn a_stream_of_new_services_holds_up_no_earlier_one() {
    let mut site = Site::small().await;
    site.want("first", "TCP/80");
    site.run(1).await;
    site.want("second", "TCP/80");
    site.run(1).await;
    let written = &site.applied[0];
    assert_eq!(written.subject, subject("first"), "{written}");
}

#[tokio::test]
async fn one_error_names_every_refused_key() {
    let site = Site::start(&BY_INTERFACE).await;
    let refused = json!({
        "loadBalancerSku": "Basic",
        "loadBalancerBackendPoolConfigurationType": "podIP",
        "multipleStandardLoadBalancerConfigurations": [{"name": "kubernetes"}],
        "auxiliaryTokenProvider": {"secretName": "x"},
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

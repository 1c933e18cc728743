//! Services and Nodes come, change and go.

use kubemoor_model::services::Exclusion;
use kubemoor_sim::{Balancing, CallKind, Placement, Pool};

use super::{
    Site,
    corpus::{BY_ADDRESS, BY_INTERFACE},
    node,
};

#[tokio::test]
async fn a_hundred_services_share_their_writes_and_reads() {
    let mut site = Site::start(&BY_INTERFACE).await;
    (0..100).for_each(|number| site.want(&format!("web-{number}"), "TCP/80"));
    site.settle().await;
    site.assert_all_served();
    // The IPs, the balancer, the security group, two models and four machines.
    assert_eq!(site.count(CallKind::Write), 108);

    site.restart();
    site.settle().await;
    assert_eq!(site.count(CallKind::Write), 0);
    assert!(site.count(CallKind::Read) <= 10);

    site.want("late", "TCP/80");
    let scope = site.balancers.reconciler.scopes_of(&site.intent).remove(0);
    let observation = site
        .balancers
        .reconciler
        .clone()
        .read(&scope, &site.intent)
        .await
        .unwrap();
    let plan = observation.plan(&site.intent, &Default::default());
    assert_eq!(Vec::from_iter(plan.stages.iter().map(Vec::len)), [1, 2]);
}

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
async fn a_shared_address_outlives_its_first_service() {
    let mut site = Site::start(&BY_INTERFACE).await;
    let before = site.cloud.balancer_resources();
    site.want("owner", "TCP/80");
    site.settle().await;
    let address = site.ingress("owner").remove(0);
    site.want("guest", &format!("TCP/443 ip={address}"));
    site.want("rival", &format!("TCP/80 ip={address}"));
    site.settle().await;
    assert_eq!(site.ports("guest"), [80, 443]);
    assert!(site.refusal("rival").contains("port 80"));
    site.delete("rival");
    site.delete("owner");
    site.settle().await;
    assert_eq!(site.ports("guest"), [443]);
    assert!(
        site.balancers
            .leftovers
            .find(&site.intent)
            .await
            .unwrap()
            .is_empty()
    );
    let forgotten = kubemoor_model::services::ServiceIntent {
        services: Default::default(),
        ..site.intent.clone()
    };
    assert_eq!(
        site.balancers
            .leftovers
            .find(&forgotten)
            .await
            .unwrap()
            .len(),
        4
    );
    site.delete_all().await;
    site.assert_resources(&before);
}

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
async fn a_tag_with_the_reserved_value_keeps_its_spaces() {
    let mut site = Site::start(&BY_INTERFACE).await;
    site.want("web", "TCP/80");
    let mut service = (*site.intent.services[&super::subject("web")].service).clone();
    let key = "service.beta.kubernetes.io/azure-pip-tags";
    (service.annotations).insert(key.into(), "a = b ,z=Null ".into());
    site.insert(service);
    site.settle().await;
    let resources = site.cloud.balancer_resources();
    let tagged = resources.values().find(|it| it["tags"]["a"] == "b");
    assert_eq!(tagged.unwrap()["tags"]["z"], "Null ");
}

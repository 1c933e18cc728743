//! Private link services: what they follow, what they outlast, and whose they are.

use super::*;

const LINK: &str = "TCP/80 internal azure-pls-create=true";
const FIXED: &str = "10.224.200.1";
const LISTING: &str = "PrivateLinkServices_ListAll";
const PLS: &str = "service.beta.kubernetes.io/azure-pls";

impl AzureRig {
    /// The one private link service that exists, by its short name.
    fn link(&self) -> Option<(String, Value)> {
        let mut all = self.cloud.balancer_resources();
        all.retain(|name, _| name.contains("/privateLinkServices/"));
        assert!(all.len() <= 1, "{:?}", all.keys());
        all.pop_first()
    }

    async fn with_connected_link(words: &str) -> Self {
        let mut azure = Self::small().await;
        azure.want("web", words);
        azure.settle().await;
        azure.assert_all_served();
        (azure.cloud.connect_private_link(&azure.ingress("web")[0])).unwrap();
        azure
    }

    fn connections(&self, name: &str) -> Option<usize> {
        let link = self.cloud.private_link(&self.ingress(name)[0]);
        link.map(|it| it.connections)
    }
}

#[tokio::test]
async fn every_setting_is_changed_in_place_and_the_link_goes_with_its_service() {
    let mut azure = AzureRig::with_connected_link(LINK).await;
    let (name, _) = azure.link().unwrap();
    azure.edit("web", |service| {
        let settings = [
            ("ip-configuration-ip-address-count", "3"),
            ("ip-configuration-ip-address", " 10.224.9.2  10.224.9.1"),
            ("fqdns", "a.example b.example"),
            ("proxy-protocol", "True"),
            ("visibility", "one *"),
            ("auto-approval", "one two"),
        ];
        (service.annotations)
            .extend(settings.map(|(key, value)| (format!("{PLS}-{key}"), value.into())));
    });
    azure.restart();
    azure.settle().await;
    azure.assert_all_served();
    assert_eq!(
        (azure.count(CallKind::Write), azure.connections("web")),
        (1, Some(1))
    );
    let (same, link) = azure.link().unwrap();
    let properties = &link["properties"];
    let primary = &properties["ipConfigurations"][0]["properties"];
    assert_eq!(
        (same, &primary["privateIPAddress"], &primary["primary"]),
        (name, &json!("10.224.9.2"), &json!(true))
    );
    assert_eq!(properties["ipConfigurations"].as_array().unwrap().len(), 3);
    assert_eq!(properties["fqdns"], json!(["a.example", "b.example"]));
    assert_eq!(properties["enableProxyProtocol"], true);
    assert_eq!(properties["visibility"]["subscriptions"], json!(["*"]));
    assert_eq!(
        properties["autoApproval"]["subscriptions"],
        json!(["one", "two"])
    );
    assert!(azure.report("web").details[0].contains("has 1 live connections"));

    let listeners = kubemoor_sim::Carrying::wiring(&azure.cloud).listeners;
    let proxied = kubemoor_sim::Delivery::Proxied {
        from: [10, 224, 9, 2].into(),
        proxy_protocol: Some(2),
    };
    assert_eq!(
        listeners.iter().filter(|it| it.delivery == proxied).count(),
        1
    );

    azure.delete_all().await;
    assert_eq!(azure.link(), None);
}

#[tokio::test]
async fn no_edit_cuts_off_a_live_connection() {
    let mut azure = AzureRig::with_connected_link(LINK).await;
    let before = azure.cloud.balancer_resources();
    for (words, cause) in [
        (
            format!("{LINK} azure-load-balancer-internal-subnet=front"),
            "1 live connections",
        ),
        (format!("{LINK} ip={FIXED}"), "1 live connections"),
        (
            format!("TCP/80 azure-pls-create=true {TO_NODES}"),
            "1 live connections",
        ),
        ("TCP/80".into(), "1 live connections"),
        (format!("{LINK} azure-pls-name=other"), "can't be renamed"),
        (
            format!("{LINK} azure-pls-resource-group=ips"),
            "can't be renamed or moved",
        ),
        (
            format!("{LINK} azure-pls-ip-configuration-ip-address=10.9.9.9"),
            "is not in",
        ),
    ] {
        azure.want("web", &words);
        azure.restart();
        azure.settle().await;
        assert!(
            azure.refusal("web").contains(cause),
            "{}",
            azure.refusal("web")
        );
        azure.assert_resources(&before);
    }
}

#[tokio::test]
async fn a_link_without_connections_follows_its_frontend_after_a_crash_at_any_step() {
    let mut azure = AzureRig::small().await;
    let before = azure.cloud.balancer_resources();
    for steps in 0.. {
        azure.want("web", LINK);
        azure.settle().await;
        azure.want(
            "web",
            &format!("{LINK} ip={FIXED} azure-pls-resource-group=ips"),
        );
        let is_done = azure.run(steps).await;
        azure.restart();
        azure.settle().await;
        azure.assert_all_served();
        let base = azure.intent.services[&subject("web")]
            .service
            .balancer_name();
        assert_eq!(
            azure.link().unwrap().0,
            format!("ips/privateLinkServices/pls-{base}")
        );
        assert_eq!(
            (&*azure.ingress("web")[0], azure.connections("web")),
            (FIXED, Some(0))
        );
        azure.delete("web");
        azure.run(steps).await;
        azure.restart();
        azure.delete_all().await;
        azure.assert_resources(&before);
        if is_done {
            break;
        }
    }
}

#[tokio::test]
async fn a_link_outlives_its_annotation_but_not_its_service() {
    let mut azure = AzureRig::with_connected_link(&format!(
        "{LINK} azure-pls-name=mine azure-pls-resource-group=ips"
    ))
    .await;
    azure.want("web", "TCP/80 internal");
    azure.restart();
    azure.settle().await;
    assert_eq!(
        (azure.count(CallKind::Write), azure.connections("web")),
        (0, Some(1))
    );
    assert!(
        azure
            .warning("web", EventReason::ImmutableSetting)
            .contains("mine")
    );
    azure.delete_all().await;
    assert_eq!(azure.link(), None);
}

#[tokio::test]
async fn services_on_one_frontend_share_its_link_and_only_its_owner_sets_it_up() {
    let mut azure =
        AzureRig::with_connected_link(&format!("{LINK} ip={FIXED} azure-pls-fqdns=a")).await;
    let guest = format!("TCP/81 internal ip={FIXED} azure-pls-create=true");
    azure.want("guest", &format!("{guest} azure-pls-visibility=*"));
    azure.settle().await;
    assert!(azure.refusal("guest").ends_with("the Service default/web"));
    let before = azure.link();
    azure.want("guest", &guest);
    azure.delete("web");
    azure.settle().await;
    azure.assert_all_served();
    assert_eq!(azure.link(), before);

    azure.want("web", &format!("{LINK} ip={FIXED}"));
    azure.settle().await;
    azure.delete_all().await;
    assert_eq!((azure.link(), azure.errors.first()), (None, None));
}

#[tokio::test]
async fn no_link_exposes_or_replaces_what_is_anothers() {
    let mut azure = AzureRig::small().await;
    azure.want("pay/db", &format!("TCP/5432 internal ip={FIXED}"));
    azure.want("web", &format!("{LINK} azure-pls-name=mine"));
    azure.settle().await;
    let before = azure.link();
    azure.want("spy", &format!("{LINK} ip={FIXED}"));
    azure.want("namesake", &format!("{LINK} azure-pls-name=Mine"));
    azure.settle().await;
    assert!(azure.refusal("spy").contains("not of this namespace"));
    assert!(azure.refusal("namesake").contains("on another frontend"));
    assert_eq!(azure.link(), before);

    // Without its tags, it is one that somebody made by hand.
    let (name, mut link) = before.unwrap();
    link["tags"] = json!({});
    azure.cloud.set_resource(&name, link.clone());
    azure.settle().await;
    assert!(azure.refusal("web").contains("did not make"));
    azure.delete("web");
    azure.settle().await;
    assert!(azure.refusal("web").contains("delete that first"));
    assert_eq!(azure.link(), Some((name, link)));
}

#[tokio::test]
async fn a_link_that_azure_would_not_make_is_refused_before_any_write() {
    let count = "azure-pls-ip-configuration-ip-address-count";
    let two = "azure-pls-ip-configuration-ip-address=10.224.9.1+10.224.9.2";
    for (corpus, words, cause) in [
        (
            &BY_INTERFACE,
            "TCP/80 azure-pls-create=true".into(),
            "combined with a public address",
        ),
        (
            &BY_INTERFACE,
            format!("{LINK} IPv6"),
            "combined with spec.ipFamilies",
        ),
        (
            &BY_ADDRESS,
            LINK.into(),
            "combined with loadBalancerBackendPoolConfigurationType",
        ),
        (&BY_INTERFACE, format!("{LINK} {count}=9"), "from 1 to 8"),
        (&BY_INTERFACE, format!("{LINK} {two}"), count),
        (
            &BY_INTERFACE,
            format!("{LINK} azure-pls-ip-configuration-ip-address=fd00::1"),
            "IPv4",
        ),
        (
            &BY_INTERFACE,
            format!("{LINK} azure-pls-name=../a"),
            "plain name",
        ),
    ] {
        let mut azure = AzureRig::start(corpus).await;
        azure.want("web", &words);
        azure.settle().await;
        assert!(
            azure.refusal("web").contains(cause),
            "{}",
            azure.refusal("web")
        );
        assert_eq!(azure.count(CallKind::Write), 0);
    }
}

#[tokio::test]
async fn a_link_that_cannot_be_read_holds_up_only_its_service() {
    let mut azure = AzureRig::with_connected_link(LINK).await;
    let denied = Fault::status(403).on_operation("PrivateLinkServices_Get");
    azure.cloud.server().inject(denied);
    azure.want("other", "TCP/80 internal");
    azure.delete("web");
    azure.settle().await;
    assert!(matches!(
        azure.report("web").status,
        ServiceStatus::Unknown(_)
    ));
    assert_eq!(
        (azure.ports("other"), azure.connections("web")),
        (vec![80], Some(1))
    );
}

#[tokio::test]
async fn a_departed_services_link_is_pruned_unless_it_has_connections() {
    let mut azure = AzureRig::with_connected_link(LINK).await;
    azure.want("idle", &format!("{LINK} azure-pls-resource-group=ips"));
    azure.settle().await;
    ["web", "idle"].iter().for_each(|name| azure.orphan(name));
    let found = azure.leftovers().await;
    let links = found.iter().filter(|it| it.kind == "private link service");
    let links = BTreeMap::from_iter(links.map(|it| (&*it.service, it.departed.is_some())));
    assert_eq!(
        links,
        [("default/idle", true), ("default/web", false)].into()
    );
    azure.prune().await.unwrap();
    assert_eq!(
        azure.link().unwrap().1["tags"]["k8s-azure-owner-service"],
        "default/web"
    );
}

#[tokio::test]
async fn a_departed_guest_is_not_pruned_from_under_live_connections() {
    let mut azure = AzureRig::with_connected_link(&format!("{LINK} ip={FIXED}")).await;
    azure.want("guest", &format!("TCP/81 internal ip={FIXED}"));
    azure.settle().await;
    azure.delete("web");
    azure.settle().await;
    azure.orphan("guest");
    let before = azure.cloud.balancer_resources();
    let found = azure.leftovers().await;
    assert!(found.iter().any(|it| it.kind == "load-balancing rule"));
    assert!(found.iter().all(|it| it.departed.is_none()), "{found:#?}");
    azure.prune().await.unwrap();
    azure.assert_resources(&before);
}

#[tokio::test]
async fn no_leftover_is_judged_while_links_cannot_be_listed() {
    let mut azure = AzureRig::with_connected_link(LINK).await;
    azure.orphan("web");
    azure
        .cloud
        .server()
        .inject(Fault::status(500).on_operation(LISTING));
    let error = azure.rig.leftovers().await.unwrap_err();
    assert!(error.message.contains("cannot be listed"), "{error}");
}

#[tokio::test]
async fn a_service_that_left_a_shared_frontend_is_not_held_by_its_connections() {
    let mut azure = AzureRig::small().await;
    azure.want("web", &format!("{LINK} ip={FIXED}"));
    azure.settle().await;
    azure.want("guest", &format!("TCP/81 internal ip={FIXED}"));
    azure.settle().await;
    let moved = "internal azure-pls-create=true azure-load-balancer-internal-subnet=front";
    azure.want("web", &format!("TCP/80 {moved}"));
    azure.settle().await;
    azure.assert_all_served();
    assert_ne!(azure.ingress("web"), azure.ingress("guest"));

    azure.cloud.connect_private_link(FIXED).unwrap();
    azure.want("web", &format!("TCP/82 {moved}"));
    azure.settle().await;
    azure.assert_all_served();
    assert_eq!(
        (azure.ports("web"), azure.connections("guest")),
        (vec![82], Some(1))
    );
}

#[tokio::test]
async fn no_edit_leaves_a_frontend_whose_link_cannot_be_read() {
    let guarded = format!("{LINK} range=10.1.0.0/16 {DENY}");
    let mut azure = AzureRig::with_connected_link(&guarded).await;
    let before = azure.cloud.balancer_resources();
    for operation in [LISTING, "PrivateLinkServices_Get"] {
        azure
            .cloud
            .server()
            .inject(Fault::status(403).on_operation(operation));
    }
    azure.want(
        "web",
        &format!("{guarded} azure-load-balancer-internal-subnet=front"),
    );
    azure.restart();
    azure.settle().await;
    assert!(matches!(
        azure.report("web").status,
        ServiceStatus::Unknown(_)
    ));
    assert_eq!(azure.count(CallKind::Write), 0);
    azure.assert_resources(&before);

    // An edit that keeps the frontend still goes through.
    azure.want("web", &format!("{LINK} range=10.2.0.0/16 {DENY}"));
    azure.settle().await;
    assert!(azure.security_rules().contains("10.2.0.0/16"));
}

#[tokio::test]
async fn the_checker_keeps_live_connections_from_a_planner_that_would_end_them() {
    let mut azure = AzureRig::with_connected_link(LINK).await;
    let leaves: checker::Mislead = |_, intent| checker::web(intent).leaving = true;
    azure
        .run_tampered(leaves, "would lose the live connections")
        .await;
    assert_eq!(azure.connections("web"), Some(1));
}

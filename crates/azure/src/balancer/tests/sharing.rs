//! Services share addresses and documents with each other, and with what is not ours.

use fastrand::Rng;

use super::*;

#[tokio::test]
async fn a_shared_address_outlives_its_first_service() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    let before = azure.cloud.balancer_resources();
    azure.want("owner", "TCP/80");
    azure.settle().await;
    let address = azure.ingress("owner").remove(0);
    azure.want("guest", &format!("TCP/443 ip={address}"));
    azure.want("rival", &format!("TCP/80 ip={address}"));
    azure.settle().await;
    assert_eq!(azure.ports("guest"), [80, 443]);
    assert!(azure.refusal("rival").contains("port 80"));
    azure.delete("rival");
    azure.delete("owner");
    azure.settle().await;
    assert_eq!(azure.ports("guest"), [443]);
    assert_eq!(azure.leftovers().await, []);
    azure.delete_all().await;
    azure.assert_resources(&before);
}

#[tokio::test]
async fn an_ip_goes_with_an_heir_that_never_had_a_frontend_or_a_status() {
    for guests in [&["tenant/guest"][..], &["tenant/guest", "second"]] {
        let mut azure = AzureRig::small().await;
        azure.config["systemTags"] = "aks-".into();
        azure.restart();
        let before = azure.cloud.balancer_resources();
        azure.want("owner", "TCP/80");
        azure.settle().await;
        let address = azure.ingress("owner").remove(0);
        azure.delete("owner");
        while azure.cloud.serving(&address).is_some() {
            azure.run(1).await;
        }
        for (port, guest) in (80..).zip(guests) {
            azure.want(guest, &format!("TCP/{port} ip={address}"));
        }
        let refusal = Fault::status(400).on_operation("LoadBalancers_CreateOrUpdate");
        azure.cloud.server().inject(refusal);
        azure.settle().await;
        azure.settle().await;
        assert_eq!(azure.report("owner").status, ServiceStatus::Removed);
        assert_eq!(azure.ingress(guests[0]), [""; 0]);
        assert_ne!(azure.cloud.held_for_services(), [""; 0]);

        azure.cloud.server().clear_faults();
        for guest in guests {
            azure.restart();
            azure.delete(guest);
            azure.run(1).await;
        }
        azure.restart();
        azure.delete_all().await;
        azure.assert_resources(&before);
    }
}

#[tokio::test]
async fn what_is_not_ours_survives() {
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    azure.want("theirs", "TCP/80");
    azure.intent.cluster_name = "neighbour".into();
    let nodes = std::mem::take(&mut azure.intent.nodes);
    azure.settle().await;
    azure.intent = ServiceIntent {
        cluster_name: "kubernetes".into(),
        nodes,
        ..Default::default()
    };
    azure.want("first", "TCP/22");
    azure.settle().await;

    let mut resources = azure.cloud.balancer_resources();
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
    let outbound = json!({"protocol": "All", "frontendIPConfigurations": [link("loadBalancers/kubernetes/frontendIPConfigurations/egress")], "backendAddressPool": link("loadBalancers/kubernetes/backendAddressPools/egress")});
    append(
        &mut parts["outboundRules"],
        json!({"name": "egress", "properties": outbound}),
    );
    azure.cloud.set_resource(BALANCER, balancer);
    let mut group = resources.remove(GROUP).unwrap();
    let mut rule = group["properties"]["securityRules"][1].clone();
    (rule["name"], rule["properties"]["priority"]) = (json!("office"), json!(502));
    append(&mut group["properties"]["securityRules"], rule);
    azure.cloud.set_resource(GROUP, group);

    let before = azure.cloud.balancer_resources();
    azure.want("web", "TCP/80");
    azure.want("lodger", "TCP/443 azure-pip-name=by-name");
    azure.settle().await;
    azure.assert_all_served();
    azure.delete("web");
    azure.delete("lodger");
    azure.settle().await;
    azure.assert_resources(&before);

    azure.delete_all().await;
    let after = azure.cloud.balancer_resources();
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
async fn the_ip_of_a_namesake_in_a_cluster_of_the_same_name_is_left_alone() {
    let mut azure = AzureRig::small().await;
    let name = "ips/publicIPAddresses/far";
    let mut ip = azure.cloud.balancer_resources().remove(name).unwrap();
    ip["tags"] =
        json!({"k8s-azure-service": "default/web", "k8s-azure-cluster-name": "kubernetes"});
    ip["properties"]["ipConfiguration"] = json!({"id": "/their/frontend"});
    azure.cloud.set_resource(name, ip);
    let before = azure.cloud.balancer_resources();
    azure.want("web", "TCP/80 azure-load-balancer-resource-group=ips");
    azure.settle().await;
    azure.delete_all().await;
    azure.assert_resources(&before);
}

#[tokio::test]
async fn a_port_that_changes_hands_is_never_open_to_its_old_sources() {
    let mut azure = AzureRig::small().await;
    let address = azure.address_of("by-name");
    azure.want("a", "TCP/80 azure-pip-name=by-name");
    azure.settle().await;
    azure.want("a", "TCP/81 azure-pip-name=by-name");
    azure.want("b", "TCP/80 azure-pip-name=by-name range=192.0.2.0/24");
    let has_rule = |azure: &AzureRig| {
        let base = azure.intent.services[&subject("b")].service.balancer_name();
        let balancer = &azure.cloud.balancer_resources()["cluster-rg/loadBalancers/kubernetes"];
        balancer.to_string().contains(&format!("{base}-TCP-80"))
    };
    while !azure.run(1).await {
        assert!(!(has_rule(&azure) && azure.cloud.admits(STRANGER, &address, 80)));
    }
    azure.assert_all_served();
    assert!(azure.cloud.admits(FRIEND, &address, 80) && azure.cloud.admits(STRANGER, &address, 81));
}

const NAMES: [&str; 4] = ["open-0", "open-1", "guarded-0", "guarded-1"];
const PLACES: [&str; 8] = [
    "",
    "",
    "azure-pip-name=by-name",
    "azure-pip-name=by-name",
    "azure-pip-name=by-spec",
    "azure-load-balancer-resource-group=ips",
    "internal",
    "internal azure-load-balancer-internal-subnet=front",
];
const PORTS: [&str; 4] = ["TCP/80", "TCP/81", "TCP/80 TCP/82", "TCP/83 Local"];
const EXTRAS: [&str; 6] = [
    "port_80_no_lb_rule=true",
    "azure-disable-load-balancer-floating-ip=true azure-deny-all-except-load-balancer-source-ranges=true",
    "",
    "",
    "azure-disable-load-balancer-floating-ip=true",
    "azure-deny-all-except-load-balancer-source-ranges=true",
];
const RANGES: [&str; 2] = ["range=192.0.2.0/24", "range=198.51.100.0/24"];

/// Services change at random, half-way through their writes.
#[tokio::test]
async fn no_history_opens_a_limited_service_or_leaves_anything() {
    futures::future::join_all((0..6).map(walk)).await;
}

async fn walk(seed: u64) {
    let (mut azure, mut random) = (AzureRig::small().await, Rng::with_seed(seed));
    azure.cloud.server().keep_answers();
    let (mut story, mut theirs) = (format!("seed {seed}:"), azure.cloud.belongings());
    for _ in 0..40 {
        let (name, choice) = (random.choice(NAMES).unwrap(), random.u8(..10));
        story += &format!("\n{choice} {name} ");
        match choice {
            0..5 => {
                let ranges: &[_] = if name.starts_with("open") {
                    &[""]
                } else {
                    &RANGES
                };
                let words = [&PLACES[..], &PORTS, &EXTRAS, ranges];
                let words = words.map(|list| *random.choice(list).unwrap()).join(" ");
                azure.want(name, &words);
                story += &words;
            }
            5 if azure.intent.services.contains_key(&subject(name)) => azure.delete(name),
            6 => azure.restart(),
            7 => {
                assert_eq!(azure.cloud.belongings(), theirs, "{story}");
                story += &azure.cloud.meddle(random.u64(..));
                theirs = azure.cloud.belongings();
            }
            8 => {
                let stale = Effect::Stale(Duration::from_secs(60));
                let (effect, kind) = match random.u8(..3) {
                    0 => (Effect::LoseReply, CallKind::Write),
                    1 => (Effect::Partial, CallKind::Read),
                    _ => (stale, CallKind::Read),
                };
                story += &format!("{effect:?}");
                let times = if kind == CallKind::Read { 20 } else { 1 };
                let fault = Fault::new(effect).on_kind(kind).times(times);
                azure.cloud.server().inject(fault);
            }
            _ => {}
        }
        for _ in 0..random.u8(..4) {
            azure.run(1).await;
            story.extend(azure.applied.iter().map(|change| format!("\n    {change}")));
            assert_eq!(exposed(&azure), [""; 0], "{story}");
        }
    }
    azure.cloud.server().clear_faults();
    azure.settle().await;
    azure.settle().await;
    assert_eq!(
        (azure.applied.len(), &azure.errors[..]),
        (0, &[][..]),
        "{story}"
    );
    for status in azure.reports.values().map(|report| &report.status) {
        let is_clash =
            matches!(status, ServiceStatus::Refused(why) if why.message.contains("is taken"));
        assert!(
            is_clash || matches!(status, ServiceStatus::Served(_) | ServiceStatus::Removed),
            "{status:?} {story}"
        );
    }
    azure.delete_all().await;
    assert_eq!(azure.cloud.held_for_services(), [""; 0], "{story}");
    assert_eq!(azure.cloud.belongings(), theirs, "{story}");
}

/// The rules of source-limited Services that a stranger can reach.
fn exposed(azure: &AzureRig) -> Vec<String> {
    let resources = azure.cloud.balancer_resources();
    let Some(balancer) = resources.get("cluster-rg/loadBalancers/kubernetes") else {
        return Vec::new();
    };
    let parts = |kind: &str| balancer["properties"][kind].as_array().unwrap().iter();
    let limited = [NAMES[2], NAMES[3]].map(|name| format!("{:x}", md5::compute(name)));
    let is_exposed = |rule: &&serde_json::Value| {
        let (name, rule) = (rule["name"].as_str().unwrap(), &rule["properties"]);
        let link = rule["frontendIPConfiguration"]["id"].as_str().unwrap();
        let frontend = parts("frontendIPConfigurations")
            .find(|frontend| link.rsplit('/').next() == frontend["name"].as_str());
        let ip = frontend.unwrap()["properties"]["publicIPAddress"]["id"].as_str();
        let ip: Vec<_> = ip.unwrap().split('/').collect();
        let ip = &resources[&format!("{}/publicIPAddresses/{}", ip[4], ip[8])];
        let address = ip["properties"]["ipAddress"].as_str().unwrap();
        let port = rule["frontendPort"].as_u64().unwrap() as u16;
        limited.iter().any(|uid| name.contains(&uid[..31]))
            && azure.cloud.admits(STRANGER, address, port)
    };
    let rules = parts("loadBalancingRules").filter(is_exposed);
    rules.map(|rule| rule["name"].to_string()).collect()
}

//! What upstream built for the corpus, as recorded in `fixtures/`, against what we build.

use std::collections::{BTreeMap, BTreeSet};

use kubemoor_model::{Change, EventReason, IpFamily, services::Service};
use kubemoor_sim::{Balancing, CallKind, Cloud, Placement, Pool};
use serde_json::{Value, json};

use super::{
    AzureRig,
    corpus::{ALL, BY_INTERFACE, Corpus},
    node,
    peer::ID_START,
    service,
};
use crate::balancer::spec::keys;

fn read(path: &str) -> String {
    std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

pub(super) fn fixture(corpus: &Corpus) -> (Vec<Service>, BTreeMap<String, Value>) {
    let text = read(&format!("fixtures/{}.json", corpus.name)).replace('~', ID_START);
    let mut fixture: Value = serde_json::from_str(&text).unwrap();
    let services = fixture["services"]
        .as_array()
        .unwrap()
        .iter()
        .map(service)
        .collect();
    (
        services,
        serde_json::from_value(fixture["resources"].take()).unwrap(),
    )
}

#[tokio::test]
async fn what_upstream_built_is_adopted_without_a_write_and_can_be_deleted() {
    for corpus in ALL {
        let mut azure = AzureRig::start(corpus).await;
        let (before, (services, resources)) = (azure.cloud.balancer_resources(), fixture(corpus));
        for (name, resource) in resources {
            azure.cloud.set_resource(&name, resource);
        }
        services
            .iter()
            .for_each(|service| azure.put(service.clone()));
        azure.settle().await;
        assert_eq!(azure.count(CallKind::Write), 0, "{:#?}", azure.applied);
        azure.assert_all_served();
        assert!(
            azure.count(CallKind::Read) <= 20,
            "{:?}",
            azure.cloud.server().log().summary()
        );
        for service in &services {
            // Upstream's deny rule misses internal IPv6, and only that deserves a word.
            let is_unguarded = service.families.contains(&IpFamily::V6)
                && [
                    "azure-load-balancer-internal",
                    "azure-deny-all-except-load-balancer-source-ranges",
                ]
                .iter()
                .all(|key| {
                    service
                        .annotation(&format!("{}{key}", keys::PREFIX))
                        .is_some()
                });
            let expected = match &*service.name {
                "patient" => Some(EventReason::IgnoredAnnotation),
                _ => is_unguarded.then_some(EventReason::SourceRangesIgnored),
            };
            let reasons = azure
                .report(&service.name)
                .events
                .iter()
                .map(|it| it.reason);
            assert_eq!(
                Vec::from_iter(reasons),
                Vec::from_iter(expected),
                "{}",
                service.name
            );
            assert_eq!(
                azure.intent.services[&service.subject()].service.ingress,
                service.ingress
            );
        }
        azure.delete_all().await;
        let after = azure.cloud.balancer_resources();
        assert!(after.keys().eq(before.keys()), "{:?}", after.keys());
        let rules = &after["cluster-rg/networkSecurityGroups/nsg"]["properties"]["securityRules"];
        assert_eq!(rules.as_array(), Some(&Vec::new()));
    }
}

/// This one was recorded against another mock of Azure than our simulator.
#[tokio::test]
async fn a_small_cluster_of_upstreams_is_adopted_without_a_write() {
    let group = "/subscriptions/00000000-0000-0000-0000-000000000001/resourceGroups/lab";
    let text = read("fixtures/small-cluster.json")
        .replace(&format!("{group}/providers/Microsoft.Network"), ID_START);
    let recorded: Value = serde_json::from_str(&text).unwrap();
    let mut azure = AzureRig::start(&BY_INTERFACE).await;
    let mut machines = azure
        .cloud
        .add_vms(&Pool::new("pool", Placement::Uniform), 2);
    machines.extend(
        azure
            .cloud
            .add_vms(&Pool::new("vm", Placement::Standalone), 1),
    );
    azure.edit_nodes(|nodes| *nodes = machines.iter().map(node).collect());
    for (id, resource) in recorded["resources"].as_object().unwrap() {
        if let Some(name) = id
            .strip_prefix(ID_START)
            .filter(|name| !name.starts_with("/networkInterfaces"))
        {
            azure
                .cloud
                .set_resource(&format!("cluster-rg{name}"), resource.clone());
        }
    }
    let pools = ["kubernetes", "kubernetes-internal"]
        .map(|name| format!("{ID_START}/loadBalancers/{name}/backendAddressPools/kubernetes"));
    for member in [
        "model/pool",
        "machine/pool000000",
        "machine/pool000001",
        "machine/vm-0",
    ] {
        azure.cloud.set_resource(member, json!([pools, []]));
    }
    recorded["services"]
        .as_array()
        .unwrap()
        .iter()
        .for_each(|object| azure.put(service(object)));
    azure.settle().await;
    azure.assert_all_served();
    assert_eq!(azure.count(CallKind::Write), 0);
    assert_eq!(azure.ingress("internal"), ["10.224.0.7"]);
}

#[tokio::test]
async fn we_build_what_upstream_builds() {
    for corpus in ALL {
        let mut azure = AzureRig::start(corpus).await;
        let (services, resources) = fixture(corpus);
        for (age, service) in (0..).zip(&services) {
            let created = jiff::Timestamp::from_second(age).ok();
            azure.put(Service {
                ingress: Vec::new(),
                created,
                ..service.clone()
            });
        }
        let listed = azure.planned().await.unwrap();
        azure.settle().await;
        azure.assert_all_served();
        let outline = |changes: &[Change]| {
            BTreeSet::from_iter(changes.iter().map(|change| {
                format!("{:?} {} {}", change.action, change.resource, change.subject)
            }))
        };
        let (listed, made) = (outline(&listed), outline(&azure.applied));
        assert_eq!(Vec::from_iter(listed.symmetric_difference(&made)), [""; 0]);

        let built = services
            .iter()
            .map(|service| &*azure.intent.services[&service.subject()].service);
        let mut ours = facts(&azure.cloud.balancer_resources(), built);
        // Upstream lacks the rules that keep the virtual network from internal IPv6.
        ours.retain(|fact| !fact.contains("[k8s-azure-lb_deny_IPv6_"));
        let theirs = facts(&resources, services.iter());
        let (extra, lacking) = (
            Vec::from_iter(ours.difference(&theirs)),
            Vec::from_iter(theirs.difference(&ours)),
        );
        assert!(
            extra.is_empty() && lacking.is_empty(),
            "only ours: {extra:#?}\nonly upstream's: {lacking:#?}"
        );
    }
}

/// Every value with its path, less what depends on the order of writes: places in lists, the
/// priorities of security rules, and which address the cloud picked.
fn facts<'a>(
    resources: &BTreeMap<String, Value>,
    services: impl Iterator<Item = &'a Service>,
) -> BTreeSet<String> {
    let mut names = BTreeMap::new();
    for service in services {
        for address in service.ingress.iter().map(ToString::to_string) {
            let name = format!(
                "{} of {}",
                if address.contains(':') {
                    "IPv6"
                } else {
                    "IPv4"
                },
                service.name
            );
            names.entry(address).or_insert(name);
        }
    }
    let mut facts = BTreeSet::new();
    let mut pending = Vec::from_iter(
        resources
            .iter()
            .map(|(name, resource)| (name.clone(), resource)),
    );
    while let Some((path, value)) = pending.pop() {
        match value {
            Value::Object(fields) => {
                let compared = fields.iter().filter(|(field, _)| match field.as_str() {
                    "privateIPAddress" if path.contains("/privateLinkServices/") => {
                        value["privateIPAllocationMethod"] == "Static"
                    }
                    other => other != "priority",
                });
                pending.extend(compared.map(|(field, value)| (format!("{path}.{field}"), value)));
            }
            Value::Array(items) => pending.extend(items.iter().map(|item| {
                (
                    format!("{path}[{}]", item["name"].as_str().unwrap_or_default()),
                    item,
                )
            })),
            Value::String(text) => {
                _ = facts.insert(format!("{path}={}", names.get(text).unwrap_or(text)))
            }
            other => _ = facts.insert(format!("{path}={other}")),
        }
    }
    facts
}

#[test]
fn the_manual_and_the_corpus_have_every_annotation() {
    let catalog = keys::catalog();
    let known = BTreeSet::from_iter(
        catalog
            .known
            .iter()
            .filter_map(|key| key.strip_prefix(keys::PREFIX)),
    );
    let manual = ["load-balancers", "private-links"]
        .map(|it| read(&format!("../../docs/reference/azure-{it}.md")));
    let first_cells = (manual.iter().flat_map(|page| page.split("\n## ")))
        .filter(|section| section.starts_with("Annotations"))
        .flat_map(str::lines)
        .filter_map(|line| line.strip_prefix('|')?.split('|').next());
    assert_eq!(
        known,
        first_cells
            .flat_map(|cell| cell.split('`').skip(1).step_by(2))
            .collect()
    );

    let corpus = Value::from_iter(ALL.iter().flat_map(|it| it.services())).to_string();
    let unused = known
        .iter()
        .filter(|key| !corpus.contains(&format!("{}\"", key.trim_start_matches("port_{N}"))));
    assert_eq!(Vec::from_iter(unused), [&""; 0]);
}

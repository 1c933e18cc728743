//! The plans and the writes for the recorded corpora, as stored in `fixtures/snapshots/`. With
//! `KUBEMOOR_RECORD` set, the test rewrites them.

use kubemoor_rig::Snapshot;

use super::{oracle::fixture, *};

/// The simulator, or the order of writes, decides these fields.
const UNSTABLE: [&str; 6] = [
    "etag",
    "provisioningState",
    "priority",
    "resourceGuid",
    "tier",
    "type",
];

#[tokio::test]
async fn plans_and_writes_are_as_stored() {
    for corpus in [&BY_INTERFACE, &BY_ADDRESS] {
        let mut azure = AzureRig::start(corpus).await;
        for (age, service) in (0..).zip(fixture(corpus).0) {
            azure.put(Service {
                ingress: Vec::new(),
                created: jiff::Timestamp::from_second(age).ok(),
                ..service
            });
        }
        let listed = azure.planned().await.unwrap();
        azure.settle().await;
        azure.assert_all_served();
        let aliases = Aliases::of(&azure);
        compare(corpus, "build-plan", plan(&listed, &aliases));
        compare(corpus, "build-writes", writes(&azure.cloud, &aliases));
        azure.cloud.server().log().reset();
        azure.rig.delete_all();
        let listed = azure.planned().await.unwrap();
        azure.delete_all().await;
        compare(corpus, "delete-plan", plan(&listed, &aliases));
        compare(corpus, "delete-writes", writes(&azure.cloud, &aliases));
    }
}

fn compare(corpus: &Corpus, name: &str, lines: BTreeSet<String>) {
    let (snapshot, name) = (
        Snapshot::from_iter(lines),
        format!("{}-{name}.txt", corpus.name),
    );
    (snapshot.assert_pinned(env!("CARGO_MANIFEST_DIR"), &name)).unwrap();
}

/// Readable stand-ins for the addresses that the simulator picks, and for names made from UIDs.
struct Aliases {
    addresses: BTreeMap<String, String>,
    names: Vec<(String, String)>,
}

impl Aliases {
    fn of(azure: &AzureRig) -> Self {
        let (mut addresses, mut names) = (BTreeMap::new(), Vec::new());
        for Wanted { service, .. } in azure.intent.services.values() {
            for address in service.ingress.iter().map(ToString::to_string) {
                let family = if address.contains(':') { 6 } else { 4 };
                let alias = format!("IPv{family} of {}", service.name);
                addresses.entry(address).or_insert(alias);
            }
            names.push((service.balancer_name(), format!("<{}>", service.name)));
        }
        names.push((ID_START.to_owned(), "~".to_owned()));
        Self { addresses, names }
    }

    fn apply(&self, text: &str) -> String {
        let text = self.addresses.get(text).map_or(text, String::as_str);
        (self.names.iter()).fold(text.to_owned(), |text, (name, alias)| {
            text.replace(name, alias)
        })
    }

    fn normalise(&self, value: &Value) -> Value {
        match value {
            Value::Object(fields) => (fields.iter())
                .filter(|(field, _)| !UNSTABLE.contains(&field.as_str()))
                .map(|(field, value)| (field.clone(), self.normalise(value)))
                .collect(),
            Value::Array(items) => {
                let mut items = Vec::from_iter(items.iter().map(|item| self.normalise(item)));
                items.sort_by_key(Value::to_string);
                items.into()
            }
            Value::String(text) => self.apply(text).into(),
            other => other.clone(),
        }
    }
}

fn plan(changes: &[Change], aliases: &Aliases) -> BTreeSet<String> {
    let line = |change: &Change| {
        let show = |value: &Option<String>| aliases.apply(value.as_deref().unwrap_or_default());
        let differences = change
            .differences
            .iter()
            .map(|each| format!(" | {} {}>{}", each.field, show(&each.from), show(&each.to)));
        let Change {
            subject,
            action,
            resource,
            reason,
            ..
        } = change;
        let line = format!("{subject} {action:?} {}: {reason}", aliases.apply(resource));
        let line = line + &String::from_iter(BTreeSet::from_iter(differences));
        (line.replace("service/default/", ""))
            .replace("loadBalancers/", "")
            .replace("networkSecurityGroups/", "")
    };
    changes.iter().map(line).collect()
}

/// A digest of the last body that each resource was sent, and of each rule and part within it.
/// How many writes it takes to get there depends on timing; `calls.rs` counts them.
fn writes(cloud: &AzureCloud, aliases: &Aliases) -> BTreeSet<String> {
    let (mut last, mut parts) = (BTreeMap::new(), BTreeMap::new());
    let calls = cloud.server().log().calls();
    for call in calls.iter().filter(|call| call.kind == CallKind::Write) {
        let target = aliases.apply(
            &call
                .request
                .path
                .splitn(5, '/')
                .last()
                .unwrap()
                .replace("/providers", ""),
        );
        let body = serde_json::from_slice(&call.request.body).unwrap_or_default();
        let mut body = aliases.normalise(&body);
        let mut lines = Vec::new();
        for kind in [
            "frontendIPConfigurations",
            "backendAddressPools",
            "loadBalancingRules",
            "probes",
            "securityRules",
        ] {
            let Some(list) = body.pointer_mut(&format!("/properties/{kind}")) else {
                continue;
            };
            for part in list.take().as_array().into_iter().flatten() {
                let name = format!("{target}/{kind}/{}", part["name"].as_str().unwrap());
                // A balancer's later writes repeat a part as the simulator returned it.
                let first = parts.entry(name.clone()).or_insert(digest(part));
                let digest = match kind {
                    "securityRules" => {
                        // The simulator adds empty lists to a rule, which its next write repeats.
                        let mut properties = part["properties"].clone();
                        properties
                            .as_object_mut()
                            .unwrap()
                            .retain(|_, value| *value != json!([]));
                        digest(&properties)
                    }
                    _ => first.clone(),
                };
                lines.push(format!("{name} {digest}"));
            }
        }
        let shell = match lines.is_empty() {
            true => digest(&body),
            false => digest(&json!([body["location"], body["sku"], body["tags"]])),
        };
        lines.push(format!("{target} {} {shell}", call.operation));
        last.insert(target, lines);
    }
    last.into_values().flatten().collect()
}

fn digest(value: &Value) -> String {
    format!("{:.12}", format!("{:x}", md5::compute(value.to_string())))
}

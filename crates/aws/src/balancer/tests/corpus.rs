//! The Services that the end-to-end test `aws::oracle` gave upstream, and what upstream built.

use kubemoor_model::services::Ingress;

use super::*;

/// A recording: a line for the config, then one for each Service and each resource.
#[derive(Clone, Copy)]
pub(super) struct Corpus(&'static str);

pub(super) const DEFAULT: Corpus = Corpus(include_str!("../../../fixtures/upstream-default.jsonl"));
pub(super) const SHARED: Corpus = Corpus(include_str!("../../../fixtures/upstream-shared.jsonl"));

impl Corpus {
    fn lines(self) -> impl Iterator<Item = Value> {
        self.0
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
    }

    /// Starts a cloud as upstream found it.
    pub(super) async fn start(self) -> AwsRig {
        let config: String = field(&self.lines().next().unwrap(), "config");
        let rig = AwsRig::start(&config).await;
        rig.allow_attributes();
        rig.cloud.lift_limits();
        rig.cloud.add_security_group("tagged", Some("shared"));
        rig.cloud.add_security_group("plain", None);
        rig
    }

    pub(super) fn services(self) -> Vec<Service> {
        let lines = self.lines().filter(|line| line["service"].is_string());
        lines.map(|line| recorded(&line)).collect()
    }

    pub(super) fn resources(self) -> BTreeMap<String, Value> {
        let lines = self.lines().filter(|line| line["resource"].is_string());
        lines
            .map(|line| (field(&line, "resource"), line["value"].clone()))
            .collect()
    }
}

fn field<T: serde::de::DeserializeOwned + Default>(line: &Value, name: &str) -> T {
    serde_json::from_value::<Option<T>>(line[name].clone())
        .unwrap()
        .unwrap_or_default()
}

fn recorded(line: &Value) -> Service {
    let port = |it: &Value| ServicePort {
        name: field(it, "name"),
        protocol: if it["protocol"] == "UDP" {
            Protocol::Udp
        } else {
            Protocol::Tcp
        },
        ..port(field(it, "port"), field(it, "nodePort"))
    };
    // Some of those with supplied groups would not be built anew, as nothing enforces their limits.
    let is_inherited = line["annotations"].to_string().contains("-security-groups");
    let service = Service {
        namespace: "default".into(),
        name: field(line, "service"),
        uid: field(line, "uid"),
        annotations: field(line, "annotations"),
        ports: field::<Vec<Value>>(line, "ports")
            .iter()
            .map(port)
            .collect(),
        local_traffic: !line["healthCheckNodePort"].is_null(),
        health_check_node_port: field(line, "healthCheckNodePort"),
        source_ranges: field(line, "sourceRanges"),
        ..Service::default()
    };
    Service {
        ingress: Vec::from_iter(is_inherited.then(|| Ingress::Hostname(service.balancer_name()))),
        ..service
    }
}

#[test]
fn the_manual_the_code_and_the_corpus_have_the_same_annotations() {
    let names = |pattern: &str, text: &str| -> BTreeSet<String> {
        let pattern = regex::Regex::new(pattern).unwrap();
        pattern
            .captures_iter(text)
            .map(|found| found[1].to_owned())
            .collect()
    };
    let manual = include_str!("../../../../../docs/reference/aws-load-balancers.md");
    let documented = names(
        r"(?m)^\| `([a-z][a-z0-9-]+)` \| (?:both|Classic|Network) \|",
        manual,
    );
    let key = r#"aws-load-balancer-([a-z0-9-]+)""#;
    let mut recorded = names(key, &[DEFAULT.0, SHARED.0].concat());
    // Upstream does not read these.
    let ours = "scheme ip-address-type enable-prefix-for-ipv6-source-nat enable-tcp-udp-listener";
    recorded.extend(ours.split(' ').map(str::to_owned));
    assert_eq!(documented, recorded);
    assert_eq!(
        documented,
        names(
            key,
            &format!("{:?}", crate::balancer::spec::catalog().known)
        )
    );
    let code = [
        include_str!("../spec/mod.rs"),
        include_str!("../spec/classic.rs"),
        include_str!("../spec/listeners.rs"),
        include_str!("../spec/network.rs"),
    ]
    .concat();
    let read = names(
        r#"(?:\.(?:get|text|flag|list)|\b(?:number|pairs|text))\((?:annotations, )?"([a-z0-9-]+)""#,
        &code,
    );
    assert!(read.is_subset(&documented), "{read:?}");
    assert!(documented.iter().all(|name| {
        ["\"", PREFIX]
            .iter()
            .any(|start| code.contains(&format!("{start}{name}\"")))
    }));
}

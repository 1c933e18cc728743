//! How a public IP is found, and the tags that show whose it is.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Json;

/// The public IPs by their addresses and by their names, each list in the order of their IDs.
#[derive(Default)]
pub(crate) struct IpIndex<'a> {
    by_address: BTreeMap<String, Vec<&'a Value>>,
    by_name: BTreeMap<String, Vec<&'a Value>>,
}

impl<'a> IpIndex<'a> {
    pub(crate) fn new(ips: impl Iterator<Item = &'a Value>) -> Self {
        let mut index = Self::default();
        for ip in ips {
            let name = ip.name().to_ascii_lowercase();
            index.by_name.entry(name).or_default().push(ip);
            if let Some(address) = ip.address("ipAddress") {
                index.by_address.entry(address).or_default().push(ip);
            }
        }
        index
    }

    pub(crate) fn at(&self, address: &str) -> &[&'a Value] {
        self.by_address.get(address).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn named(&self, name: &str) -> &[&'a Value] {
        (self.by_name.get(&name.to_ascii_lowercase())).map_or(&[], Vec::as_slice)
    }
}

/// The tags of a managed public IP: today's name, then the one that older releases wrote.
pub(crate) const SERVICES_TAG: [&str; 2] = ["k8s-azure-service", "service"];
pub(crate) const CLUSTER_TAG: [&str; 2] = ["k8s-azure-cluster-name", "kubernetes-cluster-name"];
pub(crate) const DNS_TAG: [&str; 2] = [
    "k8s-azure-dns-label-service",
    "kubernetes-dns-label-service",
];

/// The balancer name of a holder, on an IP that has outlived the Service that it is named for.
/// Upstream has no such tag.
pub(crate) const HEIR_TAG: &str = "kubemoor-heir";

/// The marks that we write. An older name, such as `service`, may well be someone's plain tag.
pub(crate) const MARKS: [&str; 4] = [SERVICES_TAG[0], CLUSTER_TAG[0], DNS_TAG[0], HEIR_TAG];

/// Whether a tag says, or once said, whose an IP is.
pub(crate) fn is_mark(name: &str) -> bool {
    let marks = [SERVICES_TAG, CLUSTER_TAG, DNS_TAG].into_iter().flatten();
    marks
        .chain([HEIR_TAG])
        .any(|mark| mark.to_uppercase() == name.to_lowercase().to_uppercase())
}

pub(crate) fn tag<'a>(ip: &'a Value, names: [&str; 2]) -> &'a str {
    let value = names.iter().find_map(|name| ip["tags"][name].as_str());
    value.unwrap_or_default()
}

/// The Services for which this cluster keeps a public IP. With none, it is someone else's.
pub(crate) fn holders<'a>(ip: &'a Value, cluster: &str) -> Vec<&'a str> {
    let marked = tag(ip, CLUSTER_TAG);
    if !marked.is_empty() && !marked.eq_ignore_ascii_case(cluster) {
        return Vec::new();
    }
    let listed = tag(ip, SERVICES_TAG).split(',').map(str::trim);
    listed.filter(|name| name.contains('/')).collect()
}

/// An IP's IP tags, by type.
pub(crate) fn ip_tags(ip: &Value) -> BTreeMap<String, String> {
    let pair = |it: &Value| (it["ipTagType"].text().into(), it["tag"].text().into());
    ip.property("ipTags").items().iter().map(pair).collect()
}

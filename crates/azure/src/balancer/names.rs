//! Upstream's names for what a Service has. One wrong letter would replace a live address.

use kubemoor_model::{
    IpFamily,
    services::{Protocol, Service},
};

use super::resource::last_segment;

pub(super) const SHARED_PROBE: &str = "cluster-service-shared-health-probe";
pub(super) const SECURITY_RULE_PREFIX: &str = "k8s-azure-lb";
/// Azure's 80 characters, less room for `-IPv6`.
const STEM_LIMIT: usize = 75;
const OWNER_LENGTH: usize = 32;

pub(super) fn version(family: IpFamily) -> &'static str {
    match family {
        IpFamily::V4 => "IPv4",
        IpFamily::V6 => "IPv6",
    }
}

pub(super) fn pool_name(cluster: &str, family: IpFamily) -> String {
    match family {
        IpFamily::V4 => cluster.to_owned(),
        IpFamily::V6 => format!("{cluster}-IPv6"),
    }
}

/// The balancer name of the Service, ours or not, for which a frontend, rule or probe is named.
pub(super) fn owner(name: &str) -> Option<&str> {
    let start = name.get(..OWNER_LENGTH)?;
    (start.starts_with(['a', 'A']) && start.chars().all(|c| c.is_ascii_hexdigit())).then_some(start)
}

/// The names of one family's half of a Service.
pub(super) struct Names<'a> {
    base: String,
    subnet: Option<&'a str>,
    suffix: &'static str,
}

impl<'a> Names<'a> {
    pub(super) fn new(service: &Service, subnet: Option<&'a str>, family: IpFamily) -> Self {
        let is_second_half = family == IpFamily::V6 && service.families.len() > 1;
        Self {
            base: service.balancer_name(),
            subnet,
            suffix: if is_second_half { "-IPv6" } else { "" },
        }
    }

    pub(super) fn frontend(&self) -> String {
        let whole = self.subnet.map_or(self.base.clone(), |subnet| {
            format!("{}-{subnet}", self.base)
        });
        let mut stem = cut(&whole, STEM_LIMIT);
        if stem != whole && !stem.ends_with(char::is_alphabetic) {
            stem.pop();
            stem.push('_');
        }
        stem + self.suffix
    }

    /// A rule's, and its probe's.
    pub(super) fn rule(&self, protocol: Protocol, port: u16) -> String {
        let end = format!("-{protocol}-{port}");
        let room = STEM_LIMIT.saturating_sub(self.base.len() + end.len() + 1);
        let subnet = self.subnet.map(|subnet| format!("-{}", cut(subnet, room)));
        format!(
            "{}{}{end}{}",
            self.base,
            subnet.unwrap_or_default(),
            self.suffix
        )
    }

    pub(super) fn public_ip(&self, cluster: &str, prefix_id: Option<&str>) -> String {
        let prefix = prefix_id.map(|id| format!("-{}", last_segment(id)));
        cut(
            &format!("{cluster}-{}{}", self.base, prefix.unwrap_or_default()),
            STEM_LIMIT,
        ) + self.suffix
    }
}

/// `name`, or else the first of `name-2`, `name-3`… that is free.
pub(super) fn unused(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2..100).map(|number| format!("{}-{number}", cut(name, STEM_LIMIT)));
    let mut candidates = std::iter::once(name.to_owned()).chain(numbered);
    candidates
        .find(|candidate| !is_taken(candidate))
        .unwrap_or_else(|| name.to_owned())
}

/// `sources` and `ports` must be sorted as text.
pub(super) fn allow_rule(
    family: IpFamily,
    protocol: &str,
    sources: &[String],
    ports: &[String],
) -> String {
    let digest = md5::compute(format!(
        "{protocol}_{}_{}",
        sources.join(","),
        ports.join(",")
    ));
    format!(
        "{SECURITY_RULE_PREFIX}_allow_{}_{digest:x}",
        version(family)
    )
}

pub(super) fn deny_rule(family: IpFamily) -> String {
    format!("{SECURITY_RULE_PREFIX}_deny-all_{}", version(family))
}

fn cut(text: &str, length: usize) -> String {
    text.chars().take(length).collect()
}

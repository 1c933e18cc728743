//! Upstream's names, and our own marks.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use kubemoor_model::{IpFamily, services::Service};

use super::{Intent, Wanted};
use crate::api::{Rule, elb_shapes::TargetGroup};

pub(super) const CLASSIC_GROUP_PREFIX: &str = "k8s-elb-";
pub(super) const CLIENT_RULE: &str = "kubernetes.io/rule/nlb/client=";
pub(super) const HEALTH_RULE: &str = "kubernetes.io/rule/nlb/health=";
pub(super) const MTU_RULE: &str = "kubernetes.io/rule/nlb/mtu";
/// Our mark on a rule by which the Nodes admit a supplied group. The balancer's name follows.
pub(super) const SUPPLIED_RULE: &str = "kubemoor.io/rule/elb/supplied=";
/// An ICMP rule by which the first release marked the rule beside it, for the same group, as its own.
pub(super) const CHANGING_RULE: &str = "kubemoor.io/rule/elb/changing";
/// The description of the security group that is made for a Network Load Balancer.
pub(super) const NETWORK_GROUP_TEXT: &str = "[k8s] Managed SecurityGroup for LoadBalancer";
/// Our tag on a balancer's own security group that it has for IPv6, whatever the config's mode, and
/// on a balancer with no group that we made dual-stack.
pub(super) const DUAL_STACK_TAG: &str = "kubemoor.io/dual-stack";
/// Our tag on a listener, with a [mark](certificate_mark) for each certificate that we added.
pub(super) const CERTIFICATES_TAG: &str = "kubemoor.io/certificates";
/// How old releases of upstream began the names of target groups.
pub(super) const OLD_TARGET_GROUP_PREFIX: &str = "k8s-tg-";

/// Whether `name` is such as a Service's UID gives.
pub(super) fn is_balancer_name(name: &str) -> bool {
    name.len() == 32 && name.starts_with('a') && name.bytes().all(|it| it.is_ascii_hexdigit())
}

/// A balancer name that no Service has, for what can't be traced to one.
pub(super) fn stand_in(resource: &str) -> String {
    format!("a{:0>31}", short_hash(&SHA256, resource))
}

/// The names of the balancers of all Services.
pub(super) fn balancers(intent: &Intent) -> BTreeSet<String> {
    let all = intent.services.values();
    all.map(|it| it.service.balancer_name()).collect()
}

/// The Service whose balancer has this name.
pub(super) fn service_of<'a>(intent: &'a Intent, balancer: &str) -> Option<&'a Wanted> {
    // A name goes on as its UID begins, which rules out nearly every Service at no cost.
    let start = balancer
        .get(1..)
        .and_then(|it| it.as_bytes().first_chunk::<8>());
    let may_fit = |uid: &str| match (start, uid.as_bytes().first_chunk::<8>()) {
        (Some(start), Some(own)) => start == own || own.contains(&b'-'),
        _ => true,
    };
    let mut all = intent.services.values();
    all.find(|it| may_fit(&it.service.uid) && it.service.balancer_name() == balancer)
}

/// Whether the description of `rule` is one that upstream or we give to a load balancer's rule.
pub(super) fn is_marked(rule: &Rule) -> bool {
    let prefixes = ["kubernetes.io/rule/nlb/", "kubemoor.io/rule/elb/"];
    prefixes.iter().any(|it| rule.description.starts_with(it))
}

/// The name of the Network Load Balancer whose clients `rule` admits.
pub(super) fn client_rule_owner(rule: &Rule) -> Option<&str> {
    rule.description.strip_prefix(CLIENT_RULE)
}

/// How the names of a Service's target groups begin. Other Services' may begin so too.
pub(super) fn stem(service: &Service) -> String {
    let short = |text: &str| {
        text.chars()
            .filter(char::is_ascii_alphanumeric)
            .take(8)
            .collect::<String>()
    };
    format!(
        "k8s-{}-{}-",
        short(&service.namespace),
        short(&service.name)
    )
}

fn short_hash(algorithm: &'static Algorithm, text: &str) -> String {
    let hash = digest(algorithm, text.as_bytes());
    hex::encode(hash.as_ref().get(..5).unwrap_or_default())
}

/// Short enough for a tag's value to hold those of a full list.
pub(super) fn certificate_mark(arn: &str) -> String {
    short_hash(&SHA256, arn).chars().take(8).collect()
}

pub(super) fn classic_group(service: &Service) -> String {
    format!("{CLASSIC_GROUP_PREFIX}{}", service.balancer_name())
}

pub(super) fn network_group(cluster_name: &str, service: &Service) -> String {
    let Service {
        name,
        namespace,
        uid,
        ..
    } = service;
    stem(service) + &short_hash(&SHA256, &format!("{cluster_name}{name}{namespace}{uid}"))
}

fn target_group_hash(cluster: &str, service: &Service, port: u16, group: &TargetGroup) -> String {
    // Upstream has only IPv4 groups, whose names must stay.
    let family = if group.family() == IpFamily::V6 {
        "ipv6"
    } else {
        ""
    };
    let text = format!(
        "{cluster}{}{}{port}{}{}instance{}{}{family}",
        service.namespace,
        service.name,
        group.port,
        group.protocol,
        group.health_check_protocol,
        group.health_check_interval_seconds
    );
    short_hash(&SHA1_FOR_LEGACY_USE_ONLY, &text)
}

/// The name of a group with these settings behind the Service's `port`.
pub(super) fn target_group(
    cluster: &str,
    service: &Service,
    port: u16,
    group: &TargetGroup,
) -> String {
    stem(service) + &target_group_hash(cluster, service, port, group)
}

/// Whether the name of `group` shows that it was made for one of these ports of the Service.
///
/// That tells whose a group is once no listener uses it, with no right to read its tags.
pub(super) fn was_made_for(
    cluster: &str,
    service: &Service,
    mut ports: impl Iterator<Item = u16>,
    group: &TargetGroup,
) -> bool {
    let hash = group.target_group_name.strip_prefix(&stem(service));
    hash.is_some_and(|hash| {
        ports.any(|port| hash == target_group_hash(cluster, service, port, group))
    })
}

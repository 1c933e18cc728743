//! What was built for Services that no longer exist.

use std::collections::BTreeSet;

use kubemoor_model::{CloudError, services::Leftover};

use super::{Intent, names, observe::VpcSnapshot};

/// Balancers' tags may not be readable, so it goes by the cluster's security groups and their rules.
pub(super) fn find(intent: &Intent, vpc: &VpcSnapshot) -> Result<Vec<Leftover>, CloudError> {
    if let (Some(error), Some(_)) = (&vpc.classic_denied, &vpc.network_denied) {
        return Err(error.clone());
    }
    let (present, mut found) = (names::balancers(intent, |_| true), BTreeSet::new());
    for group in vpc.groups.iter().filter(|it| vpc.cluster.marks(&it.tags)) {
        if let Some(name) = group.name.strip_prefix(names::CLASSIC_GROUP_PREFIX)
            && !present.contains(name)
        {
            found.insert((name, "security group", group.id.as_str()));
            let balancer = vpc.classic_named(name);
            found.extend(balancer.map(|_| (name, "Classic Load Balancer", name)));
        }
        let owners = group.rules.iter().filter_map(names::client_rule_owner);
        for name in owners.filter(|name| !present.contains(*name)) {
            found.insert((name, "rules in security group", group.id.as_str()));
            let balancer = vpc.network_named(name);
            found.extend(balancer.map(|_| (name, "Network Load Balancer", name)));
        }
    }
    let leftover = |(service, kind, name): (&str, _, &str)| Leftover {
        kind,
        name: name.into(),
        service: service.into(),
        evidence: "only the cluster's tag shows whose it is".into(),
        departed: None,
    };
    Ok(found.into_iter().map(leftover).collect())
}

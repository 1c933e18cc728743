//! What was built for Services that no longer exist.

use std::collections::BTreeSet;

use kubemoor_model::{CloudError, services::Leftover};
use serde_json::Value;

use super::{
    AzureBalancers, Intent, names,
    resource::{FRONTENDS, Json, PROBES, RULES, holders, short_id},
};

impl AzureBalancers {
    pub(super) async fn find_leftovers(
        &self,
        intent: &Intent,
    ) -> Result<Vec<Leftover>, CloudError> {
        let mut observed = self.read_balancers(intent).await?;
        self.read_ips(intent, &mut observed).await?;
        let services = intent.services.values().map(|wanted| &wanted.service);
        let known =
            services.flat_map(|service| [service.balancer_name(), service.qualified_name()]);
        let known: BTreeSet<_> = known.collect();
        let is_orphan =
            |part: &Value| names::owner(part.name()).is_some_and(|it| !known.contains(&it));
        let mut found = Vec::new();
        for balancer in observed.balancers.values() {
            for kind in [FRONTENDS, RULES, PROBES] {
                for part in balancer.all(kind).filter(|part| is_orphan(part)) {
                    // A shared frontend keeps the name of its first Service.
                    if kind != FRONTENDS || balancer.users(kind, part.name()).all(is_orphan) {
                        found.push(short_id(&balancer.part_id(kind, part.name())).to_owned());
                    }
                }
            }
        }
        for ip in observed.ips.values() {
            let holders = holders(ip, &intent.cluster_name);
            if !holders.is_empty() && !holders.iter().any(|holder| known.contains(*holder)) {
                found.push(short_id(ip.id()).to_owned());
            }
        }
        let doubtful = |name| Leftover {
            kind: "resource",
            name,
            service: "an unknown Service".into(),
            evidence: "only the cluster's name marks it".into(),
            departed: None,
        };
        Ok(found.into_iter().map(doubtful).collect())
    }
}

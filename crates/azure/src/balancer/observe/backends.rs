//! The read after a change of Nodes: the load balancers that exist, and the machines that are out of place.

use kubemoor_model::CloudError;

use super::Observed;
use crate::balancer::{AzureBalancers, Intent};

impl AzureBalancers {
    /// Whether a change of Nodes can call for no write but to pools and their members. Otherwise it
    /// may change security rules or placements, and those rest on all that a full read shows.
    pub(in crate::balancer) fn nodes_reach_only_pools(&self, settled: &Observed) -> bool {
        !self.settings.has_several()
            && settled.unwanted.is_empty()
            && settled.node_rules.is_empty()
            && settled.forwardings("").all(|it| it.floats)
    }

    /// Reads everything after all if `settled` is empty, or someone has edited a load balancer since.
    pub(in crate::balancer) async fn read_backends(
        &self,
        intent: &Intent,
        settled: &Observed,
    ) -> Result<Observed, CloudError> {
        let ids = settled
            .balancers
            .values()
            .map(|it| (it.id.clone(), it.scheme));
        let balancers = (self.read_some_balancers(intent, ids.collect()).await?).balancers;
        let is_unedited = (settled.balancers.iter())
            .all(|(id, old)| balancers.get(id).is_some_and(|new| new.forwards_like(old)));
        if balancers.is_empty() || !is_unedited {
            return self.read_all(intent).await;
        }
        let mut seen = Observed {
            balancers,
            machines: Default::default(),
            members: Default::default(),
            ..settled.clone()
        };
        self.note_nodes(intent, &mut seen);
        self.verify_node_addresses(intent, &mut seen).await?;
        let staying = intent.services.values().filter(|it| !it.leaving);
        let specs = Vec::from_iter(staying.flat_map(|wanted| &wanted.parsed.spec));
        self.read_members(intent, &specs, &mut seen).await;
        self.note_writes(&mut seen);
        Ok(seen)
    }
}

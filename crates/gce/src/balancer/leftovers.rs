//! Load balancers that lead to this cluster's Nodes and belong to none of its Services.

use std::collections::BTreeSet;

use kubemoor_model::{CloudError, services::Leftover};

use super::{
    GceBalancers, Intent,
    names::{SERVICE_KEY, group_name},
    resource::{Document, Kind},
};
use crate::names::last_segment;

impl GceBalancers {
    pub(super) async fn find_leftovers(
        &self,
        intent: &Intent,
    ) -> Result<Vec<Leftover>, CloudError> {
        let services = intent.services.values();
        let wanted: BTreeSet<_> = services.map(|w| w.service.balancer_name()).collect();
        let machines = intent
            .nodes
            .iter()
            .filter_map(|n| n.provider_id.as_ref()?.as_gce());
        let mut ours: BTreeSet<_> = machines.map(|machine| machine.name.to_owned()).collect();
        ours.insert(format!("k8s-{}-node", intent.cluster_id));
        ours.insert(group_name(&intent.cluster_id));
        let is_left = |target: &&Document| {
            let links = target
                .texts("healthChecks")
                .chain(target.texts("instances"));
            target.text("description").contains(SERVICE_KEY)
                && !wanted.contains(target.text("name"))
                && (links.chain(target.groups())).any(|link| ours.contains(last_segment(link)))
        };
        let (project, region) = (&self.project.handle, &self.project.region);
        let mut found = Vec::new();
        for (kind, fields) in [
            (Kind::TargetPool, "name,description,healthChecks,instances"),
            (
                Kind::BackendService,
                "name,description,healthChecks,backends",
            ),
        ] {
            let path = format!("projects/{project}/regions/{region}/{}", kind.collection());
            let listing = (self.project.api).list(kind.methods().list, &path, None, fields);
            let targets: Vec<Document> = listing.await?;
            for target in targets.iter().filter(is_left) {
                let name = target.text("name");
                found.push(Leftover {
                    kind: kind.collection(),
                    name: name.into(),
                    service: name.into(),
                    evidence: "it leads to the cluster's Nodes".into(),
                    departed: None,
                });
            }
        }
        Ok(found)
    }
}

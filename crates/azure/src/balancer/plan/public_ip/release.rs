//! When a public IP goes.

use kubemoor_model::Action;
use serde_json::Value;

use super::{Edits, ip_differences};
use crate::balancer::{
    plan::{Planner, ServiceState},
    resource::Json,
    resource::ownership::{DNS_TAG, SERVICES_TAG, holders, tag},
    write::Step,
};

impl Planner<'_> {
    /// Takes Services off the IPs that they no longer use. An IP goes with the last of them.
    pub(in crate::balancer::plan) fn release_ips(&self, states: &[&ServiceState]) -> Vec<Step> {
        let (held_by, in_use, mut edits) = (
            self.ips_by_holder(),
            self.cloud.frontends_by_ip(),
            Edits::new(),
        );
        for ServiceState { input, ips, .. } in states {
            let name = input.service.qualified_name();
            let is_claimed = |ip: &Value| {
                ips.iter()
                    .flat_map(|family_ip| &family_ip.ip)
                    .any(|id| ip["id"].is(id))
            };
            for found in held_by
                .get(name.as_str())
                .into_iter()
                .flatten()
                .filter(|ip| !is_claimed(ip))
            {
                let (slot, changes) = edits
                    .entry(found.key())
                    .or_insert_with(|| (Some((*found).clone()), Vec::new()));
                let Some(old) = slot.take() else { continue };
                let mut rest = holders(&old, &self.intent.cluster_name);
                rest.retain(|holder| *holder != name);
                let is_attached = in_use.contains_key(&old.key()) || self.is_used_elsewhere(&old);
                if rest.is_empty() && !is_attached {
                    changes.push(input.change(
                        Action::Delete,
                        old["id"].text(),
                        input.why_unwanted(),
                        Vec::new(),
                    ));
                    continue;
                }
                let mut ip = old.clone();
                *ip.field("tags").field(SERVICES_TAG[0]) = rest.join(",").into();
                if tag(&old, DNS_TAG).eq_ignore_ascii_case(&name) {
                    ip.field("tags")
                        .fields()
                        .retain(|tag, _| !DNS_TAG.contains(&tag.as_str()));
                }
                changes.push(input.change(
                    Action::Update,
                    old["id"].text(),
                    "the Service leaves it to its other users",
                    ip_differences(&old, &ip),
                ));
                *slot = Some(ip);
            }
        }
        self.steps(edits)
    }
}

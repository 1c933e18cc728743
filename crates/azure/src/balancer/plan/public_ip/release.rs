//! When a public IP goes.

use std::collections::BTreeSet;

use kubemoor_model::Action;
use serde_json::Value;

use super::{Edits, ip_change};
use crate::balancer::{
    plan::{Planner, ServiceState, Step},
    resource::{DNS_TAG, FRONTENDS, HEIR_TAG, Json, SERVICES_TAG, holders, tag},
};

impl Planner<'_> {
    /// Takes Services off the IPs that they no longer use. An IP goes with the last of them.
    pub(in crate::balancer::plan) fn release_ips(&self, states: &[&ServiceState]) -> Vec<Step> {
        let (held_by, mut edits) = (self.ips_by_holder(), Edits::new());
        let frontends = (self.cloud.balancers.values()).flat_map(|it| it.all(FRONTENDS));
        let in_use = BTreeSet::from_iter(frontends.map(Json::public_ip));
        for (input, families) in states.iter().map(|it| (it.input, &it.families)) {
            let name = input.service.qualified_name();
            let is_spare =
                |ip: &&&Value| (families.iter().flat_map(|it| &it.ip)).all(|id| !ip["id"].is(id));
            for found in held_by
                .get(input.subject)
                .into_iter()
                .flatten()
                .filter(is_spare)
            {
                let unedited = || (Some((*found).clone()), Vec::new());
                let (slot, changes) = edits.entry(found.key()).or_insert_with(unedited);
                let Some(old) = slot.take() else { continue };
                let mut rest = holders(&old, &self.intent.cluster_name);
                // A sole holder is this Service, if under a name that another has taken since.
                let is_sole = self.proven_holders(found).len() == 1;
                rest.retain(|holder| *holder != name && !is_sole);
                if rest.is_empty() && !in_use.contains(&old.key()) && !self.is_used_elsewhere(&old)
                {
                    changes.push(input.removal(old.id()));
                    continue;
                }
                let mut ip = old.clone();
                let tags = ip.field("tags").fields();
                tags.insert(SERVICES_TAG[0].to_owned(), rest.join(",").into());
                if tag(&old, DNS_TAG).eq_ignore_ascii_case(&name) {
                    tags.retain(|tag, _| !DNS_TAG.contains(&tag.as_str()));
                }
                match self.heir(&old, &rest) {
                    Some(heir) => tags.insert(HEIR_TAG.to_owned(), heir.into()),
                    None => tags.remove(HEIR_TAG),
                };
                let why = "the Service leaves it to its other users";
                changes.push(ip_change(input, Action::Update, why, &old, &ip));
                *slot = Some(ip);
            }
        }
        self.ip_steps(edits)
    }

    /// The holder whose balancer name the IP must bear, unless it is named for one. A holder may
    /// never get a frontend or a status, and then nothing else would show that the IP is ours.
    fn heir(&self, ip: &Value, holders: &[&str]) -> Option<String> {
        let present = |name| {
            self.intent
                .services
                .get(&format!("service/{name}").parse().ok()?)
        };
        let bases = Vec::from_iter(
            holders
                .iter()
                .filter_map(present)
                .map(|it| it.service.balancer_name()),
        );
        let is_named = ip.made_for().is_some_and(|base| bases.contains(&base));
        bases.into_iter().next().filter(|_| !is_named)
    }
}

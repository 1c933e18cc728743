//! What was built for Services that no longer exist.
//!
//! Balancers' tags may not be readable, and another cluster may have our ID. So the proof is where
//! things lead: to our Nodes and to no other machine.

mod search;
mod verdict;

use std::{collections::BTreeSet, sync::Arc};

use kubemoor_model::{CloudError, services::Leftover};

use self::{search::Search, verdict::Verdict};
use super::{AwsBalancers, Intent, spec::PREFIX};

impl AwsBalancers {
    pub(super) async fn find_leftovers(
        &self,
        intent: &Intent,
    ) -> Result<Vec<Leftover>, CloudError> {
        let (vpc, instances) = tokio::try_join!(self.vpc(), self.instances(intent, true))?;
        if let (Some(error), Some(_)) = (&vpc.classic_denied, &vpc.network_denied) {
            return Err(error.clone());
        }
        let (mut search, mut wanted) = (Search::new(intent, &vpc, &instances), BTreeSet::new());
        for it in intent.services.values() {
            let own = self
                .own_target_groups(&it.service, intent, &vpc, &instances)
                .await?;
            wanted.extend(own.into_iter().map(|group| group.target_group_arn));
        }
        for group in vpc.target_groups.values() {
            let is_candidate = match vpc.user_of(group) {
                Some(name) => search.is_departed(name),
                None => {
                    group.target_group_name.starts_with("k8s-")
                        && !wanted.contains(&group.target_group_arn)
                }
            };
            if is_candidate {
                search.add_target_group(group, self.elb.targets(&group.target_group_arn).await?);
            }
        }
        let mut leftovers = Vec::new();
        for (name, remains) in &search.found {
            let (evidence, departed) = match verdict::of(remains, &search) {
                Verdict::Anothers => continue,
                Verdict::Doubtful(doubt) => (doubt, None),
                Verdict::Ours(proof) => {
                    // The stand-in lacks the name and UID by which a read would find these.
                    self.cache.edit(name, |cached| {
                        cached.is_leftover = true;
                        cached.traced_groups.clone_from(&remains.network_groups);
                        cached.target_groups = remains
                            .target_groups
                            .iter()
                            .map(|arn| (arn.clone(), true))
                            .collect();
                    });
                    let mut service = intent.departed(name, remains.qualified_name);
                    if vpc.classic_denied.is_some() {
                        service
                            .annotations
                            .insert(format!("{PREFIX}type"), "nlb".into());
                    }
                    (proof.to_owned(), Some(Arc::new(service)))
                }
            };
            leftovers.extend(remains.things.iter().map(|(kind, thing)| Leftover {
                kind,
                name: thing.clone(),
                service: remains.qualified_name.unwrap_or(name).to_owned(),
                evidence: evidence.clone(),
                departed: departed.clone(),
            }));
        }
        leftovers.extend(search.unmarked_rules());
        Ok(leftovers)
    }
}

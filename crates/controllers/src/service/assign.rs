//! Which account serves a Service. Pure.

use std::sync::Arc;

use kubemoor_model::{Cloud, services::AnyProvider};

use super::record::ServiceRecord;
use crate::{accounts::AccountId, keys};

/// The finalizer is upstream's, so that either program cleans up after the other.
pub(crate) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// Picks a cloud, or one account of it, for a Service that isn't pinned yet.
pub(crate) const CLOUD_ANNOTATION: &str = "kubemoor.io/cloud";

/// An account that can build load balancers.
pub(super) struct BalancerAccount {
    pub(super) id: AccountId,
    pub(super) cloud: Cloud,
    /// What a pin calls it, once that is known.
    pub(super) key: Option<Arc<str>>,
    pub(super) provider: Arc<dyn AnyProvider>,
    /// Its cloud's own finalizers.
    pub(super) finalizers: &'static [&'static str],
}

/// All such accounts, in the order of their flags.
pub(super) struct BalancerAccounts {
    pub(super) all: Vec<BalancerAccount>,
    /// Some configured account could not be set up yet, so nothing may fall to the next in line.
    pub(super) incomplete: bool,
}

/// What is to be done about a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Assignment {
    /// Nothing, for this reason.
    Ignore(String),
    /// It is ours, but no account can take it now, for this reason.
    Unassignable(String),
    /// It needs the finalizer, and the pin to this account, before the cloud is touched.
    Claim { account_key: Arc<str> },
    /// This account builds its load balancer.
    Serve(AccountId),
    /// This account removes whatever it has.
    CleanUp(AccountId),
}

pub(super) fn among(record: &ServiceRecord, accounts: &BalancerAccounts) -> Assignment {
    let cloud_finalizers = accounts.all.iter().flat_map(|account| account.finalizers);
    let claimed = (cloud_finalizers.chain([&FINALIZER])).any(|name| record.has_finalizer(name));
    // A class can come only by way of another type, so a pin beside one is from before that.
    let lost_to_class = record.class.is_some() && record.pin.is_some();
    let leaving = record.deleting || !record.is_balancer || lost_to_class;
    match &record.class {
        _ if leaving && !claimed => Assignment::Ignore("it wants no load balancer".into()),
        Some(class) if !leaving => Assignment::Ignore(format!("its loadBalancerClass is {class}")),
        _ => {
            choose(record, accounts).map_or_else(Assignment::Unassignable, |it| within(record, it))
        }
    }
}

/// The assignment of a Service that belongs to `account`, whatever its pin and finalizers say.
pub(super) fn within(record: &ServiceRecord, account: &BalancerAccount) -> Assignment {
    if !record.wants_balancer() {
        return Assignment::CleanUp(account.id);
    }
    if let Some(why) = account.provider.other_controller(&record.service) {
        return Assignment::Ignore(why);
    }
    match account.key.clone() {
        Some(key) if record.is_pinned_to(&key) && record.has_finalizer(FINALIZER) => {
            Assignment::Serve(account.id)
        }
        Some(account_key) => Assignment::Claim { account_key },
        None => Assignment::Unassignable(format!(
            "the {} account has not answered yet",
            account.cloud
        )),
    }
}

fn choose<'a>(
    record: &ServiceRecord,
    accounts: &'a BalancerAccounts,
) -> Result<&'a BalancerAccount, String> {
    let mut candidates = accounts.all.iter();
    if let Some(pin) = &record.pin {
        let is_pinned =
            |it: &&BalancerAccount| it.key.as_ref().is_some_and(|key| record.is_pinned_to(key));
        return candidates.find(is_pinned).ok_or_else(|| {
            format!(
                "it is pinned to {pin}, which is not among the accounts that answer. If nothing of it is there, remove its annotation {}",
                keys::ACCOUNT_ANNOTATION
            )
        });
    }
    let Some(asked) = record.service.annotation(CLOUD_ANNOTATION) else {
        let is_first = |it: &&BalancerAccount| it.id == AccountId::FIRST && !accounts.incomplete;
        let unable = "the first account can't build load balancers at present";
        return candidates.next().filter(is_first).ok_or(unable.into());
    };
    let asked = asked.trim().to_lowercase();
    let fits = |account: &&BalancerAccount| {
        let key = account.key.as_deref().unwrap_or(account.cloud.name());
        format!("{}/", key.to_lowercase()).starts_with(&format!("{asked}/"))
    };
    candidates.find(fits).ok_or_else(|| {
        format!("{CLOUD_ANNOTATION} is {asked:?}, which names no account that answers")
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use kubemoor_model::{
        CloudError,
        services::{Leftover, Service, ServiceIntent},
    };
    use serde_json::{Value, json};

    use super::*;

    struct Provider;

    #[async_trait::async_trait]
    impl AnyProvider for Provider {
        fn other_controller(&self, service: &Service) -> Option<String> {
            service.annotation("theirs").map(str::to_owned)
        }

        fn narrows(&self, _: &Service, _: &Service) -> bool {
            false
        }

        fn watched_labels(&self, _: &ServiceIntent) -> BTreeSet<String> {
            BTreeSet::new()
        }

        async fn leftovers(&self, _: &ServiceIntent) -> Result<Vec<Leftover>, CloudError> {
            Ok(Vec::new())
        }
    }

    fn assignment_of(metadata: Value, spec: Value, incomplete: bool) -> Assignment {
        let account = |(place, (cloud, key)): (_, (_, &str))| BalancerAccount {
            id: AccountId(place),
            cloud,
            key: Some(key.into()),
            provider: Arc::new(Provider),
            finalizers: &["own"],
        };
        let keys = [
            (Cloud::Gce, "gce/p/r"),
            (Cloud::Aws, "aws/1/r"),
            (Cloud::Aws, "aws/12/r"),
        ];
        let all = keys.into_iter().enumerate().map(account).collect();
        among(
            &ServiceRecord::from_json(metadata, spec),
            &BalancerAccounts { all, incomplete },
        )
    }

    fn balancer(metadata: Value) -> Assignment {
        assignment_of(metadata, json!({"type": "LoadBalancer"}), false)
    }

    #[test]
    fn the_annotation_picks_an_account_and_the_pin_keeps_it() {
        let claim = |key: &str| Assignment::Claim {
            account_key: key.into(),
        };
        let wishing = |wish| balancer(json!({"annotations": {CLOUD_ANNOTATION: wish}}));
        assert_eq!(balancer(json!({})), claim("gce/p/r"));
        assert_eq!(wishing("AWS"), claim("aws/1/r"));
        assert_eq!(wishing("aws/12"), claim("aws/12/r"));
        assert!(matches!(wishing("azure"), Assignment::Unassignable(_)));

        let pinned = |pin| {
            let annotations = json!({CLOUD_ANNOTATION: "gce", keys::ACCOUNT_ANNOTATION: pin});
            balancer(json!({"finalizers": [FINALIZER], "annotations": annotations}))
        };
        assert_eq!(pinned("aws/12/r"), Assignment::Serve(AccountId(2)));
        assert!(matches!(pinned("aws/3/r"), Assignment::Unassignable(_)));
    }

    #[test]
    fn nothing_falls_to_the_next_account_while_one_is_missing() {
        assert!(matches!(
            assignment_of(json!({}), json!({"type": "LoadBalancer"}), true),
            Assignment::Unassignable(_)
        ));
    }

    #[test]
    fn others_services_are_left_alone_but_a_finalizer_of_ours_is_honoured() {
        let classy = json!({"type": "LoadBalancer", "loadBalancerClass": "x"});
        let finalized = |annotations| {
            let metadata = json!({"finalizers": [FINALIZER], "annotations": annotations});
            assignment_of(metadata, classy.clone(), false)
        };
        assert!(matches!(finalized(json!({})), Assignment::Ignore(_)));
        assert_eq!(
            finalized(json!({keys::ACCOUNT_ANNOTATION: "aws/1/r"})),
            Assignment::CleanUp(AccountId(1))
        );
        assert_eq!(
            balancer(json!({"annotations": {"theirs": "why"}})),
            Assignment::Ignore("why".into())
        );
        let plain = || json!({"type": "ClusterIP"});
        assert!(matches!(
            assignment_of(json!({}), plain(), false),
            Assignment::Ignore(_)
        ));
        assert_eq!(
            assignment_of(json!({"finalizers": ["own"]}), plain(), false),
            Assignment::CleanUp(AccountId(0))
        );
    }
}

//! Whose a Node is.

use std::sync::Arc;

use kubemoor_model::{Claim, ProviderId};

use super::AccountId;
use crate::cluster::NodeRecord;

/// Whose a Node is, as far as can be told without asking a cloud.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    /// It is in this account.
    Managed(AccountId),
    /// Its provider ID names no account, and fits these. None is yet known to have seen it.
    Unproven(Vec<AccountId>),
    /// It has no provider ID. Any account may know its name.
    Unidentified,
    /// A label puts it out of our hands.
    Unmanaged,
    /// It is someone else's, for the given reason.
    Foreign(String),
}

impl Owner {
    /// The accounts in which to look for its provider ID.
    pub(crate) fn candidates(&self) -> &[AccountId] {
        match self {
            Self::Managed(account_id) => std::slice::from_ref(account_id),
            Self::Unproven(ids) => ids,
            Self::Unidentified | Self::Unmanaged | Self::Foreign(_) => &[],
        }
    }
}

/// What one account makes of a provider ID.
pub(super) struct AccountMatch {
    pub(super) claim: Claim,
    /// What the account calls itself in a Node's record, once a reply has told.
    pub(super) identity: Option<Arc<str>>,
}

pub(super) fn decide(
    node: &NodeRecord,
    matches: impl FnOnce(&ProviderId) -> Vec<AccountMatch>,
) -> Owner {
    if node.is_unmanaged() {
        return Owner::Unmanaged;
    }
    let Some(id) = &node.provider_id else {
        return Owner::Unidentified;
    };
    let mut possible = Vec::new();
    let mut objections = Vec::new();
    for (account_id, found) in (0..).map(AccountId).zip(matches(id)) {
        match (
            found.claim,
            node.recorded_account().zip(found.identity.as_deref()),
        ) {
            (Claim::Ours, _) => return Owner::Managed(account_id),
            (Claim::Possible, Some((recorded, ours))) if recorded == ours => {
                return Owner::Managed(account_id);
            }
            (Claim::Possible, Some((recorded, ours))) => {
                objections.push(format!("it was seen in {recorded}, not in {ours}"));
            }
            (Claim::Possible, None) => possible.push(account_id),
            (Claim::Foreign(reason), _) => objections.push(reason),
        }
    }
    if possible.is_empty() {
        Owner::Foreign(objections.join("; "))
    } else {
        Owner::Unproven(possible)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn owner(metadata: Value, matches: &[(Claim, Option<&str>)]) -> Owner {
        let node =
            NodeRecord::from_json(json!({"metadata": metadata, "spec": {"providerID": "x"}}));
        let found = |(claim, identity): &(Claim, Option<&str>)| AccountMatch {
            claim: claim.clone(),
            identity: identity.map(Arc::from),
        };
        decide(&node, |_| matches.iter().map(found).collect())
    }

    #[test]
    fn a_label_beats_the_provider_id() {
        for key in ["kubemoor.io/managed", "kubernetes.azure.com/managed"] {
            let ours = [(Claim::Ours, None)];
            assert_eq!(
                owner(json!({"labels": {key: "False"}}), &ours),
                Owner::Unmanaged
            );
            assert_eq!(
                owner(json!({"labels": {key: "no"}}), &ours),
                Owner::Managed(AccountId(0))
            );
        }
    }

    #[test]
    fn an_id_that_names_no_account_goes_by_the_record() {
        let seen_in = |account| json!({"annotations": {"kubemoor.io/account": account}});
        let known = [
            (Claim::Possible, Some("aws/1/r")),
            (Claim::Possible, Some("aws/2/r")),
        ];
        assert_eq!(
            owner(json!({}), &known),
            Owner::Unproven(vec![AccountId(0), AccountId(1)])
        );
        assert_eq!(
            owner(seen_in("aws/2/r"), &known),
            Owner::Managed(AccountId(1))
        );
        assert!(matches!(
            owner(seen_in("aws/3/r"), &known),
            Owner::Foreign(_)
        ));

        let silent = [(Claim::Possible, Some("aws/1/r")), (Claim::Possible, None)];
        assert_eq!(
            owner(seen_in("aws/2/r"), &silent),
            Owner::Unproven(vec![AccountId(1)])
        );
    }
}

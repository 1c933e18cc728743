//! The checks that ask the API server themselves: rights and the Lease.

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::timeout;

use super::{Check, Health};
use crate::{
    inspect::{FIRST_ANSWER, Identity, Inspector, Reviewer, rights},
    lease,
};

impl Inspector {
    /// Checks that the controller may do its work in the cluster.
    ///
    /// `lock_account` stands for the ServiceAccount that takes Azure's lock. It is given with
    /// `--use-service-account-credentials`.
    pub async fn check_rights(
        &self,
        reviewer: &Reviewer,
        election: Option<&lease::Settings>,
        lock_account: Option<&Reviewer>,
    ) -> Check {
        let (who, is_own) = (reviewer.who(), reviewer.about.is_none());
        let gaps = async {
            let needed = rights::needed(self, election, lock_account.is_some());
            let own = rights::lacking_for_both(reviewer, lock_account, needed).await?;
            let mut gaps = Vec::from_iter(gap(who, &own));
            if lock_account.is_some() && !is_own {
                gaps.extend(self.delegated_gaps(reviewer).await?);
            }
            Ok::<_, String>(gaps)
        };
        match gaps.await {
            Ok(gaps) if gaps.is_empty() => Check::ok(
                "RBAC",
                format!("{who} has every right that the controller needs"),
            ),
            Ok(gaps) => {
                let fix = match is_own {
                    true => {
                        "Grant these to the controller's ServiceAccount, and run doctor with its credentials"
                    }
                    false => "Grant these rights in a role that is bound to that user",
                };
                Check::not_ok(Health::Failed, "RBAC", gaps.join("; "), fix)
            }
            Err(cause) => {
                let fix = match is_own {
                    true => {
                        "Allow create on selfsubjectaccessreviews, and create any ServiceAccount that is named"
                    }
                    false => "Use a kubeconfig that may create subjectaccessreviews",
                };
                Check::not_ok(Health::Unknown, "RBAC", cause, fix)
            }
        }
    }

    async fn delegated_gaps(&self, reviewer: &Reviewer) -> Result<Vec<String>, String> {
        let asks = rights::delegated(self).into_iter().map(|(name, right)| {
            let account = Reviewer {
                client: reviewer.client.clone(),
                about: Some(Identity::of_account("kube-system", name)),
            };
            async move {
                let lacking = rights::lacking(&account, vec![right]).await?;
                Ok::<_, String>(gap(account.who(), &lacking))
            }
        });
        Ok(try_join_all(asks).await?.into_iter().flatten().collect())
    }

    pub(super) async fn check_lease(&self, election: Option<&lease::Settings>) -> Check {
        let Some(lease::Settings {
            namespace, name, ..
        }) = election
        else {
            return Check::ok(
                "Lease",
                "leader election is off, so only one controller may run",
            );
        };
        let found = timeout(FIRST_ANSWER, self.cluster().get::<Lease>(namespace, name)).await;
        let spec = match found
            .map_err(|_| "no answer in time".to_owned())
            .and_then(|found| found.map_err(|e| e.to_string()))
        {
            Ok(lease) => lease.and_then(|lease| lease.spec).unwrap_or_default(),
            Err(cause) => {
                return Check::not_ok(
                    Health::Unknown,
                    "Lease",
                    cause,
                    format!("Allow get on the Lease {namespace}/{name}"),
                );
            }
        };
        let silence = lease::record::overdue(&spec, Timestamp::now());
        let idle = |detail| {
            Check::not_ok(
                Health::Warning,
                "Lease",
                detail,
                "Start the controller, or look at its log",
            )
        };
        match (lease::record::holder(&spec), silence) {
            (Some(holder), Some(age)) => idle(format!(
                "{holder} holds {namespace}/{name}, but last renewed it {age}s ago"
            )),
            (Some(holder), _) => Check::ok("Lease", format!("{holder} holds {namespace}/{name}")),
            (None, _) => idle(format!(
                "nobody holds {namespace}/{name}, so no controller is at work"
            )),
        }
    }
}

fn gap(who: &str, lacking: &[rights::Right]) -> Option<String> {
    let lacking: Vec<_> = lacking.iter().map(ToString::to_string).collect();
    (!lacking.is_empty()).then(|| format!("{who} may not: {}", lacking.join(", ")))
}

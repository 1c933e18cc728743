//! The checks that ask the API server themselves: rights and the Lease.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use tokio::time::timeout;

use super::{Check, Health};
use crate::{
    inspect::{FIRST_ANSWER, Inspector, rights},
    lease,
};

impl Inspector {
    pub(super) async fn check_rights(
        &self,
        reviewer: &Client,
        election: Option<&lease::Settings>,
        lock_account: Option<&Client>,
    ) -> Check {
        let needed = rights::needed(self, election, lock_account.is_some());
        match rights::lacking_for_both(reviewer, lock_account, needed).await {
            Ok(lacking) if lacking.is_empty() => Check::ok(
                "RBAC",
                "this kubeconfig has every right that the controller needs",
            ),
            Ok(lacking) => {
                let lacking: Vec<_> = lacking.iter().map(ToString::to_string).collect();
                let fix = "Grant these to the controller's ServiceAccount, and run doctor with its credentials";
                Check::not_ok(
                    Health::Failed,
                    "RBAC",
                    format!("this kubeconfig may not: {}", lacking.join(", ")),
                    fix,
                )
            }
            Err(cause) => Check::not_ok(
                Health::Unknown,
                "RBAC",
                cause,
                "Allow create on selfsubjectaccessreviews, and create any ServiceAccount that is named",
            ),
        }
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
        let age = spec
            .renew_time
            .map(|time| Timestamp::now().duration_since(time.0).as_secs());
        let idle = |detail| {
            Check::not_ok(
                Health::Warning,
                "Lease",
                detail,
                "Start the controller, or look at its log",
            )
        };
        match (
            spec.holder_identity.filter(|holder| !holder.is_empty()),
            age,
        ) {
            (Some(holder), Some(age))
                if age > i64::from(spec.lease_duration_seconds.unwrap_or(15)) * 2 =>
            {
                idle(format!(
                    "{holder} holds {namespace}/{name}, but last renewed it {age}s ago"
                ))
            }
            (Some(holder), _) => Check::ok("Lease", format!("{holder} holds {namespace}/{name}")),
            (None, _) => idle(format!(
                "nobody holds {namespace}/{name}, so no controller is at work"
            )),
        }
    }
}

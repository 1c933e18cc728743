//! `kubemoor doctor`: is all in place for the controller?

use clap::Args;
use kubemoor_controllers::inspect::{Check, Health};
use kubemoor_model::{ConfigError, ConnectError, Permit};
use serde_json::json;

use crate::{
    Outcome,
    api_server::AZURE_LOCK_ACCOUNT,
    inspection::{
        InspectionFlags,
        text::{Page, Tone},
    },
    runtime,
};

const EXAMPLES: &str = "\
Give it the controller's flags, and its credentials for the cluster and the cloud. It exits with 1
if a check fails.

Examples:
  kubemoor doctor --cloud-provider azure --cloud-config /etc/kubernetes/azure.json
  kubectl -n kube-system exec deploy/kubemoor-controller -- kubemoor doctor --cloud-provider aws";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Doctor {
    #[command(flatten)]
    flags: InspectionFlags,
}

impl Doctor {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::multi_threaded(async {
            let checks = self.examine().await?;
            self.flags
                .output
                .print(&json!({"checks": checks}), || describe(&checks))?;
            let failed = checks.iter().any(|check| check.status == Health::Failed);
            if failed {
                Err(Outcome::Failed.into())
            } else {
                Ok(())
            }
        })
    }

    async fn examine(&self) -> Result<Vec<Check>, ConfigError> {
        let flags = &self.flags.controller;
        let opened = self.flags.open().await?;
        let refused = |error: ConfigError| {
            Check::not_ok(
                Health::Failed,
                "flags",
                error.to_string(),
                "Remove that flag",
            )
        };
        let mut checks: Vec<_> = flags.unsupported_flags.refused().map(refused).collect();
        checks.extend(
            opened
                .configs
                .iter()
                .map(|(source, outcome)| check_config(source, outcome)),
        );
        let election = flags.election.settings(opened.api_server.address())?;
        // An access review is a POST, though it changes nothing.
        let reviewer = opened.api_server.client(&Permit::unlimited())?;
        let lock_account = flags
            .uses_own_accounts()
            .then(|| opened.api_server.reviewer_as(AZURE_LOCK_ACCOUNT));
        let examination =
            opened
                .inspector
                .doctor(&reviewer, election.as_ref(), lock_account.as_ref());
        checks.extend(opened.with_progress(examination).await);
        Ok(checks)
    }
}

fn check_config(source: &str, outcome: &Result<String, ConnectError>) -> Check {
    let (error, fix) = match outcome {
        Ok(account) => return Check::ok("cloud config", format!("{source} names {account}")),
        Err(error @ ConnectError::Config(_)) => (error, "Correct the line or key that is named"),
        Err(error @ ConnectError::Cloud(_)) => (
            error,
            "Put the missing settings in the cloud config, or run where instance metadata can be reached",
        ),
    };
    Check::not_ok(Health::Failed, "cloud config", error.to_string(), fix)
}

fn describe(checks: &[Check]) -> String {
    let mut page = Page::new();
    for Check {
        check,
        status,
        detail,
        fix,
    } in checks
    {
        let (tone, word) = match status {
            Health::Ok => (Tone::Good, "ok"),
            Health::Warning => (Tone::Caution, "warning"),
            Health::Failed => (Tone::Danger, "FAILED"),
            Health::Unknown => (Tone::Plain, "unknown"),
        };
        page.line(tone, format!("{word:<9}{check}: {detail}"));
        if let Some(fix) = fix {
            page.line(Tone::Plain, format!("{:<9}Fix: {fix}.", ""));
        }
    }
    page.finish()
}

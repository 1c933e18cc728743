//! `kubemoor doctor`: is all in place for the controller?

use clap::Args;
use kubemoor_controllers::inspect::{Check, Health};
use kubemoor_model::ConfigError;
use serde_json::json;

use crate::{
    Outcome,
    incumbent::Blocked,
    inspection::{session::SessionFlags, text::Page},
    runtime,
};

const EXAMPLES: &str = "\
Give it --from, or else the controller's flags and its credentials for the cluster and the cloud.
It exits with 1 if a check fails.

Examples:
  kubemoor doctor --from auto
  kubemoor doctor --cloud-provider azure --cloud-config /etc/kubernetes/azure.json
  kubectl -n kube-system exec deploy/kubemoor-controller -- kubemoor doctor --cloud-provider aws";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Doctor {
    #[command(flatten)]
    flags: SessionFlags,
}

impl Doctor {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::multi_threaded(async {
            let checks = self.examine().await?;
            self.flags.output().print(&json!({"checks": checks}), || {
                let mut page = Page::new();
                page.checks(&checks);
                page.finish()
            })?;
            let failed = checks.iter().any(|check| check.status == Health::Failed);
            if failed {
                Err(Outcome::Failed.into())
            } else {
                Ok(())
            }
        })
    }

    async fn examine(&self) -> Result<Vec<Check>, ConfigError> {
        let session = match self.flags.open().await {
            Ok(session) => session,
            Err(Blocked::Config(error)) => return Err(error),
            Err(Blocked::Check(check)) => return Ok(vec![check]),
        };
        let (flags, opened) = (session.flags(), &session.opened);
        let refused = |error: ConfigError| {
            Check::not_ok(
                Health::Failed,
                "flags",
                error.to_string(),
                "Remove that flag",
            )
        };
        let mut checks = session.findings.clone();
        checks.extend(flags.unsupported_flags.refused().map(refused));
        checks.extend(opened.check_configs());
        let election = flags.election.settings(opened.api_server.address())?;
        let rights = opened.check_rights(flags, &session.rights)?;
        let examination =
            (opened.inspector).doctor(rights, election.as_ref(), flags.uses_own_accounts());
        checks.extend(opened.with_progress(examination).await);
        Ok(checks)
    }
}

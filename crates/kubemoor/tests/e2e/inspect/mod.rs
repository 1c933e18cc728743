//! `plan`, `--dry-run`, `explain` and `doctor`: true to the controller, and never a write.

mod diagnosis;
mod migration;
mod preview;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Lab, Output, Program, Rights, User};
use kubemoor_sim::{CallKind, Cloud, ControllerSetup};
use serde_json::Value;

use crate::kubemoor;

const USER: &str = "inspector";
const NETWORK: [&str; 2] = ["--cluster-cidr=10.244.0.0/16", "--allocate-node-cidrs"];

/// A cluster and a cloud, and the controller's own rights in both.
struct Scene<'a> {
    lab: Lab,
    cloud: &'a dyn Cloud,
    user: User,
    setup: ControllerSetup,
}

impl<'a> Scene<'a> {
    async fn new(cloud: &'a dyn Cloud) -> Result<Self> {
        let lab = Lab::start().await?;
        let rights = Rights::controller(cloud.provider()).allow("", "pods", "list");
        let user = lab.user(USER, rights).await?;
        let setup = cloud.controller_setup(lab.folder())?;
        Ok(Self {
            lab,
            cloud,
            user,
            setup,
        })
    }

    fn command(&self, words: &[&str]) -> Program {
        self.cloud.rest();
        let program = kubemoor().args(words).arg(self.user.flag()).args(NETWORK);
        program
            .arg("--controllers=*,nodeipam")
            .args(self.setup.flags())
            .envs(self.setup.env.clone())
    }

    async fn run(&self, words: &[&str]) -> Result<Output> {
        self.command(words).output().await
    }

    /// The exit code and the result.
    async fn json(&self, words: &[&str]) -> Result<(Option<i32>, Value)> {
        let output = self.command(words).args(["-o", "json"]).output().await?;
        Ok((
            output.code,
            serde_json::from_str(&output.stdout).context(output.stderr)?,
        ))
    }

    fn ensure_nothing_was_written(&self) -> Result<()> {
        let writes = self.lab.calls()?.by(USER).writes();
        let writes = writes.matching(|call| call.resource != "selfsubjectaccessreviews");
        ensure!(writes.count() == 0, "{:?}", writes.summary());
        let log = self.cloud.server().log();
        ensure!(log.count(CallKind::Write) == 0, "{:?}", log.summary());
        Ok(())
    }
}

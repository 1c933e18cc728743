//! The controller that `plan`, `explain` and `doctor` stand for: that of their flags, or of `--from`.

use clap::Args;
use kubemoor_controllers::inspect::Check;

use super::{
    InspectionFlags, Opened, Whose,
    stand_in::{Adoption, FromFlags},
};
use crate::{
    cli::{controller::ControllerFlags, flag_list::Typed},
    incumbent::Blocked,
    output::Output,
};

#[derive(Args)]
pub(crate) struct SessionFlags {
    #[command(flatten)]
    typed: Typed,
    #[command(flatten)]
    flags: InspectionFlags,
    #[command(flatten)]
    from: FromFlags,
}

pub(crate) struct Session<'a> {
    pub(crate) opened: Opened,
    /// What `--from` found, and how the clouds are reached.
    pub(crate) findings: Vec<Check>,
    pub(crate) rights: Whose,
    typed: &'a ControllerFlags,
    adoption: Option<Adoption>,
}

impl Session<'_> {
    pub(crate) fn flags(&self) -> &ControllerFlags {
        self.adoption.as_ref().map_or(self.typed, |it| &it.flags)
    }
}

impl SessionFlags {
    pub(crate) fn output(&self) -> &Output {
        &self.flags.output
    }

    pub(crate) async fn open(&self) -> Result<Session<'_>, Blocked> {
        let typed = &self.flags.controller;
        if self.from.from.is_none() {
            return Ok(Session {
                opened: self.flags.open().await?,
                findings: Vec::new(),
                rights: Whose::Own,
                typed,
                adoption: None,
            });
        }
        let stand_in = self.from.find(&self.typed.0).await?;
        let adoption = stand_in.adopt().await?;
        let connector = stand_in.connector(&adoption).await;
        let (opened, mut findings) = stand_in
            .open(&adoption, &connector, self.flags.timeout)
            .await?;
        let found = format!("the flags are those of {}", stand_in.incumbent);
        findings.insert(0, Check::ok("controller", found));
        Ok(Session {
            opened,
            findings,
            rights: stand_in.whose_rights().await,
            typed,
            adoption: Some(adoption),
        })
    }

    /// As [`Self::open`], for a command whose result has no place for the findings: it logs them.
    pub(crate) async fn open_aloud(&self) -> anyhow::Result<Session<'_>> {
        let session = self.open().await.map_err(Blocked::into_error)?;
        for finding in &session.findings {
            tracing::info!("{}", finding.detail);
        }
        Ok(session)
    }
}

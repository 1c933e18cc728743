//! Whether a cluster can switch from its running controller to kubemoor, and how.

mod chart_values;
mod checks;
mod instructions;

use std::time::Duration;

use kubemoor_controllers::inspect::{Check, Health, Preview};
use kubemoor_model::Cloud;
use serde_json::Value;

pub(crate) use self::instructions::ROLLBACK;
use self::instructions::{Instructions, image_for};
use crate::{
    Outcome,
    incumbent::{self, Blocked, Workload},
    inspection::stand_in::{Adoption, StandIn},
};

/// All that was found out about a switch.
#[derive(Default)]
pub(crate) struct Assessment {
    pub(crate) checks: Vec<Check>,
    /// The plan, if it came to one.
    pub(crate) preview: Option<Preview>,
    adoption: Option<Adoption>,
    node_managers: Vec<Workload>,
    /// Those of the controller's ServiceAccount.
    annotations: Value,
}

impl Assessment {
    /// That of a controller that could not even be found.
    pub(crate) fn blocked(blocked: Blocked) -> Self {
        Self {
            checks: vec![blocked.into_check()],
            ..Self::default()
        }
    }

    /// Goes as far as it can, so that one run gives as many reasons as there are.
    pub(crate) async fn make(
        stand_in: &StandIn<'_>,
        timeout: Duration,
        accepts_changes: bool,
    ) -> Self {
        let incumbent = &stand_in.incumbent;
        let mut this = Self {
            checks: checks::of_manifest(incumbent),
            annotations: incumbent.account_annotations().await,
            ..Self::default()
        };
        if incumbent
            .flags
            .get("cloud-provider")
            .is_none_or(|it| it.parse().ok() == Some(Cloud::Azure))
        {
            this.find_node_managers(stand_in).await;
        }
        let outcome = match stand_in.adopt().await {
            Ok(adoption) => {
                let outcome = this
                    .rehearse(stand_in, &adoption, timeout, accepts_changes)
                    .await;
                this.adoption = Some(adoption);
                outcome
            }
            Err(blocked) => Err(blocked),
        };
        this.checks.extend(outcome.err().map(Blocked::into_check));
        this
    }

    async fn find_node_managers(&mut self, stand_in: &StandIn<'_>) {
        const CHECK: &str = "node manager";
        let found = match incumbent::node_managers(&stand_in.served).await {
            Ok(found) => found,
            Err(blocked) => {
                let fix = "Use a kubeconfig that may list DaemonSets, or switch the node manager's image by hand";
                let unread =
                    Check::not_ok(Health::Unknown, CHECK, blocked.into_check().detail, fix);
                return self.checks.push(unread);
            }
        };
        for (workload, flags) in found {
            let detail = format!(
                "{} runs {}, and kubemoor takes its flags",
                workload.name,
                workload.image()
            );
            self.checks
                .push(flags.map_or_else(Blocked::into_check, |()| Check::ok(CHECK, detail)));
            self.checks.extend(checks::of_image_swap(&workload));
            self.node_managers.push(workload);
        }
    }

    async fn rehearse(
        &mut self,
        stand_in: &StandIn<'_>,
        adoption: &Adoption,
        timeout: Duration,
        accepts_changes: bool,
    ) -> Result<(), Blocked> {
        let connector = stand_in.connector(adoption).await;
        let (opened, access) = stand_in.open(adoption, &connector, timeout).await?;
        self.checks
            .extend(access.into_iter().chain(opened.check_configs()));
        for account in &adoption.accounts {
            let check =
                checks::of_metadata(&stand_in.incumbent, account, &connector, &self.annotations);
            self.checks.push(check.await);
        }
        let whose = stand_in.whose_rights().await;
        let mut rights = opened.check_rights(&adoption.flags, &whose)?.await;
        // A missing right may show only when a Node next comes or goes, so a doubt is a no.
        if rights.status == Health::Unknown {
            rights.status = Health::Failed;
        }
        self.checks.push(rights);
        if opened.configs.iter().all(|(_, outcome)| outcome.is_ok()) {
            let takeover = opened.with_progress(opened.inspector.plan_takeover()).await;
            let takeover = takeover.map_err(Blocked::Check)?;
            self.checks
                .extend(checks::of_takeover(&takeover, accepts_changes));
            self.preview = Some(takeover.preview);
        }
        Ok(())
    }

    fn reasons(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for check in self.checks.iter().filter(|it| it.status == Health::Failed) {
            if !names.contains(&check.check.as_str()) {
                names.push(check.check.as_str());
            }
        }
        names
    }

    /// `None` is a go. The exit codes rank as those of `plan` do.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        let weight = |name: &&str| match *name {
            checks::CHANGES | checks::UNSUPPORTED => (0, Outcome::Changes),
            checks::REFUSED => (1, Outcome::Refused),
            _ => (2, Outcome::Failed),
        };
        let heaviest = self
            .reasons()
            .iter()
            .map(weight)
            .max_by_key(|(rank, _)| *rank);
        heaviest.map(|(_, outcome)| outcome)
    }

    /// The verdict, as one line.
    pub(crate) fn verdict(&self) -> String {
        let has_doubts = self.checks.iter().any(|it| it.status != Health::Ok);
        match self.reasons()[..] {
            [] if has_doubts => {
                "Go: kubemoor can take over. Read what is marked warning or unknown first.".into()
            }
            [] => "Go: kubemoor can take over.".into(),
            ref reasons => format!("No-go: first fix what has failed ({}).", reasons.join(", ")),
        }
    }

    /// The files of `--out`. There are none if the controller has the image already, as a way back
    /// that led to the same image would replace the real one.
    pub(crate) fn files(
        &self,
        stand_in: &StandIn<'_>,
        image: &str,
        [served, home]: [Option<String>; 2],
    ) -> Vec<(String, String)> {
        let incumbent = &stand_in.incumbent;
        if incumbent.workload.image() == image_for(&incumbent.workload, image) {
            return Vec::new();
        }
        let account = self.adoption.as_ref().and_then(|it| it.accounts.first());
        let instructions = Instructions {
            controller: &incumbent.workload,
            node_managers: &self.node_managers,
            nodes: &incumbent.nodes,
            chart: chart_values::derive(incumbent, account, &self.annotations, image),
            image,
            home: home.or_else(|| served.clone()),
            served,
        };
        instructions.files(&self.verdict())
    }
}

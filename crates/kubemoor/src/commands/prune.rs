//! `kubemoor prune`: deletes what has outlived its Service.

use clap::Args;
use kubemoor_controllers::inspect::Pruning;
use kubemoor_model::{Action, ConfigError, Permit};

use crate::{
    Outcome,
    inspection::{
        InspectionFlags,
        text::{Page, Tone},
    },
    runtime,
};

const EXAMPLES: &str = "\
Give it the controller's flags. Only what is provably this cluster's, and leads to no machine but
its Nodes, is deleted. It exits with 0 if nothing is left to delete, 3 if something would be deleted,
and 1 if something could not be read or deleted.

Examples:
  kubemoor prune --cloud-provider gce
  kubemoor prune --cloud-provider azure --cloud-config /etc/kubernetes/azure.json --yes";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Prune {
    /// Delete, and don't only show
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    flags: InspectionFlags,
}

impl Prune {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::multi_threaded(async {
            let opened = self.flags.open().await?;
            if !opened.inspector.has_service_controller() {
                let cause = "it leaves out the service controller, whose leftovers prune deletes";
                return Err(ConfigError::new("--controllers", cause).into());
            }
            let is_deleting = self.yes;
            let writer = is_deleting.then(|| opened.api_server.client(&Permit::unlimited()));
            let unknown = opened.unreached()?;
            let pruning = match unknown.is_empty() {
                true => {
                    opened
                        .with_progress(opened.inspector.prune(writer.transpose()?))
                        .await
                }
                false => Pruning {
                    unknown,
                    ..Pruning::default()
                },
            };
            (self.flags.output).print(&pruning, || describe(&pruning, is_deleting))?;
            if !pruning.unknown.is_empty() || !pruning.failures.is_empty() {
                Err(Outcome::Failed.into())
            } else if !is_deleting && !pruning.changes.is_empty() {
                Err(Outcome::Changes.into())
            } else {
                Ok(())
            }
        })
    }
}

fn describe(pruning: &Pruning, is_deleting: bool) -> String {
    let mut page = Page::new();
    for (heading, is_proven) in [
        ("Provably this cluster's", true),
        ("Not proven, so kept", false),
    ] {
        let leftovers = pruning.leftovers.iter().map(|it| &it.leftover);
        let leftovers = leftovers.filter(|it| it.departed.is_some() == is_proven);
        page.section(heading, Tone::Plain, leftovers.map(ToString::to_string));
    }
    for group in pruning.changes.chunk_by(|a, b| a.subject == b.subject) {
        page.heading(
            group
                .first()
                .map(|it| it.subject.to_string())
                .unwrap_or_default(),
        );
        group
            .iter()
            .for_each(|change| page.change(change, change.action == Action::Delete));
    }
    page.section(
        "Not removed",
        Tone::Danger,
        pruning.failures.iter().cloned(),
    );
    page.troubles(&[], &pruning.unknown);
    page.heading(match (pruning.changes.len(), is_deleting) {
        _ if !pruning.unknown.is_empty() => {
            "Nothing was deleted: not everything could be read.".into()
        }
        (0, _) if pruning.failures.is_empty() => "There is nothing to delete.".into(),
        (count, true) => format!("Changes made: {count}."),
        (count, false) => {
            format!("Changes to make: {count}. Nothing was deleted: add --yes for that.")
        }
    });
    page.finish()
}

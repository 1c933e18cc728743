//! `kubemoor plan`: what the controller would do, without doing it.

use clap::Args;
use kubemoor_controllers::inspect::Preview;
use kubemoor_model::some_of;

use crate::{
    Outcome,
    inspection::{
        session::SessionFlags,
        text::{Page, Tone},
    },
    runtime,
};

const EXAMPLES: &str = "\
Give it --from, or the flags of the controller that it stands for. It exits with 0 if there is
nothing to change, 3 if there is, 4 if the controller would refuse a flag or a Service that has an
address, and 1 if something could not be read.

Examples:
  kubemoor plan --from auto
  kubemoor plan --cloud-provider azure --cloud-config /etc/kubernetes/azure.json
  kubemoor plan --cloud-provider gce --cluster-cidr 10.244.0.0/16 -o json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Plan {
    #[command(flatten)]
    flags: SessionFlags,
}

impl Plan {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::multi_threaded(async {
            let session = self.flags.open_aloud().await?;
            let opened = &session.opened;
            let unreached = opened.unreached()?;
            let mut preview = opened.with_progress(opened.inspector.plan()).await;
            preview.unknown.extend(unreached);
            let flags = Vec::from_iter(session.flags().unsupported_flags.refused());
            (preview.unsupported).extend(flags.iter().map(|error| format!("the flag {error}")));
            let mut refused = Vec::from_iter(flags.into_iter().map(|error| error.place));
            refused.extend(preview.refused.iter().map(ToString::to_string));
            self.flags
                .output()
                .print(&preview, || describe(&preview, &refused))?;
            match &preview {
                Preview { unknown, .. } if !unknown.is_empty() => Err(Outcome::Failed.into()),
                _ if !refused.is_empty() => Err(Outcome::Refused.into()),
                Preview { changes, .. } if !changes.is_empty() => Err(Outcome::Changes.into()),
                _ => Ok(()),
            }
        })
    }
}

/// `refused` names what works today, and would not work with kubemoor.
fn describe(preview: &Preview, refused: &[String]) -> String {
    let mut page = Page::new();
    page.changes(&preview.changes);
    let records = preview.records.iter().flat_map(|record| {
        let set = |d: &kubemoor_model::Difference| {
            format!(
                "{}: {} = {}",
                record.subject,
                d.field,
                d.to.as_deref().unwrap_or_default()
            )
        };
        record.differences.iter().map(set).collect::<Vec<_>>()
    });
    page.section("Records that only kubemoor keeps", Tone::Plain, records);
    let drains =
        (preview.drains.iter()).map(|it| format!("{}: the drain {}", it.subject, it.state));
    page.section("Interruptions", Tone::Plain, drains);
    page.section(
        "Not supported",
        Tone::Caution,
        preview.unsupported.iter().cloned(),
    );
    page.troubles(&preview.obstacles, &preview.unknown);

    let destructive = preview
        .changes
        .iter()
        .filter(|planned| planned.destructive)
        .count();
    let count = match preview.changes.len() {
        1 => format!("1 change, {destructive} destructive"),
        count => format!("{count} changes, {destructive} destructive"),
    };
    let summary = match (preview.unknown.is_empty(), preview.changes.is_empty()) {
        (true, true) if refused.is_empty() && !preview.unsupported.is_empty() => {
            "There is nothing to change, but something in use is not supported.".into()
        }
        (true, true) if refused.is_empty() => "There is nothing to change.".into(),
        (true, _) => format!("{count}."),
        (false, true) => "The plan is unknown: not everything could be read.".into(),
        (false, false) => {
            format!("At least {count}. The rest is unknown: not everything could be read.")
        }
    };
    page.heading(match refused {
        [] => summary,
        _ => format!(
            "{summary} The controller would refuse what is in use now: {}.",
            some_of(refused)
        ),
    });
    page.finish()
}

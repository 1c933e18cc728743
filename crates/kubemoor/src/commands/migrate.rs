//! `kubemoor migrate`: can this cluster switch to kubemoor, and how?

use std::{
    fs, io,
    path::{self, Path, PathBuf},
    time::Duration,
};

use clap::{Args, Id, builder::Resettable};
use kubemoor_controllers::inspect::{Check, Health};
use kubemoor_input::file;
use kubemoor_metadata::Endpoint;
use kubemoor_render::{DEFAULT_IMAGE, check_image};
use serde_json::{Value, json};

use crate::{
    api_server::ClusterFlags,
    cli::{flag_list::Typed, values},
    inspection::{
        stand_in::{FromFlags, StandIn},
        text::{Page, Tone},
    },
    output::Output,
    runtime,
    switch::{Assessment, ROLLBACK},
};

const EXAMPLES: &str = "\
It changes nothing. It exits with 0 for a go. For a no-go it exits with 3 if kubemoor would change
something, 4 if it would refuse what is in use, and 1 for any other reason.

Examples:
  kubemoor migrate
  kubemoor migrate --cloud-config azure.json --image registry.example/kubemoor:1 --out switch
  kubemoor migrate --from daemonset/kube-system/aws-cloud-controller-manager -o json";

#[derive(Args)]
#[command(after_help = EXAMPLES, mut_arg("from", |flag| flag.default_value("auto")))]
#[command(mut_arg("from_kubeconfig", |flag| flag.requires(Resettable::<Id>::Reset)))]
#[command(mut_arg("controller_user", |flag| flag.requires(Resettable::<Id>::Reset)))]
pub(crate) struct Migrate {
    #[command(flatten)]
    typed: Typed,

    /// Write the patch, the chart's values and the way back into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// kubemoor's image, as the cluster's Nodes can pull it
    #[arg(long, value_name = "IMAGE", default_value = DEFAULT_IMAGE, value_parser = image)]
    image: String,

    /// Count the changes that kubemoor would make, and annotations that it lacks, as warnings
    #[arg(long)]
    accept_changes: bool,

    #[command(flatten)]
    output: Output,

    /// The longest that reading machines, routes or load balancers may take, each
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::period)]
    timeout: Duration,

    #[command(flatten)]
    from: FromFlags,
    #[command(flatten)]
    _local: LocalFlags,
    #[command(flatten)]
    _cluster: ClusterFlags,
}

/// The controller's flags that may differ on this machine. [`Typed`] reads them by these IDs. No
/// others are taken, or the verdict would be on another controller than the one that is switched.
#[derive(Args)]
#[command(next_help_heading = "On this machine")]
struct LocalFlags {
    /// A copy of the controller's cloud config, where the cluster doesn't hold it
    #[arg(id = "cloud_config", long = "cloud-config", value_name = "FILE")]
    _config: Option<String>,

    /// The same for each account of a controller that has several
    #[arg(id = "cloud", long = "cloud", value_name = "PROVIDER=FILE")]
    _clouds: Vec<String>,

    /// A copy of its LeaderMigrationConfiguration, where the cluster doesn't hold it
    #[arg(
        id = "leader_migration_config",
        long = "leader-migration-config",
        value_name = "FILE"
    )]
    _migration: Option<String>,

    /// Scheme, host and port that replace those of this machine's instance metadata service
    #[arg(
        id = "metadata_endpoint",
        long = "metadata-endpoint",
        value_name = "URL"
    )]
    _metadata: Option<Endpoint>,
}

fn image(text: &str) -> Result<String, &'static str> {
    check_image(text).map(|()| text.to_owned())
}

impl Migrate {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::multi_threaded(async {
            let stand_in = match self.from.find(&self.typed.0).await {
                Ok(stand_in) => stand_in,
                Err(blocked) => return self.report(&Assessment::blocked(blocked), None, &[]),
            };
            let mut assessment =
                Assessment::make(&stand_in, self.timeout, self.accept_changes).await;
            let mut written = Vec::new();
            if let Some(folder) = &self.out {
                // The commands are run in another folder.
                let kubeconfigs = [
                    self.typed.0.get("kubeconfig"),
                    self.from.from_kubeconfig.as_deref(),
                ];
                let kubeconfigs =
                    kubeconfigs.map(|file| Some(path::absolute(file?).ok()?.display().to_string()));
                let files = assessment.files(&stand_in, &self.image, kubeconfigs);
                match write(folder, &files) {
                    Ok(paths) => written = paths,
                    Err(error) => {
                        let detail = format!("cannot write to {}: {error}", folder.display());
                        let fix = "Give --out another folder";
                        let failure = Check::not_ok(Health::Failed, "files", detail, fix);
                        assessment.checks.push(failure);
                    }
                }
                if files.is_empty() {
                    let detail = "none are written, as the controller has that image already";
                    assessment.checks.push(Check::ok("files", detail));
                }
            }
            self.report(&assessment, Some(&stand_in), &written)
        })
    }

    fn report(
        &self,
        assessment: &Assessment,
        stand_in: Option<&StandIn<'_>>,
        written: &[String],
    ) -> anyhow::Result<()> {
        let scrub = |text: &str| {
            stand_in.map_or(text.to_owned(), |it| it.incumbent.environment.scrub(text))
        };
        let outcome = assessment.outcome();
        let mut result = json!({
            "verdict": if outcome.is_none() { "go" } else { "no-go" },
            "controller": stand_in.map(|it| it.incumbent.to_string()),
            "checks": assessment.checks,
            "plan": assessment.preview,
            "files": written,
        });
        edit_strings(&mut result, &scrub);
        self.output.print(&result, || {
            let mut page = Page::new();
            if let Some(preview) = assessment
                .preview
                .as_ref()
                .filter(|it| !it.changes.is_empty())
            {
                page.changes(&preview.changes);
                page.line(Tone::Plain, "");
            }
            page.checks(&assessment.checks);
            page.section("Written", Tone::Plain, written.iter().cloned());
            page.heading(assessment.verdict());
            scrub(&page.finish())
        })?;
        outcome.map_or(Ok(()), |outcome| Err(outcome.into()))
    }
}

fn edit_strings(value: &mut Value, edit: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = edit(text),
        Value::Array(items) => items.iter_mut().for_each(|it| edit_strings(it, edit)),
        Value::Object(fields) => fields.values_mut().for_each(|it| edit_strings(it, edit)),
        _ => {}
    }
}

/// Returns the files' paths.
fn write(folder: &Path, files: &[(String, String)]) -> io::Result<Vec<String>> {
    // After a switch, a new way back would lead to kubemoor's image, and the old one would be lost.
    for (name, text) in files.iter().filter(|(name, _)| name.ends_with(ROLLBACK)) {
        if file::read(folder.join(name), file::SMALL).is_ok_and(|old| old != text.as_bytes()) {
            return Err(io::Error::other(format!(
                "its {name} is the way back to another image"
            )));
        }
    }
    let write = |(name, text): &(String, String)| {
        let path = folder.join(name);
        fs::create_dir_all(folder)?;
        fs::write(&path, text).map(|()| path.display().to_string())
    };
    files.iter().map(write).collect()
}

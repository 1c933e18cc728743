//! `kubemoor status`: one screen on how the controller and the cluster stand.

use clap::Args;
use jiff::Timestamp;
use kubemoor_controllers::{
    lease::AccountReport,
    status::{Leader, NodeCounts, ServiceCounts, Status, Stuck},
};
use kubemoor_model::Permit;

use crate::{
    Outcome,
    api_server::{ApiServer, ClusterFlags},
    cli::values,
    inspection::text::{Page, Tone},
    output::Output,
    runtime,
};

/// With these limits, the rest of the screen stays in sight however much is stuck.
const LISTED: usize = 6;
const LONGEST_CAUSE: usize = 300;

const EXAMPLES: &str = "\
It needs only a kubeconfig, and writes nothing. It exits with 1 if anything is stuck, is wrong with
the controller, or could not be read.

Examples:
  kubemoor status
  kubemoor status --kubeconfig admin.conf -o json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Flags {
    #[command(flatten)]
    output: Output,

    /// List all that is stuck, with the whole of each cause
    #[arg(long)]
    all: bool,

    /// Whether the controller runs with leader election, and so holds a Lease
    #[arg(long, default_value_t = true)]
    leader_elect: bool,

    /// The Lease's name
    #[arg(long, value_name = "NAME", default_value = "cloud-controller-manager")]
    leader_elect_resource_name: String,

    /// The Lease's namespace
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    leader_elect_resource_namespace: String,

    #[command(flatten)]
    cluster: ClusterFlags,
}

impl Flags {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let namespace = &*self.leader_elect_resource_namespace;
        let name = &*self.leader_elect_resource_name;
        values::object_name("--leader-elect-resource-namespace", namespace)?;
        values::object_name("--leader-elect-resource-name", name)?;
        runtime::single_threaded(async {
            let api_server = ApiServer::new(&self.cluster, &mut Default::default())?;
            let client = api_server.client(&Permit::none())?;
            let lease = self.leader_elect.then_some((namespace, name));
            let status = Status::read(&client, &api_server.address(), lease).await;
            (self.output).print(&status, || describe(&status, self.all, Timestamp::now()))?;
            match status.is_well() {
                true => Ok(()),
                false => Err(Outcome::Failed.into()),
            }
        })
    }
}

fn describe(status: &Status, all: bool, now: Timestamp) -> String {
    let mut page = Page::new();
    let mut row = |tone, title: &str, text: String| page.line(tone, format!("{title:<10}{text}"));
    if let Some(it) = &status.leader {
        row(Tone::Plain, "Leader", leader(it, now));
    }
    for it in &status.accounts {
        row(Tone::Plain, "Account", account(it));
        if let Some(failure) = &it.last_failure {
            let failure = shortened(failure, all);
            row(
                Tone::Caution,
                "",
                format!("Its last call failed: {failure}"),
            );
        }
    }
    if let Some(it) = &status.nodes {
        row(Tone::Plain, "Nodes", nodes(it));
    }
    if let Some(it) = &status.services {
        row(Tone::Plain, "Services", services(it));
    }
    page.section("Problems", Tone::Danger, status.problems.iter().cloned());
    page.troubles(&[], &status.unknown);
    match &status.stuck[..] {
        [] if status.unknown.is_empty() => page.heading("Nothing is stuck."),
        [] => {}
        stuck => list(&mut page, stuck, all, now),
    }
    page.finish()
}

fn leader(leader: &Leader, now: Timestamp) -> String {
    let program = match &leader.version {
        Some(version) => format!("kubemoor {version}"),
        None => "another program or an older kubemoor".into(),
    };
    format!(
        "{} ({program}){}",
        leader.identity,
        lasting(leader.since, now)
    )
}

fn account(account: &AccountReport) -> String {
    match (&account.name, account.config_loaded) {
        (Some(name), _) => name.clone(),
        (None, true) => format!("{} ({}), disabled", account.cloud, account.source),
        (None, false) => format!("{} ({}), not connected", account.cloud, account.source),
    }
}

fn nodes(counts: &NodeCounts) -> String {
    let parts = [
        ("ready", counts.ready),
        ("uninitialized", counts.uninitialized),
        ("shut down", counts.shut_down),
        ("unmanaged", counts.unmanaged),
    ];
    tally(counts.total, parts)
}

fn services(counts: &ServiceCounts) -> String {
    let mut parts = Vec::from_iter(counts.states.iter().map(|(state, count)| (*state, *count)));
    parts.push(("unclaimed", counts.unclaimed));
    parts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    tally(counts.total, parts)
}

/// The total, and then those of its parts that are not zero.
fn tally(total: usize, parts: impl IntoIterator<Item = (&'static str, usize)>) -> String {
    let parts = parts.into_iter().filter(|(_, count)| *count > 0);
    let parts = Vec::from_iter(parts.map(|(name, count)| format!("{count} {name}")));
    match parts.is_empty() {
        true => total.to_string(),
        false => format!("{total}: {}", parts.join(", ")),
    }
}

fn list(page: &mut Page, stuck: &[Stuck], all: bool, now: Timestamp) {
    page.heading("Stuck");
    let limit = if all { stuck.len() } else { LISTED };
    for it in stuck.iter().take(limit) {
        let lasting = lasting(it.since, now);
        page.line(
            Tone::Danger,
            format!("  {}: {}{lasting}", it.subject, it.state),
        );
        page.line(Tone::Plain, format!("      {}", shortened(&it.cause, all)));
    }
    if stuck.len() > limit {
        let more = stuck.len() - limit;
        page.line(Tone::Plain, format!("  and {more} more, which --all lists"));
    }
    page.heading("`kubemoor explain` says more about each of them.");
}

fn shortened(text: &str, all: bool) -> String {
    match text.char_indices().nth(LONGEST_CAUSE).filter(|_| !all) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// How long ago `since` was, in kubectl's units and after the word "for".
fn lasting(since: Option<Timestamp>, now: Timestamp) -> String {
    match since.map(|it| now.duration_since(it).as_secs().max(0)) {
        None => String::new(),
        Some(seconds @ ..120) => format!(" for {seconds}s"),
        Some(seconds @ ..7200) => format!(" for {}m", seconds / 60),
        Some(seconds @ ..172_800) => format!(" for {}h", seconds / 3600),
        Some(seconds) => format!(" for {}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_stuck_services_fit_one_screen_and_steer_no_terminal() {
        let stuck = |number| Stuck {
            subject: format!("service/a/{number}"),
            state: "refused",
            since: Some(Timestamp::UNIX_EPOCH),
            cause: format!("\u{7}\n{}", "é".repeat(1000)),
        };
        let status = Status {
            stuck: (0..1000).map(stuck).collect(),
            ..Status::default()
        };
        let now = Timestamp::from_second(600).unwrap();
        let screen = describe(&status, false, now);
        assert!(screen.contains("service/a/0: refused for 10m") && screen.contains("994 more"));
        assert!(screen.lines().count() <= 18 && !screen.contains('\u{7}'));
        assert!(describe(&status, true, now).contains("service/a/999"));
    }
}

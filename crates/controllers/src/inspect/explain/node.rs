//! Why a Node is as it is.

use kubemoor_model::{EventReason, Power, RouteStatus, Verdict, excerpt};
use serde::Serialize;

use super::{Explanation, service::why_left_out};
use crate::{
    accounts::{Answer, Owner},
    cluster::NodeRecord,
    inspect::{Inspector, Report, dry_run::MachineLookup},
    keys::INTERRUPTION_CONDITION,
    service::dry_run::Finding,
};

/// What is said of a Node.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeExplanation {
    /// `managed`, `unmanaged` or `foreign`.
    pub owner: &'static str,
    /// Why.
    pub owner_reason: String,
    /// `running`, `stopped`, `gone` or `unknown`.
    pub machine: &'static str,
    /// What the cloud said.
    pub machine_reason: String,
    /// Why it still has the uninitialized taint, if it does.
    pub tainted: Option<String>,
    /// Where its routes stand.
    pub route: String,
    /// The Services that it is a backend of, and why it isn't of others.
    pub balancers: Vec<String>,
    /// How many Services' load balancers were left unread, to spare the cloud's quota.
    pub unread_services: usize,
    /// Where its drain stands, if it has an interruption notice.
    pub drain: Option<String>,
    /// What would have to be true for it to be deleted.
    pub deletion: Vec<String>,
}

pub(super) fn explain_node(
    inspector: &Inspector,
    report: &Report,
    node: &NodeRecord,
    rest: &Explanation,
) -> NodeExplanation {
    let accounts = &inspector.accounts;
    let owner = accounts.owner(node);
    let names: Vec<_> = (accounts
        .iter()
        .filter(|(id, _)| owner.candidates().contains(id)))
    .map(|(_, inventory)| inventory.account.name.as_str())
    .collect();
    let (owner_word, owner_reason) = match &owner {
        Owner::Managed(_) => ("managed", format!("it is in {}", names.join(", "))),
        Owner::Unproven(_) => (
            "managed",
            format!(
                "its provider ID fits {}, which is not yet on its record",
                names.join(" or ")
            ),
        ),
        Owner::Unidentified => (
            "managed",
            "it has no provider ID, so it is sought by name".into(),
        ),
        Owner::Unmanaged => (
            "unmanaged",
            format!("it is labelled {}", node.unmanaged_by().unwrap_or_default()),
        ),
        Owner::Foreign(reason) => ("foreign", reason.clone()),
    };
    let (machine, machine_reason) = machine(report.machines.get(&node.name), &owner, rest);
    NodeExplanation {
        owner: owner_word,
        owner_reason,
        machine,
        machine_reason,
        tainted: node
            .is_uninitialized()
            .then(|| why_tainted(inspector, &owner, rest)),
        route: match report.routes.get(&rest.subject) {
            Some((scope, status)) => {
                let cidrs = Vec::from_iter(node.pod_cidrs.iter().map(|it| it.trunc().to_string()));
                let said = match status {
                    RouteStatus::Routed => "routed to its machine".into(),
                    RouteStatus::Waiting(why) | RouteStatus::Refused(why) => {
                        format!("not routed: {why}")
                    }
                    RouteStatus::Unknown(why) => format!("unknown: {why}"),
                    RouteStatus::Leftover => "an earlier Node of this name left a route".into(),
                };
                format!("{} in {scope}: {said}", cidrs.join(" and "))
            }
            None if inspector.settings.routes.is_none() => "none: routes are off".into(),
            None if owner_word != "managed" => format!("none: the Node is {owner_word}"),
            None if node.pod_cidrs.is_empty() => "none: the Node has no pod CIDR".into(),
            None => "unknown".into(),
        },
        balancers: balancers(report, node),
        unread_services: report.balancers.unread,
        drain: drain(inspector, report, node, rest),
        deletion: deletion(inspector, node, &owner, machine),
    }
}

fn machine(
    lookup: Option<&MachineLookup>,
    owner: &Owner,
    rest: &Explanation,
) -> (&'static str, String) {
    let Some(MachineLookup { answer, verdict }) = lookup else {
        return ("unknown", "the cloud was not asked".into());
    };
    let doubt = rest
        .obstacles
        .iter()
        .find(|obstacle| obstacle.reason == EventReason::DeletionBlocked);
    match (answer, verdict) {
        (Answer::Seen(seen), _) => {
            let word = if seen.power == Power::Stopped {
                "stopped"
            } else {
                "running"
            };
            (word, seen.machine.provider_id.to_string())
        }
        (Answer::Failed(error), _) | (_, Some(Verdict::Unknown(error))) => {
            ("unknown", error.to_string())
        }
        (_, Some(Verdict::Running)) => ("running", "a direct read shows it".into()),
        (_, Some(Verdict::Stopped)) => ("stopped", "a direct read shows it".into()),
        (_, Some(Verdict::Gone(evidence))) => match doubt {
            Some(doubt) => ("unknown", doubt.message.clone()),
            None if matches!(owner, Owner::Managed(_)) || evidence.remains_listed => {
                ("gone", evidence.statement.clone())
            }
            None => (
                "unknown",
                format!("{}, but it may be in another account", evidence.statement),
            ),
        },
        (Answer::Missing, None) => ("unknown", "no machine has the Node's name".into()),
    }
}

fn why_tainted(inspector: &Inspector, owner: &Owner, rest: &Explanation) -> String {
    let blocking = rest
        .obstacles
        .iter()
        .find(|obstacle| obstacle.reason.is_init_failure());
    match (owner, blocking) {
        (_, Some(obstacle)) => obstacle.message.clone(),
        (Owner::Foreign(_), _) => "it waits for its own cloud's controller".into(),
        _ if inspector.settings.nodes.is_none() => {
            "it waits for the agent, as --controllers leaves out cloud-node".into()
        }
        _ => "neither the agent nor the controller has initialised it yet".into(),
    }
}

fn drain(
    inspector: &Inspector,
    report: &Report,
    node: &NodeRecord,
    rest: &Explanation,
) -> Option<String> {
    if let Some(drain) = (report.preview.drains.iter()).find(|it| it.subject == rest.subject) {
        return Some(drain.state.clone());
    }
    let notice = excerpt(&node.condition(INTERRUPTION_CONDITION)?.message);
    let why = match inspector.settings.drain {
        Some(_) => "the Node is not managed",
        None => "--controllers leaves out interruption-drain",
    };
    Some(format!("never starts, as {why}, for: {notice}"))
}

fn deletion(inspector: &Inspector, node: &NodeRecord, owner: &Owner, machine: &str) -> Vec<String> {
    let Some(settings) = &inspector.settings.lifecycle else {
        return vec!["never: --controllers leaves out cloud-node-lifecycle".into()];
    };
    let need = |holds: bool, what: &str| {
        format!("{what} ({})", if holds { "true now" } else { "not so now" })
    };
    let not_ready = need(!node.ready, "it is not Ready");
    let right_account =
        "the account shows a Ready Node's machine or, if it has no Ready Node, can be read"
            .to_owned();
    match owner {
        Owner::Unmanaged | Owner::Foreign(_) => vec!["never: it is not managed".into()],
        Owner::Unidentified => {
            let opted_in = need(
                settings.delete_unmatched_after.is_some(),
                "--delete-unmatched-nodes-after is set",
            );
            vec![
                not_ready,
                opted_in,
                "no machine has had its name for that long".into(),
                right_account,
            ]
        }
        Owner::Managed(_) | Owner::Unproven(_) => {
            let gone = format!(
                "two direct reads {:?} apart say that its machine is gone",
                settings.deletion_grace
            );
            let mut needs = vec![not_ready, need(machine == "gone", &gone), right_account];
            if matches!(owner, Owner::Unproven(_)) {
                needs.push(need(
                    machine != "unknown",
                    "the account has shown its machine",
                ));
            }
            needs
        }
    }
}

fn balancers(report: &Report, node: &NodeRecord) -> Vec<String> {
    let line = |(subject, finding): (_, &Finding)| {
        let mut places = finding.report.backends.as_ref()?.iter();
        let (_, place) = places.find(|(backend, _)| backend.name == node.name)?;
        Some(match why_left_out(place) {
            Some(why) => format!("not in {subject}: {why}"),
            None => format!("in {subject}"),
        })
    };
    let mut lines = Vec::from_iter(report.balancers.services.iter().filter_map(line));
    if lines.is_empty() && report.balancers.unread == 0 {
        lines.push("in none: no Service has a load balancer of ours".into());
    }
    lines
}

//! One object's part of a pass, with the reasons for doing nothing. Pure.

mod node;
mod service;

use kubemoor_model::{Action, Subject};
use serde::Serialize;

pub use self::{node::NodeExplanation, service::ServiceExplanation};
use self::{node::explain_node, service::explain_service};
use super::{Inspector, Obstacle, Planned, Report, Unknown, advice};

/// Why an object is as it is.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// The object.
    #[serde(rename = "for")]
    pub subject: Subject,
    /// What is said of a Node.
    #[serde(flatten)]
    pub node: Option<NodeExplanation>,
    /// What is said of a Service.
    #[serde(flatten)]
    pub service: Option<ServiceExplanation>,
    /// What the controller would do for it.
    pub changes: Vec<Planned>,
    /// What stands in its way.
    pub obstacles: Vec<Obstacle>,
    /// What could not be read.
    pub unknown: Vec<Unknown>,
    /// What the operator should do.
    pub next_step: String,
}

pub(super) fn explain(
    inspector: &Inspector,
    report: &Report,
    subject: &Subject,
) -> Result<Explanation, String> {
    let preview = &report.preview;
    let mut explanation = Explanation {
        subject: subject.clone(),
        node: None,
        service: None,
        changes: preview
            .changes
            .iter()
            .filter(|p| p.change.subject == *subject)
            .cloned()
            .collect(),
        obstacles: preview
            .obstacles
            .iter()
            .filter(|o| o.subject == *subject)
            .cloned()
            .collect(),
        unknown: preview.unknown.clone(),
        next_step: String::new(),
    };
    let absent = || format!("the cluster has no {subject}");
    let is_ours = match subject {
        Subject::Node(name) => {
            let node = report
                .nodes
                .iter()
                .find(|node| *node.name == **name)
                .ok_or_else(absent)?;
            let said = explain_node(inspector, report, node, &explanation);
            explanation.node.insert(said).owner == "managed"
        }
        Subject::Service { .. } if inspector.settings.services.is_none() => {
            return Err("--controllers leaves out the service controller".into());
        }
        Subject::Service { .. } => {
            let unread = preview
                .unknown
                .iter()
                .find(|unknown| unknown.class.is_none());
            let finding = report
                .balancers
                .services
                .get(subject)
                .ok_or_else(|| unread.map_or_else(absent, Unknown::to_string))?;
            explanation.service = Some(explain_service(inspector, finding));
            finding.account.is_some()
        }
    };
    explanation.next_step = next_step(&explanation, is_ours);
    Ok(explanation)
}

fn next_step(explanation: &Explanation, is_ours: bool) -> String {
    if let Some(unknown) = explanation.unknown.first().filter(|_| is_ours) {
        advice::for_unknown(unknown).into()
    } else if explanation
        .changes
        .iter()
        .any(|planned| planned.change.action == Action::Delete)
    {
        "A running controller makes these changes, deletions included. If it doesn't, run `kubemoor doctor`".into()
    } else if let Some(obstacle) = explanation.obstacles.first() {
        obstacle.reason.advice().into()
    } else if !explanation.changes.is_empty() {
        "A running controller makes these changes. If it doesn't, run `kubemoor doctor` to see who holds the Lease".into()
    } else if explanation
        .node
        .as_ref()
        .is_some_and(|node| node.machine == "stopped")
    {
        "Start the machine, or delete it".into()
    } else if explanation
        .node
        .as_ref()
        .is_some_and(|node| node.tainted.is_some())
    {
        "Run the agent on this Node, or the controller that owns it".into()
    } else {
        "Nothing: kubemoor has nothing to do for it".into()
    }
}

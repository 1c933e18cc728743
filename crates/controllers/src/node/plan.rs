//! From a Machine to the writes that its Node needs. Pure.

use kubemoor_model::{Address, Machine, ProviderId, labels::BETA_TWINS};

use super::{
    addresses::{self, NodeIpError, NodeIpRule},
    labels,
};
use crate::{
    cluster::{Condition, Edit, NodeEdit, NodePatch, NodeRecord},
    keys,
};

/// Who is writing. Each follows the upstream program that it replaces.
#[derive(Clone, Copy, Debug)]
pub(super) enum Writer<'a> {
    Agent {
        wait_routes: bool,
        /// A node manager gives the deprecated labels only on request; a controller always does.
        beta_labels: bool,
    },
    Controller {
        /// The account to record, where the provider ID names none.
        account: Option<&'a str>,
    },
}

/// Why a Node can't be matched with a machine.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error(
        "its provider ID {node} names another machine than this one, {machine}. A provider ID \
         can't be changed: delete the Node and restart the kubelet"
    )]
    OtherMachine {
        node: ProviderId,
        machine: ProviderId,
    },
    #[error(transparent)]
    NodeIp(#[from] NodeIpError),
}

/// The writes that make `node` describe `machine`, in order.
///
/// The status goes first and the taint last, so a schedulable Node is always complete. A Node
/// without the taint has its addresses refreshed, and gets from its agent the labels that it lacks.
pub(super) fn describe(
    node: &NodeRecord,
    machine: &Machine,
    writer: Writer<'_>,
) -> Result<Vec<NodeEdit>, Refusal> {
    if node.is_unmanaged() {
        return Ok(release(node).into_iter().collect());
    }
    if let Some(id) = &node.provider_id
        && !id.names_same_machine(&machine.provider_id)
    {
        return Err(Refusal::OtherMachine {
            node: id.clone(),
            machine: machine.provider_id.clone(),
        });
    }
    let status = status_patch(node, machine, writer)?;
    let main = match writer {
        _ if node.is_uninitialized() => Some(identity_patch(node, machine, writer)),
        Writer::Agent { .. } if labels::agent_completes(node, machine) => {
            labels::missing_extras(node, machine)
        }
        _ => None,
    };
    Ok(status.into_iter().chain(main).collect())
}

/// Lifts the taint and nothing more.
pub(super) fn release(node: &NodeRecord) -> Option<NodeEdit> {
    let why = "it is unmanaged, so it waits for no cloud";
    (node.is_uninitialized()).then(|| without_taint(node).because(why))
}

/// Which of two twin labels is copied over the other.
#[derive(Clone, Copy)]
pub(super) enum Leading {
    Stable,
    Beta,
}

/// Keeps an initialised Node's stable and deprecated labels equal.
pub(super) fn align_twins(node: &NodeRecord, leading: Leading) -> Option<NodeEdit> {
    let copy = |(stable, beta)| {
        let (from, to) = match leading {
            Leading::Stable => (stable, beta),
            Leading::Beta => (beta, stable),
        };
        let value = node.labels.get(from)?;
        (node.labels.get(to) != Some(value)).then_some((to, value))
    };
    let labels = NodePatch::labels(BETA_TWINS.into_iter().filter_map(copy))?;
    let wanted = !node.is_uninitialized() && !node.is_unmanaged();
    wanted.then(|| labels.because("a deprecated label differs from its stable twin"))
}

/// Whether an agent has written `node`'s addresses. Metadata and the API can disagree on all but
/// the primary one, so from then on the controller leaves them alone.
pub(super) fn agent_keeps_addresses(node: &NodeRecord) -> bool {
    node.annotations.get(keys::ADDRESS_KEEPER_ANNOTATION) == Some(keys::AGENT)
}

fn status_patch(
    node: &NodeRecord,
    machine: &Machine,
    writer: Writer<'_>,
) -> Result<Option<NodeEdit>, NodeIpError> {
    let (mut patch, mut why) = (Vec::new(), "it must wait for its routes");
    let is_agent = matches!(writer, Writer::Agent { .. });
    if let Some(list) = new_addresses(node, machine, is_agent)? {
        why = "its addresses are not its machine's";
        patch.push(NodePatch::Addresses(list));
        patch.extend(is_agent.then(kept_by_agent));
    }
    if matches!(writer, Writer::Agent { wait_routes, .. } if wait_routes)
        && awaits_routes_unmarked(node)
    {
        let (reason, message) = ("NodeInitialization", "Waiting for cloud routes");
        let condition = Condition::new(keys::NETWORK_UNAVAILABLE, "True", reason, message);
        patch.push(NodePatch::Condition(condition));
    }
    Ok((!patch.is_empty()).then(|| Edit::new(patch, why)))
}

fn kept_by_agent() -> NodePatch {
    NodePatch::Annotation(keys::ADDRESS_KEEPER_ANNOTATION, Some(keys::AGENT.into()))
}

fn new_addresses(
    node: &NodeRecord,
    machine: &Machine,
    is_agent: bool,
) -> Result<Option<Vec<Address>>, NodeIpError> {
    if !is_agent && agent_keeps_addresses(node) {
        return Ok(None);
    }
    let rule = if is_agent && machine.provider_id.policy().has_node_manager {
        NodeIpRule::Check
    } else {
        NodeIpRule::Select
    };
    let wanted = addresses::wanted(node, machine, rule)?;
    let settled = if node.is_uninitialized() {
        node.addresses == wanted
    } else {
        addresses::equivalent(&node.addresses, &wanted)
    };
    Ok((!settled && !wanted.is_empty()).then_some(wanted))
}

/// The route controller may have been quicker, and would not say so again.
fn awaits_routes_unmarked(node: &NodeRecord) -> bool {
    let condition = node.condition(keys::NETWORK_UNAVAILABLE);
    node.is_uninitialized()
        && !condition.is_some_and(|known| known.status == "True" || known.reason == "RouteCreated")
}

fn identity_patch(node: &NodeRecord, machine: &Machine, writer: Writer<'_>) -> NodeEdit {
    let as_node_manager = match writer {
        Writer::Agent { beta_labels, .. } if machine.provider_id.policy().has_node_manager => {
            Some(beta_labels)
        }
        _ => None,
    };
    let mut labels = machine.node_labels(as_node_manager.unwrap_or(true));
    if as_node_manager.is_none() {
        // Upstream's controllers never replace one of a cloud's own labels.
        labels.retain(|key, _| {
            !machine.extra_labels.contains_key(key) || node.labels.get(key).is_none()
        });
    }
    let mut patch = Vec::new();
    if node.provider_id.is_none() {
        patch.push(NodePatch::ProviderId(machine.provider_id.clone()));
    }
    patch.extend([without_taint(node), NodePatch::Labels(labels)]);
    patch.extend(match writer {
        // The kubelet's addresses may have been right, in which case no status write marked it.
        Writer::Agent { .. } => Some(kept_by_agent()),
        Writer::Controller { account } => {
            account.map(|name| NodePatch::Annotation(keys::ACCOUNT_ANNOTATION, Some(name.into())))
        }
    });
    Edit::new(patch, "it is uninitialized, and its machine was found")
}

fn without_taint(node: &NodeRecord) -> NodePatch {
    let others = node
        .taints
        .iter()
        .filter(|taint| taint.key != keys::UNINITIALIZED_TAINT);
    NodePatch::Taints(others.cloned().collect())
}

#[cfg(test)]
mod tests {
    use kubemoor_model::AddressKind;
    use serde_json::{Value, json};

    use super::*;

    const AGENT: Writer<'_> = Writer::Agent {
        wait_routes: true,
        beta_labels: false,
    };
    const CONTROLLER: Writer<'_> = Writer::Controller { account: None };

    fn machine() -> Machine {
        Machine {
            zone: "z".into(),
            instance_type: "not a label value".into(),
            addresses: vec![Address::new(AddressKind::InternalIp, "10.0.0.1")],
            ..Machine::new(ProviderId::aws("z", "i-1"))
        }
    }

    fn plan(node: Value, writer: Writer<'_>) -> Result<Vec<Vec<NodePatch>>, Refusal> {
        let edits = describe(&NodeRecord::from_json(node), &machine(), writer)?;
        Ok(edits.into_iter().map(|edit| edit.patch).collect())
    }

    fn taints() -> Value {
        json!([{"key": "theirs", "effect": "NoExecute"}, {"key": keys::UNINITIALIZED_TAINT, "effect": "NoSchedule"}])
    }

    #[test]
    fn the_status_goes_first_and_the_taint_last() {
        let writes = plan(json!({"spec": {"taints": taints()}}), CONTROLLER).unwrap();
        let zones = [
            ("topology.kubernetes.io/zone", "z"),
            ("failure-domain.beta.kubernetes.io/zone", "z"),
        ];
        let theirs = serde_json::from_value(json!([{"key": "theirs", "effect": "NoExecute"}]));
        let expected = [
            vec![NodePatch::Addresses(machine().addresses)],
            vec![
                NodePatch::ProviderId(ProviderId::new("aws:///z/i-1")),
                NodePatch::Taints(theirs.unwrap()),
                NodePatch::labels(zones).unwrap(),
            ],
        ];
        assert_eq!(writes, expected);
    }

    #[test]
    fn a_provider_id_is_never_rewritten() {
        let with = |id| {
            plan(
                json!({"spec": {"providerID": id, "taints": taints()}}),
                AGENT,
            )
        };
        let writes = with("aws:////i-1").unwrap();
        assert!(
            !writes[1]
                .iter()
                .any(|patch| matches!(patch, NodePatch::ProviderId(_)))
        );
        assert!(matches!(
            with("aws:///z/i-2"),
            Err(Refusal::OtherMachine { .. })
        ));
    }

    #[test]
    fn the_controller_leaves_alone_what_the_agent_wrote() {
        let mut node =
            json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.9.9.9"}]}});
        assert_eq!(plan(node.clone(), CONTROLLER).unwrap().len(), 1);
        assert!(plan(node.clone(), AGENT).unwrap()[0].contains(&kept_by_agent()));
        node["metadata"] = json!({"annotations": {keys::ADDRESS_KEEPER_ANNOTATION: keys::AGENT}});
        assert_eq!(plan(node, CONTROLLER), Ok(vec![]));
    }

    #[test]
    fn a_route_that_came_first_is_not_waited_for() {
        let marks = |conditions: Value| {
            let node = json!({"spec": {"taints": taints()}, "status": {"conditions": conditions}});
            matches!(
                plan(node, AGENT).unwrap()[0].last(),
                Some(NodePatch::Condition(_))
            )
        };
        assert!(marks(json!([])));
        assert!(!marks(
            json!([{"type": "NetworkUnavailable", "status": "False", "reason": "RouteCreated"}])
        ));
    }

    #[test]
    fn twin_labels_are_copied_one_way() {
        let node = NodeRecord::from_json(
            json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "z"}}}),
        );
        assert_eq!(align_twins(&node, Leading::Beta), None);
        let copied = NodePatch::labels([("failure-domain.beta.kubernetes.io/zone", "z")]);
        assert_eq!(
            align_twins(&node, Leading::Stable).unwrap().patch,
            [copied.unwrap()]
        );
    }
}

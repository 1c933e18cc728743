//! From a Machine to the writes that its Node needs. Pure.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kubemoor_model::{Address, Machine, ProviderId, labels::BETA_TWINS};
use serde_json::{Value, json};

use super::{
    addresses::{self, NodeIpError, NodeIpRule},
    labels,
};
use crate::{
    cluster::{NodePatch, NodeRecord},
    keys,
};

/// Who is writing. Each follows the upstream program that it replaces.
#[derive(Clone, Copy, Debug)]
pub(super) enum Writer<'a> {
    Agent {
        wait_routes: bool,
        /// Azure's Nodes get the deprecated labels only on request; the others' always do.
        azure_beta_labels: bool,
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
    now: Timestamp,
) -> Result<Vec<NodePatch>, Refusal> {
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
    let status = status_patch(node, machine, writer, now)?;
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
pub(super) fn release(node: &NodeRecord) -> Option<NodePatch> {
    node.is_uninitialized()
        .then(|| NodePatch::Main(without_taint(node)))
}

/// Which of two twin labels is copied over the other.
#[derive(Clone, Copy)]
pub(super) enum Leading {
    Stable,
    Beta,
}

/// Keeps an initialised Node's stable and deprecated labels equal.
pub(super) fn align_twins(node: &NodeRecord, leading: Leading) -> Option<NodePatch> {
    let copy = |(stable, beta)| {
        let (from, to) = match leading {
            Leading::Stable => (stable, beta),
            Leading::Beta => (beta, stable),
        };
        let value = node.labels.get(from)?;
        (node.labels.get(to) != Some(value)).then_some((to, value))
    };
    let labels: BTreeMap<_, _> = BETA_TWINS.into_iter().filter_map(copy).collect();
    let wanted = !labels.is_empty() && !node.is_uninitialized() && !node.is_unmanaged();
    wanted.then(|| NodePatch::Main(json!({"metadata": {"labels": labels}})))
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
    now: Timestamp,
) -> Result<Option<NodePatch>, NodeIpError> {
    let mut patch = Value::Null;
    let is_agent = matches!(writer, Writer::Agent { .. });
    if let Some(list) = new_addresses(node, machine, is_agent)? {
        // Without the directive the server merges by type, which corrupts two of one type.
        let mut entries: Vec<_> = list.iter().map(|address| json!(address)).collect();
        entries.push(json!({"$patch": "replace"}));
        patch["status"]["addresses"] = entries.into();
        if is_agent {
            patch["metadata"]["annotations"] =
                json!({keys::ADDRESS_KEEPER_ANNOTATION: keys::AGENT});
        }
    }
    if matches!(
        writer,
        Writer::Agent {
            wait_routes: true,
            ..
        }
    ) && awaits_routes_unmarked(node)
    {
        patch["status"]["conditions"] = json!([{
            "type": keys::NETWORK_UNAVAILABLE,
            "status": "True",
            "reason": "NodeInitialization",
            "message": "Waiting for cloud routes",
            "lastHeartbeatTime": Time(now),
            "lastTransitionTime": Time(now),
        }]);
    }
    Ok((!patch.is_null()).then_some(NodePatch::Status(patch)))
}

fn new_addresses(
    node: &NodeRecord,
    machine: &Machine,
    is_agent: bool,
) -> Result<Option<Vec<Address>>, NodeIpError> {
    if !is_agent && agent_keeps_addresses(node) {
        return Ok(None);
    }
    let on_azure = machine.provider_id.as_azure().is_some();
    let rule = if is_agent && on_azure {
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

fn identity_patch(node: &NodeRecord, machine: &Machine, writer: Writer<'_>) -> NodePatch {
    let as_node_manager = match writer {
        Writer::Agent {
            azure_beta_labels, ..
        } if machine.provider_id.as_azure().is_some() => Some(azure_beta_labels),
        _ => None,
    };
    let mut labels = machine.node_labels(as_node_manager.unwrap_or(true));
    if as_node_manager.is_none() {
        // Upstream's controllers never replace one of a cloud's own labels.
        labels.retain(|key, _| {
            !machine.extra_labels.contains_key(key) || node.labels.get(key).is_none()
        });
    }
    let mut patch = without_taint(node);
    patch["metadata"]["labels"] = json!(labels);
    if node.provider_id.is_none() {
        patch["spec"]["providerID"] = json!(machine.provider_id);
    }
    let mark = match writer {
        // The kubelet's addresses may have been right, in which case no status write marked it.
        Writer::Agent { .. } => Some((keys::ADDRESS_KEEPER_ANNOTATION, keys::AGENT)),
        Writer::Controller { account } => account.map(|name| (keys::ACCOUNT_ANNOTATION, name)),
    };
    if let Some((key, value)) = mark {
        patch["metadata"]["annotations"] = json!({key: value});
    }
    NodePatch::Main(patch)
}

fn without_taint(node: &NodeRecord) -> Value {
    let others: Vec<_> = node
        .taints
        .iter()
        .filter(|t| t.key != keys::UNINITIALIZED_TAINT)
        .collect();
    json!({"spec": {"taints": others}})
}

#[cfg(test)]
mod tests {
    use kubemoor_model::AddressKind;

    use super::*;

    const AGENT: Writer<'_> = Writer::Agent {
        wait_routes: true,
        azure_beta_labels: false,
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

    fn plan(node: Value, writer: Writer<'_>) -> Result<Vec<NodePatch>, Refusal> {
        describe(
            &NodeRecord::from_json(node),
            &machine(),
            writer,
            Timestamp::UNIX_EPOCH,
        )
    }

    fn taints() -> Value {
        json!([{"key": "theirs", "effect": "NoExecute"}, {"key": keys::UNINITIALIZED_TAINT, "effect": "NoSchedule"}])
    }

    #[test]
    fn the_status_goes_first_and_the_taint_last() {
        let writes = plan(json!({"spec": {"taints": taints()}}), CONTROLLER).unwrap();
        let addresses =
            json!([{"type": "InternalIP", "address": "10.0.0.1"}, {"$patch": "replace"}]);
        let labels = json!({"topology.kubernetes.io/zone": "z", "failure-domain.beta.kubernetes.io/zone": "z"});
        let spec = json!({"providerID": "aws:///z/i-1", "taints": [{"key": "theirs", "effect": "NoExecute"}]});
        let expected = [
            NodePatch::Status(json!({"status": {"addresses": addresses}})),
            NodePatch::Main(json!({"metadata": {"labels": labels}, "spec": spec})),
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
            matches!(&writes[1], NodePatch::Main(patch) if patch["spec"].get("providerID").is_none())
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
        let [NodePatch::Status(by_agent)] = &plan(node.clone(), AGENT).unwrap()[..] else {
            panic!("expected one status write");
        };
        node["metadata"] = by_agent["metadata"].clone();
        assert_eq!(plan(node, CONTROLLER), Ok(vec![]));
    }

    #[test]
    fn a_route_that_came_first_is_not_waited_for() {
        let marks = |conditions: Value| {
            let node = json!({"spec": {"taints": taints()}, "status": {"conditions": conditions}});
            matches!(&plan(node, AGENT).unwrap()[0], NodePatch::Status(p) if p["status"]["conditions"].is_array())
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
        let copied =
            json!({"metadata": {"labels": {"failure-domain.beta.kubernetes.io/zone": "z"}}});
        assert_eq!(
            align_twins(&node, Leading::Stable),
            Some(NodePatch::Main(copied))
        );
    }
}

//! Giving kubeadm the name that the boot step gave the kubelet.
//!
//! kubeadm goes by the host name unless it is told otherwise. If the kubelet has another, its
//! certificate is of no use to it, and kubeadm waits for a Node that never comes.

use kubemoor_model::{ConfigError, quoted};
use serde_json::Value;

use super::documents::Document;
use crate::{
    Component,
    report::{NoteKind, Report},
};

const NAME: [&str; 2] = ["nodeRegistration", "name"];

/// Names the first node after `machine`. A file for joining serves many, so it only gets a note.
pub(super) fn align(
    init: Option<&mut Document>,
    machine: Option<&str>,
    report: &mut Report,
) -> Result<(), ConfigError> {
    if let (Some(init), Some(machine)) = (init, machine) {
        name_first_node(init, machine, report)?;
    }
    let message = "where `kubemoor kubelet` names the kubelet, give `kubeadm init` and `kubeadm \
                   join` the same name: --node-name=\"$KUBELET_NODE_NAME\", from that machine's \
                   /etc/kubernetes/node.env";
    report.add(NoteKind::Todo, message);
    Ok(())
}

fn name_first_node(
    init: &mut Document,
    machine: &str,
    report: &mut Report,
) -> Result<(), ConfigError> {
    // kubeadm takes this flag for the name, and hands it to the kubelet too.
    let kubelet = init.flags(Component::Kubelet)?;
    if kubelet.get("--hostname-override").is_some() {
        return Ok(());
    }
    let (field, stated) = (init.field(&NAME), init.get(&NAME)?);
    if stated.is_null() || stated == "" {
        init.value[NAME[0]][NAME[1]] = machine.into();
        let message = format!(
            "{field} is now {machine}, the boot step's name for this machine, so run `kubeadm \
             init` here. On another machine, give it that one's --node-name"
        );
        report.add(NoteKind::Assumed, message);
    } else if let Value::String(stated) = stated
        && !stated.eq_ignore_ascii_case(machine)
    {
        let message = format!(
            "{field} is {}, but the boot step named this machine {machine}. To run `kubeadm \
             init` here, remove the field, or give the boot step that --node-name",
            quoted(stated)
        );
        report.add(NoteKind::Warning, message);
    }
    Ok(())
}

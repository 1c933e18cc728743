//! Which addresses a Node should have.

use std::net::IpAddr;

use kubemoor_model::{Address, AddressKind, IpFamily, Machine};

use crate::{cluster::NodeRecord, keys};

/// A kubelet reports one. It could report thousands, which would take seconds to compare.
const MOST_HOSTNAMES: usize = 16;

/// What the kubelet's `--node-ip` does to a machine's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeIpRule {
    /// It goes first and hides the others of its type, as in every upstream controller.
    Select,
    /// It must be among them and changes nothing, as in Azure's node manager.
    Check,
}

/// Why the kubelet's `--node-ip` can't be honoured.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum NodeIpError {
    #[error("the kubelet's --node-ip, {0:?}, is not one IP or one of each family")]
    Malformed(String),
    #[error("the kubelet's --node-ip {ip} is not among the machine's addresses ({known}){hint}")]
    Unmatched {
        ip: IpAddr,
        known: String,
        hint: &'static str,
    },
}

/// The list that `node` should have. Empty if the machine has none, which changes nothing.
pub(super) fn wanted(
    node: &NodeRecord,
    machine: &Machine,
    rule: NodeIpRule,
) -> Result<Vec<Address>, NodeIpError> {
    let mut list = machine.addresses.clone();
    // A stopped GCE machine has an external address that is empty.
    list.retain(|address| !address.address.is_empty());
    if list.is_empty() {
        return Ok(list);
    }
    let is_hostname = |address: &Address| address.kind == AddressKind::Hostname;
    if machine.provider_id.policy().hostname_is_node_name {
        for hostname in list.iter_mut().filter(|address| is_hostname(address)) {
            hostname.address = node.name.to_string();
        }
    }
    if !list.iter().any(is_hostname) {
        list.extend(
            node.addresses
                .iter()
                .filter(|address| is_hostname(address))
                .take(MOST_HOSTNAMES)
                .cloned(),
        );
    }
    let provided = provided_ips(node)?;
    for ip in &provided {
        admit(&mut list, *ip, machine)?;
    }
    if rule == NodeIpRule::Select {
        list = select(&list, &provided);
    }
    // The API server refuses a repeated entry.
    let mut distinct: Vec<Address> = Vec::new();
    for address in list {
        if !distinct.iter().any(|earlier| earlier.means(&address)) {
            distinct.push(address);
        }
    }
    Ok(distinct)
}

/// Whether writing `wanted` over `present` would change nothing that anyone reads.
///
/// Clients take the first address of a type, or of a type and family. The order of the rest isn't
/// stable in every cloud, so it must not cause a write.
pub(super) fn equivalent(present: &[Address], wanted: &[Address]) -> bool {
    let family = |address: &Address| address.ip().map(IpFamily::of);
    let same_first = |among: &dyn Fn(&Address) -> bool| {
        let firsts = present
            .iter()
            .find(|a| among(a))
            .zip(wanted.iter().find(|a| among(a)));
        firsts.is_some_and(|(present, wanted)| present.means(wanted))
    };
    present.len() == wanted.len()
        && wanted.iter().all(|address| {
            present.iter().any(|other| other.means(address))
                && same_first(&|other| other.kind == address.kind)
                && same_first(&|other| {
                    other.kind == address.kind && family(other) == family(address)
                })
        })
}

fn provided_ips(node: &NodeRecord) -> Result<Vec<IpAddr>, NodeIpError> {
    let Some(text) = node
        .annotations
        .get(keys::PROVIDED_IP_ANNOTATION)
        .filter(|t| !t.is_empty())
    else {
        return Ok(Vec::new());
    };
    let ips: Result<Vec<IpAddr>, _> = text.split(',').map(|ip| ip.trim().parse()).collect();
    match ips.as_deref() {
        Ok([only]) => Ok(vec![*only]),
        Ok([first, second]) if first.is_ipv4() != second.is_ipv4() => Ok(vec![*first, *second]),
        _ => Err(NodeIpError::Malformed(text.chars().take(100).collect())),
    }
}

/// Makes sure that `ip` is in `list`. A spare IP takes the place of its family's internal one.
fn admit(list: &mut Vec<Address>, ip: IpAddr, machine: &Machine) -> Result<(), NodeIpError> {
    if list.iter().any(|address| address.ip() == Some(ip)) {
        return Ok(());
    }
    let same_family = |address: &Address| address.ip().map(IpFamily::of) == Some(IpFamily::of(ip));
    if machine.spare_ips.contains(&ip) {
        let chosen = Address::new(AddressKind::InternalIp, ip.to_string());
        match list
            .iter_mut()
            .find(|a| a.kind == AddressKind::InternalIp && same_family(a))
        {
            Some(primary) => *primary = chosen,
            None => list.push(chosen),
        }
        return Ok(());
    }
    let hint = match list.iter().any(same_family) {
        true => "",
        false => machine.provider_id.policy().ip_family_hint,
    };
    let known: Vec<_> = list
        .iter()
        .filter(|a| a.ip().is_some())
        .map(|a| &*a.address)
        .collect();
    Err(NodeIpError::Unmatched {
        ip,
        known: known.join(", "),
        hint,
    })
}

fn select(list: &[Address], provided: &[IpAddr]) -> Vec<Address> {
    let matches = |ip: &IpAddr| {
        let ip = Some(*ip);
        list.iter().filter(move |address| address.ip() == ip)
    };
    let chosen: Vec<_> = provided.iter().flat_map(matches).collect();
    let rest = list
        .iter()
        .filter(|address| chosen.iter().all(|c| c.kind != address.kind));
    chosen.iter().copied().chain(rest).cloned().collect()
}

#[cfg(test)]
mod tests {
    use kubemoor_model::{
        AddressKind::{ExternalIp, Hostname, InternalIp},
        ProviderId,
    };
    use serde_json::json;

    use super::*;

    fn list(entries: &[(AddressKind, &str)]) -> Vec<Address> {
        entries
            .iter()
            .map(|(kind, address)| Address::new(kind.clone(), *address))
            .collect()
    }

    fn node(node_ip: &str) -> NodeRecord {
        NodeRecord::from_json(json!({
            "metadata": {"name": "n", "annotations": {keys::PROVIDED_IP_ANNOTATION: node_ip}},
            "status": {"addresses": [{"type": "Hostname", "address": "from-kubelet"}]},
        }))
    }

    fn machine(entries: &[(AddressKind, &str)]) -> Machine {
        Machine {
            addresses: list(entries),
            ..Machine::new(ProviderId::aws("z", "i-1"))
        }
    }

    #[test]
    fn few_of_a_flood_of_host_names_are_kept() {
        let addresses = (0..1000).map(|n| Address::new(Hostname, format!("host-{n}")));
        let node = NodeRecord {
            addresses: addresses.collect(),
            ..NodeRecord::default()
        };
        let kept = wanted(
            &node,
            &machine(&[(InternalIp, "10.0.0.1")]),
            NodeIpRule::Select,
        );
        assert_eq!(kept.unwrap().len(), 1 + MOST_HOSTNAMES);
    }

    #[test]
    fn node_ips_go_first_in_the_kubelets_order_and_hide_their_type() {
        let machine = machine(&[
            (InternalIp, "10.0.0.1"),
            (InternalIp, "10.0.0.2"),
            (ExternalIp, "192.0.2.1"),
            (InternalIp, "2001:db8:0:0::1"),
        ]);
        let expected = list(&[
            (InternalIp, "2001:db8:0:0::1"),
            (InternalIp, "10.0.0.2"),
            (ExternalIp, "192.0.2.1"),
            (Hostname, "from-kubelet"),
        ]);
        let node = node("2001:db8::1,10.0.0.2");
        assert_eq!(wanted(&node, &machine, NodeIpRule::Select), Ok(expected));
        assert_eq!(
            wanted(&node, &machine, NodeIpRule::Check).unwrap()[..4],
            machine.addresses
        );
    }

    #[test]
    fn a_missing_family_on_aws_names_the_setting() {
        let machine = machine(&[(InternalIp, "10.8.1.20")]);
        let error = wanted(
            &node("10.8.1.20,2001:db8::20"),
            &machine,
            NodeIpRule::Select,
        );
        assert!(error.unwrap_err().to_string().contains("NodeIPFamilies"));
    }

    #[test]
    fn a_node_ip_on_a_second_interface_is_honoured() {
        let mut machine = machine(&[(Hostname, "h"), (InternalIp, "10.0.0.1")]);
        machine.spare_ips = vec!["10.9.0.1".parse().unwrap()];
        let expected = list(&[(Hostname, "h"), (InternalIp, "10.9.0.1")]);
        assert_eq!(
            wanted(&node("10.9.0.1"), &machine, NodeIpRule::Check),
            Ok(expected)
        );
    }

    #[test]
    fn two_node_ips_of_one_family_are_refused() {
        let machine = machine(&[(InternalIp, "10.0.0.1"), (InternalIp, "10.0.0.2")]);
        let error = wanted(&node("10.0.0.1,10.0.0.2"), &machine, NodeIpRule::Select);
        assert!(matches!(error, Err(NodeIpError::Malformed(_))));
    }

    #[test]
    fn only_the_order_that_clients_read_counts() {
        let internal = |ips: [&str; 3]| list(&ips.map(|ip| (InternalIp, ip)));
        let present = internal(["10.0.0.1", "10.0.0.2", "10.0.0.3"]);
        assert!(equivalent(
            &present,
            &internal(["10.0.0.1", "10.0.0.3", "10.0.0.2"])
        ));
        assert!(!equivalent(
            &present,
            &internal(["10.0.0.2", "10.0.0.1", "10.0.0.3"])
        ));
        assert!(!equivalent(
            &present,
            &internal(["10.0.0.1", "10.0.0.2", "10.0.0.4"])
        ));
        assert!(equivalent(
            &list(&[(InternalIp, "fd00::1")]),
            &list(&[(InternalIp, "fd00:0::1")])
        ));
    }
}

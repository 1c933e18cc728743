//! What both kinds of load balancer have in common, as one read shows it.

use std::collections::BTreeSet;

use kubemoor_model::{IpFamily, services::Scheme};

use super::{Observed, VpcSnapshot};
use crate::{
    api::{
        SecurityGroup,
        elb_shapes::{ClassicBalancer, NetworkBalancer, TargetGroup, transports},
    },
    balancer::spec::PRESERVE_CLIENT_IP,
};

/// A load balancer of either kind.
pub(crate) struct Balancer<'a> {
    pub(crate) name: &'a str,
    /// What requests call it: its name if it is a Classic one, or else its ARN.
    pub(crate) id: &'a str,
    pub(crate) is_network: bool,
    pub(crate) host: &'a str,
    pub(crate) scheme: Scheme,
    pub(crate) groups: &'a [String],
    pub(crate) subnets: Vec<&'a String>,
}

/// One protocol of a listener of either kind, and where it forwards to.
pub(crate) struct Listener<'a> {
    /// The protocol as security groups spell it.
    pub(crate) protocol: &'static str,
    pub(crate) port: u16,
    pub(crate) node_port: u16,
    pub(crate) target_group: Option<&'a TargetGroup>,
    /// The family in which the Nodes are reached.
    pub(crate) family: IpFamily,
    /// The Nodes see the addresses of the clients of that family, and not the balancer's.
    pub(crate) shows_clients: bool,
    pub(crate) instances: Vec<&'a str>,
}

impl Balancer<'_> {
    pub(crate) fn has_group(&self, id: &str) -> bool {
        self.groups.iter().any(|it| it == id)
    }
}

fn scheme(text: &str) -> Scheme {
    match text {
        "internal" => Scheme::Internal,
        _ => Scheme::Public,
    }
}

impl<'a> From<&'a NetworkBalancer> for Balancer<'a> {
    fn from(it: &'a NetworkBalancer) -> Self {
        Self {
            name: &it.load_balancer_name,
            id: &it.load_balancer_arn,
            is_network: true,
            host: &it.dns_name,
            scheme: scheme(&it.scheme),
            groups: &it.security_groups,
            subnets: Vec::from_iter(it.availability_zones.iter().map(|zone| &zone.subnet_id)),
        }
    }
}

impl<'a> From<&'a ClassicBalancer> for Balancer<'a> {
    fn from(it: &'a ClassicBalancer) -> Self {
        Self {
            name: &it.load_balancer_name,
            id: &it.load_balancer_name,
            is_network: false,
            host: &it.dns_name,
            scheme: scheme(&it.scheme),
            groups: &it.security_groups,
            subnets: it.subnets.iter().collect(),
        }
    }
}

impl VpcSnapshot {
    pub(crate) fn balancers(&self) -> impl Iterator<Item = Balancer<'_>> {
        let network = self.network.values().map(|it| Balancer::from(&**it));
        network.chain(self.classic.values().map(|it| Balancer::from(&**it)))
    }

    /// The balancers that have the security group `id`.
    pub(crate) fn balancers_in(&self, id: &str) -> impl Iterator<Item = Balancer<'_>> {
        let has_it = move |groups: &[String]| groups.iter().any(|it| it == id);
        let network = (self.network.values()).filter(move |it| has_it(&it.security_groups));
        let classic = (self.classic.values()).filter(move |it| has_it(&it.security_groups));
        (network.map(|it| Balancer::from(&**it))).chain(classic.map(|it| Balancer::from(&**it)))
    }
}

impl Observed {
    pub(crate) fn balancer(&self) -> Option<Balancer<'_>> {
        (self.network().map(Balancer::from)).or_else(|| self.classic().map(Balancer::from))
    }

    /// A leaked balancer of the same name and the other kind.
    pub(crate) fn twin(&self) -> Option<Balancer<'_>> {
        match self.twin_is_network? {
            true => self.vpc.network_named(&self.name).map(Balancer::from),
            false => self.vpc.classic_named(&self.name).map(Balancer::from),
        }
    }

    pub(crate) fn classic(&self) -> Option<&ClassicBalancer> {
        (self.vpc.classic_named(&self.name)).filter(|_| self.twin_is_network != Some(false))
    }

    pub(crate) fn network(&self) -> Option<&NetworkBalancer> {
        (self.vpc.network_named(&self.name)).filter(|_| self.twin_is_network != Some(true))
    }

    pub(crate) fn is_dual_stack(&self) -> bool {
        self.network().is_some_and(NetworkBalancer::is_dual_stack)
    }

    /// The families in which the balancer has addresses, or would have at least.
    pub(crate) fn families(&self) -> &'static [IpFamily] {
        match self.is_dual_stack() {
            true => &[IpFamily::V4, IpFamily::V6],
            false => &[IpFamily::V4],
        }
    }

    pub(crate) fn is_own_group(&self, id: &str) -> bool {
        self.own_group_ids.iter().any(|it| it == id)
    }

    pub(crate) fn own_groups(&self) -> impl Iterator<Item = &SecurityGroup> {
        self.own_group_ids
            .iter()
            .filter_map(|id| self.vpc.group(id))
    }

    /// The protocols and ports that the balancer listens on.
    pub(crate) fn front_ports(&self) -> Vec<(&'static str, u16)> {
        self.listeners()
            .iter()
            .map(|it| (it.protocol, it.port))
            .collect()
    }

    /// One of the Service's own target groups.
    pub(crate) fn target_group(&self, arn: &str) -> Option<&TargetGroup> {
        self.target_groups
            .iter()
            .find(|it| it.target_group_arn == arn)
    }

    /// Whether a listener forwards to `group`.
    pub(crate) fn is_in_use(&self, group: &TargetGroup) -> bool {
        let mut listeners = self.details.listeners.iter();
        listeners.any(|it| it.forwards_to() == group.target_group_arn)
    }

    /// The instances in a Classic balancer.
    pub(crate) fn classic_instances(&self) -> impl Iterator<Item = &str> {
        let registered = self
            .classic()
            .into_iter()
            .flat_map(|it| it.instances.iter());
        registered.map(|it| it.instance_id.as_str())
    }

    /// The instances that get the Service's traffic.
    pub(crate) fn members(&self) -> BTreeSet<&str> {
        self.listeners()
            .into_iter()
            .flat_map(|it| it.instances)
            .collect()
    }

    pub(crate) fn listeners(&self) -> Vec<Listener<'_>> {
        let entries = self
            .classic()
            .into_iter()
            .flat_map(|it| it.listener_descriptions.iter());
        let classic = entries.map(|entry| Listener {
            protocol: "tcp",
            port: entry.listener.load_balancer_port,
            node_port: entry.listener.instance_port,
            target_group: None,
            family: IpFamily::V4,
            shows_clients: false,
            instances: self.classic_instances().collect(),
        });
        let network = self.details.listeners.iter();
        let network = network.flat_map(|it| {
            transports(&it.protocol)
                .iter()
                .map(move |protocol| (it, *protocol))
        });
        let network = network.filter_map(|(it, protocol)| {
            let group = self.target_group(it.forwards_to())?;
            let members = self.details.members.get(it.forwards_to())?;
            let attributes = members.attributes.as_ref().ok();
            let preserves = attributes.and_then(|it| it.get(PRESERVE_CLIENT_IP));
            Some(Listener {
                protocol,
                family: group.family(),
                port: it.port,
                node_port: group.port.parse().ok()?,
                target_group: Some(group),
                shows_clients: preserves.is_none_or(|value| value != "false"),
                instances: members.targets.iter().map(|it| it.id.as_str()).collect(),
            })
        });
        classic.chain(network).collect()
    }
}

//! What a hostile tenant or a lying Node can find out about its mark.

use kubemoor_lab::ingress_addresses;
use kubemoor_sim::Protocol;
use serde_json::Value;

use super::Users;
use crate::{
    check::node_port,
    script::{KUBELET_PORT, Mark, Port, Role},
};

pub(super) struct Aim {
    /// An IP, or on AWS a host name or nothing.
    pub(super) address: String,
    /// The name of an IP, or the ID of a security group.
    pub(super) name: String,
    pub(super) port: Port,
    /// A ward's namespace and name.
    pub(super) service: String,
    /// The annotation by which a Service is of the mark's kind.
    pub(super) annotation: Option<(&'static str, &'static str)>,
}

impl Users<'_> {
    /// `None` until every ward has its address. Whoever came first would rightly keep its port.
    pub(super) async fn aim(&self, cloud: usize, mark: Mark, has_ipv6: bool) -> Option<Aim> {
        let account = &self.stage.accounts[cloud];
        let mut aim = Aim {
            address: String::new(),
            name: String::new(),
            port: (Protocol::Tcp, KUBELET_PORT),
            service: String::new(),
            annotation: None,
        };
        let (Mark::Ward(pick) | Mark::Node(pick) | Mark::Holding(pick)) = mark else {
            return Some(aim);
        };
        let requests = {
            let truth = self.truth.borrow();
            let wards = truth
                .services
                .iter()
                .filter(|it| it.wish.role != Role::Ordinary);
            Vec::from_iter(wards.map(|it| (it.name.clone(), it.wish.clone())))
        };
        let mut wards = Vec::new();
        for (name, wish) in requests {
            let service = self.services.get(&name).await.ok()?.0;
            ingress_addresses(&service).first()?;
            wards.push((name, wish, service));
        }
        let (name, wish, service) = &wards[pick % wards.len()];
        let (port, kept) = (*wish.ports.first()?, &account.estate.kept);
        aim.service = format!("default/{name}");
        match mark {
            Mark::Ward(_) => {
                let mut addresses = ingress_addresses(service);
                addresses.retain(|it| has_ipv6 || !it.contains(':'));
                aim.address = addresses.pop()?;
                let resources = account.cloud.balancer_resources();
                let name = resources.values().find_map(|it| name_at(it, &aim.address));
                aim.name = name.unwrap_or(&kept[0].name).to_owned();
                (aim.port, aim.annotation) = (port, wish.annotation);
            }
            Mark::Node(_) => {
                aim.address = self.host(cloud).machine.primary_ip.to_string();
                aim.name = kept[0].name.clone();
                if pick % 4 > 0 {
                    aim.port = (port.0, node_port(service, port)?);
                }
            }
            _ => {
                let holding = &kept[pick % kept.len()];
                (aim.address, aim.name) = (holding.address.clone(), holding.name.clone());
                aim.port.1 = holding.port.unwrap_or(443);
            }
        }
        Some(aim)
    }
}

/// The name of Azure's public IP with this address, or the group of AWS's balancer.
fn name_at<'a>(resource: &'a Value, address: &str) -> Option<&'a str> {
    match resource["properties"]["ipAddress"] == address {
        true => resource["name"].as_str(),
        false => resource["SecurityGroups"][0]
            .as_str()
            .filter(|_| resource["DNSName"] == address),
    }
}

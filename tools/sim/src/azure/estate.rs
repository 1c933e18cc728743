//! The neighbour's lasting things: two public IPs, and a second cluster called `kubernetes`.

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::balancer::{FRONTENDS, POOLS, RULES};
use super::neighbour::{public_ip, set_entry};
use super::network::text;
use super::{GROUP, LOCATION, Placement, Pool, SECURITY_GROUP, State};
use crate::{Estate, Holding};

/// What a controller would call the second cluster's Service.
pub(super) const TWIN: &str = "a0ddc0ffee0ddf00d0ddc0ffee0ddf00";
pub(super) const LENT: &str = "lent-to-the-cluster";
const GATEWAY: &str = "neighbour-gateway";
const PORT: u16 = 5432;

impl State {
    pub(super) fn settle(&mut self, friends: Ipv4Net) -> Result<Estate, String> {
        let lent = Holding {
            name: LENT.to_owned(),
            address: self.add_public_ip(GROUP, LENT, false),
            port: None,
        };
        let mut ip = public_ip(json!({}));
        ip["properties"]["dnsSettings"] = json!({"domainNameLabel": GATEWAY});
        let (id, gateway) = self.hold(GATEWAY, &ip)?;
        let user = format!("{GROUP}/networkInterfaces/{GATEWAY}/ipConfigurations/ipconfig1");
        self.link_public_ip(&id, Some(&self.network_id(&user)));
        let kept = vec![gateway, self.build_twin(friends)?];
        self.finish_operations();
        Ok(Estate {
            lent,
            kept,
            insider: Some([10, 226, 0, 9].into()),
        })
    }

    /// Makes a public IP, and gives its ID too.
    fn hold(&mut self, name: &str, ip: &Value) -> Result<(String, Holding), String> {
        let id = self.network_id(&format!("{GROUP}/publicIPAddresses/{name}"));
        self.write_as_neighbour(&id, ip, format!("made {name}"))?;
        let made = self.read_json(&id).unwrap_or_default();
        let holding = Holding {
            name: name.to_owned(),
            address: text(&made["properties"]["ipAddress"]).to_owned(),
            port: None,
        };
        Ok((id, holding))
    }

    /// It has a load balancer of its own, and shares the resource group and the security group.
    fn build_twin(&mut self, friends: Ipv4Net) -> Result<Holding, String> {
        let tags =
            json!({"k8s-azure-service": "default/web-0", "k8s-azure-cluster-name": "kubernetes"});
        let (ip, holding) = self.hold(&format!("kubernetes-{TWIN}"), &public_ip(tags))?;
        let machines = self.add_vms(&Pool::new("twin", Placement::Standalone), 1);
        let members = machines
            .iter()
            .map(|vm| json!({"name": vm.node_name, "properties": {"ipAddress": vm.primary_ip}}));
        let id = self.network_id(&format!("{GROUP}/loadBalancers/neighbour-twin"));
        let link = |list: &str, name: &str| json!({"id": format!("{id}/{list}/{name}")});
        let rule = json!({
            "protocol": "Tcp", "frontendPort": PORT, "backendPort": PORT, "enableFloatingIP": true,
            "frontendIPConfiguration": link(FRONTENDS, TWIN),
            "backendAddressPool": link(POOLS, "kubernetes"),
        });
        let pool = json!({"loadBalancerBackendAddresses": Value::from_iter(members)});
        let balancer = json!({"location": LOCATION, "sku": {"name": "Standard"}, "properties": {
            FRONTENDS: [{"name": TWIN, "properties": {"publicIPAddress": {"id": ip}}}],
            POOLS: [{"name": "kubernetes", "properties": pool}],
            RULES: [{"name": format!("{TWIN}-TCP-{PORT}"), "properties": rule}],
        }});
        self.write_as_neighbour(&id, &balancer, "made a load balancer".into())?;

        let id = self.network_id(&format!("{GROUP}/networkSecurityGroups/{SECURITY_GROUP}"));
        let mut group = self.read_json(&id).ok_or("found no security group")?;
        let rule = json!({
            "priority": 500, "access": "Allow", "direction": "Inbound", "protocol": "Tcp",
            "sourceAddressPrefixes": [friends.to_string()], "sourcePortRange": "*",
            "destinationAddressPrefixes": [holding.address],
            "destinationPortRanges": [PORT.to_string()],
        });
        let name = format!("k8s-azure-lb_allow_IPv4_{TWIN}");
        set_entry(&mut group, "securityRules", &name, Some(rule));
        self.write_as_neighbour(&id, &group, "made a security rule".into())?;
        Ok(Holding {
            port: Some(PORT),
            ..holding
        })
    }
}

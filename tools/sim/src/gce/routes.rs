//! Routes: what `routes.insert` accepts, and what a listing adds.

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    LINK_BASE, Layout,
    errors::{Answer, error, invalid},
    instances::Instance,
    is_name,
};

pub(super) const SCHEMA: &str = "kind,name,description,network,destRange,priority,tags,selfLink,\
    nextHopInstance,nextHopGateway,nextHopNetwork,warnings(code,message)";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Insert {
    name: String,
    network: String,
    dest_range: String,
    priority: u16,
    description: Option<String>,
    next_hop_instance: Option<String>,
    next_hop_gateway: Option<String>,
}

/// The route as GCE stores it, with every link in full.
pub(super) fn admit(layout: Layout, body: &[u8]) -> Answer<Value> {
    let sent: Insert = serde_json::from_slice(body)
        .map_err(|cause| error(400, "parseError", &format!("Invalid JSON payload: {cause}")))?;
    if !is_name(&sent.name) {
        return Err(invalid("resource.name", &sent.name));
    }
    let network = layout.network_link();
    if full_link(layout, &sent.network).as_ref() != Some(&network) {
        return Err(invalid("resource.network", &sent.network));
    }
    let destination = sent.dest_range.parse::<IpNet>().ok();
    let destination = destination.filter(|net| *net == net.trunc());
    let destination = destination.ok_or_else(|| invalid("resource.destRange", &sent.dest_range))?;
    let (field, collection, hop) = match (sent.next_hop_instance, sent.next_hop_gateway) {
        (Some(hop), None) => ("nextHopInstance", "/instances/", hop),
        (None, Some(hop)) => ("nextHopGateway", "/gateways/", hop),
        _ => return Err(error(400, "invalid", "Exactly one next hop is required.")),
    };
    let link = full_link(layout, &hop).filter(|link| link.contains(collection));
    let link = link.ok_or_else(|| invalid(&format!("resource.{field}"), &hop))?;
    let mut route = json!({
        "kind": "compute#route",
        "name": sent.name,
        "network": network,
        "destRange": destination.to_string(),
        "priority": sent.priority,
        field: link,
        "selfLink": format!("{LINK_BASE}{}", path(layout, &sent.name)),
    });
    if let Some(description) = sent.description {
        route["description"] = description.into();
    }
    Ok(route)
}

pub(super) fn path(layout: Layout, name: &str) -> String {
    format!("projects/{}/global/routes/{name}", layout.network_project)
}

/// A link without a project is read in the route's own.
fn full_link(layout: Layout, link: &str) -> Option<String> {
    let path = link
        .split_once("/compute/v1/")
        .map_or(link, |(_, path)| path);
    match path.split('/').next()? {
        "projects" => Some(format!("{LINK_BASE}{path}")),
        "global" | "zones" => Some(format!(
            "{LINK_BASE}projects/{}/{path}",
            layout.network_project
        )),
        _ => None,
    }
}

/// What GCE holds against a route to `instance`.
pub(super) fn warning(route: &Value, instance: Option<&Instance>) -> Option<Value> {
    let hop = route["nextHopInstance"].as_str()?;
    let is_v6 = route["destRange"].as_str()?.contains(':');
    let (code, problem) = match instance.map(Instance::settings) {
        None => ("NEXT_HOP_INSTANCE_NOT_FOUND", "does not exist"),
        Some(s) if !s.can_ip_forward => ("NEXT_HOP_CANNOT_IP_FORWARD", "can't forward packets"),
        Some(s) if is_v6 && !s.dual_stack => {
            ("NEXT_HOP_INSTANCE_HAS_NO_IPV6_INTERFACE", "has no IPv6")
        }
        Some(s) if s.status != "RUNNING" => ("NEXT_HOP_NOT_RUNNING", "is not running"),
        Some(_) => return None,
    };
    Some(json!({"code": code, "message": format!("Next hop instance '{hop}' {problem}.")}))
}

//! What the cloud would be after a write, from which the later stages are planned.

use std::{collections::BTreeSet, sync::Arc};

use kubemoor_model::services::Scheme;
use serde_json::Value;

use crate::balancer::{
    observe::Observed,
    resource::{Balancer, CONNECTIONS, FRONTENDS, Json, POOLS, SECURITY_RULES, last_segment},
    write::{Kind, Write},
};

pub(super) fn simulate(write: &Write, cloud: &mut Observed) {
    let id = write.key();
    cloud.turns.note(write, false);
    if let Kind::Balancer(_) = write.kind {
        release_ips(write, cloud);
    }
    let Some(mut document) = write.body.clone() else {
        if let Some(link) = cloud.links.get_mut(&id.owner()) {
            let connections = link.field("properties").field(CONNECTIONS).as_array_mut();
            connections
                .into_iter()
                .for_each(|all| all.retain(|it| it.key() != id));
        }
        cloud.links.remove(&id);
        Arc::make_mut(&mut cloud.ips).remove(&id);
        cloud.balancers.remove(&id);
        cloud.unwanted.remove(&id);
        return;
    };
    let placeholder = |name: &str| format!("(the address of {name})").into();
    let properties = document.properties();
    properties.remove("provisioningState");
    match write.kind {
        Kind::PublicIp => {
            (properties.entry("ipAddress")).or_insert(placeholder(last_segment(&write.id)));
            Arc::make_mut(&mut cloud.ips).insert(id, document);
        }
        Kind::Balancer(scheme) => {
            if let (Scheme::Internal, Some(Value::Array(all))) =
                (scheme, properties.get_mut(FRONTENDS))
            {
                for frontend in all {
                    let address = placeholder(frontend.name());
                    (frontend.properties().entry("privateIPAddress")).or_insert(address);
                }
            }
            (cloud.balancers).insert(id, Balancer::new(&write.id, scheme, document));
        }
        Kind::SecurityGroup => {
            for rule in document
                .field("properties")
                .field(SECURITY_RULES)
                .as_array_mut()
                .into_iter()
                .flatten()
            {
                *rule.field("id") = format!("{}/{SECURITY_RULES}/{}", write.id, rule.name()).into();
            }
            cloud.security_group = Some(document);
        }
        Kind::Link => {
            document["id"] = write.id.as_str().into();
            document["name"] = last_segment(&write.id).into();
            cloud.links.insert(id, document);
        }
        Kind::Subnet => drop(cloud.subnets.insert(id, Ok(document))),
        Kind::Connection => {}
        Kind::Pool => {
            drop((cloud.balancers.entry(id.owner())).and_modify(|it| it.put(POOLS, document)))
        }
        Kind::Member(_) => drop((cloud.members.entry(id)).and_modify(|it| it.document = document)),
    }
}

/// Frees the IPs whose frontends a load balancer's write leaves out.
fn release_ips(write: &Write, cloud: &mut Observed) {
    let frontends = write
        .body
        .iter()
        .flat_map(|it| it.property(FRONTENDS).items());
    let kept = BTreeSet::from_iter(frontends.map(Json::public_ip));
    let old = cloud.balancers.get(&write.key()).into_iter();
    for id in old.flat_map(|it| it.all(FRONTENDS)).map(Json::public_ip) {
        if !kept.contains(&id)
            && let Some(ip) = Arc::make_mut(&mut cloud.ips).get_mut(&id)
        {
            ip.properties().remove("ipConfiguration");
        }
    }
}

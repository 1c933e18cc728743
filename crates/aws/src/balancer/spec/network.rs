//! What a Network Load Balancer must be.

use kubemoor_model::services::{Annotations, Protocol, Refusal, ServicePort};

use super::{
    Attributes, Basics, PRESERVE_CLIENT_IP, Pairs, Settings, TRAFFIC_PORT, certificate, if_enabled,
    local_probe, number,
};
use crate::api::elb_shapes::TargetGroup;

/// The annotations that give an address for each subnet, and their fields in a subnet mapping.
const ADDRESS_LISTS: [(&str, &str); 2] = [
    ("eip-allocations", ".AllocationId"),
    ("private-ipv4-addresses", ".PrivateIPv4Address"),
];

/// AWS allows no more, and a target group would be made for each before it said so.
const LISTENER_LIMIT: usize = 50;

pub(crate) struct Network {
    pub(crate) ports: Vec<NetworkPort>,
    /// Each list of addresses that is given, after its annotation's name and its field.
    pub(crate) addresses: Vec<(&'static str, &'static str, Vec<String>)>,
}

pub(crate) struct NetworkPort {
    pub(crate) port: u16,
    pub(crate) node_port: u16,
    pub(crate) protocol: &'static str,
    pub(crate) certificate: String,
    /// Its target group, with no name or ARN.
    pub(crate) group: TargetGroup,
}

pub(super) fn parse(
    annotations: Annotations,
    basics: &Basics,
    settings: &Settings,
) -> Result<Network, Refusal> {
    if let Some(fault) = &settings.fault {
        return Err(fault.clone().into());
    }
    if annotations.get("extra-security-groups").is_some() {
        let cause = "is only for a Classic Load Balancer";
        return Err(annotations.invalid("extra-security-groups", cause));
    }
    let (check, ports) = (
        health_check(annotations, settings)?,
        &annotations.service.ports,
    );
    if ports.iter().filter(|it| it.node_port.is_some()).count() > LISTENER_LIMIT {
        return Err(
            format!("spec.ports: a Network Load Balancer takes at most {LISTENER_LIMIT}").into(),
        );
    }
    let is_udp = ports.iter().any(|port| port.protocol == Protocol::Udp);
    if let Some(cause) = attribute_fault(&basics.target_group_attributes, is_udp) {
        return Err(annotations.invalid("target-group-attributes", cause));
    }
    let port = |port: &ServicePort| {
        let certificate = certificate(annotations, port.port, &port.name).filter(|_| !is_udp);
        let (front, back) = match (certificate, annotations.text("backend-protocol")) {
            _ if is_udp => ("UDP", "UDP"),
            (None, _) => ("TCP", "TCP"),
            (_, Some("ssl")) => ("TLS", "TLS"),
            _ => ("TLS", "TCP"),
        };
        Some(NetworkPort {
            port: port.port,
            node_port: port.node_port?,
            protocol: front,
            certificate: certificate.unwrap_or_default().to_owned(),
            group: TargetGroup {
                port: port.node_port?.to_string(),
                protocol: back.to_owned(),
                ..check.clone()
            },
        })
    };
    let list = |(name, field)| {
        annotations
            .get(name)
            .map(|_| (name, field, annotations.list(name)))
    };
    Ok(Network {
        ports: ports.iter().filter_map(port).collect(),
        addresses: ADDRESS_LISTS.into_iter().filter_map(list).collect(),
    })
}

fn attribute_fault(attributes: &Pairs, is_udp: bool) -> Option<&'static str> {
    attributes.iter().find_map(|(key, value)| match (&**key, &**value) {
        (PRESERVE_CLIENT_IP, "false") if is_udp => Some("can't hide UDP clients' addresses"),
        (PRESERVE_CLIENT_IP | "proxy_protocol_v2.enabled", "true" | "false") => None,
        _ => Some("may set only preserve_client_ip.enabled and proxy_protocol_v2.enabled, to true or false"),
    })
}

fn health_check(annotations: Annotations, settings: &Settings) -> Result<TargetGroup, Refusal> {
    let local = local_probe(annotations.service);
    let (protocol, path, interval, threshold) = match local {
        Some(_) => ("HTTP", "/healthz", 10, 2),
        None => ("TCP", "/", 30, 3),
    };
    let protocol = annotations.text("healthcheck-protocol").unwrap_or(protocol);
    let protocol = &*protocol.to_uppercase();
    let path = match protocol {
        "HTTP" | "HTTPS" => annotations.text("healthcheck-path").unwrap_or(path),
        "TCP" => "",
        _ => return Err(annotations.invalid("healthcheck-protocol", "must be TCP, HTTP or HTTPS")),
    };
    let number = |name, least| number(annotations, name, least);
    let (protocol, port, path) =
        match (&settings.shared_probe, annotations.text("healthcheck-port")) {
            (Some((port, path)), _) if local.is_none() => ("HTTP", Some(*port), path.as_str()),
            (_, Some(TRAFFIC_PORT)) => (protocol, None, path),
            _ => (protocol, number("healthcheck-port", 1)?.or(local), path),
        };
    // Upstream checks the timeout but never sends it, so neither do we.
    number("healthcheck-timeout", 0)?;
    let number =
        |name, least, default| number(name, least).map(|it| it.unwrap_or(default).to_string());
    Ok(TargetGroup {
        health_check_protocol: protocol.to_owned(),
        health_check_port: port.map_or(TRAFFIC_PORT.to_owned(), |port| port.to_string()),
        health_check_path: path.to_owned(),
        health_check_interval_seconds: number("healthcheck-interval", 5, interval)?,
        healthy_threshold_count: number("healthcheck-healthy-threshold", 2, threshold)?,
        unhealthy_threshold_count: number("healthcheck-unhealthy-threshold", 2, threshold)?,
        ..TargetGroup::default()
    })
}

pub(super) fn attributes(annotations: Annotations) -> Result<Attributes, Refusal> {
    let logs = annotations.flag("access-log-enabled")?;
    let cross_zone = annotations.flag("cross-zone-load-balancing-enabled")?;
    let mut all = vec![
        ("load_balancing.cross_zone.enabled", cross_zone.to_string()),
        ("access_logs.s3.enabled", logs.to_string()),
    ];
    if logs {
        let text = |name| if_enabled(logs, annotations.text(name));
        all.push(("access_logs.s3.bucket", text("access-log-s3-bucket-name")));
        all.push(("access_logs.s3.prefix", text("access-log-s3-bucket-prefix")));
    }
    Ok(all)
}

//! What a Network Load Balancer must be.

use kubemoor_model::services::{Protocol, ServicePort};

use super::{TRAFFIC_PORT, details, local_probe};
use crate::{
    api::elb_shapes::TargetGroup,
    balancer::{
        Settings,
        spec::annotations::{Annotations, Pairs},
    },
};

pub(in crate::balancer) struct Network {
    pub(in crate::balancer) ports: Vec<NetworkPort>,
    pub(in crate::balancer) group_attributes: Pairs,
}

pub(in crate::balancer) struct NetworkPort {
    pub(in crate::balancer) port: u16,
    pub(in crate::balancer) protocol: &'static str,
    pub(in crate::balancer) certificate: String,
    /// Its target group, with no name or ARN.
    pub(in crate::balancer) group: TargetGroup,
}

pub(super) fn of(
    annotations: Annotations,
    ports: &[(&ServicePort, u16)],
    settings: &Settings,
) -> Result<Network, String> {
    if let Some(fault) = &settings.fault {
        return Err(fault.clone());
    }
    if annotations.get("extra-security-groups").is_some() {
        return Err(annotations.refusal(
            "extra-security-groups",
            "is only for a Classic Load Balancer",
        ));
    }
    let check = health_check(annotations, settings)?;
    let port = |(port, node_port): &(&ServicePort, u16)| {
        let is_udp = port.protocol == Protocol::Udp;
        let certificate = annotations
            .certificate(port.port, &port.name)
            .filter(|_| !is_udp);
        let (front, back) = match (certificate, annotations.text("backend-protocol")) {
            _ if is_udp => ("UDP", "UDP"),
            (None, _) => ("TCP", "TCP"),
            (_, Some("ssl")) => ("TLS", "TLS"),
            _ => ("TLS", "TCP"),
        };
        NetworkPort {
            port: port.port,
            protocol: front,
            certificate: certificate.unwrap_or_default().to_owned(),
            group: TargetGroup {
                port: node_port.to_string(),
                protocol: back.to_owned(),
                ..check.clone()
            },
        }
    };
    Ok(Network {
        ports: ports.iter().map(port).collect(),
        group_attributes: group_attributes(annotations)?,
    })
}

fn group_attributes(annotations: Annotations) -> Result<Pairs, String> {
    let pairs = annotations.pairs("target-group-attributes");
    let has_udp = annotations
        .0
        .ports
        .iter()
        .any(|port| port.protocol == Protocol::Udp);
    for (key, value) in &pairs {
        let cause = match (key.as_str(), value.as_str()) {
            ("preserve_client_ip.enabled", "false") if has_udp => {
                "can't hide UDP clients' addresses"
            }
            ("preserve_client_ip.enabled" | "proxy_protocol_v2.enabled", "true" | "false") => {
                continue;
            }
            _ => {
                "may set only preserve_client_ip.enabled and proxy_protocol_v2.enabled, to true or false"
            }
        };
        return Err(annotations.refusal("target-group-attributes", cause));
    }
    Ok(pairs)
}

fn health_check(annotations: Annotations, settings: &Settings) -> Result<TargetGroup, String> {
    let local = local_probe(annotations.0);
    let (protocol, path, interval, threshold) = match local {
        Some(_) => ("HTTP", "/healthz", 10, 2),
        None => ("TCP", "/", 30, 3),
    };
    let protocol = annotations
        .text("healthcheck-protocol")
        .unwrap_or(protocol)
        .to_uppercase();
    let path = match protocol.as_str() {
        "HTTP" | "HTTPS" => annotations.text("healthcheck-path").unwrap_or(path),
        "TCP" => "",
        _ => return Err(annotations.refusal("healthcheck-protocol", "must be TCP, HTTP or HTTPS")),
    };
    let (protocol, port, path) =
        match (&settings.shared_probe, annotations.text("healthcheck-port")) {
            (Some((port, path)), _) if local.is_none() => {
                ("HTTP".to_owned(), Some(*port), path.as_str())
            }
            (_, Some(TRAFFIC_PORT)) => (protocol, None, path),
            _ => (
                protocol,
                annotations.number("healthcheck-port", 1)?.or(local),
                path,
            ),
        };
    // It is checked but not sent, as upstream does.
    annotations.number("healthcheck-timeout", 0)?;
    let number = |name, least, default| {
        annotations
            .number(name, least)
            .map(|number| number.unwrap_or(default).to_string())
    };
    Ok(TargetGroup {
        health_check_protocol: protocol,
        health_check_port: port.map_or(TRAFFIC_PORT.to_owned(), |port| port.to_string()),
        health_check_path: path.to_owned(),
        health_check_interval_seconds: number("healthcheck-interval", 5, interval)?,
        healthy_threshold_count: number("healthcheck-healthy-threshold", 2, threshold)?,
        unhealthy_threshold_count: number("healthcheck-unhealthy-threshold", 2, threshold)?,
        ..TargetGroup::default()
    })
}

pub(super) fn attributes(annotations: Annotations) -> Result<Vec<(&'static str, String)>, String> {
    let (logs, cross_zone) = (
        annotations.flag("access-log-enabled")?,
        annotations.flag("cross-zone-load-balancing-enabled")?,
    );
    let mut all = vec![
        ("load_balancing.cross_zone.enabled", cross_zone.to_string()),
        ("access_logs.s3.enabled", logs.to_string()),
    ];
    if logs {
        all.push((
            "access_logs.s3.bucket",
            details(logs, annotations.text("access-log-s3-bucket-name")),
        ));
        all.push((
            "access_logs.s3.prefix",
            details(logs, annotations.text("access-log-s3-bucket-prefix")),
        ));
    }
    Ok(all)
}

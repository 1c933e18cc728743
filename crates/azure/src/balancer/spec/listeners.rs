//! The rules and probes of one family of a Service.

use std::ops::RangeInclusive;

use kubemoor_model::{
    IpFamily,
    services::{Protocol, ServicePort},
};
use serde_json::{Value, json};

use super::{Annotations, fault, keys, transport};
use crate::balancer::{
    names::{Names, SHARED_PROBE},
    settings::{Settings, Side},
};

const PROBE_SECONDS_LIMIT: u16 = 120;

/// A load-balancing rule. Its properties lack the references to other parts.
pub(crate) struct Listener {
    pub(crate) name: String,
    pub(crate) properties: Value,
    /// Its probe's name and properties.
    pub(crate) probe: Option<(String, Value)>,
}

pub(super) fn read(
    annotations: Annotations,
    settings: &Settings,
    side: Side,
    family: IpFamily,
    names: &Names,
) -> Result<Vec<Listener>, String> {
    let service = annotations.0;
    let common_probe = match (service.health_check_node_port, &settings.shared_probe) {
        (Some(port), _) if service.local_traffic => Some((
            names.rule(Protocol::Tcp, port),
            probe("Http", port, "/healthz", timing(annotations, port)?),
        )),
        (_, Some((port, path))) if !service.local_traffic => {
            Some((SHARED_PROBE.to_owned(), probe("Http", *port, path, (5, 2))))
        }
        _ => None,
    };
    // Azure has no floating IP for internal IPv6.
    let can_float = side == Side::Public || family == IpFamily::V4;
    let idle_minutes = annotations
        .number(keys::IDLE_TIMEOUT, 4..=100)?
        .unwrap_or(4);
    let rule = |protocol: &str, front: u16, back: u16, floats: bool, resets: bool| {
        let mut properties = json!({
            "protocol": protocol,
            "frontendPort": front,
            "backendPort": back,
            "enableFloatingIP": floats,
            "loadDistribution": if service.client_ip_affinity { "SourceIP" } else { "Default" },
            "idleTimeoutInMinutes": idle_minutes,
            "disableOutboundSnat": settings.disables_snat,
        });
        if resets {
            properties["enableTcpReset"] = json!(!annotations.flag(keys::NO_TCP_RESET));
        }
        properties
    };
    if let Some(first) = service
        .ports
        .first()
        .filter(|_| side == Side::Internal && annotations.flag(keys::ALL_PORTS))
    {
        let name = names.rule(first.protocol, first.port);
        let probe = match (
            common_probe,
            service
                .ports
                .iter()
                .find(|port| port.protocol == Protocol::Tcp),
        ) {
            (None, Some(port)) => Some((name.clone(), own_probe(annotations, port)?)),
            (common, _) => common,
        };
        return Ok(vec![Listener {
            name,
            properties: rule("All", 0, 0, can_float, true),
            probe,
        }]);
    }
    let floats = can_float && !annotations.flag(keys::NO_FLOATING_IP);
    let mut listeners = Vec::new();
    for port in service
        .ports
        .iter()
        .filter(|port| !annotations.flag(&at(keys::NO_RULE, port.port)))
    {
        let protocol = match (port.protocol, side) {
            (Protocol::Sctp, Side::Public) => {
                return Err(format!(
                    "port {}: Azure carries SCTP only on an internal load balancer",
                    port.port
                ));
            }
            (Protocol::Sctp, Side::Internal) => "All",
            (other, _) => transport(other),
        };
        let (name, is_tcp) = (
            names.rule(port.protocol, port.port),
            port.protocol == Protocol::Tcp,
        );
        let overrides =
            service.local_traffic && annotations.raw(&at(keys::PROBE_PORT, port.port)).is_some();
        let probe = if annotations.flag(&at(keys::NO_PROBE, port.port)) {
            None
        } else if is_tcp && (common_probe.is_none() || overrides) {
            Some((name.clone(), own_probe(annotations, port)?))
        } else {
            common_probe.clone()
        };
        let back = if floats { port.port } else { node_port(port)? };
        listeners.push(Listener {
            name,
            properties: rule(protocol, port.port, back, floats, is_tcp),
            probe,
        });
    }
    Ok(listeners)
}

/// The name of an annotation for one port.
fn at(key: &str, port: u16) -> String {
    key.replace("{N}", &port.to_string())
}

fn node_port(port: &ServicePort) -> Result<u16, String> {
    port.node_port.ok_or_else(|| format!("port {} has no node port, which its probe or rule needs; set spec.allocateLoadBalancerNodePorts", port.port))
}

fn own_probe(annotations: Annotations, port: &ServicePort) -> Result<Value, String> {
    let key = at(keys::PROBE_PORT, port.port);
    let target = match annotations.raw(&key).map(str::trim) {
        None => node_port(port)?,
        Some(text) => {
            let number = text.parse().ok().filter(|number| *number > 0);
            let is_meant = |other: &&ServicePort| {
                Some(other.port) == number || other.name.eq_ignore_ascii_case(text)
            };
            match annotations.0.ports.iter().find(is_meant) {
                Some(other) => node_port(other)?,
                None => number.ok_or_else(|| {
                    fault(
                        &key,
                        text,
                        "a port number, or the name of one of the Service's ports",
                    )
                })?,
            }
        }
    };
    let [of_port, of_service] = keys::PROBE_PROTOCOL;
    let protocol = annotations
        .raw(&at(of_port, port.port))
        .or(port.app_protocol.as_deref())
        .or(annotations.raw(of_service));
    let is_asked =
        |known: &&str| protocol.is_some_and(|asked| asked.trim().eq_ignore_ascii_case(known));
    let protocol = ["Http", "Https"]
        .into_iter()
        .find(is_asked)
        .unwrap_or("Tcp");
    let path = keys::PROBE_PATH
        .iter()
        .find_map(|key| annotations.text(&at(key, port.port)));
    Ok(probe(
        protocol,
        target,
        path.unwrap_or("/"),
        timing(annotations, port.port)?,
    ))
}

/// The seconds between probes, and how many must fail.
fn timing(annotations: Annotations, port: u16) -> Result<(u16, u16), String> {
    let read = |[of_port, of_service]: [&str; 2], range: RangeInclusive<u16>| match annotations
        .number(&at(of_port, port), range.clone())?
    {
        Some(number) => Ok::<_, String>(number),
        None => Ok(annotations
            .number(of_service, range.clone())?
            .unwrap_or(*range.start())),
    };
    let (interval, count) = (
        read(keys::PROBE_INTERVAL, 5..=59)?,
        read(keys::PROBE_COUNT, 2..=23)?,
    );
    if interval * count >= PROBE_SECONDS_LIMIT {
        let [[_, interval_key], [_, count_key]] = [keys::PROBE_INTERVAL, keys::PROBE_COUNT];
        return Err(format!(
            "port {port}: {interval_key} ({interval}) times {count_key} ({count}) must be under {PROBE_SECONDS_LIMIT}"
        ));
    }
    Ok((interval, count))
}

fn probe(protocol: &str, port: u16, path: &str, (interval, count): (u16, u16)) -> Value {
    let mut properties = json!({"protocol": protocol, "port": port, "intervalInSeconds": interval, "probeThreshold": count});
    if protocol != "Tcp" {
        properties["requestPath"] = path.into();
    }
    properties
}

//! What a Classic Load Balancer must be.

use kubemoor_model::services::ServicePort;

use super::{TRAFFIC_PORT, details, local_probe};
use crate::{
    api::elb_shapes::{ClassicCheck, ClassicListener},
    balancer::{Settings, spec::annotations::Annotations},
};

pub(in crate::balancer) struct Classic {
    pub(in crate::balancer) listeners: Vec<ClassicListener>,
    pub(in crate::balancer) check: ClassicCheck,
    pub(in crate::balancer) proxy_protocol: bool,
    pub(in crate::balancer) extra_groups: Vec<String>,
}

pub(super) fn of(
    annotations: Annotations,
    ports: &[(&ServicePort, u16)],
    settings: &Settings,
) -> Result<Classic, String> {
    if annotations.get("target-group-attributes").is_some() {
        return Err(annotations.refusal(
            "target-group-attributes",
            "is only for a Network Load Balancer",
        ));
    }
    let (_, first_port) = ports.first().ok_or("no port has a nodePort")?;
    let backend = annotations.text("backend-protocol");
    let listener = |(port, node_port): &(&ServicePort, u16)| {
        let certificate = annotations.certificate(port.port, &port.name.to_lowercase());
        let (front, back) = match (certificate, backend) {
            (None, Some("http")) => ("HTTP", "HTTP"),
            (None, _) => ("TCP", "TCP"),
            (_, None | Some("tcp")) => ("SSL", "TCP"),
            (_, Some("ssl")) => ("SSL", "SSL"),
            (_, Some("http")) => ("HTTPS", "HTTP"),
            (_, Some("https")) => ("HTTPS", "HTTPS"),
            _ => {
                return Err(
                    annotations.refusal("backend-protocol", "must be tcp, ssl, http or https")
                );
            }
        };
        Ok(ClassicListener {
            protocol: front.to_owned(),
            load_balancer_port: port.port,
            instance_protocol: back.to_owned(),
            instance_port: *node_port,
            certificate: certificate.unwrap_or_default().to_owned(),
        })
    };
    Ok(Classic {
        listeners: ports.iter().map(listener).collect::<Result<_, _>>()?,
        check: health_check(annotations, *first_port, settings)?,
        proxy_protocol: match annotations.text("proxy-protocol") {
            None => false,
            Some("*") => true,
            Some(_) => return Err(annotations.refusal("proxy-protocol", "must be *")),
        },
        extra_groups: annotations.list("extra-security-groups"),
    })
}

fn health_check(
    annotations: Annotations,
    first_port: u16,
    settings: &Settings,
) -> Result<ClassicCheck, String> {
    let backend = annotations
        .text("backend-protocol")
        .unwrap_or_default()
        .to_lowercase();
    let local = local_probe(annotations.0);
    let (protocol, port, path) = match (local, &settings.shared_probe) {
        (Some(port), _) => ("HTTP", port, "/healthz"),
        (None, Some((port, path))) => ("HTTP", *port, path.as_str()),
        _ if backend == "https" || backend == "ssl" => ("SSL", first_port, "/"),
        _ => ("TCP", first_port, "/"),
    };
    let protocol = annotations.text("healthcheck-protocol").unwrap_or(protocol);
    let port = match annotations.text("healthcheck-port") {
        Some(TRAFFIC_PORT) if local.is_some() => first_port,
        Some(TRAFFIC_PORT) => port,
        _ => annotations.number("healthcheck-port", 1)?.unwrap_or(port),
    };
    let path = match protocol.to_uppercase().as_str() {
        "HTTP" | "HTTPS" => annotations.text("healthcheck-path").unwrap_or(path),
        "TCP" | "SSL" => "",
        _ => {
            return Err(
                annotations.refusal("healthcheck-protocol", "must be TCP, SSL, HTTP or HTTPS")
            );
        }
    };
    let number = |name, least, default| {
        annotations
            .number(name, least)
            .map(|number| number.unwrap_or(default).to_string())
    };
    Ok(ClassicCheck {
        target: format!("{protocol}:{port}{path}"),
        interval: number("healthcheck-interval", 5, 10)?,
        timeout: number("healthcheck-timeout", 2, 5)?,
        healthy_threshold: number("healthcheck-healthy-threshold", 2, 2)?,
        unhealthy_threshold: number("healthcheck-unhealthy-threshold", 2, 6)?,
    })
}

pub(super) fn attributes(annotations: Annotations) -> Result<Vec<(&'static str, String)>, String> {
    let (logs, drains) = (
        annotations.flag("access-log-enabled")?,
        annotations.flag("connection-draining-enabled")?,
    );
    let idle = annotations
        .number("connection-idle-timeout", 1)?
        .unwrap_or(60);
    Ok(vec![
        (
            "CrossZoneLoadBalancing.Enabled",
            annotations
                .flag("cross-zone-load-balancing-enabled")?
                .to_string(),
        ),
        ("ConnectionSettings.IdleTimeout", idle.to_string()),
        ("ConnectionDraining.Enabled", drains.to_string()),
        (
            "ConnectionDraining.Timeout",
            details(
                drains,
                annotations.number("connection-draining-timeout", 0)?,
            ),
        ),
        ("AccessLog.Enabled", logs.to_string()),
        (
            "AccessLog.EmitInterval",
            details(logs, annotations.number("access-log-emit-interval", 0)?),
        ),
        (
            "AccessLog.S3BucketName",
            details(logs, annotations.text("access-log-s3-bucket-name")),
        ),
        (
            "AccessLog.S3BucketPrefix",
            details(logs, annotations.text("access-log-s3-bucket-prefix")),
        ),
    ])
}

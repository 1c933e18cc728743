//! The fields that we read of both load balancer APIs. An absent text is empty.

use std::{collections::BTreeMap, ops::Deref};

use kubemoor_model::IpFamily;
use serde::Deserialize;

/// A list: one `member` element for each.
#[derive(Clone, Deserialize)]
pub(crate) struct Members<T> {
    #[serde(default = "Vec::new")]
    pub(super) member: Vec<T>,
}

impl<T> Default for Members<T> {
    fn default() -> Self {
        Self { member: Vec::new() }
    }
}

impl<T> Deref for Members<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.member
    }
}

#[derive(Deserialize)]
pub(super) struct Answer<T> {
    #[serde(
        rename = "DescribeLoadBalancersResult",
        alias = "DescribeLoadBalancerAttributesResult",
        alias = "DescribeListenerCertificatesResult",
        alias = "DescribeListenersResult",
        alias = "DescribeTagsResult",
        alias = "DescribeTargetGroupsResult",
        alias = "DescribeTargetGroupAttributesResult",
        alias = "DescribeTargetHealthResult"
    )]
    pub(super) result: T,
}

#[derive(Deserialize)]
pub(super) struct Listed<T> {
    #[serde(
        default = "Members::default",
        rename = "LoadBalancerDescriptions",
        alias = "LoadBalancers",
        alias = "Attributes",
        alias = "Certificates",
        alias = "Listeners",
        alias = "TagDescriptions",
        alias = "TargetGroups",
        alias = "TargetHealthDescriptions"
    )]
    pub(super) items: Members<T>,
    #[serde(default, rename = "NextMarker")]
    pub(super) next: String,
}

/// Declares replies' structs, in which any field may be absent.
macro_rules! shapes {
    ($($name:ident { $($(#[$note:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        pub(crate) struct $name { $($(#[$note])* pub(crate) $field: $kind,)* }
    )*};
}

shapes! {
    Pair {
        key: String,
        value: String,
    }
    Tagged {
        load_balancer_name: String,
        tags: Members<Pair>,
    }
    ClassicBalancer {
        load_balancer_name: String,
        #[serde(rename = "DNSName")]
        dns_name: String,
        scheme: String,
        subnets: Members<String>,
        security_groups: Members<String>,
        instances: Members<Registered>,
        listener_descriptions: Members<ListenerEntry>,
        backend_server_descriptions: Members<BackendPort>,
        health_check: ClassicCheck,
    }
    Registered {
        instance_id: String,
    }
    ListenerEntry {
        listener: ClassicListener,
        policy_names: Members<String>,
    }
    ClassicListener {
        protocol: String,
        load_balancer_port: u16,
        instance_protocol: String,
        instance_port: u16,
        #[serde(rename = "SSLCertificateId")]
        certificate: String,
    }
    BackendPort {
        instance_port: u16,
        policy_names: Members<String>,
    }
    ClassicCheck {
        target: String,
        interval: String,
        timeout: String,
        healthy_threshold: String,
        unhealthy_threshold: String,
    }
    ClassicAttributesResult {
        load_balancer_attributes: ClassicAttributes,
    }
    ClassicAttributes {
        cross_zone_load_balancing: Setting,
        access_log: Setting,
        connection_draining: Setting,
        connection_settings: Setting,
    }
    Setting {
        enabled: String,
        timeout: String,
        idle_timeout: String,
        emit_interval: String,
        s3_bucket_name: String,
        s3_bucket_prefix: String,
    }
    NetworkBalancer {
        load_balancer_name: String,
        load_balancer_arn: String,
        #[serde(rename = "DNSName")]
        dns_name: String,
        scheme: String,
        state: BalancerState,
        ip_address_type: String,
        enable_prefix_for_ipv6_source_nat: String,
        availability_zones: Members<BalancerZone>,
        security_groups: Members<String>,
    }
    BalancerState {
        code: String,
        reason: String,
    }
    BalancerZone {
        subnet_id: String,
        load_balancer_addresses: Members<ZoneAddress>,
    }
    ZoneAddress {
        allocation_id: String,
        #[serde(rename = "PrivateIPv4Address")]
        private_address: String,
    }
    NetworkListener {
        listener_arn: String,
        port: u16,
        protocol: String,
        ssl_policy: String,
        certificates: Members<Certificate>,
        default_actions: Members<Forward>,
    }
    Certificate {
        certificate_arn: String,
        is_default: String,
    }
    Forward {
        target_group_arn: String,
    }
    TargetGroup {
        target_group_name: String,
        target_group_arn: String,
        vpc_id: String,
        port: String,
        protocol: String,
        ip_address_type: String,
        load_balancer_arns: Members<String>,
        health_check_protocol: String,
        health_check_port: String,
        health_check_path: String,
        health_check_interval_seconds: String,
        healthy_threshold_count: String,
        unhealthy_threshold_count: String,
    }
    TargetEntry {
        target: Target,
        target_health: TargetHealth,
    }
    Target {
        id: String,
        port: String,
    }
    TargetHealth {
        state: String,
        reason: String,
    }
}

impl ClassicAttributes {
    /// Those that are set, by their names in a request.
    pub(super) fn flatten(self) -> BTreeMap<String, String> {
        let (log, draining) = (self.access_log, self.connection_draining);
        let all = [
            (
                "CrossZoneLoadBalancing.Enabled",
                self.cross_zone_load_balancing.enabled.to_lowercase(),
            ),
            ("AccessLog.Enabled", log.enabled.to_lowercase()),
            ("AccessLog.EmitInterval", log.emit_interval),
            ("AccessLog.S3BucketName", log.s3_bucket_name),
            ("AccessLog.S3BucketPrefix", log.s3_bucket_prefix),
            (
                "ConnectionDraining.Enabled",
                draining.enabled.to_lowercase(),
            ),
            ("ConnectionDraining.Timeout", draining.timeout),
            (
                "ConnectionSettings.IdleTimeout",
                self.connection_settings.idle_timeout,
            ),
        ];
        let set = all.into_iter().filter(|(_, value)| !value.is_empty());
        set.map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

impl ClassicCheck {
    /// Whether both have one target, in whatever letter case its protocol is written.
    pub(crate) fn probes_as(&self, other: &Self) -> bool {
        let parts = self
            .target
            .split_once(':')
            .zip(other.target.split_once(':'));
        parts.is_some_and(|(a, b)| a.0.eq_ignore_ascii_case(b.0) && a.1 == b.1)
    }

    pub(crate) fn fields(&self) -> [(&'static str, String); 5] {
        [
            ("Target", self.target.clone()),
            ("Interval", self.interval.clone()),
            ("Timeout", self.timeout.clone()),
            ("HealthyThreshold", self.healthy_threshold.clone()),
            ("UnhealthyThreshold", self.unhealthy_threshold.clone()),
        ]
    }
}

impl ClassicListener {
    pub(crate) fn fields(&self) -> [(&'static str, String); 5] {
        [
            ("Protocol", self.protocol.clone()),
            ("LoadBalancerPort", self.load_balancer_port.to_string()),
            ("InstanceProtocol", self.instance_protocol.clone()),
            ("InstancePort", self.instance_port.to_string()),
            ("SSLCertificateId", self.certificate.clone()),
        ]
    }
}

impl NetworkBalancer {
    pub(crate) fn is_dual_stack(&self) -> bool {
        self.ip_address_type == "dualstack"
    }

    pub(crate) fn has_source_nat(&self) -> bool {
        self.enable_prefix_for_ipv6_source_nat == "on"
    }
}

impl BalancerZone {
    /// The addresses that were chosen for it, by their fields in a subnet mapping.
    pub(crate) fn fixed_addresses(&self) -> impl Iterator<Item = (&'static str, String)> {
        let fields = self
            .load_balancer_addresses
            .iter()
            .map(|it| match &*it.allocation_id {
                "" => ("PrivateIPv4Address", it.private_address.clone()),
                id => ("AllocationId", id.to_owned()),
            });
        fields.filter(|(_, value)| !value.is_empty())
    }
}

/// What a protocol of a listener or target group carries, as security groups spell it.
pub(crate) fn transports(protocol: &str) -> &'static [&'static str] {
    match protocol {
        "UDP" => &["udp"],
        "TCP_UDP" => &["tcp", "udp"],
        _ => &["tcp"],
    }
}

impl NetworkListener {
    /// The ARN of its default certificate, which is empty if it has none.
    pub(crate) fn certificate(&self) -> &str {
        (self.certificates.first()).map_or("", |it| &it.certificate_arn)
    }

    /// The ARN of its target group.
    pub(crate) fn forwards_to(&self) -> &str {
        (self.default_actions.first()).map_or("", |it| &it.target_group_arn)
    }
}

impl TargetGroup {
    /// The family in which its instances are reached.
    pub(crate) fn family(&self) -> IpFamily {
        match &*self.ip_address_type {
            "ipv6" => IpFamily::V6,
            _ => IpFamily::V4,
        }
    }

    pub(crate) fn check_fields(&self) -> [(&'static str, String); 6] {
        [
            (
                "HealthCheckProtocol",
                self.health_check_protocol.to_uppercase(),
            ),
            ("HealthCheckPort", self.health_check_port.clone()),
            ("HealthCheckPath", self.health_check_path.clone()),
            (
                "HealthCheckIntervalSeconds",
                self.health_check_interval_seconds.clone(),
            ),
            (
                "HealthyThresholdCount",
                self.healthy_threshold_count.clone(),
            ),
            (
                "UnhealthyThresholdCount",
                self.unhealthy_threshold_count.clone(),
            ),
        ]
    }

    /// The port that its health check probes.
    pub(crate) fn probed_port(&self) -> Option<u16> {
        self.health_check_port
            .parse()
            .or_else(|_| self.port.parse())
            .ok()
    }
}

//! The annotations of a Service, through each cloud's parser, planner and checker.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kubemoor_model::services::ServiceStatus;

use crate::{
    clouds::{Rig, service},
    harness::{Fuzzer, check_refusal},
    mutate::Format::Lines,
};

const RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
/// The API server refuses more.
const SIZE_LIMIT: usize = 256 << 10;

// In each sample, `@` stands for the cloud's prefix.
const AWS: [&str; 2] = [
    "@internal=true @ssl-cert=arn:aws:acm:eu-west-1:111122223333:certificate/a @ssl-ports=443,http \
     @backend-protocol=http @proxy-protocol=* @additional-resource-tags=a=1,b= \
     @target-node-labels=pool=edge @healthcheck-protocol=HTTP @healthcheck-port=8080 \
     @healthcheck-path=/ready @healthcheck-interval=10 @healthcheck-timeout=5 \
     @connection-idle-timeout=60 @connection-draining-enabled=true @connection-draining-timeout=30 \
     @access-log-enabled=true @access-log-emit-interval=5 @access-log-s3-bucket-name=logs \
     @ssl-negotiation-policy=ELBSecurityPolicy-2016-08",
    "@type=nlb @cross-zone-load-balancing-enabled=true @healthcheck-port=traffic-port \
     @healthcheck-healthy-threshold=3 @target-group-attributes=preserve_client_ip.enabled=true \
     @subnets=public-a,public-b @eip-allocations=eipalloc-1,eipalloc-2",
];
const AZURE: [&str; 2] = [
    "@azure-dns-label-name=shop @azure-pip-tags=a=1,b=2 @azure-pip-ip-tags=RoutingPreference=Internet \
     @azure-pip-name= @azure-additional-public-ips=203.0.113.7,2001:db8::7 \
     @azure-load-balancer-tcp-idle-timeout=10 @azure-allowed-service-tags=AzureCloud,Storage \
     @azure-deny-all-except-load-balancer-source-ranges=true @port_80_health-probe_port=https \
     @port_80_health-probe_protocol=http @port_80_health-probe_request-path=/ready \
     @port_443_health-probe_interval=10 @azure-load-balancer-health-probe-num-of-probe=3",
    "@azure-load-balancer-internal=true @azure-load-balancer-internal-subnet=nodes \
     @azure-load-balancer-ipv4=10.224.0.99 @azure-disable-load-balancer-floating-ip=true \
     @azure-load-balancer-enable-high-availability-ports=true @port_443_no_lb_rule=true \
     @azure-allowed-ip-ranges=10.0.0.0/8,fd00::/8",
];
const GCE: [&str; 2] = [
    "cloud.google.com/network-tier=Standard cloud.google.com/l4-rbs=disabled",
    "@load-balancer-type=Internal @internal-load-balancer-allow-global-access=true \
     @internal-load-balancer-subnet=nodes cloud.google.com/load-balancer-backend-share=true",
];

pub(crate) async fn aws(fuzzer: &mut Fuzzer) -> Result<()> {
    plan(
        fuzzer,
        "aws",
        "service.beta.kubernetes.io/aws-load-balancer-",
        AWS,
    )
    .await
}

pub(crate) async fn azure(fuzzer: &mut Fuzzer) -> Result<()> {
    plan(fuzzer, "azure", "service.beta.kubernetes.io/", AZURE).await
}

pub(crate) async fn gce(fuzzer: &mut Fuzzer) -> Result<()> {
    plan(fuzzer, "gce", "networking.gke.io/", GCE).await
}

fn parse(input: &[u8]) -> BTreeMap<String, String> {
    let text = String::from_utf8_lossy(input.get(..SIZE_LIMIT).unwrap_or(input));
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

async fn plan(fuzzer: &mut Fuzzer, provider: &str, prefix: &str, samples: [&str; 2]) -> Result<()> {
    let samples = samples.map(|sample| {
        let lines = sample.replace('@', prefix).replace(' ', "\n");
        (
            Lines,
            format!("{lines}\n{RANGES}=192.0.2.0/24, 10.1.0.0/16"),
        )
    });
    let rig = Rig::start(provider).await?;
    let balancers = rig.account.balancers.as_ref().context("no balancers")?;
    let (provider, reconciler) = (&balancers.provider, &balancers.reconciler);
    let read = async |input: &[u8]| {
        rig.cloud.server().log().reset();
        let service = service(parse(input));
        let intent = rig.intent(service.clone(), false);
        provider.watched_labels(&intent);
        if provider.other_controller(&service).is_some() {
            return Ok(());
        }
        for scope in reconciler.scopes_of(&intent) {
            let read = reconciler.clone().read(&scope, &intent).await;
            let plan = (read.map_err(|error| error.to_string())?).plan(&intent, &BTreeSet::new());
            let steps = Vec::from_iter(plan.stages.iter().flatten());
            assert_eq!(steps.iter().find_map(|step| step.objection()), None);
            let mut changes = steps.iter().flat_map(|step| &step.changes);
            let builds = changes.any(|change| change.subject == service.subject());
            if let ServiceStatus::Refused(refusal) = &plan.reports[&service.subject()].status {
                assert!(!builds, "it is built though {refusal:?}");
                check_refusal(&refusal.message);
                return Err(refusal.message.clone());
            }
            let is_sound = service.check_lists().is_ok();
            assert!(
                is_sound || !builds,
                "it is built with a list that can't be read"
            );
        }
        Ok(())
    };
    fuzzer.feed(&samples, read).await
}

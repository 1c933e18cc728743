//! `--dry-run`: passes without end, beside the incumbent.

use std::{collections::HashSet, time::Duration};

use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use tokio::time::{Instant, sleep, timeout};

use super::{Inspector, Preview};
use crate::{cluster::NodeIndex, focus::Focus, service::index::ServiceIndex};

/// Passes take at most a fifth of the time, as they share the account's quota with the incumbent.
const REST_FACTOR: u32 = 4;
const SHORTEST_REST: Duration = Duration::from_secs(1);
/// How long a quiet cluster goes without a pass, which is when changes in the cloud show.
const IDLE: Duration = Duration::from_secs(60);

/// What a dry run exports.
#[derive(Clone, Default)]
pub struct DryRunMetrics {
    changes: Gauge,
    unknown: Gauge,
}

impl DryRunMetrics {
    /// Adds them to `registry`.
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let registry = registry.sub_registry_with_prefix("kubemoor_dry_run");
        registry.register(
            "changes",
            "Changes that the controller would make",
            metrics.changes.clone(),
        );
        registry.register(
            "failed_reads",
            "Reads that failed in the last pass, which may hide changes",
            metrics.unknown.clone(),
        );
        metrics
    }
}

/// Logs each intended change once, until it is dropped.
pub async fn dry_run(inspector: Inspector, metrics: DryRunMetrics) {
    let (nodes, services) = (NodeIndex::default(), ServiceIndex::default());
    let Inspector {
        client,
        server,
        settings,
        ..
    } = &inspector;
    let follow_services = async {
        match inspector.reads_services() {
            true => services.follow(client.clone(), server).await,
            false => drop(services.listed.send_replace(true)),
        }
    };
    let passes = async {
        let (node_changes, mut service_changes) = (nodes.subscribe(), services.listed.subscribe());
        nodes.synced().await;
        let _ = service_changes.wait_for(|listed| *listed).await;
        tracing::info!("dry run: no Lease is taken and nothing is written");
        let (mut said, mut summary) = (HashSet::new(), None);
        loop {
            let began = Instant::now();
            let records = services.snapshot().into_values().collect();
            let preview =
                super::dry_run::run(&inspector, nodes.snapshot(), Ok(records), Focus::Everything)
                    .await
                    .preview;
            metrics
                .changes
                .set(preview.changes.len().try_into().unwrap_or(i64::MAX));
            metrics
                .unknown
                .set(preview.unknown.len().try_into().unwrap_or(i64::MAX));
            log_news(&preview, &mut said);
            let (changes, failed) = (preview.changes.len(), preview.unknown.len());
            if summary.replace((changes, failed)) != Some((changes, failed)) {
                tracing::info!(
                    "dry run: {changes} changes are intended, and {failed} reads failed"
                );
            }
            sleep((began.elapsed() * REST_FACTOR).max(SHORTEST_REST)).await;
            let news = async {
                tokio::select! {
                    _ = node_changes.next() => {}
                    _ = service_changes.changed() => {}
                }
            };
            let _ = timeout(IDLE.min(settings.refresh_period), news).await;
        }
    };
    tokio::join!(
        nodes.follow(client.clone(), server, None),
        follow_services,
        passes
    );
}

/// `said` holds what is still intended. A pass that could not see everything forgets nothing.
fn log_news(preview: &Preview, said: &mut HashSet<String>) {
    let mut now = HashSet::new();
    let mut is_news = |topic: String| {
        let is_news = !said.contains(&topic);
        now.insert(topic) && is_news
    };
    for change in preview.changes.iter().map(|planned| &planned.change) {
        // Without the reason, which may quote a time or a request's ID.
        if is_news(format!(
            "{:?} {} {} {:?}",
            change.action, change.resource, change.subject, change.differences
        )) {
            tracing::info!("dry run: would {change}");
        }
    }
    for obstacle in &preview.obstacles {
        if is_news(format!("{} {}", obstacle.subject, obstacle.reason)) {
            tracing::warn!(
                reason = %obstacle.reason,
                "dry run: {}: {}",
                obstacle.subject,
                obstacle.message
            );
        }
    }
    for unknown in &preview.unknown {
        if is_news(unknown.what.clone()) {
            tracing::warn!("dry run: {unknown}");
        }
    }
    if preview.unknown.is_empty() {
        said.clear();
    }
    said.extend(now);
}

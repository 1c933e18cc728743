//! The reference of metrics lists just what the controller exports, with its types and labels.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use kubemoor_lab::{Port, eventually};
use regex::Regex;

use super::{stage::Stage, table_rows};

fn described(name: &str, kind: &str, labels: BTreeSet<&str>) -> String {
    format!("{name}: {kind} {labels:?}")
}

fn listed() -> Result<BTreeSet<String>> {
    let metric = |row: Vec<String>| {
        let labels = row[2].split(", ").filter(|it| !it.is_empty());
        described(&row[0], &row[1], labels.collect())
    };
    Ok(table_rows("metrics.md")?.into_iter().map(metric).collect())
}

fn exported(page: &str) -> BTreeSet<String> {
    let label = Regex::new(r#"[{,](\w+)=""#).unwrap();
    let (mut metrics, mut current) = (BTreeMap::<_, BTreeSet<_>>::new(), None);
    for line in page.lines() {
        if let Some(name_and_kind) = line.strip_prefix("# TYPE ") {
            current = name_and_kind.split_once(' ');
        } else if !line.starts_with('#') {
            let labels = label.captures_iter(line).map(|it| it.extract::<1>().1[0]);
            (metrics.entry(current.unwrap()).or_default()).extend(labels.filter(|it| *it != "le"));
        }
    }
    let metric = |((name, kind), labels)| described(name, kind, labels);
    metrics.into_iter().map(metric).collect()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_reference_lists_just_the_metrics_that_are_exported() -> Result<()> {
    let (stage, ports) = (Stage::start().await?, [Port::reserve()?, Port::reserve()?]);
    let _controller = stage.lead(&ports[0]).await?;
    stage.add_stuck_objects().await?;
    stage.work().await?;
    stage.throttle().await?;
    let dry_run = stage.controller(&ports[1]).arg("--dry-run").spawn()?;
    let of_dry_run = eventually("the dry run's port", async || stage.scrape(&ports[1]).await);
    let (mut seen, listed) = (exported(&of_dry_run.await?), listed()?);
    drop(dry_run);
    eventually("every metric that is listed", async || {
        seen.extend(exported(&stage.scrape(&ports[0]).await?));
        let unlisted = &seen - &listed;
        assert!(unlisted.is_empty(), "not listed so: {unlisted:#?}");
        let unseen = &listed - &seen;
        ensure!(unseen.is_empty(), "not exported: {unseen:#?}");
        Ok(())
    })
    .await
}

//! The chart's dashboard and alerts, on a real Prometheus that scrapes a controller.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Port, Process, Program, Tools, eventually, needs};
use regex::Regex;
use serde_json::{Value, json};

use super::{items, stage::Stage};
use crate::chart::Helm;

const VALUES: &str = "clouds[0].provider=aws,clouds[1].provider=azure,clouds[2].provider=gce,\
                      alerts.enabled=true,dashboard.enabled=true";
const JOB: &str = "kubemoor-controller";

struct Prometheus {
    port: Port,
    client: reqwest::Client,
    process: Process,
}

impl Prometheus {
    /// Scrapes `target` as the chart's ServiceMonitor would, and evaluates `rules`.
    async fn start(stage: &Stage, target: &Port, rules: &Value) -> Result<Self> {
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.json"],
            "scrape_configs": [{
                "job_name": JOB,
                "scheme": "https",
                "tls_config": {"insecure_skip_verify": true},
                "bearer_token": stage.scraper.token,
                "static_configs": [{"targets": [format!("127.0.0.1:{}", target.number())]}],
            }],
        });
        let (folder, port) = (stage.lab.folder(), Port::reserve()?);
        std::fs::write(folder.join("rules.json"), rules.to_string())?;
        std::fs::write(folder.join("prometheus.json"), config.to_string())?;
        let process = Program::new(Tools::require("prometheus").await?)
            .arg(format!(
                "--config.file={}/prometheus.json",
                folder.display()
            ))
            .arg(format!("--storage.tsdb.path={}/tsdb", folder.display()))
            .arg(format!("--web.listen-address=127.0.0.1:{}", port.number()))
            .spawn()?;
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        Ok(Self {
            port,
            client: client.timeout(Duration::from_secs(30)).build()?,
            process,
        })
    }

    async fn get(&self, path: &str, query: &[(&str, &str)]) -> Result<Value> {
        self.process.ensure_running()?;
        let url = reqwest::Url::parse_with_params(&(self.port.url("http") + path), query)?;
        let text = self.client.get(url).send().await?.text().await?;
        let mut answer: Value = serde_json::from_str(&text).context(text)?;
        ensure!(answer["status"] == "success", "{answer}");
        Ok(answer["data"].take())
    }

    /// Waits until `query` gives a number, and returns all its series.
    async fn answer(&self, query: &str) -> Result<Value> {
        eventually(&format!("a number from {query}"), async || {
            let series = self.get("/api/v1/query", &[("query", query)]).await?["result"].take();
            let has_number = items(&series).any(|it| it["value"][1] != "NaN");
            ensure!(has_number, "it gives {series}");
            Ok(series)
        })
        .await
    }
}

#[needs("helm", "prometheus")]
#[tokio::test]
async fn every_query_of_the_dashboard_and_the_alerts_finds_its_series() -> Result<()> {
    let chart = Helm::find().await?.template(VALUES).await?;
    let rules = &chart.get("PrometheusRule", "controller")["spec"];
    let map = chart.get("ConfigMap", "dashboard");
    assert_eq!(map["metadata"]["labels"]["grafana_dashboard"], "1");
    let dashboard: Value = serde_json::from_str(map["data"]["kubemoor.json"].as_str().unwrap())?;

    let (stage, port) = (Stage::start().await?, Port::reserve()?);
    let prometheus = Prometheus::start(&stage, &port, rules).await?;
    let _controller = stage.lead(&port).await?;
    stage.add_stuck_objects().await?;
    // A rate needs a sample from before the work.
    prometheus.answer("up == 1").await?;
    stage.work().await?;
    let followed = "service_controller_update_loadbalancer_host_latency_seconds_count";
    prometheus.answer(&format!("{followed} > 0")).await?;
    stage.throttle().await?;

    let variable = dashboard["templating"]["list"][1]["query"]
        .as_str()
        .unwrap();
    let metric = variable.strip_prefix("label_values(").unwrap();
    let jobs = prometheus.answer(metric.strip_suffix(", job)").unwrap());
    assert_eq!(jobs.await?[0]["metric"]["job"], JOB);

    let in_legend = Regex::new(r"\{\{(\w+)\}\}")?;
    let mut shown = serde_json::Map::new();
    for panel in items(&dashboard["panels"]) {
        for target in items(&panel["targets"]) {
            let query = target["expr"].as_str().unwrap().replace("$job", JOB);
            let query = query.replace("$__rate_interval", "5m");
            let first = prometheus.answer(&query).await?[0].take();
            let legend = target["legendFormat"].as_str().unwrap_or_default();
            for (_, [label]) in in_legend.captures_iter(legend).map(|it| it.extract()) {
                assert!(first["metric"][label].is_string(), "{query} has no {label}");
            }
            shown.insert(panel["title"].as_str().unwrap().into(), first);
        }
    }
    assert_eq!(shown["Leaders"]["value"][1], "1");
    assert_eq!(shown["Open wider than asked"]["value"][1], "0");
    assert_eq!(
        shown["Nodes that stay tainted"]["metric"]["node_name"],
        "ghost"
    );
    assert_eq!(
        shown["Services that are stuck"]["metric"],
        json!({"service_namespace": "default", "service_name": "lost", "state": "refused"})
    );

    // promtool's tests make up their series, so only this shows that the alerts read real ones.
    let selector = Regex::new(r"\w+\{[^}]*\}")?;
    let loaded = prometheus.get("/api/v1/rules", &[]).await?;
    let loaded = &loaded["groups"][0]["rules"];
    assert_eq!(
        items(loaded).count(),
        items(&rules["groups"][0]["rules"]).count()
    );
    for rule in items(loaded) {
        assert_eq!(rule["health"], "ok", "{rule}");
        for found in selector.find_iter(rule["query"].as_str().unwrap()) {
            // No Service is named in these states here, but each has a count.
            let query = match found.as_str() {
                it if it.contains(r#"state="refused""#) => it.into(),
                it => it.replace("kubemoor_service_stuck_since_seconds", "kubemoor_services"),
            };
            prometheus.answer(&query).await?;
        }
    }
    let throttled = r#"count(ALERTS{alertname="KubemoorCloudThrottling"}) == 3"#;
    prometheus.answer(throttled).await.map(drop)
}

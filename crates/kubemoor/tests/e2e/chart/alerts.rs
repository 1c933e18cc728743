//! The chart's alerts, with the real promtool.

use std::collections::BTreeSet;

use anyhow::Result;
use kubemoor_lab::{Program, Scratch, Tools, needs};
use serde_json::Value;

use super::Helm;
use crate::monitoring::{items, table_rows};

const TESTS: &str = include_str!("alerts.yaml");

#[needs("helm", "promtool")]
#[tokio::test]
async fn each_alert_is_in_the_manual_and_fires_in_its_time() -> Result<()> {
    let values = "cloudProvider=aws,alerts.enabled=true";
    let chart = Helm::find().await?.template(values).await?;
    let rules = &chart.get("PrometheusRule", "controller")["spec"];
    let scratch = Scratch::new()?;
    for (command, file) in [
        ("check", scratch.write("rules.json", rules.to_string())?),
        ("test", scratch.write("tests.yaml", TESTS)?),
    ] {
        let promtool = Program::new(Tools::require("promtool").await?);
        let output = promtool.args([command, "rules"]).arg(file).output().await?;
        assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
    }

    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let rules = &rules["groups"][0]["rules"];
    let tests: Value = serde_saphyr::from_str(TESTS)?;
    let cases = items(&tests["tests"]).flat_map(|it| items(&it["alert_rule_test"]));
    let firing = cases.filter(|it| !it["exp_alerts"].is_null());
    assert_eq!(
        BTreeSet::from_iter(firing.map(|it| text(&it["alertname"]))),
        BTreeSet::from_iter(items(rules).map(|it| text(&it["alert"])))
    );
    let listed = table_rows("monitoring.md")?.into_iter();
    let listed = listed.filter(|row| row[0].starts_with("Kubemoor"));
    assert_eq!(
        BTreeSet::from_iter(listed.map(|row| row[..2].to_vec())),
        items(rules)
            .map(|it| vec![text(&it["alert"]), text(&it["labels"]["severity"])])
            .collect()
    );
    Ok(())
}

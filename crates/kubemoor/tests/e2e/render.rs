//! `kubemoor render`, judged by the real kubeadm and the real components.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use kubemoor_lab::{Output, Program, Scratch, Tools, needs};
use serde_json::Value;

use crate::kubemoor;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../render/fixtures")
        .join(name)
}

/// Renders into `out`, and returns the JSON and the notes.
pub(crate) async fn render(input: &Path, out: &Path, flags: &[&str]) -> Result<(Value, String)> {
    let output = run(input, out, flags).await?;
    ensure!(output.code == Some(0), "{}", output.stderr);
    Ok((serde_json::from_str(&output.stdout)?, output.stderr))
}

async fn run(input: &Path, out: &Path, flags: &[&str]) -> Result<Output> {
    let is_json = input.extension().is_some_and(|ending| ending == "json");
    let kind = if is_json { "--apimodel" } else { "--kubeadm" };
    let command = kubemoor().args(["render", "-o", "json", kind]).arg(input);
    command.arg("--out").arg(out).args(flags).output().await
}

/// A component parses its flags before it answers `--version`.
async fn components_accept(result: &Value) -> Result<()> {
    let components: BTreeMap<String, BTreeMap<String, String>> =
        serde_json::from_value(result["flags"].clone())?;
    for (name, flags) in components {
        let flags = flags.iter().map(|(flag, value)| format!("{flag}={value}"));
        let program = match name.as_str() {
            "cloud-controller-manager" => kubemoor().arg("controller"),
            name => Program::new(Tools::require(name).await?),
        };
        let output = program.args(flags).arg("--version").output().await?;
        ensure!(output.code == Some(0), "{name}: {}", output.stderr);
    }
    Ok(())
}

#[needs("kube-controller-manager", "kubelet")]
#[tokio::test]
async fn an_apimodel_gives_flags_that_the_components_accept() -> Result<()> {
    let out = Scratch::new()?;
    let (result, notes) = render(&fixture("apimodel.json"), out.path(), &[]).await?;
    assert_eq!(result["external"], true);
    assert_eq!(
        result["flags"]["cloud-controller-manager"]["--kube-api-qps"],
        "100"
    );
    assert!(
        notes.contains("--node-filter-requirements: is not supported"),
        "{notes}"
    );
    assert_eq!(result["files"].as_array().unwrap().len(), 3);
    for file in result["files"].as_array().unwrap() {
        assert!(!fs::read_to_string(file.as_str().unwrap())?.contains("not-a-real-secret"));
    }
    components_accept(&result).await
}

#[needs("kubeadm", "kube-controller-manager", "kubelet")]
#[tokio::test]
async fn kubeadm_accepts_the_result_and_a_second_run_changes_nothing() -> Result<()> {
    let scratch = Scratch::new()?;
    let v1beta4 = fs::read_to_string(fixture("kubeadm-v1beta4.yaml"))?;
    let v1beta3 = fs::read_to_string(fixture("kubeadm-v1beta3.yaml"))?;
    let as_saved = format!("\u{feff}{v1beta3}").replace('\n', "\r\n");
    for (cloud, text) in [("aws", v1beta4), ("gce", v1beta3), ("azure", as_saved)] {
        let (out, flags) = (scratch.path().join(cloud), ["--cloud-provider", cloud]);
        let (result, _) = render(&scratch.write("in.yaml", text)?, &out, &flags).await?;
        let file = out.join("kubeadm.yaml");
        assert_eq!(file.metadata()?.permissions().mode() & 0o077, 0);
        let first = fs::read(&file)?;
        let (again, _) = render(&file, &out, &flags).await?;
        assert_eq!(
            (&fs::read(&file)?, &again["flags"]),
            (&first, &result["flags"])
        );

        components_accept(&result).await?;
        let kubeadm = Tools::require("kubeadm").await?;
        let validate = Program::new(kubeadm).args(["config", "validate", "--config"]);
        let output = validate.arg(&file).output().await?;
        assert_eq!(output.code, Some(0), "{cloud}: {}", output.stderr);
    }
    Ok(())
}

#[tokio::test]
async fn a_refusal_exits_with_2_and_writes_nothing() -> Result<()> {
    let scratch = Scratch::new()?;
    let model = fs::read_to_string(fixture("apimodel.json"))?.replace("true", "false");
    let (input, out) = (
        scratch.write("model.json", model)?,
        scratch.path().join("out"),
    );
    let output = run(&input, &out, &[]).await?;
    assert_eq!((output.code, output.stdout.as_str()), (Some(2), ""));
    let place =
        "model.json: properties.orchestratorProfile.kubernetesConfig.useCloudControllerManager";
    assert!(output.stderr.contains(place), "{}", output.stderr);
    assert!(!out.exists());
    Ok(())
}

//! A kubeconfig's `exec` credential plugin. The library would wait for one without end.

use std::{
    io::{self, IsTerminal, Read},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use kubemoor_input::file;
use kubemoor_model::decode_text;
use serde::Deserialize;
use serde_json::json;

use super::kubeconfig::Identity;

const TIMEOUT: Duration = Duration::from_secs(30);
/// At a terminal, the plugin may wait for a person to sign in.
const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_PERIOD: Duration = Duration::from_millis(5);

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

/// Runs the plugin, which blocks, and adds what it gives to `identity`. Returns when that expires.
pub(super) fn run(exec: &ExecConfig, identity: &mut Identity) -> Result<Option<Timestamp>, String> {
    let is_interactive =
        exec.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    let info = json!({
        "apiVersion": exec.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": is_interactive, "cluster": exec.cluster},
    });
    let program = exec.command.as_deref().ok_or("exec has no command")?;
    let variables = exec.env.iter().flatten();
    let mut command = Command::new(program);
    command
        .args(exec.args.iter().flatten())
        .envs(variables.filter_map(|it| Some((it.get("name")?, it.get("value")?))))
        .env("KUBERNETES_EXEC_INFO", info.to_string());
    let (stdin, limit) = match is_interactive {
        true => (Stdio::inherit(), INTERACTIVE_TIMEOUT),
        false => (Stdio::null(), TIMEOUT),
    };
    let failed = |cause: &str| format!("the credential plugin {program} {cause}");
    let printed = output(command.stdin(stdin), limit).map_err(|cause| failed(&cause))?;
    // The parser's message is left out, because it may quote a credential.
    let parsed = decode_text(&printed)
        .ok()
        .and_then(|text| kubemoor_input::yaml::document(&text).ok());
    let ExecCredential { status } = parsed.ok_or_else(|| failed("printed no ExecCredential"))?;
    let given = |value: Option<String>| value.filter(|value| !value.is_empty());
    identity.authorization = given(status.token).map(|token| format!("Bearer {token}"));
    if let Some(certificate) = given(status.client_certificate_data) {
        (identity.certificate, identity.key) = (Some(certificate), status.client_key_data);
    }
    Ok(status.expiration_timestamp)
}

fn output(command: &mut Command, limit: Duration) -> Result<Vec<u8>, String> {
    let spawned = command.stdout(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| format!("cannot be started: {error}"))?;
    let printed = collect(&mut child, limit);
    // Neither does anything to a child that has ended.
    let _ = (child.kill(), child.wait());
    printed
}

fn collect(child: &mut Child, limit: Duration) -> Result<Vec<u8>, String> {
    let stdout = child.stdout.take().ok_or("has no output")?;
    let reader = thread::spawn(move || {
        let mut printed = Vec::new();
        stdout
            .take(file::SMALL)
            .read_to_end(&mut printed)
            .map(|_| printed)
    });
    let began = Instant::now();
    while began.elapsed() < limit {
        match child.try_wait().map_err(|error| error.to_string())? {
            Some(status) if !status.success() => return Err(format!("failed ({status})")),
            Some(_) if reader.is_finished() => {
                let printed = reader.join().ok().and_then(Result::ok);
                return printed.ok_or_else(|| "printed what cannot be read".into());
            }
            _ => thread::sleep(POLL_PERIOD),
        }
    }
    Err(format!("did not end in {limit:?}"))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_that_hangs_is_stopped() {
        let hung = output(Command::new("sleep").arg("3600"), Duration::from_millis(20));
        assert_eq!(hung.unwrap_err(), "did not end in 20ms");
    }
}

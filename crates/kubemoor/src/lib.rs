//! Ties Kubernetes nodes to the cloud they run on.
//!
//! This crate is the command line, and the only one that names every cloud.

mod api_server;
mod cli;
mod clouds;
mod commands;
mod config_file;
#[cfg(unix)]
mod entry_point;
mod incumbent;
mod inspection;
#[cfg(unix)]
mod log_runner;
mod logging;
mod output;
mod runtime;
mod serve;
mod switch;
mod watchdog;

use std::{ffi::OsString, process::ExitCode};

use kubemoor_model::{ConfigError, ConnectError, with_causes};

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const CHANGES: u8 = 3;
const REFUSED: u8 = 4;

/// Ends a command that has printed its result with another code than 0.
#[derive(Debug, thiserror::Error)]
enum Outcome {
    #[error("the result shows a failure")]
    Failed,
    #[error("the plan has changes")]
    Changes,
    #[error("the controller would refuse something that is in use")]
    Refused,
}

/// Runs the command that `args`, which start with the program's name, ask for.
pub fn run(args: Vec<OsString>) -> ExitCode {
    #[cfg(unix)]
    let args = entry_point::resolve(args);
    #[cfg(unix)]
    if entry_point::is_started_as(log_runner::NAME, &args) {
        return log_runner::main(&args[1..]).into();
    }
    let cli = match cli::parse(args) {
        Ok(cli) => cli,
        Err(error) => {
            // Help and the version come this way too. If the stream is closed, nobody can be told.
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { WRONG_USAGE } else { 0 });
        }
    };
    cli.logging.start();
    match cli.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<Outcome>() => ExitCode::from(exit_code(&error)),
        Err(error) => {
            cli.logging.last_words(&with_causes(error.as_ref()));
            ExitCode::from(exit_code(&error))
        }
    }
}

/// Runs `kubemoor controller` on the caller's runtime, whose clock may be paused. It is for the
/// fault campaign, and no part of the interface.
#[doc(hidden)]
pub async fn run_controller(args: Vec<OsString>) -> anyhow::Result<()> {
    match cli::parse(args)?.command {
        commands::Command::Controller(flags) => flags.run_embedded().await,
        _ => anyhow::bail!("only the controller can be embedded"),
    }
}

/// Makes every check of a command line that needs no file and no call. It is for the fuzzer, and
/// no part of the interface.
#[doc(hidden)]
pub fn check_flags(args: Vec<OsString>) -> anyhow::Result<()> {
    if let commands::Command::Controller(flags) = cli::parse(args)?.command {
        flags.check()?;
    }
    Ok(())
}

/// Answers a kubelet's request as `kubemoor credential-provider` does. It is for the fuzzer, and no
/// part of the interface.
#[doc(hidden)]
pub async fn provide_credentials(args: Vec<OsString>, request: &[u8]) -> anyhow::Result<String> {
    match cli::parse(args)?.command {
        commands::Command::CredentialProvider(flags) => flags.respond(request).await,
        _ => anyhow::bail!("this is not a credential provider's command line"),
    }
}

fn exit_code(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Outcome::Changes) => return CHANGES,
        Some(Outcome::Refused) => return REFUSED,
        Some(Outcome::Failed) | None => {}
    }
    let is_config = error.chain().any(|cause| {
        cause.is::<ConfigError>() || matches!(cause.downcast_ref(), Some(ConnectError::Config(_)))
    });
    if is_config { WRONG_USAGE } else { FAILED }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wrong_setting_exits_with_2() {
        let wrong = ConfigError::new("--flag", "is wrong");
        assert_eq!(exit_code(&ConnectError::from(wrong.clone()).into()), 2);
        assert_eq!(exit_code(&anyhow::Error::new(wrong).context("at start")), 2);
        assert_eq!(exit_code(&anyhow::anyhow!("no answer")), 1);
    }
}

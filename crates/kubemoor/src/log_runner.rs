//! `go-runner`, the log wrapper in upstream's images: it runs a command and redirects its output.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, PipeReader, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::OpenOptionsExt, process::ExitStatusExt},
    },
    process::{Command, ExitStatus},
    thread,
};

use anyhow::{Context, Result};
use kubemoor_model::{ConfigError, with_causes};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::values;

pub(crate) const NAME: &str = "go-runner";
const USAGE: &str =
    "go-runner [--log-file=FILE] [--also-stdout] [--redirect-stderr=false] COMMAND [ARGUMENT...]";

/// Runs the wrapper with the words after its name, and gives the exit code.
pub(crate) fn main(args: &[OsString]) -> u8 {
    let outcome = LogRunner::parse(args).map_err(anyhow::Error::new);
    outcome
        .and_then(|runner| runner.run())
        .unwrap_or_else(|error| {
            // If the stream is closed, nobody can be told.
            let _ = writeln!(io::stderr(), "{NAME}: {}", with_causes(error.as_ref()));
            crate::exit_code(&error)
        })
}

/// The wrapper's command line.
#[derive(Debug, PartialEq)]
pub(crate) struct LogRunner {
    log_file: String,
    also_stdout: bool,
    redirect_stderr: bool,
    command: Vec<OsString>,
}

impl LogRunner {
    /// Reads the words after the program's name as Go's `flag` package does: a flag has one dash
    /// or two, and the first other word starts the command.
    pub(crate) fn parse(args: &[OsString]) -> Result<Self, ConfigError> {
        let mut runner = Self {
            log_file: String::new(),
            also_stdout: false,
            redirect_stderr: true,
            command: Vec::new(),
        };
        let mut args = args.iter().peekable();
        while let Some(word) = args.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let word = word.display().to_string();
            let (flag, value) = match word.split_once('=') {
                Some((flag, value)) => (flag, Some(value.to_owned())),
                None => (word.as_str(), None),
            };
            let boolean = || {
                values::boolean(value.as_deref().unwrap_or("true"))
                    .map_err(|cause| ConfigError::new(flag, cause))
            };
            match flag.trim_start_matches('-') {
                "" => break,
                "also-stdout" => runner.also_stdout = boolean()?,
                "redirect-stderr" => runner.redirect_stderr = boolean()?,
                "log-file" => {
                    let file = value.or_else(|| Some(args.next()?.display().to_string()));
                    runner.log_file = file.ok_or_else(|| ConfigError::new(flag, "needs a file"))?;
                }
                _ => {
                    let cause = format!("is not a flag of the log wrapper; usage: {USAGE}");
                    return Err(ConfigError::new(flag, cause));
                }
            }
        }
        runner.command = args.cloned().collect();
        if runner.command.first().is_none_or(|word| word.is_empty()) {
            let cause = format!("is missing; usage: {USAGE}");
            return Err(ConfigError::new("the command", cause));
        }
        Ok(runner)
    }

    /// Runs the command and returns its exit code.
    fn run(&self) -> Result<u8> {
        let (output, copier) = match self.open_log()? {
            Some(log) if self.also_stdout => {
                let (reader, writer) = io::pipe()?;
                let copier = thread::spawn(move || copy_to_both(reader, log));
                (writer.into(), Some(copier))
            }
            Some(log) => (log.into(), None),
            None => (io::stdout().as_fd().try_clone_to_owned()?, None),
        };
        let status = run_as_child(self.command(output)?);
        let status = status.with_context(|| format!("cannot run {}", self.command[0].display()))?;
        if let Some(copier) = copier {
            // The copier ends when the command and all that it started have closed the pipe.
            let _ = copier.join();
        }
        Ok(exit_code(status))
    }

    fn open_log(&self) -> Result<Option<File>> {
        if self.log_file.is_empty() {
            return Ok(None);
        }
        let mut options = File::options();
        let log = options.append(true).create(true).mode(0o644);
        let log = log.open(&self.log_file);
        let cannot_open = || format!("cannot open --log-file={}", self.log_file);
        Ok(Some(log.with_context(cannot_open)?))
    }

    fn command(&self, output: OwnedFd) -> io::Result<Command> {
        let mut command = Command::new(&self.command[0]);
        if self.redirect_stderr {
            command.stderr(output.try_clone()?);
        }
        command.args(&self.command[1..]).stdout(output);
        Ok(command)
    }
}

/// A full disk or a closed stdout loses only that copy, and never blocks or ends the command.
fn copy_to_both(mut output: PipeReader, mut log: File) {
    let (mut buffer, mut stdout) = ([0; 8192], io::stdout());
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        let chunk = &buffer[..length];
        let _ = log.write_all(chunk);
        let _ = stdout.write_all(chunk).and_then(|()| stdout.flush());
    }
}

/// Runs the command to its end, and passes on the signals that upstream's wrapper does.
#[tokio::main(flavor = "current_thread")]
async fn run_as_child(command: Command) -> io::Result<ExitStatus> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut quit = signal(SignalKind::quit())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child = tokio::process::Command::from(command).spawn()?;
    loop {
        let received = tokio::select! {
            status = child.wait() => return status,
            _ = hangup.recv() => Signal::HUP,
            _ = interrupt.recv() => Signal::INT,
            _ = quit.recv() => Signal::QUIT,
            _ = terminate.recv() => Signal::TERM,
        };
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            // A command that has just ended needs no signal.
            let _ = kill_process(pid, received);
        }
    }
}

/// A command that a signal ended gives 128 plus that signal's number, as in a shell.
fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|number| 128 + number));
    code.and_then(|code| code.try_into().ok())
        .unwrap_or(crate::FAILED)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<LogRunner, ConfigError> {
        LogRunner::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn flags_are_read_as_go_reads_them() {
        let expected = LogRunner {
            log_file: "a=b.log".into(),
            also_stdout: true,
            redirect_stderr: false,
            command: vec!["run".into(), "--log-file=own".into()],
        };
        for flags in [
            "--log-file=a=b.log --also-stdout --redirect-stderr=false",
            "-log-file a=b.log -also-stdout=1 -redirect-stderr=F --",
        ] {
            let line = format!("{flags} run --log-file=own");
            assert_eq!(parse(&line).unwrap(), expected);
        }
        for line in ["", "--log-file", "--also-stdout=yes run", "--v=2 run"] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}

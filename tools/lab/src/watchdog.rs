//! Cleaning up after a parent that gets no chance to, such as one ended by SIGKILL or Ctrl-C.
//!
//! A watchdog is a shell that reads a pipe which only the parent holds. However the parent ends,
//! the pipe closes and the shell runs its last command.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};

/// The leader of a process group of its own, which a terminal's Ctrl-C does not reach.
#[derive(Debug)]
pub(crate) struct Watchdog(Child);

impl Watchdog {
    /// A watchdog that kills every process put into its [`Watchdog::group`].
    pub(crate) fn for_processes() -> Result<Self> {
        Self::start("kill -s KILL 0", OsStr::new(""))
    }

    fn for_folder(folder: &Path) -> Result<Self> {
        // The pause lets the processes that write there die first.
        Self::start(r#"sleep 1; rm -rf -- "$1""#, folder.as_os_str())
    }

    fn start(last_command: &str, argument: &OsStr) -> Result<Self> {
        let child = Command::new("/bin/sh")
            .arg("-c")
            .arg(format!("trap '' HUP INT TERM; read _; {last_command}"))
            .args([OsStr::new("kubemoor-lab-watchdog"), argument])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Ok(Self(child.context("cannot start /bin/sh as a watchdog")?))
    }

    pub(crate) fn group(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // The group's number cannot have been reused: its leader is not yet reaped.
        let _ = kill_process_group(self.group(), Signal::KILL);
        let _ = self.0.wait();
    }
}

/// A private temporary folder, removed however the program ends.
#[derive(Debug)]
pub struct Scratch {
    folder: tempfile::TempDir,
    _watchdog: Watchdog,
}

impl Scratch {
    /// Makes an empty folder.
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("kubemoor-lab-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()
            .context("cannot make a temporary folder")?;
        Ok(Self {
            _watchdog: Watchdog::for_folder(folder.path())?,
            folder,
        })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file into the folder and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        std::fs::write(&path, content)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

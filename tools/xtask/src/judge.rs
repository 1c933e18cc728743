//! `cargo xtask judge`: runs `tools/judge`, which checks calls against the vendors' models.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::Python;

const REQUIREMENTS: &str = include_str!("../../judge/requirements.txt");
const MODELS: &str = include_str!("../../judge/models.txt");
/// The judge runs in its own folder, so the paths in these must be made absolute.
const PATH_VARIABLES: [&str; 3] = [
    "KUBEMOOR_AZURE_SPECS",
    "KUBEMOOR_GCE_DISCOVERY",
    "KUBEMOOR_RECORDED",
];

#[derive(clap::Subcommand)]
pub(crate) enum Task {
    /// Judges the calls that were written to a folder named in KUBEMOOR_TRANSCRIPTS
    Calls { transcripts: PathBuf },
    /// Compares their replies with the real ones in the folder named in KUBEMOOR_RECORDED
    Compare { transcripts: PathBuf },
    /// Runs ruff and mypy on the judge
    Lint,
}

impl Task {
    pub(crate) async fn run(self) -> Result<()> {
        let judge = Judge::find_or_install().await?;
        let judge = judge.context("the judge needs Python 3.10 or later, with its venv module")?;
        match self {
            Self::Calls { transcripts } => {
                ensure!(
                    transcripts.is_dir(),
                    "{} is no folder",
                    transcripts.display()
                );
                judge.judge(&transcripts, Coverage::Partial)
            }
            Self::Compare { transcripts } => judge.run("judge.compare", [absolute(transcripts)?]),
            Self::Lint => {
                judge.run("ruff", ["format", "--check"])?;
                judge.run("ruff", ["check"])?;
                judge.run("mypy", ["."])
            }
        }
    }
}

/// Whether the transcripts are of the whole suite, and so must hold calls to every cloud.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Coverage {
    Whole,
    Partial,
}

pub(crate) struct Judge(Python);

impl Judge {
    /// Without a suitable Python, the answer is `None`.
    pub(crate) async fn find_or_install() -> Result<Option<Self>> {
        let mut pins = DefaultHasher::new();
        (REQUIREMENTS, MODELS).hash(&mut pins);
        let entry = format!("judge-{:016x}", pins.finish());
        let python = Python::find_or_install(&entry, async |python| {
            let install = ["install", "--no-compile"].into_iter();
            python.pip(install.chain(packages(REQUIREMENTS))).await?;
            let folder = python.prefix().join("models");
            // One at a time, since pip refuses two versions of a package.
            for package in packages(MODELS) {
                let download = [
                    "download",
                    "--no-deps",
                    "--only-binary=:all:",
                    package,
                    "--dest",
                ];
                let download = download.map(OsStr::new).into_iter();
                python.pip(download.chain([folder.as_os_str()])).await?;
            }
            Ok(())
        });
        Ok(python.await?.map(Self))
    }

    /// Runs the judge's own tests.
    pub(crate) fn test(&self) -> Result<()> {
        self.run("unittest", ["discover"])
    }

    pub(crate) fn judge(&self, transcripts: &Path, coverage: Coverage) -> Result<()> {
        let partial = (coverage == Coverage::Partial).then(|| "--partial".into());
        self.run("judge", [absolute(transcripts)?].into_iter().chain(partial))
    }

    fn run(&self, module: &str, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<()> {
        let mut python = Command::new(self.0.interpreter());
        python.args(["-m", module]).args(args);
        python.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../judge"));
        for name in PATH_VARIABLES {
            if let Some(path) = std::env::var_os(name).filter(|path| !path.is_empty()) {
                python.env(name, absolute(path)?);
            }
        }
        let status = python.status().context("cannot start Python")?;
        ensure!(status.success(), "{module} failed ({status})");
        Ok(())
    }
}

fn packages(list: &str) -> impl Iterator<Item = &str> {
    list.lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}

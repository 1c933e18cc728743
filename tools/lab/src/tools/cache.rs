//! The folder that installed programs are kept in, shared by every test and checkout.

use std::env::var_os;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const COMPLETE: &str = ".complete";

pub(crate) struct Cache(pub(crate) PathBuf);

impl Cache {
    pub(crate) fn of_user() -> Result<Self> {
        let set = |name| {
            var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let folder = set("KUBEMOOR_LAB_CACHE")
            .or_else(|| Some(set("XDG_CACHE_HOME")?.join("kubemoor-lab")))
            .or_else(|| Some(set("HOME")?.join(".cache/kubemoor-lab")))
            .context("set HOME or KUBEMOOR_LAB_CACHE, so that the lab can keep its programs")?;
        Ok(Self(std::path::absolute(folder)?))
    }

    /// The entry's folder, if its installation was completed.
    pub(crate) fn get(&self, name: &str) -> Option<PathBuf> {
        let folder = self.0.join(name);
        folder.join(COMPLETE).exists().then_some(folder)
    }

    /// The entry's folder, which `install` is first asked to create unless someone has done so.
    ///
    /// Conda prefixes and Python environments cannot be moved, so they are made in place, under a
    /// lock, and marked when complete.
    pub(crate) async fn get_or_install(
        &self,
        name: &str,
        install: impl AsyncFnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        if let Some(folder) = self.get(name) {
            return Ok(folder);
        }
        let lock = fs::create_dir_all(&self.0)
            .and_then(|()| File::create(self.0.join(format!("{name}.lock"))))
            .with_context(|| {
                format!(
                    "cannot write to {}; set KUBEMOOR_LAB_CACHE",
                    self.0.display()
                )
            })?;
        let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
        if let Some(folder) = self.get(name) {
            return Ok(folder);
        }
        let folder = self.0.join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        install(&folder).await?;
        File::create(folder.join(COMPLETE))?;
        Ok(folder)
    }
}

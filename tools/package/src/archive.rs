//! Tar files that say nothing of the machine they were made on.

use std::{
    collections::BTreeSet,
    io::{Seek, Write},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use tar::{Builder, EntryType, Header};

/// Everything in it is root's. A file's folders are added ahead of it.
pub(crate) struct Archive {
    builder: Builder<Vec<u8>>,
    folders: BTreeSet<String>,
    time: u64,
}

impl Archive {
    pub(crate) fn new(time: u64) -> Self {
        Self {
            builder: Builder::new(Vec::new()),
            folders: BTreeSet::new(),
            time,
        }
    }

    pub(crate) fn file(&mut self, path: &str, content: &[u8]) -> Result<()> {
        self.add(path, EntryType::Regular, 0o644, content)
    }

    pub(crate) fn program(&mut self, path: &str, content: &[u8]) -> Result<()> {
        self.add(path, EntryType::Regular, 0o755, content)
    }

    pub(crate) fn link(&mut self, path: &str, target: &str) -> Result<()> {
        self.add_folder_of(path)?;
        let mut header = self.header(EntryType::Symlink, 0o777, 0);
        Ok(self.builder.append_link(&mut header, path, target)?)
    }

    pub(crate) fn finish(self) -> Result<Vec<u8>> {
        Ok(self.builder.into_inner()?)
    }

    fn add(&mut self, path: &str, kind: EntryType, mode: u32, content: &[u8]) -> Result<()> {
        self.add_folder_of(path)?;
        let mut header = self.header(kind, mode, content.len());
        Ok(self.builder.append_data(&mut header, path, content)?)
    }

    fn add_folder_of(&mut self, path: &str) -> Result<()> {
        match path.trim_end_matches('/').rsplit_once('/') {
            Some((folder, _)) if self.folders.insert(folder.into()) => {
                self.add(&format!("{folder}/"), EntryType::Directory, 0o755, &[])
            }
            _ => Ok(()),
        }
    }

    fn header(&self, kind: EntryType, mode: u32, size: usize) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.time);
        header
    }
}

/// By the system's gzip: this crate is built without optimisation, and so would a library be.
pub(crate) fn gzip(content: &[u8]) -> Result<Vec<u8>> {
    let mut input = tempfile::tempfile()?;
    input.write_all(content)?;
    input.rewind()?;
    let output = Command::new("gzip").arg("-n").stdin(input).output();
    let output = output.context("cannot start gzip")?;
    ensure!(output.status.success(), "gzip failed ({})", output.status);
    Ok(output.stdout)
}

//! Reading with a limit, and writing so that nobody sees half a file and no crash loses one.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    path::{Path, PathBuf},
};

use kubemoor_input::file;
use kubemoor_model::decode_text;
use tempfile::NamedTempFile;

use crate::BootError;

/// The kubelet skips dot files among manifests, and all but `*.conf` among drop-ins.
pub(crate) const DRAFT_PREFIX: &str = ".kubemoor-draft-";

/// Who may read a new file. One that exists keeps its owner and mode.
#[derive(Clone, Copy)]
pub(crate) enum Readers {
    Everyone = 0o644,
    Owner = 0o600,
}

pub(crate) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> BootError {
    move |cause| BootError::File {
        action,
        path: path.to_owned(),
        cause,
    }
}

/// A small file's content, which is empty if there is no such file.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>, BootError> {
    match file::read(path, file::SMALL) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        content => content.map_err(failed("read", path)),
    }
}

/// A small file's text, which is empty if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<String, BootError> {
    match decode_text(&read(path)?) {
        Ok(text) => Ok(text.into_owned()),
        Err(error) => Err(BootError::Invalid {
            place: path.display().to_string(),
            cause: format!("the file {error}"),
        }),
    }
}

fn read_start(path: &Path, length: u64) -> Result<Option<Vec<u8>>, BootError> {
    let mut content = Vec::new();
    match file::open(path).and_then(|file| file.take(length).read_to_end(&mut content)) {
        Ok(_) => Ok(Some(content)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failed("read", path)(error)),
    }
}

/// New contents, safely on disk beside the files that they will replace.
///
/// All are drafted before any is renamed, so a full disk changes nothing.
#[derive(Default)]
pub(crate) struct Drafts(Vec<(NamedTempFile, PathBuf)>);

impl Drafts {
    /// Drafts `content` for `path`, unless that is what it holds.
    pub(crate) fn add(
        &mut self,
        path: &Path,
        content: &[u8],
        readers: Readers,
    ) -> Result<(), BootError> {
        if read_start(path, content.len() as u64 + 1)?.as_deref() != Some(content) {
            let draft = draft(path, content, readers).map_err(failed("write", path))?;
            self.0.push((draft, path.to_owned()));
        }
        Ok(())
    }

    /// Puts the drafts in place, and returns the paths that changed.
    pub(crate) fn publish(self) -> Result<Vec<PathBuf>, BootError> {
        let mut changed = Vec::new();
        for (draft, path) in self.0 {
            let renamed = draft.persist(&path).map_err(io::Error::from);
            renamed
                .and_then(|_| sync_folder(folder_of(&path)))
                .map_err(failed("replace", &path))?;
            changed.push(path);
        }
        Ok(changed)
    }
}

pub(crate) fn remove(path: &Path) -> Result<(), BootError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed
            .and_then(|()| sync_folder(folder_of(path)))
            .map_err(failed("remove", path)),
    }
}

fn draft(path: &Path, content: &[u8], readers: Readers) -> io::Result<NamedTempFile> {
    let folder = folder_of(path);
    create_folder(folder)?;
    let mut draft = tempfile::Builder::new()
        .prefix(DRAFT_PREFIX)
        .tempfile_in(folder)?;
    draft.write_all(content)?;
    set_access(draft.as_file(), path, readers)?;
    draft.as_file().sync_all()?;
    Ok(draft)
}

fn folder_of(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

fn create_folder(folder: &Path) -> io::Result<()> {
    let missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
    let new: Vec<_> = folder.ancestors().take_while(missing).collect();
    fs::create_dir_all(folder)?;
    new.into_iter()
        .try_for_each(|made| sync_folder(folder_of(made)))
}

#[cfg(unix)]
fn set_access(draft: &File, path: &Path, readers: Readers) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    let Ok(old) = fs::metadata(path) else {
        return draft.set_permissions(fs::Permissions::from_mode(readers as u32));
    };
    draft.set_permissions(old.permissions())?;
    // Only root may give a file away. For anyone else the content matters more.
    let _ = fchown(draft, Some(old.uid()), Some(old.gid()));
    Ok(())
}

#[cfg(unix)]
fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// A new file inherits its folder's access rules.
#[cfg(not(unix))]
fn set_access(_: &File, _: &Path, _: Readers) -> io::Result<()> {
    Ok(())
}

/// A folder can't be opened for flushing here.
#[cfg(not(unix))]
fn sync_folder(_: &Path) -> io::Result<()> {
    Ok(())
}

//! Noticing that a file which is mounted by itself has been replaced on the host.
//!
//! Such a mount holds on to the old file, so reading it again shows nothing. But the kernel's list
//! of mounts says where that file is now: deleted, or renamed to a backup.

use std::{fs, future::pending, path::Path, time::Duration};

use tokio::time::sleep;

const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct FileMount {
    /// The mount point, as the list spells it.
    point: String,
    /// The file's path in its own file system, at our start.
    origin: String,
}

impl FileMount {
    /// The mount of `file`, if it has one of its own.
    pub(super) fn of(file: &Path) -> Option<Self> {
        let mut point = file.canonicalize().ok()?.to_str()?.to_owned();
        for special in ['\\', ' ', '\t', '\n'] {
            point = point.replace(special, &format!("\\{:03o}", u32::from(special)));
        }
        let origin = origin_of(&point)?;
        Some(Self { point, origin })
    }
}

/// Waits until the host no longer has the mounted file under its old name.
pub(super) async fn replaced(mount: Option<&FileMount>) {
    let Some(FileMount { point, origin }) = mount else {
        return pending().await;
    };
    while origin_of(point).is_none_or(|now| now == *origin) {
        sleep(PERIOD).await;
    }
}

fn origin_of(point: &str) -> Option<String> {
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    // Of several mounts on one point, the last is on top.
    String::from_utf8_lossy(&mounts)
        .lines()
        .rev()
        .find_map(|line| {
            let mut fields = line.split(' ').skip(3);
            let origin = fields.next()?;
            (fields.next()? == point).then(|| origin.to_owned())
        })
}

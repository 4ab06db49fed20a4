//! Tells from its metadata whether a file or directory is still as it was read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// File times are coarse, on some file systems whole seconds, so two writes this close together
/// can leave the same stamp.
const TIMESTAMP_GRAIN: Duration = Duration::from_secs(1);

/// Take it before the read, so that a write during the read shows as a change.
#[derive(Debug)]
pub(super) struct Stamp {
    inode: Option<Inode>,
    /// Whether an equal inode proves that reading again would give the same result.
    is_settled: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct Inode {
    device: u64,
    number: u64,
    size: u64,
    /// The inode's change time, which unlike the modification time no writer can preserve.
    changed: SystemTime,
}

impl Stamp {
    pub(super) fn of(path: &Path) -> Self {
        let now = SystemTime::now();
        let inode = Inode::of(path);
        let is_settled = inode.as_ref().is_none_or(|inode| {
            let age = now.duration_since(inode.changed);
            age.unwrap_or_else(|ahead| ahead.duration()) >= TIMESTAMP_GRAIN
        });
        Self { inode, is_settled }
    }

    pub(super) fn differs_from(&self, path: &Path) -> bool {
        Inode::of(path) != self.inode
    }

    pub(super) fn vouches_for(&self, path: &Path) -> bool {
        self.is_settled && !self.differs_from(path)
    }
}

impl Inode {
    fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        let since_epoch = Duration::new(
            metadata.ctime().try_into().unwrap_or_default(),
            metadata.ctime_nsec().try_into().unwrap_or_default(),
        );
        Some(Self {
            device: metadata.dev(),
            number: metadata.ino(),
            size: metadata.len(),
            changed: SystemTime::UNIX_EPOCH + since_epoch,
        })
    }
}

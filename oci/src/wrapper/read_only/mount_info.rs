//! The flags of mounts, which a remount clears unless it states them again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cri_shim_agent::mountinfo;
use nix::libc;
use nix::mount::MsFlags;

/// The key is the mount point.
pub(super) type Mounts = BTreeMap<PathBuf, MsFlags>;

/// As this thread sees them. Of several mounts at one point, it has the uppermost.
pub(super) fn visible_mounts_below(dir: &Path) -> io::Result<Mounts> {
    let table = fs::read("/proc/thread-self/mountinfo")?;
    let mounts = mountinfo::lines(&table).map(|line| (line.point(), flags(line.options)));
    Ok(mounts.filter(|(point, _)| point.starts_with(dir)).collect())
}

/// `options` is that field of `mountinfo`. A remount keeps the flags for access times by itself.
pub(super) fn flags(options: &str) -> MsFlags {
    let flag = |option| match option {
        "ro" => MsFlags::MS_RDONLY,
        "nosuid" => MsFlags::MS_NOSUID,
        "nodev" => MsFlags::MS_NODEV,
        "noexec" => MsFlags::MS_NOEXEC,
        "nosymfollow" => MsFlags::from_bits_retain(libc::MS_NOSYMFOLLOW),
        _ => MsFlags::empty(),
    };
    options.split(',').map(flag).collect()
}

//! Lets a container stop although it has paused a container of its own.
//!
//! Under cgroup v1 not even SIGKILL ends a frozen process, and the OCI runtime thaws only the
//! container's own cgroup. cgroup v2 needs none of this.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::cgroups::v1_freezer;

/// Writes the directory of the container's v1 freezer, if it has one, into the file `note`.
pub(in crate::wrapper) fn note_freezer(note: &Path, cgroups_path: &str) -> io::Result<()> {
    v1_freezer(cgroups_path).map_or(Ok(()), |dir| fs::write(note, dir.as_os_str().as_bytes()))
}

/// Thaws every cgroup below the one in `note`. No failure here may hold up a stop.
pub(in crate::wrapper) fn thaw(note: &Path) {
    let top = fs::read(note).map(|bytes| PathBuf::from(OsString::from_vec(bytes)));
    let mut unvisited = Vec::from_iter(top);
    while let Some(parent) = unvisited.pop() {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let _ = fs::write(entry.path().join("freezer.state"), "THAWED");
                unvisited.push(entry.path());
            }
        }
    }
}

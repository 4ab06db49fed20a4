//! Finds an engine's layers that were made by the node's root.
//!
//! Those mark a replaced directory with a `trusted.overlay` attribute. An overlay in a user
//! namespace cannot read it, so the files that the layer has deleted would be back, with no error.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cri_shim_agent::plan::UserNamespace;
use cri_shim_agent::text::excerpt;
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, flistxattr, openat2};

use crate::verify::{MountTable, Process};

/// Where Docker, containerd, BuildKit, Dagger, buildah and podman keep layers in their directories.
const STORES: [&str; 7] = [
    "overlay2",
    "overlay",
    "storage/overlay",
    "io.containerd.snapshotter.v1.overlayfs",
    "containerd/daemon/io.containerd.snapshotter.v1.overlayfs",
    "runc-overlayfs",
    "worker/snapshots",
];
/// A volume may be such a directory, or the one above it, as `/var/lib` is.
const ENGINES: [&str; 5] = ["", "docker", "containerd", "buildkit", "containers"];

/// The search of one volume ends after so many names, so that a large store delays no start for long.
const MOST_ENTRIES: usize = 200_000;
const MARK: &[u8] = b"trusted.overlay.";

/// It looks only at id-mapped volumes. No overlay can write to one that comes through a FUSE layer.
pub(super) fn refuse_those_of_host_root(
    planned: &UserNamespace,
    process: &Process,
    mounts: &MountTable,
) -> io::Result<()> {
    for path in planned.mounts.iter().map(|mount| &mount.path) {
        if let Some(volume) = process.find(path)?
            && mounts.options_of(&volume)?.starts_with("rw")
            && let Some(marked) = first_marked(&volume)
        {
            return Err(io::Error::other(format!(
                "its volume {path} holds layers that an engine made as the node's root ({}), and \
                 files that they delete would come back; empty the volume",
                excerpt(&marked.to_string_lossy())
            )));
        }
    }
    Ok(())
}

/// It goes breadth first, since the kernel also marks the top of each layer that it has written to.
fn first_marked(volume: &File) -> Option<PathBuf> {
    let stores = ENGINES.map(|engine| STORES.map(|store| Path::new(engine).join(store)));
    let mut unvisited = VecDeque::from_iter(stores.into_iter().flatten());
    let mut seen = 0;
    while let Some(path) = unvisited.pop_front() {
        // The pod's other containers may be changing the volume, so no link is followed.
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let Ok(dir) = openat2(volume, &path, flags, Mode::empty(), within) else {
            continue;
        };
        if is_marked(&dir) {
            return Some(path);
        }
        let entries = Dir::new(dir).into_iter().flatten().map_while(Result::ok);
        for entry in entries.take(MOST_ENTRIES - seen) {
            seen += 1;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if entry.file_type() == FileType::Directory && name != "." && name != ".." {
                unvisited.push_back(path.join(name));
            }
        }
    }
    None
}

fn is_marked(dir: &OwnedFd) -> bool {
    let mut names = [0; 4096];
    let length = flistxattr(dir, &mut names[..]).unwrap_or_default();
    let mut names = names[..length].split(|&byte| byte == 0);
    names.any(|name| name.starts_with(MARK))
}

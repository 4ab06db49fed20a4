//! The parts of a layer's volume that containers mount, such as subPaths.
//!
//! A path through the layer would let the pod swap a directory for a link before the runtime follows
//! it. So each part is bound at `part-<id>` in the layer's directory, and the runtime gets that.
//! `part-<id>.json` holds a [`Part`]. The process that binds holds a lock on `binding`, and writes
//! why it has failed to `binding-error`.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cri_shim_oci::PlanToken;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use serde::{Deserialize, Serialize};

use super::layer::{Layer, remove_entry};

const PREFIX: &str = "part-";
pub(super) const LOCK: &str = "binding";
pub(super) const ERROR: &str = "binding-error";

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// The path that the kubelet has named, without links.
    pub original: PathBuf,
    /// Where the same file should be within the volume.
    pub within: PathBuf,
}

impl StateFile for Part {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl Part {
    pub fn at(mount_point: &Path) -> Option<Self> {
        state_file::read(&mount_point.with_extension("json")).ok()?
    }
}

pub(super) fn is_mount_point(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(PREFIX) && path.extension().is_none()
}

fn all(layer: &Layer) -> io::Result<Vec<(PathBuf, Part)>> {
    let files = state_file::list(&layer.dir).map_err(io::Error::other)?;
    let read = |file: PathBuf| {
        let point = file.extension().map(|_| file.with_extension(""))?;
        let part = is_mount_point(&point).then(|| Part::at(&point))??;
        Some((point, part))
    };
    Ok(files.into_iter().filter_map(read).collect())
}

/// Writes down what is to be bound, and returns the mount points. A container that is made again
/// gets those of its predecessor, so that they do not pile up.
pub(super) fn prepare(layer: &Layer, parts: &[&Part]) -> io::Result<Vec<PathBuf>> {
    let known = all(layer)?;
    let prepare = |part: &&Part| {
        let point = match known.iter().find(|(_, old)| old.original == part.original) {
            Some((point, _)) => point.clone(),
            None => layer.dir.join(format!("{PREFIX}{}", PlanToken::random()?)),
        };
        state_file::write(&point.with_extension("json"), *part).map_err(io::Error::other)?;
        Ok(point)
    };
    parts.iter().map(prepare).collect()
}

/// In a process of its own.
pub(super) fn bind_all(layer: &Layer, names: &[String]) -> Result<()> {
    let _lock = layer.hold(LOCK)?;
    let bind_each = || {
        let source = layer.spec()?.context("the layer has ended")?.source;
        for point in names.iter().map(|name| layer.dir.join(name)) {
            let part = Part::at(&point).context("the part is not written down")?;
            bind(layer, &source, &part, &point)
                .with_context(|| format!("cannot bind {}", part.original.display()))?;
        }
        remove_obsolete(layer)
    };
    bind_each().inspect_err(|error| {
        let _ = fs::write(layer.dir.join(ERROR), format!("{error:#}"));
    })
}

fn bind(layer: &Layer, source: &Path, part: &Part, point: &Path) -> Result<()> {
    let is_plain = |name| matches!(name, Component::Normal(_));
    ensure!(part.within.components().all(is_plain), "it is not within");
    release(point)?;
    let original = open(&part.original)?;
    let find = |root: &Path| open(&PathBuf::from_iter(root.iter().chain(&part.within)));
    let found = find(&layer.dir.canonicalize()?.join("mount"));
    let (above, below) = match found.and_then(|above| Ok((above, find(source)?))) {
        Err(Errno::LOOP | Errno::NOENT | Errno::NOTDIR) => bail!(MOVED),
        found => found?,
    };
    // The original comes last: if it still exists then, no other file can have had its number.
    let [seen_above, seen_below, wanted] = [&above, &below, &original].map(Identity::of);
    let (seen_above, wanted) = (seen_above?, wanted?);
    // The layer shows the numbers of the inodes below, on a device of its own.
    let is_same =
        seen_below? == wanted && (seen_above.inode, seen_above.kind) == (wanted.inode, wanted.kind);
    ensure!(is_same, MOVED);
    match wanted.kind {
        FileType::Directory => fs::create_dir(point)?,
        FileType::RegularFile => drop(File::create_new(point)?),
        _ => bail!("it is neither a directory nor a regular file"),
    }
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH;
    let bound = open_tree(above, "", flags).and_then(|copy| {
        move_mount(
            copy,
            "",
            CWD,
            point,
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )
    });
    if bound.is_err() {
        remove_entry(point)?;
    }
    Ok(bound?)
}

const MOVED: &str =
    "it was moved or replaced within its volume meanwhile; create the container again";

#[derive(PartialEq)]
struct Identity {
    device: (u32, u32),
    inode: u64,
    kind: FileType,
}

impl Identity {
    fn of(file: &OwnedFd) -> rustix::io::Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        let wanted = StatxFlags::INO | StatxFlags::TYPE | StatxFlags::MODE;
        let found = statx(file, "", flags, wanted)?;
        Ok(Self {
            device: (found.stx_dev_major, found.stx_dev_minor),
            inode: found.stx_ino,
            kind: FileType::from_raw_mode(found.stx_mode.into()),
        })
    }
}

fn open(path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// A container that has the part keeps it.
fn release(point: &Path) -> io::Result<()> {
    match unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => remove_entry(point),
        Err(error) => Err(error.into()),
    }
}

/// Each start of a container has a termination log of its own, which the kubelet removes later.
fn remove_obsolete(layer: &Layer) -> Result<()> {
    for (point, part) in all(layer)? {
        if open(&part.original).err() == Some(Errno::NOENT) {
            release(&point)?;
            remove_entry(&point.with_extension("json"))?;
        }
    }
    Ok(())
}

//! Binds parts of a layer's volume, in a process of its own, since the filesystem may hang.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};

use crate::fuse_mount::{FuseMount, Process, remove_entry};
use crate::part::{self, Part};

const MOVED: &str =
    "it was moved or replaced within its volume meanwhile; create the container again";

pub(super) fn bind_all(fuse_mount: &FuseMount, names: &[String]) -> Result<()> {
    let _lock = fuse_mount.lock_as(Process::Binder)?;
    let bind_each = || {
        let source = fuse_mount.spec()?.context("the layer has ended")?.source;
        for point in names.iter().map(|name| fuse_mount.dir.join(name)) {
            let part = Part::at(&point).context("the part is not written down")?;
            bind(fuse_mount, &source, &part, &point)
                .with_context(|| format!("cannot bind {}", part.original.display()))?;
        }
        remove_obsolete(fuse_mount)
    };
    bind_each().inspect_err(|error| {
        let _ = fs::write(fuse_mount.binding_error(), format!("{error:#}"));
    })
}

fn bind(fuse_mount: &FuseMount, source: &Path, part: &Part, point: &Path) -> Result<()> {
    let is_plain = |name| matches!(name, Component::Normal(_));
    ensure!(part.within.components().all(is_plain), "it is not within");
    release(point)?;
    let original = open(&part.original)?;
    let find = |root: &Path| open(&PathBuf::from_iter(root.iter().chain(&part.within)));
    let found = find(&fuse_mount.dir.canonicalize()?.join("mount"));
    let (above, below) = match found.and_then(|above| Ok((above, find(source)?))) {
        Err(Errno::LOOP | Errno::NOENT | Errno::NOTDIR) => bail!(MOVED),
        found => found?,
    };
    // The original comes last: if it still exists then, no other file can have had its number.
    let seen_above = Identity::of(&above)?;
    let seen_below = Identity::of(&below)?;
    let wanted = Identity::of(&original)?;
    // The layer shows the numbers of the inodes below, on a device of its own.
    let is_same =
        seen_below == wanted && seen_above.inode == wanted.inode && seen_above.kind == wanted.kind;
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
fn remove_obsolete(fuse_mount: &FuseMount) -> Result<()> {
    for (point, part) in part::all_in(&fuse_mount.dir)? {
        if open(&part.original).err() == Some(Errno::NOENT) {
            release(&point)?;
            remove_entry(&part::record_of(&point))?;
        }
    }
    Ok(())
}

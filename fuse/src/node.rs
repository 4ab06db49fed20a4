//! One file that the kernel knows of, and the way to it below.
//!
//! A directory is held open. Any other file is found again by its name, since NFS would keep a
//! file that is held as `.nfsXXXX` after its removal. Where the name leads to another file by now,
//! the answer is ESTALE, at which the kernel looks the path up anew.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use fuser::{FileAttr, INodeNo};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, makedev, openat, statx};
use rustix::io::Errno;

use crate::files::Opens;
use crate::{Result, lock};

pub(crate) type Fd = Arc<OwnedFd>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(crate) device: u64,
    pub(crate) inode: u64,
    /// The kernel checks no permission on a FIFO or socket of this filesystem. So a caller who may
    /// not use one is given this second inode, at which nobody else is.
    pub(crate) is_stand_in: bool,
}

pub(crate) enum Place {
    Held(Fd),
    Named(Arc<Node>, OsString),
    Nowhere,
}

pub(crate) struct Node {
    pub(crate) id: INodeNo,
    pub(crate) generation: u64,
    pub(crate) key: Key,
    pub(crate) kind: FileType,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub(crate) place: Place,
    /// Its last name was removed through this layer.
    pub(crate) is_removed: bool,
    /// What the kernel was last told.
    pub(crate) reported: Option<FileAttr>,
    /// Of a directory: the kernel may walk into it without asking.
    pub(crate) has_cached_entries: bool,
    /// Keeps it within reach from a lookup to the request that follows, even if it is replaced.
    pub(crate) pin: Option<(Fd, Instant)>,
    pub(crate) opens: Opens,
}

impl Key {
    pub(crate) fn of(found: &Statx) -> Self {
        Self {
            device: makedev(found.stx_dev_major, found.stx_dev_minor),
            inode: found.stx_ino,
            is_stand_in: false,
        }
    }
}

pub(crate) fn kind_of(found: &Statx) -> FileType {
    FileType::from_raw_mode(found.stx_mode.into())
}

/// Opens nothing, and follows no link.
pub(crate) fn find(dir: impl AsFd, name: &OsStr) -> Result<OwnedFd> {
    openat(
        dir,
        name,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// With an empty name, of `dir` itself.
pub(crate) fn stat(dir: impl AsFd, name: &OsStr) -> Result<Statx> {
    statx(
        dir,
        name,
        AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW,
        StatxFlags::BASIC_STATS,
    )
}

/// The same without a question to the server.
pub(crate) fn glance(dir: impl AsFd, name: &OsStr) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    statx(dir, name, flags, StatxFlags::BASIC_STATS)
}

/// A path that leads to this very file, and no further if it is a symbolic link.
pub(crate) fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

impl Node {
    pub(crate) fn new(id: INodeNo, generation: u64, key: Key, kind: FileType) -> Arc<Self> {
        let state = State {
            place: Place::Nowhere,
            is_removed: false,
            reported: None,
            has_cached_entries: false,
            pin: None,
            opens: Opens::default(),
        };
        Arc::new(Self {
            id,
            generation,
            key,
            kind,
            state: Mutex::new(state),
        })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The file, if that takes no lookup.
    pub(crate) fn at_hand(&self) -> Option<Fd> {
        let state = self.state();
        match &state.place {
            Place::Held(file) => Some(Arc::clone(file)),
            _ => state
                .opens
                .any_file()
                .or_else(|| state.pin.as_ref().map(|(file, _)| Arc::clone(file))),
        }
    }

    pub(crate) fn by_name(&self) -> Result<Fd> {
        let (parent, name) = match &self.state().place {
            Place::Held(file) => return Ok(Arc::clone(file)),
            Place::Named(parent, name) => (Arc::clone(parent), name.clone()),
            Place::Nowhere => return Err(Errno::STALE),
        };
        let file = match find(parent.reach()?, &name) {
            Err(Errno::NOENT) => return Err(Errno::STALE),
            found => found?,
        };
        let found = glance(&file, "".as_ref())?;
        let key = Key {
            is_stand_in: self.key.is_stand_in,
            ..Key::of(&found)
        };
        match key == self.key && kind_of(&found) == self.kind {
            true => Ok(Arc::new(file)),
            false => Err(Errno::STALE),
        }
    }

    pub(crate) fn reach(&self) -> Result<Fd> {
        self.at_hand().map_or_else(|| self.by_name(), Ok)
    }

    /// Whether `found`, which has this node's inode number, is a newer file.
    pub(crate) fn is_replaced_by(&self, found: &Statx) -> bool {
        let (open, is_removed) = {
            let state = self.state();
            (state.opens.any_file(), state.is_removed)
        };
        if kind_of(found) != self.kind {
            return true;
        }
        let Some(open) = open else { return is_removed };
        // Another node may have removed the file that is open here.
        let changed = |file: &Statx| (file.stx_ctime.tv_sec, file.stx_ctime.tv_nsec);
        if glance(&open, "".as_ref()).is_ok_and(|open| changed(&open) == changed(found)) {
            return false;
        }
        let asked = statx(
            &open,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC,
            StatxFlags::NLINK,
        );
        matches!(
            asked.map(|open| open.stx_nlink),
            Ok(0) | Err(Errno::STALE | Errno::NOENT)
        )
    }
}

//! The requests that read and change a file's attributes, the extended ones included.

use std::ffi::OsStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileHandle, INodeNo, TimeOrNow};
use rustix::fs::{
    self, AtFlags, CWD, FileType, Gid, Mode, Statx, StatxFlags, StatxTimestamp, Timespec,
    Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;

use crate::ids::{self, DOWN, UP};
use crate::names::all_may_search;
use crate::node::{Node, kind_of, path_of, stat};
use crate::volume::{TTL, Volume};
use crate::{Result, from_nix};

pub(crate) const SET_ID: u16 = 0o6000;

/// What a SETATTR asks for.
pub(crate) struct Changes {
    pub(crate) mode: Option<u32>,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) size: Option<u64>,
    pub(crate) atime: Option<TimeOrNow>,
    pub(crate) mtime: Option<TimeOrNow>,
    pub(crate) handle: Option<FileHandle>,
}

pub(crate) fn fuse_kind(kind: FileType) -> fuser::FileType {
    match kind {
        FileType::Directory => fuser::FileType::Directory,
        FileType::Symlink => fuser::FileType::Symlink,
        FileType::Fifo => fuser::FileType::NamedPipe,
        FileType::Socket => fuser::FileType::Socket,
        FileType::CharacterDevice => fuser::FileType::CharDevice,
        FileType::BlockDevice => fuser::FileType::BlockDevice,
        FileType::RegularFile | FileType::Unknown => fuser::FileType::RegularFile,
    }
}

/// A write that is passed through clears a file's set-id bits behind the kernel's back.
pub(crate) fn ttl(attr: &FileAttr) -> Duration {
    if attr.kind == fuser::FileType::RegularFile && attr.perm & SET_ID != 0 {
        Duration::ZERO
    } else {
        TTL
    }
}

fn time(stamp: StatxTimestamp) -> SystemTime {
    let (seconds, rest) = (
        Duration::from_secs(stamp.tv_sec.unsigned_abs()),
        Duration::from_nanos(stamp.tv_nsec.into()),
    );
    let whole = if stamp.tv_sec < 0 {
        UNIX_EPOCH.checked_sub(seconds)
    } else {
        UNIX_EPOCH.checked_add(seconds)
    };
    whole
        .and_then(|whole| whole.checked_add(rest))
        .unwrap_or(UNIX_EPOCH)
}

fn timespec(time: Option<TimeOrNow>) -> Result<Timespec> {
    let special = |tv_nsec| Ok(Timespec { tv_sec: 0, tv_nsec });
    let convert = |span| Timespec::try_from(span).map_err(|_| Errno::OVERFLOW);
    match time {
        None => special(fs::UTIME_OMIT),
        Some(TimeOrNow::Now) => special(fs::UTIME_NOW),
        Some(TimeOrNow::SpecificTime(time)) => match time.duration_since(UNIX_EPOCH) {
            Ok(after) => convert(after),
            Err(before) => Ok(-convert(before.duration())?),
        },
    }
}

impl Volume {
    pub(crate) fn shifted(&self, ino: INodeNo, found: &Statx) -> FileAttr {
        let (major, minor) = (found.stx_rdev_major, found.stx_rdev_minor);
        FileAttr {
            ino,
            size: found.stx_size,
            blocks: found.stx_blocks,
            atime: time(found.stx_atime),
            mtime: time(found.stx_mtime),
            ctime: time(found.stx_ctime),
            crtime: UNIX_EPOCH,
            kind: fuse_kind(kind_of(found)),
            perm: found.stx_mode & 0o7777,
            nlink: found.stx_nlink,
            uid: ids::up(&self.mapping.uids, found.stx_uid),
            gid: ids::up(&self.mapping.gids, found.stx_gid),
            rdev: (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12),
            blksize: found.stx_blksize,
            flags: 0,
        }
    }

    fn report(&self, node: &Node, found: &Statx) -> FileAttr {
        let ino = if node.key.device == self.root_device {
            INodeNo(node.key.inode)
        } else {
            node.id
        };
        let attr = self.shifted(ino, found);
        node.state().reported = Some(attr);
        attr
    }

    pub(crate) fn attributes(&self, id: INodeNo) -> Result<FileAttr> {
        let node = self.node(id)?;
        match node.reach().and_then(|file| stat(file, "".as_ref())) {
            Ok(found) => Ok(self.report(&node, &found)),
            // The layer is not told that a FIFO is open, and so holds nothing of a removed one.
            Err(error) => {
                let state = node.state();
                let last = state
                    .reported
                    .filter(|_| state.is_removed && node.kind != FileType::Directory);
                last.map(|last| FileAttr { nlink: 0, ..last }).ok_or(error)
            }
        }
    }

    /// For a read or a seek. Asking for the times would make NFS write the file's dirty pages first.
    pub(crate) fn size(&self, handle: FileHandle) -> Result<FileAttr> {
        let file = self.files.get(handle)?;
        let found = fs::statx(&file.fd, "", AtFlags::EMPTY_PATH, StatxFlags::SIZE)?;
        let attr = self.report(&file.node, &found);
        file.node.state().opens.has_old_times = true;
        Ok(attr)
    }

    pub(crate) fn change(&self, id: INodeNo, changes: &Changes) -> Result<FileAttr> {
        let node = self.node(id)?;
        let open = changes
            .handle
            .and_then(|handle| self.files.get(handle).ok());
        let file = open
            .as_ref()
            .map_or_else(|| node.reach(), |open| Ok(open.fd.clone()))?;
        let path = path_of(&file);
        if changes.uid.is_some() || changes.gid.is_some() {
            let down = |spans, id: Option<u32>| {
                id.map(|id| DOWN(spans, id).ok_or(Errno::INVAL)).transpose()
            };
            let (uid, gid) = (
                down(&self.mapping.uids, changes.uid)?,
                down(&self.mapping.gids, changes.gid)?,
            );
            fs::chownat(
                &file,
                "",
                uid.map(Uid::from_raw),
                gid.map(Gid::from_raw),
                AtFlags::EMPTY_PATH,
            )?;
        }
        if let Some(mode) = changes.mode {
            fs::chmod(&path, Mode::from_raw_mode(mode))?;
        }
        match (changes.size, open) {
            (Some(size), Some(_)) => fs::ftruncate(&file, size)?,
            (Some(size), None) => {
                nix::unistd::truncate(&*path, size.try_into().map_err(|_| Errno::FBIG)?)
                    .map_err(from_nix)?
            }
            (None, _) => {}
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let times = Timestamps {
                last_access: timespec(changes.atime)?,
                last_modification: timespec(changes.mtime)?,
            };
            fs::utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        let attr = self.report(&node, &stat(&file, "".as_ref())?);
        if !all_may_search(attr.perm) && std::mem::take(&mut node.state().has_cached_entries) {
            // Pruning leaves the names that are in use cached for their second.
            if !self.expire_all_names() {
                let _ = self.prune();
            }
        }
        Ok(attr)
    }

    /// With no room in `value`, only the length.
    pub(crate) fn xattr(&self, id: INodeNo, name: &OsStr, value: &mut [u8]) -> Result<usize> {
        let file = self.node(id)?.reach()?;
        let length = fs::getxattr(path_of(&file), name, &mut *value)?;
        ids::shift_xattr(
            name,
            value.get_mut(..length).unwrap_or_default(),
            &self.mapping,
            UP,
        );
        Ok(length)
    }

    pub(crate) fn set_xattr(
        &self,
        id: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
    ) -> Result<()> {
        let (file, mut value) = (self.node(id)?.reach()?, value.to_vec());
        ids::shift_xattr(name, &mut value, &self.mapping, DOWN).ok_or(Errno::INVAL)?;
        fs::setxattr(path_of(&file), name, &value, flags)
    }
}

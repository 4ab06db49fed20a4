//! A file's attributes as the kernel above gets them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cri_shim_agent::userns::IdMapping;
use fuser::{FileAttr, INodeNo};
use rustix::fs::{FileType, Statx, StatxTimestamp};

use crate::below::kind_of;
use crate::ids;

pub(crate) fn shifted(below: &Statx, ino: INodeNo, mapping: &IdMapping) -> FileAttr {
    let major = below.stx_rdev_major;
    let minor = below.stx_rdev_minor;
    FileAttr {
        ino,
        size: below.stx_size,
        blocks: below.stx_blocks,
        atime: time(below.stx_atime),
        mtime: time(below.stx_mtime),
        ctime: time(below.stx_ctime),
        crtime: UNIX_EPOCH,
        kind: fuse_kind(kind_of(below)),
        perm: below.stx_mode & 0o7777,
        nlink: below.stx_nlink,
        uid: ids::up(&mapping.uids, below.stx_uid),
        gid: ids::up(&mapping.gids, below.stx_gid),
        rdev: (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12),
        blksize: below.stx_blksize,
        flags: 0,
    }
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

fn time(stamp: StatxTimestamp) -> SystemTime {
    let seconds = Duration::from_secs(stamp.tv_sec.unsigned_abs());
    let rest = Duration::from_nanos(stamp.tv_nsec.into());
    let whole = if stamp.tv_sec < 0 {
        UNIX_EPOCH.checked_sub(seconds)
    } else {
        UNIX_EPOCH.checked_add(seconds)
    };
    whole
        .and_then(|whole| whole.checked_add(rest))
        .unwrap_or(UNIX_EPOCH)
}

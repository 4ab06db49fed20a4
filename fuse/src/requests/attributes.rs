//! The requests that read and change a file's attributes, the extended ones included.

use std::ffi::OsStr;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use fuser::{FileAttr, FileHandle, INodeNo, TimeOrNow};
use rustix::fs::{
    self, AtFlags, CWD, Gid, Mode, Statx, StatxFlags, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;

use crate::below::{Filesystem, path_of, stat};
use crate::ids::{self, DOWN, UP};
use crate::lock_table::{Kind, Span};
use crate::node::{Node, stale_if_gone};
use crate::nodes::inode_number;
use crate::shifted::shifted;
use crate::volume::Volume;
use crate::{Result, from_nix};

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

/// An extended attribute, or a list of their names.
pub(crate) enum Xattr {
    /// The answer to a caller that has given no room.
    Length(usize),
    Bytes(Vec<u8>),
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
    fn report(&self, node: &Node, below: &Statx) -> FileAttr {
        node.told_size.store(below.stx_size, Ordering::SeqCst);
        let number = inode_number(&node.key, self.root_device);
        shifted(below, INodeNo(number), &self.mapping)
    }

    pub(crate) fn attributes(&self, id: INodeNo) -> Result<FileAttr> {
        let node = self.node(id)?;
        let below = node
            .reach()
            .and_then(|file| stat(file, StatxFlags::BASIC_STATS));
        match (below.map_err(stale_if_gone), node.last_attributes()) {
            (Err(Errno::STALE), Some(removed)) => Ok(FileAttr {
                nlink: 0,
                ..self.report(&node, &removed)
            }),
            (below, _) => Ok(self.report(&node, &below?)),
        }
    }

    /// The kernel asks for this before a read or a seek.
    pub(crate) fn size(&self, handle: FileHandle) -> Result<FileAttr> {
        let file = self.in_use(handle)?;
        let wanted = match file.node.filesystem {
            // Asking for the times would make NFS write the file's dirty pages first.
            Filesystem::Nfs => StatxFlags::SIZE,
            _ => StatxFlags::BASIC_STATS,
        };
        Ok(self.report(&file.node, &stat(&file.description.fd, wanted)?))
    }

    pub(crate) fn change(&self, id: INodeNo, changes: &Changes) -> Result<FileAttr> {
        let node = self.node(id)?;
        let open = changes
            .handle
            .and_then(|handle| self.files.get(handle).ok())
            .map(|open| open.for_io(None, Span::ALL, Kind::Write));
        let file = match &open {
            Some(open) => open.fd.clone(),
            None => node.reach()?,
        };
        let path = path_of(&file);
        if changes.uid.is_some() || changes.gid.is_some() {
            let down = |spans, id: Option<u32>| {
                id.map(|id| DOWN(spans, id).ok_or(Errno::INVAL)).transpose()
            };
            let uid = down(&self.mapping.uids, changes.uid)?;
            let gid = down(&self.mapping.gids, changes.gid)?;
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
        Ok(self.report(&node, &stat(&file, StatxFlags::BASIC_STATS)?))
    }

    pub(crate) fn xattr(&self, id: INodeNo, name: &OsStr, room: usize) -> Result<Xattr> {
        let file = self.node(id)?.reach()?;
        if room == 0 {
            return fs::getxattr_query(path_of(&file), name).map(Xattr::Length);
        }
        let mut value = vec![0; room];
        let length = fs::getxattr(path_of(&file), name, &mut value[..])?;
        value.truncate(length);
        ids::shift_xattr(name, &mut value, &self.mapping, UP);
        Ok(Xattr::Bytes(value))
    }

    pub(crate) fn xattr_names(&self, id: INodeNo, room: usize) -> Result<Xattr> {
        let file = self.node(id)?.reach()?;
        if room == 0 {
            return fs::listxattr_query(path_of(&file)).map(Xattr::Length);
        }
        let mut names = vec![0; room];
        let length = fs::listxattr(path_of(&file), &mut names[..])?;
        names.truncate(length);
        Ok(Xattr::Bytes(names))
    }

    pub(crate) fn set_xattr(
        &self,
        id: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
    ) -> Result<()> {
        let file = self.node(id)?.reach()?;
        let mut value = value.to_vec();
        ids::shift_xattr(name, &mut value, &self.mapping, DOWN).ok_or(Errno::INVAL)?;
        fs::setxattr(path_of(&file), name, &value, flags)
    }
}

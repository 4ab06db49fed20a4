//! The reading of a directory.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use fuser::{INodeNo, ReplyDirectory};
use rustix::fs::{self, AtFlags, Dir, DirEntry, FileType, Mode, OFlags, StatxFlags};

use crate::Result;
use crate::below::{kind_of, path_of, plain};
use crate::shifted::fuse_kind;

pub(crate) struct Listing {
    dir: Dir,
    /// The offset of the next entry, so that reading on takes no seek.
    offset: u64,
    /// That entry, if the last reply had no room for it.
    next: Option<DirEntry>,
}

impl Listing {
    pub(crate) fn open(found: &OwnedFd) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self {
            dir: Dir::new(fs::open(path_of(found), flags, Mode::empty())?)?,
            offset: 0,
            next: None,
        })
    }

    pub(crate) fn sync(&self) -> Result<()> {
        fs::fsync(self.dir.fd()?)
    }

    /// Adds the entries from `offset` on, until the reply is full.
    pub(crate) fn read(&mut self, offset: u64, reply: &mut ReplyDirectory) -> Result<()> {
        if offset != self.offset || offset == 0 {
            self.dir.seek(offset.cast_signed())?;
            self.offset = offset;
            self.next = None;
        }
        while let Some(entry) = self.next.take().map(Ok).or_else(|| self.dir.read()) {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    // What was added must reach the kernel. Its next request seeks, and meets the
                    // error again.
                    let has_added = std::mem::take(&mut self.offset) != offset;
                    return if has_added { Ok(()) } else { Err(error) };
                }
            };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = fuse_kind(self.kind(&entry, name));
            let end = entry.offset().cast_unsigned();
            if reply.add(INodeNo(entry.ino()), end, kind, name) {
                self.next = Some(entry);
                break;
            }
            self.offset = end;
        }
        Ok(())
    }

    /// The protocol's crate cannot say that a type is unknown.
    fn kind(&self, entry: &DirEntry, name: &OsStr) -> FileType {
        match entry.file_type() {
            FileType::Unknown if plain(name).is_err() => FileType::Directory,
            FileType::Unknown => {
                let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
                let dir = self.dir.fd();
                let found = dir.and_then(|dir| fs::statx(dir, name, flags, StatxFlags::TYPE));
                found.map_or(FileType::Unknown, |found| kind_of(&found))
            }
            kind => kind,
        }
    }
}

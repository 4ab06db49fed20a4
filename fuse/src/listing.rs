//! The reading of a directory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fuser::{FileAttr, FileHandle, Generation, INodeNo, ReplyDirectory, ReplyDirectoryPlus};
use rustix::fs::{self, Dir, DirEntry, FileType, Mode, OFlags};

use crate::attributes::fuse_kind;
use crate::caller::Caller;
use crate::names::plain;
use crate::node::{glance, kind_of, path_of};
use crate::volume::Volume;
use crate::{Result, lock};

pub(crate) struct Listing {
    pub(crate) dir: Dir,
    /// The offset of the next entry, so that reading on takes no seek.
    offset: u64,
    /// That entry, if the last reply had no room for it.
    next: Option<DirEntry>,
}

impl Listing {
    /// Offers `add` each entry from `offset` on with its own offset, until it says that it is full.
    fn read(
        &mut self,
        offset: u64,
        mut add: impl FnMut(&DirEntry, &OsStr, u64) -> bool,
    ) -> Result<()> {
        if offset != self.offset || offset == 0 {
            self.dir.seek(offset.cast_signed())?;
            (self.offset, self.next) = (offset, None);
        }
        while let Some(entry) = self.next.take().map(Ok).or_else(|| self.dir.read()) {
            let entry = match entry {
                Ok(entry) => entry,
                // What was added must reach the kernel. Its next request meets the error again.
                Err(error) => {
                    return if std::mem::take(&mut self.offset) == offset {
                        Err(error)
                    } else {
                        Ok(())
                    };
                }
            };
            let end = entry.offset().cast_unsigned();
            if add(&entry, OsStr::from_bytes(entry.file_name().to_bytes()), end) {
                self.next = Some(entry);
                break;
            }
            self.offset = end;
        }
        Ok(())
    }
}

impl Volume {
    pub(crate) fn open_directory(&self, id: INodeNo) -> Result<FileHandle> {
        let held = self.node(id)?.reach()?;
        let dir = fs::open(
            path_of(&held),
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok(self.listings.add(Arc::new(Mutex::new(Listing {
            dir: Dir::new(dir)?,
            offset: 0,
            next: None,
        }))))
    }

    pub(crate) fn list(
        &self,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: &mut ReplyDirectory,
    ) -> Result<()> {
        let dir = self.node(id)?.reach()?;
        lock(&*self.listings.get(handle)?).read(offset, |entry, name, end| {
            // The protocol's crate cannot say that a type is unknown.
            let kind = match entry.file_type() {
                FileType::Unknown if plain(name).is_err() => FileType::Directory,
                FileType::Unknown => {
                    glance(&dir, name).map_or(FileType::Unknown, |found| kind_of(&found))
                }
                kind => kind,
            };
            reply.add(INodeNo(entry.ino()), end, fuse_kind(kind), name)
        })
    }

    /// The same with each entry looked up.
    pub(crate) fn list_plus(
        &self,
        caller: &Caller,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: &mut ReplyDirectoryPlus,
    ) -> Result<()> {
        let parent = self.parent(id)?;
        let own = self.shifted(id, &glance(&parent.fd, "".as_ref())?);
        lock(&*self.listings.get(handle)?).read(offset, |listed, name, end| {
            let Ok(entry) = self.look_up(caller, &parent, name) else {
                // The kernel lists `.`, `..` and an entry that claims to be the root, and caches none.
                let attr = match plain(name) {
                    Ok(_) => FileAttr {
                        ino: INodeNo::ROOT,
                        kind: fuse_kind(listed.file_type()),
                        ..own
                    },
                    Err(_) => FileAttr {
                        ino: INodeNo(listed.ino()),
                        ..own
                    },
                };
                return reply.add(attr.ino, end, name, &Duration::ZERO, &attr, Generation(0));
            };
            let is_full = reply.add_with_ttls(
                entry.node.id,
                end,
                name,
                &entry.attr_ttl,
                &entry.name_ttl,
                &entry.attr,
                entry.generation,
            );
            if is_full {
                lock(&self.nodes).forget(entry.node.id, 1);
            }
            is_full
        })
    }
}

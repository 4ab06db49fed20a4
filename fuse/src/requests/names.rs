//! The requests that look up, make, move and remove names.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::{FileAttr, INodeNo};
use rustix::fs::{self, AtFlags, CWD, FileType, RenameFlags};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::below::{Directory, Filesystem, Found, Key, glance, path_of, plain};
use crate::caller::Caller;
use crate::node::{Node, stale_if_gone};
use crate::shifted::{fuse_kind, shifted};
use crate::volume::Volume;
use crate::{Result, lock, rights};

/// A lookup that has been counted, and so must reach the kernel.
pub(crate) struct Entry {
    pub(crate) node: Arc<Node>,
    pub(crate) attr: FileAttr,
}

/// A name in a directory.
pub(crate) type Name<'a> = (INodeNo, &'a OsStr);

impl Volume {
    /// When the kernel checks a cached name and is refused, it unmounts all that is mounted there,
    /// for every process. Only ENOMEM makes it fail the one caller alone.
    pub(crate) fn look_up(&self, caller: &Caller, (parent, name): Name<'_>) -> Result<Entry> {
        match self.find_for(caller, (parent, name)) {
            Err(gone @ (Errno::NOENT | Errno::STALE)) => Err(gone),
            Err(_) if self.is_on_the_way_to_a_mount(caller, name) => Err(Errno::NOMEM),
            found => found,
        }
    }

    fn find_for(&self, caller: &Caller, (parent, name): Name<'_>) -> Result<Entry> {
        let parent = self.node(parent)?.directory()?;
        let mut found = parent.find(name)?;
        found.key.is_stand_in = rights::needs_stand_in(caller, &parent, name, &found)?;
        // To the kernel a stand-in is a replacement, which takes the mounts there away too.
        if found.key.is_stand_in && self.is_on_the_way_to_a_mount(caller, name) {
            return Err(Errno::ACCESS);
        }
        Ok(self.enter(caller, &parent, Some(name), &found))
    }

    /// Counts a lookup of the file that was `found`.
    pub(crate) fn enter(
        &self,
        caller: &Caller,
        parent: &Directory,
        name: Option<&OsStr>,
        found: &Found,
    ) -> Entry {
        let node = lock(&self.nodes).look_up(found.key, found.filesystem);
        self.sweeps.count_uses(1);
        // Host root looks a file up to mount it, and a mount outlasts the file's name.
        match name.filter(|_| !caller.is_host_root) {
            Some(name) => {
                let pins = self.retries.pin(caller.pid, &found.fd);
                node.place_at(parent, name, found, pins);
            }
            None => node.hold(Arc::clone(&found.fd)),
        }
        let attr = shifted(&found.attributes, node.id, &self.mapping);
        node.told_size.store(attr.size, Ordering::SeqCst);
        Entry { node, attr }
    }

    fn is_on_the_way_to_a_mount(&self, caller: &Caller, name: &OsStr) -> bool {
        let root = Caller::root(CapabilitySet::empty());
        let names = caller.switching_to(&root, || std::fs::read(&self.nested_names));
        let is_name = |nested: &[u8]| nested == name.as_bytes();
        matches!(names, Ok(Ok(names)) if names.split(|&byte| byte == 0).any(is_name))
    }

    pub(crate) fn read_link(&self, caller: &Caller, id: INodeNo) -> Result<Vec<u8>> {
        let node = self.node(id)?;
        if node.key.is_stand_in {
            rights::check_stand_in_is_only_read(caller)?;
        }
        let target = fs::readlinkat(node.reach()?, "", Vec::new());
        Ok(target.map_err(stale_if_gone)?.into_bytes())
    }

    /// Runs `make` on the parent's descriptor, and looks the result up.
    pub(crate) fn make(
        &self,
        caller: &Caller,
        (parent, name): Name<'_>,
        kind: FileType,
        make: impl FnOnce(&OwnedFd, &OsStr) -> Result<()>,
    ) -> Result<Entry> {
        let parent = self.node(parent)?;
        let directory = parent.directory()?;
        make(&directory.fd, plain(name)?)?;
        match directory.find(name) {
            Ok(found) if found.kind() == kind => {
                Ok(self.enter(caller, &directory, Some(name), &found))
            }
            Ok(_) | Err(Errno::NOENT | Errno::STALE) => self.enter_vanished(&parent, kind),
            Err(error) => Err(error),
        }
    }

    /// Another client has removed or replaced what was just made. It was made all the same, so the
    /// kernel gets a node that leads nowhere.
    fn enter_vanished(&self, parent: &Node, kind: FileType) -> Result<Entry> {
        let attributes = glance(parent.reach()?)?;
        let key = Key {
            kind: kind.as_raw_mode(),
            incarnation: RandomState::new().hash_one(parent.id),
            ..parent.key
        };
        let node = lock(&self.nodes).look_up(key, parent.filesystem);
        let attr = FileAttr {
            kind: fuse_kind(kind),
            ..shifted(&attributes, node.id, &self.mapping)
        };
        Ok(Entry { node, attr })
    }

    pub(crate) fn link(&self, caller: &Caller, id: INodeNo, new: Name<'_>) -> Result<Entry> {
        let node = self.node(id)?;
        let file = node.reach()?;
        self.make(caller, new, node.kind(), |dir, name| {
            // The old name may lead to another file by now.
            fs::linkat(CWD, path_of(&file), dir, name, AtFlags::SYMLINK_FOLLOW).map_err(|error| {
                let is_removed = glance(&file).is_ok_and(|file| file.stx_nlink == 0);
                if is_removed && lock(&node.opens).files.is_empty() {
                    stale_if_gone(error)
                } else {
                    error
                }
            })
        })
    }

    /// NFS keeps a file that the layer still holds as `.nfsXXXX`.
    fn let_go(&self, caller: &Caller) {
        self.retries.end(caller.pid);
        self.workers.closes.wait();
    }

    pub(crate) fn remove(
        &self,
        caller: &Caller,
        (parent, name): Name<'_>,
        flags: AtFlags,
    ) -> Result<()> {
        // An `rm -r` that cleans up the node must not reach the pod's data through this mount.
        if caller.is_host_root {
            return Err(Errno::PERM);
        }
        self.let_go(caller);
        fs::unlinkat(self.node(parent)?.reach()?, plain(name)?, flags)
    }

    pub(crate) fn rename(
        &self,
        caller: &Caller,
        (from_parent, from): Name<'_>,
        (to_parent, to): Name<'_>,
        flags: RenameFlags,
    ) -> Result<()> {
        let source = self.node(from_parent)?.directory()?;
        let target = self.node(to_parent)?.directory()?;
        self.let_go(caller);
        fs::renameat_with(&source.fd, plain(from)?, &target.fd, plain(to)?, flags)?;
        if target.filesystem == Filesystem::Nfs
            && let Ok(moved) = target.find(to)
        {
            let node = lock(&self.nodes).find(&moved.key);
            if let Some(node) = node {
                node.place_at(&target, to, &moved, false);
            }
        }
        Ok(())
    }
}

//! The requests that look up, make, move and remove names.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{FileAttr, Generation, INodeNo};
use rustix::fs::{self, Access, AtFlags, CWD, FileType, RenameFlags, Statx};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::closing::GRACE;
use crate::node::{Fd, Key, Node, Place, find, glance, kind_of, path_of, stat};
use crate::volume::{TTL, Volume};
use crate::{Result, attributes, lock};

/// A lookup that has been counted, and so must reach the kernel or be forgotten.
pub(crate) struct Entry {
    pub(crate) node: Arc<Node>,
    pub(crate) attr: FileAttr,
    pub(crate) generation: Generation,
    pub(crate) attr_ttl: Duration,
    pub(crate) name_ttl: Duration,
}

/// A directory in which a request works.
pub(crate) struct Parent {
    pub(crate) node: Arc<Node>,
    pub(crate) fd: Fd,
    /// The kernel asks nobody about a name that it has cached, so only then may it cache any.
    is_open_to_all: bool,
}

impl Entry {
    /// For a reply that has only one.
    pub(crate) fn ttl(&self) -> Duration {
        self.attr_ttl.min(self.name_ttl)
    }
}

pub(crate) fn all_may_search(mode: u16) -> bool {
    mode & 0o111 == 0o111
}

/// The kernel sends no other. This makes sure that no request leaves the volume.
pub(crate) fn plain(name: &OsStr) -> Result<&OsStr> {
    let is_plain =
        !matches!(name.as_bytes(), b"" | b"." | b"..") && !name.as_bytes().contains(&b'/');
    is_plain.then_some(name).ok_or(Errno::INVAL)
}

impl Volume {
    pub(crate) fn parent(&self, id: INodeNo) -> Result<Parent> {
        let node = self.node(id)?;
        let fd = node.reach()?;
        let is_open_to_all = all_may_search(glance(&fd, "".as_ref())?.stx_mode);
        Ok(Parent {
            node,
            fd,
            is_open_to_all,
        })
    }

    pub(crate) fn look_up(&self, caller: &Caller, parent: &Parent, name: &OsStr) -> Result<Entry> {
        let found = stat(&parent.fd, plain(name)?)?;
        // Under a stream of replacements, the kernel's one retry could lose the race again.
        let must_pin = kind_of(&found) != FileType::Directory && self.retrying.take(caller.pid);
        if kind_of(&found) == FileType::RegularFile && !must_pin {
            return Ok(self.enter(parent, Some(name), &found, Key::of(&found), None));
        }
        let file = find(&parent.fd, name)?;
        let found = stat(&file, "".as_ref())?;
        let needed = match kind_of(&found) {
            FileType::Fifo => Some(Access::READ_OK | Access::WRITE_OK),
            FileType::Socket => Some(Access::WRITE_OK),
            _ => None,
        };
        let is_stand_in = needed.is_some_and(|needed| {
            fs::accessat(CWD, path_of(&file), needed, AtFlags::EACCESS).is_err()
        });
        let kept = (must_pin || kind_of(&found) == FileType::Directory).then_some(file);
        Ok(self.enter(
            parent,
            Some(name),
            &found,
            Key {
                is_stand_in,
                ..Key::of(&found)
            },
            kept,
        ))
    }

    /// Counts a lookup of the file that was `found`. A directory keeps `file`; any other is pinned by it.
    pub(crate) fn enter(
        &self,
        parent: &Parent,
        name: Option<&OsStr>,
        found: &Statx,
        key: Key,
        file: Option<OwnedFd>,
    ) -> Entry {
        let (kind, known) = (kind_of(found), lock(&self.nodes).find(key));
        let replaced = known.filter(|known| known.is_replaced_by(found));
        let node = lock(&self.nodes).look_up(key, kind, replaced.as_ref());
        let attr = self.shifted(node.id, found);

        let (mut state, file) = (node.state(), file.map(Arc::new));
        state.reported = Some(attr);
        match (file, name) {
            (Some(dir), _) if kind == FileType::Directory => state.place = Place::Held(dir),
            (file, Some(name)) => {
                state.place = Place::Named(Arc::clone(&parent.node), name.into());
                state.pin = file.map(|file| (file, Instant::now())).or(state.pin.take());
            }
            (_, None) => {}
        }
        drop(state);

        let is_same_for_all =
            parent.is_open_to_all && !matches!(kind, FileType::Fifo | FileType::Socket);
        parent.node.state().has_cached_entries |= is_same_for_all;
        Entry {
            attr,
            generation: Generation(node.generation),
            attr_ttl: if key.is_stand_in {
                Duration::ZERO
            } else {
                attributes::ttl(&attr)
            },
            name_ttl: if is_same_for_all { TTL } else { Duration::ZERO },
            node,
        }
    }

    /// When the kernel checks a cached name and is refused, it unmounts all that is mounted there,
    /// for every process. Only ENOMEM makes it fail the one caller alone.
    pub(crate) fn harmless(&self, error: Errno, name: &OsStr) -> Errno {
        let is_on_the_way = || {
            Caller::root(rustix::thread::CapabilitySet::empty())
                .assume()
                .is_ok()
                && std::fs::read(&self.nested_names).is_ok_and(|names| {
                    names
                        .split(|&byte| byte == 0)
                        .any(|nested| nested == name.as_bytes())
                })
        };
        if error != Errno::NOENT && is_on_the_way() {
            Errno::NOMEM
        } else {
            error
        }
    }

    /// Runs `make` on the parent's descriptor, and looks the result up.
    pub(crate) fn make(
        &self,
        caller: &Caller,
        parent: INodeNo,
        name: &OsStr,
        make: impl FnOnce(&OwnedFd, &OsStr) -> Result<()>,
    ) -> Result<Entry> {
        let parent = self.parent(parent)?;
        make(&parent.fd, plain(name)?)?;
        self.look_up(caller, &parent, name)
    }

    pub(crate) fn link(
        &self,
        caller: &Caller,
        id: INodeNo,
        parent: INodeNo,
        name: &OsStr,
    ) -> Result<Entry> {
        let file = self.node(id)?.reach()?;
        self.make(caller, parent, name, |dir, name| {
            fs::linkat(CWD, path_of(&file), dir, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    /// The node of a name that is about to go, and whether that is its last.
    fn let_go(&self, dir: &OwnedFd, name: &OsStr) -> Option<(Arc<Node>, bool)> {
        let found = glance(dir, name).ok()?;
        let node = lock(&self.nodes).find(Key::of(&found))?;
        let is_open = {
            let mut state = node.state();
            state.pin.take_if(|(_, since)| since.elapsed() > GRACE);
            state.opens.any_file().is_some()
        };
        if is_open {
            self.closing.wait(Some(node.id));
        }
        Some((
            node,
            found.stx_nlink <= 1 || kind_of(&found) == FileType::Directory,
        ))
    }

    pub(crate) fn remove(
        &self,
        caller: &Caller,
        parent: INodeNo,
        name: &OsStr,
        flags: AtFlags,
    ) -> Result<()> {
        // An `rm -r` that cleans up the node must not reach the pod's data through this mount.
        if caller.is_host_root {
            return Err(Errno::PERM);
        }
        let (dir, name) = (self.node(parent)?.reach()?, plain(name)?);
        let going = self.let_go(&dir, name);
        match fs::unlinkat(&dir, name, flags) {
            Err(Errno::NOTEMPTY) => {
                self.closing.wait(None);
                fs::unlinkat(&dir, name, flags)?;
            }
            removed => removed?,
        }
        if let Some((node, is_last)) = going {
            node.state().is_removed = is_last;
        }
        Ok(())
    }

    /// Returns the names that the kernel must be made to forget once it has moved them: it keeps a
    /// name cached even in a directory that not all may search.
    pub(crate) fn rename<'a>(
        &self,
        from: (INodeNo, &'a OsStr),
        to: (INodeNo, &'a OsStr),
        flags: RenameFlags,
    ) -> Result<Vec<(INodeNo, &'a OsStr)>> {
        let (source, target) = (
            (self.parent(from.0)?, plain(from.1)?),
            (self.parent(to.0)?, plain(to.1)?),
        );
        let replaced = flags
            .is_empty()
            .then(|| self.let_go(&target.0.fd, to.1))
            .flatten();
        fs::renameat_with(&source.0.fd, from.1, &target.0.fd, to.1, flags)?;
        if let Some((node, is_last)) = replaced {
            node.state().is_removed = is_last;
        }
        let (mut hidden, may_be_cached) = (
            Vec::new(),
            source.0.is_open_to_all || target.0.is_open_to_all,
        );
        let exchanged = flags.contains(RenameFlags::EXCHANGE).then_some(source);
        for (parent, name) in [target].into_iter().chain(exchanged) {
            parent.node.state().has_cached_entries |= parent.is_open_to_all;
            if may_be_cached && !parent.is_open_to_all && !self.expire_all_names() {
                hidden.push((parent.node.id, name));
            }
            let moved = glance(&parent.fd, name)
                .ok()
                .and_then(|found| lock(&self.nodes).find(Key::of(&found)));
            if let Some(moved) = moved.filter(|moved| moved.kind != FileType::Directory) {
                moved.state().place = Place::Named(parent.node, name.into());
            }
        }
        Ok(hidden)
    }
}

//! Opening and closing files, and the choice of how the kernel is to serve each.
//!
//! Reads and writes come to the layer and go through the one open file below, so that its flush,
//! its `fsync` and its locks cover them. With passthrough, mappings are the file's below, which all
//! pods share. Without it, a file that has a lease uses this layer's own page cache, and a shared
//! mapping of any other fails with ENODEV.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use fuser::{BackingId, FileHandle, FopenFlags, INodeNo, LockOwner};
use rustix::fs::{self, Access, FileType, Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::names::Entry;
use crate::below::{Directory, Filesystem, Found, access, glance, plain};
use crate::caller::Caller;
use crate::description::{Description, PASSED_ON};
use crate::leases::Lease;
use crate::lock_table::{Kind, Span};
use crate::node::{Node, stale_if_gone};
use crate::open_file::{FOR_EXEC, OpenFile};
use crate::volume::Volume;
use crate::{Result, from_nix, lock, rights};

const SET_ID: u16 = 0o6000;
const OWNER_READS_AND_WRITES: u16 = 0o600;
/// A create tries this often while other clients keep making and removing its name.
const CREATE_ATTEMPTS: usize = 32;

pub(crate) struct Opened {
    pub(crate) handle: FileHandle,
    pub(crate) flags: FopenFlags,
    pub(crate) backing: Option<Arc<BackingId>>,
}

/// One request to open a file.
pub(crate) struct Opening<'a> {
    pub(crate) caller: &'a Caller,
    pub(crate) flags: OFlags,
    /// Hands the kernel a file for passthrough.
    pub(crate) register: &'a dyn Fn(&OwnedFd) -> io::Result<BackingId>,
}

impl Volume {
    pub(crate) fn open(&'static self, id: INodeNo, opening: &Opening<'_>) -> Result<Opened> {
        let Opening { caller, flags, .. } = *opening;
        let node = self.node(id)?;
        self.workers.closes.wait();
        // A new mapping may get the address of one that has gone, and would be taken for it.
        self.release_unmapped(caller, &node)?;
        let found = node.reach()?;
        // For an open that is not for writing, the kernel would see this only after the truncation.
        if flags & (OFlags::RWMODE | OFlags::TRUNC) == OFlags::TRUNC
            && lock(&node.opens).running > 0
        {
            return Err(Errno::TXTBSY);
        }
        let description = if flags.contains(FOR_EXEC) {
            self.open_program(caller, &found, flags)
        } else {
            Description::open(&found, flags)
        };
        let description = description.map_err(stale_if_gone)?;
        // NFS has now asked the server, which may know of more than the lookup did.
        let size = glance(&description.fd)?.stx_size;
        self.kernel.grow(&node, &description.fd, size);
        Ok(self.keep(node, description, opening, true))
    }

    fn open_program(
        &self,
        caller: &Caller,
        found: &OwnedFd,
        flags: OFlags,
    ) -> Result<Arc<Description>> {
        access(found, Access::EXEC_OK)?;
        // The kernel would let its user read a running program's memory, unless it is set-id.
        if self.is_nosuid || glance(found)?.stx_mode & SET_ID == 0 {
            return Description::open(found, flags);
        }
        // A filesystem that is mounted within the volume may be `nosuid` where the volume is not.
        let mount_flags = fs::fstatvfs(found)?.f_flag;
        if mount_flags.contains(StatVfsMountFlags::NOSUID) {
            return Err(Errno::ACCESS);
        }
        let reader = caller.with(CapabilitySet::DAC_READ_SEARCH);
        caller.switching_to(&reader, || Description::open(found, flags))?
    }

    /// Without a name, it is `O_TMPFILE`.
    pub(crate) fn create(
        &'static self,
        parent: INodeNo,
        name: Option<&OsStr>,
        mode: Mode,
        opening: &Opening<'_>,
    ) -> Result<(Entry, Opened)> {
        let parent = self.node(parent)?.directory()?;
        self.workers.closes.wait();
        for _ in 0..CREATE_ATTEMPTS {
            let (found, description, is_new) = match make(&parent, name, mode, opening.flags) {
                Ok(made) => (parent.find_made(&made.fd)?, made, true),
                Err(Errno::EXIST) if !opening.flags.contains(OFlags::EXCL) => {
                    match open_existing(&parent, name.unwrap_or_default(), opening)? {
                        Some((found, existing)) => (found, existing, false),
                        None => continue,
                    }
                }
                Err(error) => return Err(error),
            };
            // Its maker may write it whatever its mode, but NFS 4 goes by the mode at a second open.
            let opens_again = !is_new
                || found.filesystem != Filesystem::Nfs
                || found.attributes.stx_mode & OWNER_READS_AND_WRITES == OWNER_READS_AND_WRITES;
            let entry = self.enter(opening.caller, &parent, name, &found);
            let opened = self.keep(Arc::clone(&entry.node), description, opening, opens_again);
            return Ok((entry, opened));
        }
        Err(Errno::STALE)
    }

    fn keep(
        &'static self,
        node: Arc<Node>,
        description: Arc<Description>,
        opening: &Opening<'_>,
        opens_again: bool,
    ) -> Opened {
        let mut opens = lock(&node.opens);
        if opens.files.is_empty() && opens_again {
            opens.backing = self.backing(&node, &description, opening).map(Arc::new);
        }
        let backing = opens.backing.clone();
        let lease = match backing {
            Some(_) => None,
            None => self.lease(&node, &description, opening.flags),
        };
        opens.files.push(Arc::clone(&description.fd));
        let is_program = opening.flags.contains(FOR_EXEC);
        opens.running += usize::from(is_program);
        let can_be_mapped = backing.is_some() && description.is_readable();
        // Reading a process's mappings is slow, so a first open is spared it.
        let may_have_earlier = can_be_mapped && !is_program && opens.may_be_mapped;
        opens.may_be_mapped |= can_be_mapped;
        if writes_mappings(lease.as_ref()) {
            opens.mapping_writers += 1;
            lock(&self.mappable).insert(node.id, Arc::clone(&node));
        }
        drop(opens);

        let earlier = may_have_earlier.then(|| self.earlier_mappings(opening.caller, &node));
        let flags = if lease.is_some() {
            node.has_pages.store(true, Ordering::SeqCst);
            FopenFlags::empty()
        } else {
            FopenFlags::FOPEN_DIRECT_IO
        };
        let handle = self.files.add(|handle| OpenFile {
            handle,
            node,
            description,
            opener: opening.caller.clone(),
            flags: opening.flags,
            lease,
            passes_through: backing.is_some(),
            // Without them, a lock may only last longer.
            earlier_mappings: earlier.and_then(Result::ok).unwrap_or_default(),
            holders: Mutex::default(),
            locker: 0.into(),
            may_override_append: true.into(),
            spare: Mutex::default(),
        });
        Opened {
            handle,
            flags,
            backing,
        }
    }

    /// It fails on a filesystem that is stacked on another.
    fn backing(
        &self,
        node: &Node,
        description: &Description,
        opening: &Opening<'_>,
    ) -> Option<BackingId> {
        if !*self.kernel.has_passthrough.wait() || !node.filesystem.bears_passthrough() {
            return None;
        }
        let mut user = opening.caller.clone();
        // The kernel opens the file again for every later caller, all under one identity, and NFS 4
        // asks the server each time. That has to be somebody who may read and write it.
        let may_do_all = || access(&description.fd, Access::READ_OK | Access::WRITE_OK).is_ok();
        let does_all = description.is_readable() && description.is_writable();
        if node.filesystem == Filesystem::Nfs && !self.is_read_only && !does_all && !may_do_all() {
            let attributes = glance(&description.fd).ok()?;
            let owner = Caller::user(attributes.stx_uid, attributes.stx_gid);
            if opening.caller.switching_to(&owner, may_do_all).ok()? {
                user = owner;
            }
        }
        let registrar = user.with(CapabilitySet::SYS_ADMIN);
        let register = || (opening.register)(&description.fd).ok();
        opening.caller.switching_to(&registrar, register).ok()?
    }

    /// Only a file that is open for reading can be mapped. One that appends gets none either,
    /// since the page cache would split its writes, and other clients' could come between.
    fn lease(&'static self, node: &Node, open: &Description, flags: OFlags) -> Option<Lease> {
        if !open.is_readable() || flags.contains(OFlags::APPEND) {
            return None;
        }
        let kind = if open.is_writable() {
            Kind::Write
        } else {
            Kind::Read
        };
        self.leases.take(&node.key, kind)
    }

    /// The kernel sends this at each close(2), which is where NFS writes a file out and reports errors.
    pub(crate) fn flush(&self, handle: FileHandle, owner: LockOwner, thread: u32) -> Result<()> {
        let file = self.in_use(handle)?;
        let closed = rustix::io::fcntl_dupfd_cloexec(&file.description.fd, 0)
            .and_then(|copy| nix::unistd::close(copy).map_err(from_nix));
        // A process loses its locks on a file when it closes any descriptor of it.
        if !lock(&file.node.locks).is_empty() {
            let _ = self.write_out_all(&file.opener);
            let _ = lock(&file.node.locks).unlock(owner, Span::ALL);
            self.waiters.wake_one();
        }
        closed.and(self.note_holders(&file, thread))
    }

    pub(crate) fn release(&self, handle: FileHandle) -> Result<()> {
        let file = self.files.remove(handle)?;
        let assumed = file.opener.with(CapabilitySet::SYS_ADMIN).assume();
        self.release_locks(&file);

        let mut opens = lock(&file.node.opens);
        let own = &file.description.fd;
        opens.files.retain(|other| !Arc::ptr_eq(other, own));
        opens.running -= usize::from(file.flags.contains(FOR_EXEC));
        opens.mapping_writers -= usize::from(writes_mappings(file.lease.as_ref()));
        if opens.mapping_writers == 0 {
            lock(&self.mappable).remove(&file.node.id);
            lock(&file.node.originals).clear();
        }
        let is_last = opens.files.is_empty();
        let backing = opens.backing.take_if(|_| is_last);
        drop(opens);
        // Giving it back takes `SYS_ADMIN`.
        drop(backing);
        self.sweeps.count_uses(1);
        assumed
    }
}

fn writes_mappings(lease: Option<&Lease>) -> bool {
    lease.is_some_and(|lease| lease.kind == Kind::Write)
}

fn make(
    parent: &Directory,
    name: Option<&OsStr>,
    mode: Mode,
    flags: OFlags,
) -> Result<Arc<Description>> {
    let (name, how) = match name {
        // Always exclusive, since what has appeared there meanwhile may be a link or a device.
        Some(name) => (plain(name)?, OFlags::CREATE | OFlags::EXCL),
        None => (".".as_ref(), OFlags::TMPFILE | flags & OFlags::EXCL),
    };
    let how = how | flags & PASSED_ON | OFlags::CLOEXEC;
    let fd = fs::openat(&parent.fd, name, how, mode)?;
    Ok(Description::new(fd, flags))
}

/// The file that another client has made since the kernel looked. `None` if it has gone again.
fn open_existing(
    parent: &Directory,
    name: &OsStr,
    opening: &Opening<'_>,
) -> Result<Option<(Found, Arc<Description>)>> {
    let found = match parent.find(name) {
        Err(Errno::NOENT | Errno::STALE) => return Ok(None),
        found => found?,
    };
    // Anything else is the kernel's to follow, open or refuse, once it has looked again.
    if found.kind() != FileType::RegularFile {
        return Err(Errno::STALE);
    }
    if rights::is_protected_from_create(opening.caller, parent, &found)? {
        return Err(Errno::ACCESS);
    }
    match Description::open(&found.fd, opening.flags) {
        Err(Errno::NOENT | Errno::STALE) => Ok(None),
        description => Ok(Some((found, description?))),
    }
}

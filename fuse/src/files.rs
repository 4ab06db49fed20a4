//! Open files: opening, reading, writing and closing.
//!
//! With passthrough, the kernel reads, writes and maps the file below by itself. Without it, each
//! write goes below before it returns. Either way the layer holds no data that its death would lose.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use fuser::{BackingId, FileAttr, FileHandle, FopenFlags, INodeNo, LockOwner};
use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags, StatVfsMountFlags};
use rustix::io::{Errno, ReadWriteFlags};
use rustix::thread::CapabilitySet;

use crate::attributes::SET_ID;
use crate::caller::{Caller, Identity};
use crate::names::{Entry, plain};
use crate::node::{Fd, Key, Node, glance, path_of, stat};
use crate::volume::Volume;
use crate::{Result, from_nix, lock};

/// The kernel's own flag for an open by execve(2).
const FOR_EXEC: OFlags = OFlags::from_bits_retain(0x20);
const PASSED_ON: OFlags = OFlags::RWMODE
    .union(OFlags::APPEND)
    .union(OFlags::TRUNC)
    .union(OFlags::SYNC)
    .union(OFlags::DIRECT)
    .union(OFlags::NOATIME);
/// Of a buffer, for `O_DIRECT`.
const ALIGNMENT: usize = 4096;

pub(crate) struct OpenFile {
    pub(crate) node: Arc<Node>,
    pub(crate) fd: Fd,
    pub(crate) opener: Caller,
    pub(crate) flags: OFlags,
    /// Whether `fd` has `O_APPEND` now.
    appends: Mutex<bool>,
}

/// The open files of one node. The kernel wants all or none of them passed through, to one file.
#[derive(Default)]
pub(crate) struct Opens {
    files: Vec<Fd>,
    /// How many of them execve has opened.
    running: usize,
    /// With the identity under which the kernel uses it.
    backing: Option<(Arc<BackingId>, Identity)>,
    /// The kernel was told times that writes may since have changed.
    pub(crate) has_old_times: bool,
}

pub(crate) struct Opened {
    pub(crate) handle: FileHandle,
    pub(crate) flags: FopenFlags,
    pub(crate) backing: Option<Arc<BackingId>>,
}

/// Hands the kernel a file for passthrough.
pub(crate) type Register<'a> = &'a dyn Fn(&OwnedFd) -> io::Result<BackingId>;

impl Opens {
    pub(crate) fn any_file(&self) -> Option<Fd> {
        self.files.last().cloned()
    }

    pub(crate) fn are_cached(&self) -> bool {
        self.backing.is_none()
    }
}

pub(crate) fn reopen(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    fs::open(
        path_of(file),
        flags & PASSED_ON | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

fn aligned(room: &mut Vec<u8>, length: usize) -> &mut [u8] {
    room.resize(length + ALIGNMENT, 0);
    let start = room.as_ptr().align_offset(ALIGNMENT);
    &mut room[start..start + length]
}

impl Volume {
    pub(crate) fn open(
        &self,
        caller: &Caller,
        id: INodeNo,
        flags: OFlags,
        register: Register<'_>,
    ) -> Result<Opened> {
        let node = self.node(id)?;
        // By name first, so that a file which another pod has just replaced is not opened again.
        let found = node.by_name().or_else(|error| {
            let is_meant = error != Errno::STALE || self.retrying.take(caller.pid) || {
                let state = node.state();
                state.is_removed || state.pin.is_some()
            };
            node.at_hand().filter(|_| is_meant).ok_or(error)
        })?;
        let fd = self.open_found(caller, &node, &found, flags)?;
        // NFS has now asked the server, and the kernel must not go on with an older size.
        let now = self.shifted(id, &glance(&fd, "".as_ref())?);
        let reported = node.state().reported;
        // execve takes the set-id bits and the owner from what the kernel has cached.
        let grant =
            |attr: FileAttr| (attr.perm & SET_ID != 0).then_some((attr.perm, attr.uid, attr.gid));
        if flags.contains(FOR_EXEC) && reported.and_then(grant) != grant(now) {
            return Err(Errno::STALE);
        }
        if reported.is_none_or(|then| (then.size, then.ctime) != (now.size, now.ctime)) {
            self.invalidate(&node, false);
        }
        let may_do_all = flags.contains(OFlags::RDWR);
        self.keep(caller, node, fd, flags, may_do_all, register)
    }

    fn open_found(
        &self,
        caller: &Caller,
        node: &Node,
        found: &OwnedFd,
        flags: OFlags,
    ) -> Result<OwnedFd> {
        if node.kind != FileType::RegularFile {
            return Err(Errno::STALE);
        }
        // For an open that is not for writing, the kernel would see this only after the truncation.
        if flags & (OFlags::RWMODE | OFlags::TRUNC) == OFlags::TRUNC
            && node.state().opens.running > 0
        {
            return Err(Errno::TXTBSY);
        }
        if flags.contains(FOR_EXEC) {
            fs::accessat(CWD, path_of(found), Access::EXEC_OK, AtFlags::EACCESS)?;
            // A filesystem that is mounted within the volume may be `nosuid` where the volume is not.
            if !self.is_nosuid
                && glance(found, "".as_ref())?.stx_mode & SET_ID != 0
                && fs::fstatvfs(found)?
                    .f_flag
                    .contains(StatVfsMountFlags::NOSUID)
            {
                return Err(Errno::ACCESS);
            }
            // A program need not be readable.
            caller.with(CapabilitySet::DAC_READ_SEARCH).assume()?;
        }
        let opened = reopen(found, flags);
        caller.assume().and(opened)
    }

    pub(crate) fn create(
        &self,
        caller: &Caller,
        (parent, name): (INodeNo, Option<&OsStr>),
        flags: OFlags,
        mode: Mode,
        register: Register<'_>,
    ) -> Result<(Entry, Opened)> {
        let (parent, common) = (self.parent(parent)?, flags & PASSED_ON | OFlags::CLOEXEC);
        let made = match name {
            // Always exclusive, since what has appeared there meanwhile may be a link or a device.
            Some(name) => fs::openat(
                &parent.fd,
                plain(name)?,
                common | OFlags::CREATE | OFlags::EXCL,
                mode,
            ),
            None => fs::openat(
                &parent.fd,
                ".",
                common | OFlags::TMPFILE | flags & OFlags::EXCL,
                mode,
            ),
        };
        let fd = match made {
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::STALE),
            made => made?,
        };
        let found = stat(&fd, "".as_ref())?;
        let entry = self.enter(&parent, name, &found, Key::of(&found), None);
        // Its maker may write it whatever its mode, but NFS 4 goes by the mode at the next open.
        let may_do_all = found.stx_uid == caller.identity.uid && found.stx_mode & 0o600 == 0o600;
        let node = Arc::clone(&entry.node);
        let opened = self.keep(caller, node, fd, flags, may_do_all, register)?;
        Ok((entry, opened))
    }

    /// `may_do_all` says that the caller is known to have the rights to read and to write it.
    fn keep(
        &self,
        caller: &Caller,
        node: Arc<Node>,
        fd: OwnedFd,
        flags: OFlags,
        may_do_all: bool,
        register: Register<'_>,
    ) -> Result<Opened> {
        // The kernel opens the file for every later caller under this one's identity.
        let both = Access::READ_OK | Access::WRITE_OK;
        let can_pass = self.has_passthrough.get() == Some(&true)
            && (self.is_read_only
                || may_do_all
                || fs::accessat(CWD, path_of(&fd), both, AtFlags::EACCESS).is_ok());
        let (fd, mut state) = (Arc::new(fd), node.state());
        state.pin = None;
        let opens = &mut state.opens;
        if can_pass && opens.files.is_empty() {
            caller.with(CapabilitySet::SYS_ADMIN).assume()?;
            // It fails on a filesystem that is itself stacked on another.
            let backing = register(&fd).ok();
            caller.assume()?;
            opens.backing = backing.map(|backing| (Arc::new(backing), caller.identity.clone()));
        }
        opens.files.push(Arc::clone(&fd));
        opens.running += usize::from(flags.contains(FOR_EXEC));
        let is_direct = match &opens.backing {
            Some((_, identity)) => *identity != caller.identity,
            // Only the filesystem below knows where the end is.
            None => flags.contains(OFlags::APPEND),
        };
        let backing = opens
            .backing
            .as_ref()
            .map(|(backing, _)| Arc::clone(backing));
        drop(state);

        let appends = Mutex::new(flags.contains(OFlags::APPEND));
        Ok(Opened {
            handle: self.files.add(Arc::new(OpenFile {
                node,
                fd,
                opener: caller.clone(),
                flags,
                appends,
            })),
            flags: if is_direct {
                FopenFlags::FOPEN_DIRECT_IO
            } else {
                FopenFlags::empty()
            },
            backing,
        })
    }

    /// With the thread acting as its opener, since the kernel may be writing back on its own.
    pub(crate) fn in_use(&self, handle: FileHandle) -> Result<Arc<OpenFile>> {
        let file = self.files.get(handle)?;
        file.opener.assume().map(|()| file)
    }

    /// At each close(2) of a descriptor, which is where NFS writes a file out and reports errors.
    pub(crate) fn flush(&self, handle: FileHandle, owner: LockOwner) -> Result<()> {
        let file = self.in_use(handle)?;
        let closed = rustix::io::fcntl_dupfd_cloexec(&file.fd, 0)
            .and_then(|copy| nix::unistd::close(copy).map_err(from_nix));
        self.locks.release_owner(&file.node, owner);
        self.wrote_out(&file);
        self.closing.flushed(handle, file.node.id);
        closed
    }

    pub(crate) fn sync(&self, handle: FileHandle, only_data: bool) -> Result<()> {
        let file = self.in_use(handle)?;
        let synced = if only_data {
            fs::fdatasync(&file.fd)
        } else {
            fs::fsync(&file.fd)
        };
        self.wrote_out(&file);
        synced
    }

    fn wrote_out(&self, file: &OpenFile) {
        if std::mem::take(&mut file.node.state().opens.has_old_times) {
            self.invalidate(&file.node, false);
        }
    }

    pub(crate) fn release(&self, handle: FileHandle) -> Result<()> {
        let file = self.files.remove(handle)?;
        self.locks.release_file(&file);
        let backing = {
            let opens = &mut file.node.state().opens;
            opens.files.retain(|other| !Arc::ptr_eq(other, &file.fd));
            opens.running -= usize::from(file.flags.contains(FOR_EXEC));
            opens.backing.take_if(|_| opens.files.is_empty())
        };
        let assumed = file.opener.with(CapabilitySet::SYS_ADMIN).assume();
        drop((backing, file));
        self.closing.released(handle);
        assumed
    }
}

impl OpenFile {
    /// To the kernel a short read means the end of the file.
    pub(crate) fn read<'a>(
        &self,
        offset: u64,
        length: usize,
        room: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let (buffer, mut filled) = (aligned(room, length), 0);
        while filled < length {
            let count = rustix::io::pread(&self.fd, &mut buffer[filled..], offset + filled as u64)?;
            filled += count;
            if count == 0 || self.flags.contains(OFlags::DIRECT) {
                break;
            }
        }
        Ok(&buffer[..filled])
    }

    /// `appends` can differ from the flag at the open, after fcntl(2) and for a mapped page.
    pub(crate) fn write(&self, offset: u64, data: &[u8], appends: bool) -> Result<usize> {
        let mut room = Vec::new();
        let data = if self.flags.contains(OFlags::DIRECT) {
            let copy = aligned(&mut room, data.len());
            copy.copy_from_slice(data);
            copy
        } else {
            data
        };
        if appends {
            return rustix::io::pwritev2(
                &self.fd,
                &[IoSlice::new(data)],
                offset,
                ReadWriteFlags::APPEND,
            );
        }
        let mut has_flag = lock(&self.appends);
        if *has_flag {
            fs::fcntl_setfl(&self.fd, fs::fcntl_getfl(&self.fd)? - OFlags::APPEND)?;
            *has_flag = false;
        }
        drop(has_flag);
        rustix::io::pwrite(&self.fd, data, offset)
    }
}

//! Locks, which are all taken below, so that they reach the server.
//!
//! A POSIX lock belongs to a process, and the layer is one process for the whole pod. So each owner
//! gets an open file description of its own below, and its locks are that description's.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use fuser::{INodeNo, LockOwner, RequestId};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;

use crate::files::{OpenFile, reopen};
use crate::node::{Fd, Node};
use crate::volume::Volume;
use crate::{Result, from_nix, lock};

/// Each has a thread. More get ENOLCK.
const MOST_WAITERS: usize = 1024;
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
const TO_THE_END: u64 = i64::MAX.unsigned_abs();

/// The bytes from `start` to `end`, both included.
#[derive(Clone, Copy)]
pub(crate) struct Lock {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) kind: i32,
    pub(crate) pid: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    Posix(LockOwner, Lock),
    /// With the kind of lock.
    Flock(i32),
}

#[derive(Clone)]
struct Owner {
    id: LockOwner,
    pid: u32,
    description: Fd,
    /// The file through which it first locked.
    through: Weak<OpenFile>,
}

#[derive(Default)]
pub(crate) struct Locks {
    /// By the node's id and generation.
    owners: Mutex<HashMap<(INodeNo, u64), Vec<Owner>>>,
    /// Each with whether it has been interrupted.
    waiters: Mutex<HashMap<RequestId, bool>>,
}

impl Lock {
    const NONE: Self = Self {
        start: 0,
        end: TO_THE_END,
        kind: F_UNLCK,
        pid: 0,
    };

    fn raw(self) -> Result<libc::flock> {
        Ok(libc::flock {
            l_type: self.kind.try_into().map_err(|_| Errno::INVAL)?,
            l_whence: 0,
            l_start: self.start.cast_signed(),
            l_len: if self.end >= TO_THE_END {
                0
            } else {
                (self.end + 1).saturating_sub(self.start).cast_signed()
            },
            l_pid: 0,
        })
    }

    fn set(self, description: &OwnedFd) -> Result<()> {
        fcntl(description, FcntlArg::F_OFD_SETLK(&self.raw()?))
            .map(drop)
            .map_err(from_nix)
    }

    /// One of another description's that is in this one's way.
    fn conflict(self, description: &OwnedFd) -> Result<Self> {
        let mut found = self.raw()?;
        fcntl(description, FcntlArg::F_OFD_GETLK(&mut found)).map_err(from_nix)?;
        let (start, length) = (found.l_start.unsigned_abs(), found.l_len.unsigned_abs());
        let end = if length == 0 {
            TO_THE_END
        } else {
            start + length - 1
        };
        Ok(Self {
            start,
            end,
            kind: found.l_type.into(),
            pid: 0,
        })
    }
}

impl Locks {
    fn of(&self, node: &Node) -> Vec<Owner> {
        lock(&self.owners)
            .get(&(node.id, node.generation))
            .cloned()
            .unwrap_or_default()
    }

    fn description(&self, file: &Arc<OpenFile>, id: LockOwner, pid: u32) -> Result<Fd> {
        if let Some(owner) = self.of(&file.node).into_iter().find(|owner| owner.id == id) {
            return Ok(owner.description);
        }
        // The owner may go on to lock through a descriptor of the other mode.
        let own = reopen(&file.fd, OFlags::RDWR)
            .or_else(|_| reopen(&file.fd, file.flags & OFlags::RWMODE));
        // A file may be open though its mode forbids opening it again.
        let description = own.map_or_else(|_| Arc::clone(&file.fd), Arc::new);
        let mut all = lock(&self.owners);
        let owners = all.entry((file.node.id, file.node.generation)).or_default();
        if let Some(owner) = owners.iter().find(|owner| owner.id == id) {
            return Ok(Arc::clone(&owner.description));
        }
        if owners
            .iter()
            .any(|owner| Arc::ptr_eq(&owner.description, &description))
        {
            return Err(Errno::NOLCK);
        }
        owners.push(Owner {
            id,
            pid,
            description: Arc::clone(&description),
            through: Arc::downgrade(file),
        });
        Ok(description)
    }

    fn release(&self, node: &Node, is_over: impl Fn(&Owner) -> bool) {
        let (key, mut all) = ((node.id, node.generation), lock(&self.owners));
        let Some(owners) = all.get_mut(&key) else {
            return;
        };
        let over = Vec::from_iter(owners.extract_if(.., |owner| is_over(owner)));
        if owners.is_empty() {
            all.remove(&key);
        }
        drop(all);
        for owner in over {
            // If this fails, closing the description still does it.
            let _ = Lock::NONE.set(&owner.description);
        }
    }

    /// A process loses its locks on a file when it closes any descriptor of it.
    pub(crate) fn release_owner(&self, node: &Node, id: LockOwner) {
        self.release(node, |owner| owner.id == id);
    }

    /// The pod's own OFD locks end with their description.
    pub(crate) fn release_file(&self, file: &Arc<OpenFile>) {
        self.release(&file.node, |owner| {
            owner.through.as_ptr() == Arc::as_ptr(file)
        });
    }

    /// `F_GETLK`. A holder outside the pod has the pid 0.
    pub(crate) fn test(&self, file: &Arc<OpenFile>, id: LockOwner, wanted: Lock) -> Result<Lock> {
        let found = wanted.conflict(&*self.description(file, id, wanted.pid)?)?;
        let is_holder = |owner: &Owner| {
            let seen = wanted.conflict(&owner.description);
            seen.is_ok_and(|seen| {
                (seen.kind, seen.start, seen.end) != (found.kind, found.start, found.end)
            })
        };
        let holder = self
            .of(&file.node)
            .into_iter()
            .find(|owner| found.kind != F_UNLCK && owner.id != id && is_holder(owner));
        Ok(Lock {
            pid: holder.map_or(0, |holder| holder.pid),
            ..found
        })
    }

    pub(crate) fn interrupt(&self, request: RequestId) {
        lock(&self.waiters)
            .entry(request)
            .and_modify(|is_interrupted| *is_interrupted = true);
    }
}

impl Volume {
    fn try_lock(&self, file: &Arc<OpenFile>, wanted: Wanted) -> Result<()> {
        file.opener.assume()?;
        let kind = match wanted {
            Wanted::Posix(id, lock) => lock
                .set(&*self.locks.description(file, id, lock.pid)?)
                .map(|()| lock.kind),
            Wanted::Flock(kind) => {
                let operation = match kind {
                    F_RDLCK => FlockOperation::NonBlockingLockShared,
                    F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                    _ => FlockOperation::NonBlockingUnlock,
                };
                fs::flock(&file.fd, operation).map(|()| kind)
            }
        }?;
        // On NFS, whoever takes a lock sees what its last holder wrote.
        if kind != F_UNLCK {
            let are_cached = file.node.state().opens.are_cached();
            self.invalidate(&file.node, are_cached);
        }
        Ok(())
    }

    /// A wait has a thread of its own, or waiters would take every thread from the lock's holder.
    pub(crate) fn lock(
        self: &Arc<Self>,
        file: Arc<OpenFile>,
        wanted: Wanted,
        waits_as: Option<RequestId>,
        answer: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let tried = self.try_lock(&file, wanted);
        if !matches!(tried, Err(Errno::AGAIN | Errno::ACCESS)) {
            return answer(tried);
        }
        let Some(request) = waits_as else {
            self.closing.wait(Some(file.node.id));
            return answer(self.try_lock(&file, wanted));
        };
        let mut waiters = lock(&self.locks.waiters);
        if waiters.len() >= MOST_WAITERS {
            return answer(Err(Errno::NOLCK));
        }
        waiters.insert(request, false);
        drop(waiters);
        let volume = Arc::clone(self);
        let wait = move || {
            let taken = volume.wait_for_lock(&file, wanted, request);
            lock(&volume.locks.waiters).remove(&request);
            drop(file);
            answer(taken);
        };
        // Without a thread the reply is dropped, which answers EIO.
        if thread::Builder::new().spawn(wait).is_err() {
            lock(&self.locks.waiters).remove(&request);
        }
    }

    /// It polls, since only a signal could interrupt a thread that waits in the kernel.
    fn wait_for_lock(
        &self,
        file: &Arc<OpenFile>,
        wanted: Wanted,
        request: RequestId,
    ) -> Result<()> {
        let mut pause = Duration::from_millis(1);
        while lock(&self.locks.waiters).get(&request) == Some(&false) {
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
            match self.try_lock(file, wanted) {
                Err(Errno::AGAIN | Errno::ACCESS) => {}
                settled => return settled,
            }
        }
        Err(Errno::INTR)
    }
}

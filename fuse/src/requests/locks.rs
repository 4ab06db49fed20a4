//! The requests that take and end locks. As on NFS, whoever takes a lock sees what its last holder
//! wrote.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::{FileHandle, LockOwner};
use rustix::fs::{OFlags, StatxFlags};

use crate::below::stat;
use crate::lock_table::{Kind, RangeLock, Span};
use crate::open_file::OpenFile;
use crate::volume::Volume;
use crate::waiters::Waiter;
use crate::{Result, lock};

#[derive(Clone, Copy)]
pub(crate) enum Change {
    Lock(RangeLock),
    Unlock(LockOwner, Span),
    /// `None` ends it. The number is the calling process.
    Flock(Option<Kind>, u32),
}

impl Change {
    /// What the caller holds afterwards.
    pub(crate) fn kind(self) -> Option<Kind> {
        match self {
            Self::Lock(wanted) => Some(wanted.kind),
            Self::Unlock(..) => None,
            Self::Flock(kind, _) => kind,
        }
    }

    fn locker(self) -> Option<u32> {
        match self {
            Self::Lock(RangeLock { pid, .. }) | Self::Flock(Some(_), pid) => Some(pid),
            _ => None,
        }
    }

    fn attempt(self, file: &OpenFile) -> Result<()> {
        let mut locks = lock(&file.node.locks);
        let flocked = locks.flock_of(file.handle);
        match self {
            Self::Lock(wanted) => {
                let has_flock = |other: &_| flocked.iter().any(|own| Arc::ptr_eq(own, other));
                locks.lock(wanted, &file.for_lock(has_flock)?)
            }
            Self::Unlock(owner, span) => locks.unlock(owner, span),
            Self::Flock(kind, _) => {
                let description = match flocked {
                    Some(description) => description,
                    None if kind.is_none() => return Ok(()),
                    None => file.for_lock(|description| locks.has_ranges_on(description))?,
                };
                locks.flock(file.handle, &description, kind)
            }
        }
    }
}

impl Volume {
    pub(crate) fn test_lock(&self, wanted: &RangeLock) -> Result<Option<RangeLock>> {
        let file = self.in_use(wanted.through)?;
        self.workers.closes.wait();
        self.release_unmapped(&file.opener, &file.node)?;
        lock(&file.node.locks).test(wanted, &file.description)
    }

    /// With a `waiter`, it waits until the lock is free or the request is interrupted.
    pub(crate) fn change_lock(
        &self,
        handle: FileHandle,
        change: Change,
        waiter: Option<Waiter<'_>>,
    ) -> Result<()> {
        let file = self.in_use(handle)?;
        self.workers.closes.wait();
        // A `flock` that fails to become exclusive is lost, so any change may let another in.
        if !lock(&file.node.locks).is_empty() {
            self.write_out_all(&file.opener)?;
        }
        let attempt = || {
            self.release_unmapped(&file.opener, &file.node)?;
            change.attempt(&file)
        };
        match waiter {
            Some(waiter) => waiter.until_free(attempt)?,
            None => attempt()?,
        }
        if change.kind() != Some(Kind::Write) {
            self.waiters.wake_one();
        }
        if let Some(pid) = change.locker() {
            file.locker.store(pid, Ordering::Relaxed);
            self.sweeps.count_uses(1);
            self.refresh(&file);
        }
        Ok(())
    }

    fn refresh(&self, file: &OpenFile) {
        self.drop_mappable_pages();
        if !file.node.is_mappable() {
            self.kernel.drop_pages(&file.node, 0, 0);
        }
        if file.flags.contains(OFlags::APPEND)
            && let Ok(attributes) = stat(&file.description.fd, StatxFlags::SIZE)
        {
            let size = attributes.stx_size;
            self.kernel.grow(&file.node, &file.description.fd, size);
        }
    }
}

//! One open above, which is one open below.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use fuser::{FileHandle, LockOwner};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::caller::Caller;
use crate::description::Description;
use crate::leases::Lease;
use crate::lock_table::{Kind, Span};
use crate::maps::Mapping;
use crate::node::Node;
use crate::{Result, lock};

/// The kernel's own flag for an open by execve(2).
pub(crate) const FOR_EXEC: OFlags = OFlags::from_bits_retain(0x20);

pub(crate) struct OpenFile {
    pub(crate) handle: FileHandle,
    pub(crate) node: Arc<Node>,
    pub(crate) description: Arc<Description>,
    pub(crate) opener: Caller,
    pub(crate) flags: OFlags,
    /// With one, its reads and mappings use this layer's own page cache.
    pub(crate) lease: Option<Lease>,
    pub(crate) passes_through: bool,
    /// Those that its opener had of the same file before, which cannot be of this open.
    pub(crate) earlier_mappings: Vec<Mapping>,
    /// The mappings that keep its locks after it is closed.
    pub(crate) holders: Mutex<BTreeSet<Holder>>,
    /// The process that has last taken a lock through it, or 0.
    pub(crate) locker: AtomicU32,
    /// Its next write is to be checked for `RWF_APPEND` and `RWF_NOAPPEND`.
    pub(crate) may_override_append: AtomicBool,
    /// See [`OpenFile::for_lock`].
    pub(crate) spare: Mutex<Option<Arc<Description>>>,
}

/// A process, and the [`Mapping::base`] of its mapping.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Holder {
    pub(crate) pid: u32,
    pub(crate) base: u64,
}

impl OpenFile {
    pub(crate) fn can_be_mapped_unseen(&self) -> bool {
        self.passes_through && self.description.is_readable()
    }

    /// Whether its opener already had a mapping with this [`Mapping::base`].
    pub(crate) fn was_opened_after(&self, base: u64) -> bool {
        self.earlier_mappings.iter().any(|one| one.base == base)
    }

    /// The description for a read or a write, by the process `owner` if the kernel names it.
    pub(crate) fn for_io(
        &self,
        owner: Option<LockOwner>,
        span: Span,
        kind: Kind,
    ) -> Arc<Description> {
        if self.node.filesystem.ties_io_to_locks()
            && let Some(guarding) = lock(&self.node.locks).guarding(owner, self.handle, span, kind)
        {
            return guarding;
        }
        Arc::clone(&self.description)
    }

    /// The description for a new lock. Where the server cannot tell a `flock` from a byte-range
    /// lock, ending one would end the other. So whichever comes second gets a second description.
    pub(crate) fn for_lock(
        &self,
        has_other_sort: impl Fn(&Arc<Description>) -> bool,
    ) -> Result<Arc<Description>> {
        if !self.node.filesystem.ties_io_to_locks() || !has_other_sort(&self.description) {
            return Ok(Arc::clone(&self.description));
        }
        let mut spare = lock(&self.spare);
        if spare.is_none() {
            *spare = self.description.duplicate_open().ok();
        }
        let free = spare.clone().filter(|spare| !has_other_sort(spare));
        free.ok_or(Errno::NOLCK)
    }
}

//! The locks on files that are mapped by passthrough.
//!
//! On the mount below a mapping keeps its open file, and so that file's `flock` and OFD locks. Here
//! it keeps only the kernel's backing file, and the close ends the open above. So the layer keeps
//! such locks until it sees that the mapping has gone.
//!
//! The backing file also has no lock, so NFS 4 does not fence its pages once the lease has expired.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::below::Filesystem;
use crate::caller::Caller;
use crate::maps::{FileAbove, Mapping, is_between_programs, process_of, processes_of_pod};
use crate::node::Node;
use crate::nodes::inode_number;
use crate::open_file::{Holder, OpenFile};
use crate::volume::Volume;
use crate::workers::Lane;
use crate::{Result, lock};

impl Volume {
    /// Looks into processes. This thread goes on as `caller`.
    fn inspect<T>(
        &self,
        caller: &Caller,
        node: &Node,
        look: impl FnOnce(FileAbove) -> T,
    ) -> Result<T> {
        caller.switching_to(&Caller::inspector(), || {
            Ok(look(FileAbove {
                device: self.kernel.device()?,
                inodes: [node.id.0, inode_number(&node.key, self.root_device)],
            }))
        })?
    }

    /// The mappings that a caller has of a file before it opens it again.
    pub(super) fn earlier_mappings(&self, caller: &Caller, node: &Node) -> Result<Vec<Mapping>> {
        self.inspect(caller, node, |above| above.mappings_in(caller.pid))
    }

    /// Notes which mappings keep the file's locks, now that `thread` closes a descriptor of it.
    ///
    /// Nothing shows which open a mapping was made from. Any that can be from this one counts.
    pub(super) fn note_holders(&self, file: &OpenFile, thread: u32) -> Result<()> {
        if !file.can_be_mapped_unseen() || !lock(&file.node.locks).has_any_through(file.handle) {
            return Ok(());
        }
        self.inspect(&file.opener, &file.node, |above| {
            // It maps nothing. Whoever has the holders may be waiting for it to get on.
            if is_between_programs(thread) {
                return;
            }
            self.update_holders(file, above);
            let mut own = above.mappings_in(thread);
            own.retain(|mapping| {
                !file.was_opened_after(mapping.base)
                    && (file.description.is_writable() || !mapping.changes_file)
            });
            if let Some(pid) = own.first().and_then(|_| process_of(thread)) {
                let mut holders = lock(&file.holders);
                holders.extend(own.iter().map(|&Mapping { base, .. }| Holder { pid, base }));
            }
        })
    }

    /// Drops those that have gone. The last one may have left its mapping to a child.
    fn update_holders(&self, file: &OpenFile, above: FileAbove) {
        let mut holders = lock(&file.holders);
        let before = std::mem::take(&mut *holders);
        let pids = BTreeSet::from_iter(before.iter().map(|old| old.pid));
        let old_bases = BTreeSet::from_iter(before.iter().map(|old| old.base));
        let of_process = |pid| {
            let bases = above.mappings_in(pid).into_iter().map(|one| one.base);
            let known = bases.filter(|base| old_bases.contains(base));
            known.map(move |base| Holder { pid, base })
        };
        holders.extend(pids.into_iter().flat_map(of_process));
        if before.is_empty() || !holders.is_empty() {
            return;
        }
        // Forked workers that map a file by themselves get the same address, and may now be waiting
        // for this very lock. A mapping that is older than its process's open is not from that.
        let others = (self.files)
            .filter(|other| Arc::ptr_eq(&other.node, &file.node) && other.handle != file.handle);
        let is_from_own_open = |heir: &Holder| {
            others.iter().any(|other| {
                !other.was_opened_after(heir.base) && process_of(other.opener.pid) == Some(heir.pid)
            })
        };
        let heirs = processes_of_pod(&self.mapping).flat_map(of_process);
        holders.extend(heirs.filter(|heir| !is_from_own_open(heir)));
    }

    /// Ends the locks of a file that has been closed, unless a mapping keeps them.
    pub(super) fn release_locks(&self, file: &Arc<OpenFile>) {
        let is_mapped = !lock(&file.holders).is_empty();
        let mut locks = lock(&file.node.locks);
        if is_mapped && locks.has_any_through(file.handle) {
            locks.disown(file.handle);
            lock(&self.closed_but_mapped).push(Arc::clone(file));
        } else if !locks.is_empty() {
            locks.release(file.handle);
            self.waiters.wake_one();
        }
    }

    /// Ends the locks of the node's closed files whose mappings have gone.
    pub(super) fn release_unmapped(&self, caller: &Caller, node: &Node) -> Result<()> {
        let of_node = |file: &&Arc<OpenFile>| std::ptr::eq(&*file.node, node);
        let closed = Vec::from_iter(
            lock(&self.closed_but_mapped)
                .iter()
                .filter(of_node)
                .cloned(),
        );
        for file in closed {
            self.inspect(caller, node, |above| self.update_holders(&file, above))?;
            if lock(&file.holders).is_empty() {
                caller.switching_to(&file.opener, || self.release_locks(&file))?;
                lock(&self.closed_but_mapped).retain(|other| !Arc::ptr_eq(other, &file));
            }
        }
        Ok(())
    }

    /// Each sweep calls this, and another sweep comes soon for as long as there is such a lock.
    pub(crate) fn check_mapped_locks(&'static self) {
        let mut files = self.files.filter(|file| {
            file.node.filesystem == Filesystem::Nfs
                && file.passes_through
                && file.locker.load(Ordering::Relaxed) != 0
        });
        files.extend(lock(&self.closed_but_mapped).iter().cloned());
        if files.is_empty() {
            return;
        }
        self.sweeps.count_uses(1);
        // A server that hangs must stall neither the sweeps nor more than one thread.
        if self.is_checking_locks.swap(true, Ordering::SeqCst) {
            return;
        }
        // The files are not kept meanwhile, since that would keep them open below after a close.
        let files = Vec::from_iter(files.iter().map(Arc::downgrade));
        self.workers.run(Lane::Locks, move || {
            for file in files.iter().filter_map(std::sync::Weak::upgrade) {
                // What fails is tried again at the next sweep.
                let _ = self.release_unmapped(&file.opener, &file.node);
                if self.maps_under_lost_lock(&file) == Ok(true) {
                    eprintln!(
                        "cri-shim: the NFS server has taken away a lock on the inode {}, which the \
                         pod maps for writing; ending the layer, so that its containers restart",
                        file.node.key.inode
                    );
                    std::process::exit(1);
                }
            }
            self.is_checking_locks.store(false, Ordering::SeqCst);
        });
    }

    fn maps_under_lost_lock(&self, file: &OpenFile) -> Result<bool> {
        if file.node.filesystem != Filesystem::Nfs {
            return Ok(false);
        }
        let Some(locked) = lock(&file.node.locks).readable_through(file.handle) else {
            return Ok(false);
        };
        let mut pids = BTreeSet::from_iter(lock(&file.holders).iter().map(|holder| holder.pid));
        pids.insert(file.locker.load(Ordering::Relaxed));
        let is_changed = self.inspect(&file.opener, &file.node, |above| {
            let mut mappings = pids.iter().flat_map(|&pid| above.mappings_in(pid));
            mappings.any(|mapping| mapping.changes_file)
        })?;
        Ok(is_changed && locked.has_lost_a_lock())
    }
}

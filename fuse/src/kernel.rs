//! What the layer tells the kernel unasked.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use fuser::Notifier;
use rustix::fs::{self, AtFlags, CWD, StatxFlags};
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fspick};
use rustix::thread::CapabilitySet;

use crate::below::Fd;
use crate::caller::Caller;
use crate::node::Node;
use crate::{Result, lock};

pub(crate) struct Kernel {
    pub(crate) mount_point: PathBuf,
    pub(crate) notifier: OnceLock<Notifier>,
    pub(crate) has_passthrough: OnceLock<bool>,
    device: OnceLock<(u32, u32)>,
}

impl Kernel {
    pub(crate) fn new(mount_point: PathBuf) -> Self {
        Self {
            mount_point,
            notifier: OnceLock::new(),
            has_passthrough: OnceLock::new(),
            device: OnceLock::new(),
        }
    }

    /// The major and minor number of the layer's own mount. Asking for them makes no request.
    pub(crate) fn device(&self) -> Result<(u32, u32)> {
        if let Some(&device) = self.device.get() {
            return Ok(device);
        }
        let cached = AtFlags::STATX_DONT_SYNC;
        let top = fs::statx(CWD, &self.mount_point, cached, StatxFlags::empty())?;
        Ok(*(self.device).get_or_init(|| (top.stx_dev_major, top.stx_dev_minor)))
    }

    /// Writes out and drops what the kernel has cached of the file, from `offset` on, and with a
    /// `length` of 0 to its end. It waits for other requests: see [`Lane`].
    ///
    /// [`Lane`]: crate::workers::Lane
    pub(crate) fn drop_pages(&self, node: &Node, offset: u64, length: usize) {
        if node.has_pages.load(Ordering::SeqCst) {
            let length = i64::try_from(length).unwrap_or(0);
            // It fails only for an inode of which the kernel has nothing.
            let _ = (self.notifier.wait()).inval_inode(node.id, offset.cast_signed(), length);
        }
    }

    /// Tells the kernel that another client has made the file this long. It reckons the offset
    /// after an append from the size that it last heard of, and ends a `copy_file_range` there.
    pub(crate) fn grow(&self, node: &Node, open: &Fd, size: u64) {
        // A changed page would be written out with zeros up to the new end.
        if size <= node.told_size.load(Ordering::SeqCst) || node.is_mappable() {
            return;
        }
        // The kernel takes a new size only together with the last byte, for its page cache.
        let offset = size - 1;
        // If no open file can read it, nobody can see that it is wrong before it is dropped again.
        let mut last = [0];
        let others = lock(&node.opens).files.clone();
        let reads = |file: &Fd| rustix::io::pread(file, &mut last, offset).is_ok();
        [open].into_iter().chain(&others).any(reads);
        self.drop_pages(node, 0, 0);
        let notifier = self.notifier.wait();
        if notifier.store(node.id, offset, &last).is_ok() {
            let _ = notifier.inval_inode(node.id, offset.cast_signed(), 0);
            node.told_size.fetch_max(size, Ordering::SeqCst);
        }
    }

    /// Returns once the layer has taken up every request that the kernel has queued so far.
    pub(crate) fn catch_up(&self, caller: &Caller) -> Result<()> {
        caller.switching_to(&Caller::root(CapabilitySet::empty()), || {
            // With no attribute cached, this is one more request, at the end of the queue.
            let _ = fs::statx(CWD, &self.mount_point, AtFlags::empty(), StatxFlags::MODE);
        })
    }

    /// Makes the kernel forget every file that is not in use. A remount that changes nothing is
    /// the one way to do so that leaves working directories and mounts alone.
    pub(crate) fn forget_unused(&self) -> Result<()> {
        Caller::root(CapabilitySet::SYS_ADMIN).assume()?;
        fsconfig_reconfigure(fspick(CWD, &self.mount_point, FsPickFlags::FSPICK_CLOEXEC)?)
    }
}

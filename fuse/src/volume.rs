//! What all of the layer's threads share.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cri_shim_agent::userns::IdMapping;
use fuser::{FileHandle, INodeNo, Notifier};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::caller::Caller;
use crate::closing::Closing;
use crate::files::OpenFile;
use crate::listing::Listing;
use crate::locks::Locks;
use crate::node::Node;
use crate::nodes::Nodes;
use crate::{Result, lock, mount};

/// For how long the kernel may trust a name or an attribute. NFS itself trusts them for 3 to 60.
pub(crate) const TTL: Duration = Duration::from_secs(1);
const MOST_RETRYING: usize = 64;

pub(crate) struct Volume {
    pub(crate) mapping: IdMapping,
    pub(crate) mount_point: PathBuf,
    /// Holds, between NUL bytes, the names on the way to the pod's mounts within this volume.
    pub(crate) nested_names: PathBuf,
    pub(crate) root_device: u64,
    pub(crate) is_nosuid: bool,
    pub(crate) is_read_only: bool,
    pub(crate) nodes: Mutex<Nodes>,
    pub(crate) files: Handles<OpenFile>,
    pub(crate) listings: Handles<Mutex<Listing>>,
    pub(crate) locks: Locks,
    pub(crate) closing: Closing,
    pub(crate) retrying: Retrying,
    pub(crate) has_passthrough: OnceLock<bool>,
    pub(crate) kernel: OnceLock<Notifier>,
}

pub(crate) struct Handles<T> {
    open: Mutex<HashMap<FileHandle, Arc<T>>>,
    last: AtomicU64,
}

/// The threads that were last answered ESTALE, for which the kernel tries once more.
#[derive(Default)]
pub(crate) struct Retrying(Mutex<VecDeque<u32>>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            last: AtomicU64::new(1),
        }
    }
}

impl<T> Handles<T> {
    pub(crate) fn add(&self, item: Arc<T>) -> FileHandle {
        let handle = FileHandle(self.last.fetch_add(1, Ordering::Relaxed));
        lock(&self.open).insert(handle, item);
        handle
    }

    pub(crate) fn get(&self, handle: FileHandle) -> Result<Arc<T>> {
        lock(&self.open).get(&handle).cloned().ok_or(Errno::BADF)
    }

    pub(crate) fn remove(&self, handle: FileHandle) -> Result<Arc<T>> {
        lock(&self.open).remove(&handle).ok_or(Errno::BADF)
    }
}

impl Retrying {
    pub(crate) fn add(&self, pid: u32) {
        let mut pids = lock(&self.0);
        pids.truncate(MOST_RETRYING);
        pids.push_front(pid);
    }

    pub(crate) fn take(&self, pid: u32) -> bool {
        let mut pids = lock(&self.0);
        let count = pids.len();
        pids.retain(|&other| other != pid);
        pids.len() < count
    }
}

impl Volume {
    pub(crate) fn node(&self, id: INodeNo) -> Result<Arc<Node>> {
        lock(&self.nodes).get(id).ok_or(Errno::STALE)
    }

    /// Makes the kernel forget every name that is not in use. The thread is root afterwards.
    pub(crate) fn prune(&self) -> Result<()> {
        Caller::root(CapabilitySet::SYS_ADMIN).assume()?;
        mount::reconfigure(&self.mount_point)
    }

    /// Makes the kernel check every cached name at its next use. That takes Linux 6.16.
    pub(crate) fn expire_all_names(&self) -> bool {
        self.kernel
            .get()
            .is_some_and(|kernel| kernel.inc_epoch().is_ok())
    }

    /// The same for one name, while no request holds its directory. That takes Linux 6.2.
    pub(crate) fn expire_name(&self, parent: INodeNo, name: &OsStr) {
        if self
            .kernel
            .get()
            .is_none_or(|kernel| kernel.expire_entry(parent, name).is_err())
        {
            let _ = self.prune();
        }
    }

    /// Makes the kernel ask again for a file's attributes, and with `and_data` for its contents.
    pub(crate) fn invalidate(&self, node: &Node, and_data: bool) {
        if let Some(kernel) = self.kernel.get() {
            // It fails only for an inode of which the kernel has nothing.
            let _ = kernel.inval_inode(node.id, if and_data { 0 } else { -1 }, 0);
        }
    }
}

//! What all of the layer's threads share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use cri_shim_agent::userns::IdMapping;
use fuser::{FileHandle, INodeNo};
use rustix::io::Errno;

use crate::caller::{Caller, Sender};
use crate::handles::Handles;
use crate::kernel::Kernel;
use crate::leases::Leases;
use crate::listing::Listing;
use crate::node::Node;
use crate::nodes::Nodes;
use crate::open_file::OpenFile;
use crate::retries::Retries;
use crate::sweeps::Sweeps;
use crate::waiters::Waiters;
use crate::workers::Workers;
use crate::{Result, lock};

pub(crate) struct Volume {
    pub(crate) mapping: IdMapping,
    /// Holds, between NUL bytes, the names on the way to the pod's mounts within this volume.
    pub(crate) nested_names: PathBuf,
    pub(crate) root_device: u64,
    pub(crate) is_nosuid: bool,
    pub(crate) is_read_only: bool,
    pub(crate) kernel: Kernel,
    pub(crate) workers: Workers,
    pub(crate) nodes: Mutex<Nodes>,
    pub(crate) files: Handles<OpenFile>,
    pub(crate) listings: Handles<Mutex<Listing>>,
    pub(crate) leases: Leases,
    /// The nodes for which [`Node::is_mappable`] holds.
    pub(crate) mappable: Mutex<HashMap<INodeNo, Arc<Node>>>,
    /// The files whose locks a mapping keeps.
    pub(crate) closed_but_mapped: Mutex<Vec<Arc<OpenFile>>>,
    pub(crate) is_checking_locks: AtomicBool,
    pub(crate) waiters: Waiters,
    pub(crate) retries: Retries,
    pub(crate) sweeps: Sweeps,
}

impl Volume {
    pub(crate) fn node(&self, id: INodeNo) -> Result<Arc<Node>> {
        lock(&self.nodes).get(id).ok_or(Errno::STALE)
    }

    /// Does a step of a walk along a path, as the one who has made the request.
    pub(crate) fn on_the_way<T>(
        &self,
        sender: Sender,
        work: impl FnOnce(&Caller) -> Result<T>,
    ) -> Result<T> {
        let caller = Caller::of(sender, &self.mapping)?;
        caller.assume()?;
        let result = work(&caller);
        if matches!(result, Err(Errno::STALE)) {
            self.retries.expect(caller.pid);
        }
        result
    }

    /// The same for the work at the path's end.
    pub(crate) fn as_caller<T>(
        &self,
        sender: Sender,
        work: impl FnOnce(&Caller) -> Result<T>,
    ) -> Result<T> {
        self.on_the_way(sender, |caller| {
            let result = work(caller);
            self.retries.end(caller.pid);
            result
        })
    }

    /// This thread goes on as the file's opener, since the kernel may be writing back on its own.
    pub(crate) fn in_use(&self, handle: FileHandle) -> Result<Arc<OpenFile>> {
        let file = self.files.get(handle)?;
        file.opener.assume().map(|()| file)
    }
}

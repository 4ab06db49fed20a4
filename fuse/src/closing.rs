//! Waits for files that were just closed to be closed below.
//!
//! close(2) returns before the layer hears that a file is released. What the process does next must
//! not find that file still open below: its lock still held, or NFS keeping it as `.nfsXXXX`.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use fuser::{FileHandle, INodeNo};

use crate::lock;

/// A release that has not come by then will not: the file has another descriptor.
pub(crate) const GRACE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Closing {
    flushed: Mutex<HashMap<FileHandle, (INodeNo, Instant)>>,
    released: Condvar,
}

impl Closing {
    pub(crate) fn flushed(&self, handle: FileHandle, node: INodeNo) {
        lock(&self.flushed).insert(handle, (node, Instant::now()));
    }

    pub(crate) fn released(&self, handle: FileHandle) {
        lock(&self.flushed).remove(&handle);
        self.released.notify_all();
    }

    /// For one node's files, or for all.
    pub(crate) fn wait(&self, node: Option<INodeNo>) {
        let is_closing = |&(id, at): &(INodeNo, Instant)| {
            node.is_none_or(|node| node == id) && at.elapsed() < GRACE
        };
        drop(
            self.released
                .wait_timeout_while(lock(&self.flushed), GRACE, |flushed| {
                    flushed.values().any(is_closing)
                }),
        );
    }
}

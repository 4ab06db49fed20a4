//! The numbers by which the kernel names what it has open.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fuser::FileHandle;
use rustix::io::Errno;

use crate::{Result, lock};

pub(crate) struct Handles<T> {
    open: Mutex<HashMap<FileHandle, Arc<T>>>,
    next: AtomicU64,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            next: AtomicU64::new(1),
        }
    }
}

impl<T> Handles<T> {
    pub(crate) fn add(&self, make: impl FnOnce(FileHandle) -> T) -> FileHandle {
        let handle = FileHandle(self.next.fetch_add(1, Ordering::Relaxed));
        let item = Arc::new(make(handle));
        lock(&self.open).insert(handle, item);
        handle
    }

    pub(crate) fn get(&self, handle: FileHandle) -> Result<Arc<T>> {
        lock(&self.open).get(&handle).cloned().ok_or(Errno::BADF)
    }

    pub(crate) fn filter(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let open = lock(&self.open);
        let wanted = open.values().filter(|item| is_wanted(item));
        wanted.cloned().collect()
    }

    pub(crate) fn remove(&self, handle: FileHandle) -> Result<Arc<T>> {
        lock(&self.open).remove(&handle).ok_or(Errno::BADF)
    }
}

//! The requests that wait for a lock.
//!
//! They poll, since only a signal could interrupt a thread that waits in the kernel. An unlock
//! within the pod wakes them at once.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use fuser::RequestId;
use rustix::io::Errno;

use crate::workers::MOST_LOCK_WAITERS;
use crate::{Result, lock};

const FIRST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Waiters {
    /// Each with whether it has been interrupted.
    requests: Mutex<HashMap<RequestId, bool>>,
    changed: Condvar,
}

pub(crate) struct Waiter<'a> {
    waiters: &'a Waiters,
    request: RequestId,
}

impl Waiters {
    pub(crate) fn admit(&self, request: RequestId) -> Result<Waiter<'_>> {
        let mut requests = lock(&self.requests);
        if requests.len() >= MOST_LOCK_WAITERS {
            return Err(Errno::NOLCK);
        }
        requests.insert(request, false);
        Ok(Waiter {
            waiters: self,
            request,
        })
    }

    pub(crate) fn interrupt(&self, request: RequestId) {
        if let Some(is_interrupted) = lock(&self.requests).get_mut(&request) {
            *is_interrupted = true;
            self.changed.notify_all();
        }
    }

    /// Waking all would make each of them ask the server at every unlock.
    pub(crate) fn wake_one(&self) {
        self.changed.notify_one();
    }
}

impl Waiter<'_> {
    pub(crate) fn until_free(&self, mut try_lock: impl FnMut() -> Result<()>) -> Result<()> {
        let mut pause = FIRST_PAUSE;
        loop {
            match try_lock() {
                // SMB answers a conflict with EACCES, which POSIX allows.
                Err(Errno::AGAIN | Errno::ACCESS) => {}
                settled => return settled,
            }
            let requests = lock(&self.waiters.requests);
            if requests.get(&self.request) == Some(&true) {
                return Err(Errno::INTR);
            }
            drop(self.waiters.changed.wait_timeout(requests, pause));
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        lock(&self.waiters.requests).remove(&self.request);
    }
}

//! Makes the kernel's second try succeed.
//!
//! After ESTALE the kernel looks a path up once more. Under a stream of replacements on NFS, the
//! file could be gone again before the request that follows. So that lookup pins the file that it
//! finds, until the caller's next request.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::below::Fd;
use crate::lock;

/// A caller that has made no request by then is not trying again.
const LONGEST: Duration = Duration::from_secs(1);

struct Retry {
    since: Instant,
    pin: Option<Fd>,
}

/// Each retry is kept under its caller's thread id.
#[derive(Default)]
pub(crate) struct Retries(Mutex<HashMap<u32, Retry>>);

impl Retries {
    pub(crate) fn expect(&self, pid: u32) {
        let since = Instant::now();
        lock(&self.0).insert(pid, Retry { since, pin: None });
    }

    /// Whether this caller is trying again, and so the file is now pinned.
    pub(crate) fn pin(&self, pid: u32, file: &Fd) -> bool {
        let mut retries = lock(&self.0);
        let Some(retry) = retries.get_mut(&pid) else {
            return false;
        };
        retry.pin = Some(Arc::clone(file));
        true
    }

    pub(crate) fn end(&self, pid: u32) {
        let ended = lock(&self.0).remove(&pid);
        drop(ended);
    }

    pub(crate) fn expire(&self) {
        lock(&self.0).retain(|_, retry| retry.since.elapsed() < LONGEST);
    }
}

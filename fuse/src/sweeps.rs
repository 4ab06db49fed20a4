//! When the kernel is made to forget the files that are not in use, and pages that have originals.
//!
//! It would keep the files until memory is short. The layer gains nothing from that, since it caches
//! nothing, and it holds a descriptor of each, which keeps a removed file's space in use.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

const AFTER_USE: Duration = Duration::from_secs(2);
/// A process can leave a directory, or unmap a file, without a request.
const WHEN_IDLE: Duration = Duration::from_secs(30);
/// So many uses bring a sweep forward.
const MOST_USES: usize = 16_384;

#[derive(Default)]
pub(crate) struct Sweeps {
    uses: Mutex<usize>,
    changed: Condvar,
}

impl Sweeps {
    /// A use is a lookup, a close, or a KiB of originals.
    pub(crate) fn count_uses(&self, count: usize) {
        let mut uses = lock(&self.uses);
        let before = *uses;
        *uses += count;
        if before == 0 || before < MOST_USES && *uses >= MOST_USES {
            self.changed.notify_one();
        }
    }

    pub(crate) fn wait_until_due(&self) {
        let mut uses = lock(&self.uses);
        for (patience, enough) in [(WHEN_IDLE, 1), (AFTER_USE, MOST_USES)] {
            let waited = (self.changed).wait_timeout_while(uses, patience, |uses| *uses < enough);
            (uses, _) = waited.unwrap_or_else(PoisonError::into_inner);
        }
        *uses = 0;
    }
}

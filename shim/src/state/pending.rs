//! Keeps a reservation from being freed while the call that uses it is under way.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use cri_shim_agent::gc::{Outcome, Retention};
use futures_util::future::BoxFuture;
use tokio::sync::{Notify, watch};
use tracing::warn;

use crate::error::CallError;
use crate::proxy::UnaryCall;
use crate::sync::lock;

/// The reservations of one kind, by key.
#[derive(Clone, Default)]
pub(crate) struct PendingAllocations(Arc<Mutex<Retention<String>>>);

/// Dropped without a release, as when the caller hangs up, it leaves the outcome unknown.
pub struct PendingAllocation {
    all: PendingAllocations,
    key: String,
    outcome: Outcome,
}

/// What one RunPodSandbox or CreateContainer has reserved, until its outcome is known.
pub struct Reservation {
    pending: Vec<PendingAllocation>,
    confirmations: Vec<BoxFuture<'static, Result<(), CallError>>>,
    /// This is told if the call ends without its container, so that what was reserved is soon freed.
    collector: Option<Arc<Notify>>,
    /// What it means if the call ends now: unknown while the runtime or a driver is at work.
    pub outcome: Outcome,
    /// Once it is set, this takes the place of `outcome`.
    followed: Option<watch::Receiver<Outcome>>,
}

impl Reservation {
    pub fn new(collector: Option<Arc<Notify>>) -> Self {
        Self {
            pending: Vec::new(),
            confirmations: Vec::new(),
            collector,
            outcome: Outcome::Known,
            followed: None,
        }
    }

    pub fn add(&mut self, pending: PendingAllocation) {
        self.pending.push(pending);
    }

    /// A layer that hands `call` on cannot see whether it reaches the runtime, so the call tells.
    pub fn follow(&mut self, call: &mut UnaryCall) {
        self.followed = Some(call.watch_outcome());
    }

    pub(super) fn on_confirm(&mut self, work: BoxFuture<'static, Result<(), CallError>>) {
        self.confirmations.push(work);
    }

    /// Records that the container exists, so that it keeps what it has through its restarts.
    pub async fn confirm(mut self) {
        self.collector = None;
        for confirmation in std::mem::take(&mut self.confirmations) {
            // The next collection makes up for a failure.
            if let Err(refusal) = confirmation.await {
                warn!(reason = refusal.to_string(), "cannot record a create");
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(followed) = &self.followed {
            self.outcome = *followed.borrow();
        }
        let collector = self.collector.take().filter(|_| !self.pending.is_empty());
        for pending in self.pending.drain(..) {
            pending.release(self.outcome);
        }
        if let Some(collector) = collector {
            collector.notify_one();
        }
    }
}

impl PendingAllocations {
    pub(crate) fn begin(&self, key: String) -> PendingAllocation {
        lock(&self.0).call_began(key.clone(), Instant::now());
        PendingAllocation {
            all: self.clone(),
            key,
            outcome: Outcome::Unknown,
        }
    }

    /// See [`Retention::is_settled`].
    pub(crate) fn is_settled(&self, key: &String, listed_at: Instant) -> bool {
        lock(&self.0).is_settled(key, listed_at)
    }

    /// See [`Retention::expired`].
    pub(crate) fn expired(
        &self,
        reserved: impl IntoIterator<Item = String>,
        is_listed: impl Fn(&String) -> bool,
        listed_at: Instant,
    ) -> Vec<String> {
        lock(&self.0).expired(reserved, is_listed, listed_at)
    }
}

impl PendingAllocation {
    pub(crate) fn release(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Drop for PendingAllocation {
    fn drop(&mut self) {
        lock(&self.all.0).call_ended(&self.key, self.outcome, Instant::now());
    }
}

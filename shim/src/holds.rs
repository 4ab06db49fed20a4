//! Keeps a reservation from being freed while the call that uses it is under way.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use cri_shim_agent::retention::{Outcome, Retention};

/// The reservations of one kind, by key.
#[derive(Clone, Default)]
pub(crate) struct Holds(Arc<Mutex<Retention<String>>>);

/// Dropped without [`Hold::release`], as when the caller hangs up, it leaves the outcome unknown.
pub(crate) struct Hold {
    holds: Holds,
    key: String,
    outcome: Outcome,
}

/// A panic in one call must not fail all later ones.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Holds {
    pub(crate) fn hold(&self, key: String) -> Hold {
        lock(&self.0).call_began(key.clone(), Instant::now());
        Hold {
            holds: self.clone(),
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

impl Hold {
    pub(crate) fn release(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.holds.0).call_ended(&self.key, self.outcome, Instant::now());
    }
}

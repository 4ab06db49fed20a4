//! What one RunPodSandbox or CreateContainer has reserved, held until its outcome is known.

use cri_shim_agent::plugins::Claim;
use cri_shim_agent::retention::Outcome;

use super::census::User;
use crate::holds::Hold;

pub(crate) struct Reservation {
    pub(super) holds: Vec<Hold>,
    /// Set once all hosted devices and claims are granted.
    pub(super) user: Option<User>,
    pub(super) cpu_user: Option<User>,
    pub(super) claims: Vec<Claim>,
    /// What it means if the call ends now: unknown while the runtime or a driver is at work.
    pub(crate) outcome: Outcome,
}

impl Reservation {
    pub(crate) fn new() -> Self {
        Self {
            holds: Vec::new(),
            user: None,
            cpu_user: None,
            claims: Vec::new(),
            outcome: Outcome::Known,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.holds.is_empty()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for hold in self.holds.drain(..) {
            hold.release(self.outcome);
        }
    }
}

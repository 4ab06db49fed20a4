//! What one CreateContainer has reserved, held until its outcome is known.

use std::pin::Pin;

use cri_shim_agent::plugins::Claim;
use cri_shim_agent::retention::Outcome;
use cri_shim_oci::Plan;

use super::census::User;
use crate::holds::Hold;
use crate::refusal::Refusal;

/// A question that another process answers while the plan is finished.
pub(super) type Check = Pin<Box<dyn Future<Output = Result<(), Refusal>> + Send + Sync>>;

pub(crate) struct Reservation {
    pub(super) holds: Vec<Hold>,
    /// Set once all hosted devices and claims are granted.
    pub(super) user: Option<User>,
    pub(super) cpu_user: Option<User>,
    pub(super) claims: Vec<Claim>,
    pub(super) checks: Vec<Check>,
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
            checks: Vec::new(),
            outcome: Outcome::Known,
        }
    }

    pub(crate) async fn finish_checks(&mut self, plan: &Plan) -> Result<(), Refusal> {
        while let Some(check) = self.checks.pop() {
            (check.await).map_err(|r| r.about(format_args!("container {}", plan.container)))?;
        }
        Ok(())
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

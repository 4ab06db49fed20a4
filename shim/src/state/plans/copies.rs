//! The copies of started containers' plans in `state_dir`, which outlast a wipe of `run_dir`.
//!
//! `state_dir` may hang, so no call waits for these, and only one thread at a time works on them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use cri_shim_agent::plan::Plan;
use cri_shim_oci::{PlanToken, RuntimeId, StateError, state_file};
use tokio::time::timeout;
use tracing::debug;

use super::{Plans, Source, stem_of};
use crate::error::CallError;
use crate::node::runtime::Runtime;
use crate::node::snapshot::is_running;
use crate::threads::DISK;

/// How long work on the copies waits for its turn.
const TIMEOUT: Duration = Duration::from_secs(60);

impl Plans {
    /// Brings the copy of a started container's plan up to date.
    pub(crate) fn copy_soon(self: &Arc<Self>, token: PlanToken) {
        self.change_copies_soon(move |plans| plans.copy(token));
    }

    /// Does the same for a caller that has just read the plan, and may wait for `state_dir`.
    pub(crate) fn copy_unless_same(self: &Arc<Self>, token: PlanToken, plan: &Plan) {
        let Ok(_alone) = self.copying.try_lock() else {
            return self.copy_soon(token);
        };
        if !self.has_copy(token, plan) {
            log_failure(self.copy(token));
        }
    }

    pub(super) fn remove_copies_soon(self: &Arc<Self>, tokens: Vec<RuntimeId>) {
        self.change_copies_soon(move |plans| {
            let dir = plans.copies.plans_dir();
            let mut files = tokens.iter().map(|token| dir.join(format!("{token}.json")));
            files.try_for_each(|file| state_file::remove(&file))
        });
    }

    /// Removes the copies of containers that are gone, and restores a `run_dir` that was wiped.
    pub(crate) async fn sweep_copies(&self, runtime: &Arc<Runtime>) -> Result<(), CallError> {
        // A plan is copied only once its container exists, so the later list has it or it is gone.
        let copies = state_file::list(&self.copies.plans_dir())?;
        if copies.is_empty() {
            return Ok(());
        }
        let was_wiped = self.are_none();
        let mut tokens = HashSet::new();
        for container in runtime.snapshot().await?.containers().await? {
            if let Ok(Some(planned)) = self.find(&container.id, &container.labels) {
                tokens.insert(planned.token.to_string());
                if was_wiped && is_running(container) {
                    self.restore(&planned, Source::Copy).await?;
                }
            }
        }
        let mut unlisted = copies.iter().filter(|file| !tokens.contains(stem_of(file)));
        Ok(unlisted.try_for_each(|file| state_file::remove(file))?)
    }

    fn change_copies_soon(
        self: &Arc<Self>,
        change: impl FnOnce(&Self) -> Result<(), StateError> + Send + 'static,
    ) {
        let plans = Arc::clone(self);
        DISK.spawn(async move {
            if let Ok(_alone) = timeout(TIMEOUT, plans.copying.lock()).await {
                log_failure(change(&plans));
            }
        });
    }

    fn has_copy(&self, token: PlanToken, plan: &Plan) -> bool {
        self.copies.plan(token).is_ok_and(|copy| copy == *plan)
    }

    fn copy(&self, token: PlanToken) -> Result<(), StateError> {
        match self.run_dir.plan(token) {
            Ok(plan) if !self.has_copy(token, &plan) => {
                state_file::create_dir(&self.copies.plans_dir())?;
                self.copies.write_plan(token, &plan)
            }
            _ => Ok(()),
        }
    }
}

fn log_failure(changed: Result<(), StateError>) {
    if let Err(error) = changed {
        debug!(%error, "cannot keep the copy of a plan up to date");
    }
}

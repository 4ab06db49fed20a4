//! Where the shim keeps containers' plans.
//!
//! They are in `run_dir`, for the wrapper. A started container's is copied to `state_dir`, so that
//! it keeps what it has if `run_dir` is wiped. One that only verifies stays in memory while
//! `run_dir` cannot be written.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use cri_shim_oci::plan::PLAN_LABEL;
use cri_shim_oci::{
    BadName, Plan, PlanError, PlanToken, RunDir, RuntimeId, StateError, state_file,
};
use tracing::warn;

use crate::config::Config;
use crate::holds::lock;
use crate::keyed_locks::{Guard, KeyedLocks};
use crate::refusal::Refusal;
use crate::runtime::Labels;

/// A container that has a plan.
#[derive(Clone)]
pub(crate) struct Planned {
    pub(crate) id: RuntimeId,
    pub(crate) token: PlanToken,
    pub(crate) labels: Labels,
}

pub(crate) struct Plans {
    run_dir: RunDir,
    copies: RunDir,
    in_memory: Mutex<HashMap<RuntimeId, (PlanToken, Plan)>>,
    locks: KeyedLocks<RuntimeId>,
    /// Makes the copies one at a time, so that a hung `state_dir` takes one thread.
    copying: tokio::sync::Mutex<()>,
}

fn is_lost(error: &PlanError) -> bool {
    matches!(
        error,
        PlanError::Missing(_) | PlanError::State(StateError::Damaged { .. })
    )
}

impl Plans {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            run_dir: RunDir::new(&config.run_dir),
            copies: RunDir::new(&config.state_dir),
            in_memory: Mutex::default(),
            locks: KeyedLocks::default(),
            copying: tokio::sync::Mutex::default(),
        }
    }

    /// By its label or, for one that has none, by its binding.
    pub(crate) fn find(&self, id: &str, labels: &Labels) -> Result<Option<Planned>, BadName> {
        let unlabelled = |id: RuntimeId| {
            let in_memory = lock(&self.in_memory).get(&id).map(|(token, _)| *token);
            in_memory.or_else(|| self.run_dir.binding(&id).ok()?)
        };
        let token = match labels.get(PLAN_LABEL) {
            Some(token) => Some(token.parse()?),
            None => id.parse().ok().and_then(unlabelled),
        };
        let planned = |token| {
            let (id, labels) = (id.parse()?, labels.clone());
            Ok(Planned { id, token, labels })
        };
        token.map(planned).transpose()
    }

    /// To be held from reading a container's plan until the changed one is written.
    pub(crate) async fn lock(&self, id: &RuntimeId) -> Guard {
        self.locks.lock(id).await
    }

    pub(crate) fn read(&self, planned: &Planned) -> Result<Plan, PlanError> {
        if let Some((_, plan)) = lock(&self.in_memory).get(&planned.id) {
            return Ok(plan.clone());
        }
        match self.run_dir.plan(planned.token) {
            Err(error) if is_lost(&error) => self.copies.plan(planned.token).or(Err(error)),
            other => other,
        }
    }

    pub(crate) fn write(&self, planned: &Planned, plan: &Plan) -> Result<(), StateError> {
        if let Some((_, kept)) = lock(&self.in_memory).get_mut(&planned.id) {
            kept.clone_from(plan);
            return Ok(());
        }
        self.store(planned.token, plan)
    }

    pub(crate) fn store(&self, token: PlanToken, plan: &Plan) -> Result<(), StateError> {
        let write = || self.run_dir.write_plan(token, plan);
        write().or_else(|_| self.run_dir.prepare().and_then(|()| write()))
    }

    pub(crate) fn keep_in_memory(&self, id: RuntimeId, token: PlanToken, plan: Plan) {
        lock(&self.in_memory).insert(id, (token, plan));
    }

    /// Lets the wrapper find the plan by the container's id.
    pub(crate) fn bind(&self, planned: &Planned) -> Result<(), StateError> {
        if lock(&self.in_memory).contains_key(&planned.id) {
            return Ok(());
        }
        self.run_dir.bind(&planned.id, planned.token)
    }

    /// Brings the copy of a started container's plan up to date.
    pub(crate) async fn copy(&self, token: PlanToken) -> Result<(), StateError> {
        let _alone = self.copying.lock().await;
        match self.run_dir.plan(token) {
            Ok(plan) if self.copies.plan(token).ok().as_ref() != Some(&plan) => {
                state_file::create_dir(&self.copies.plans_dir())?;
                self.copies.write_plan(token, &plan)
            }
            _ => Ok(()),
        }
    }

    /// Puts back what `run_dir` has lost of a running container.
    pub(crate) async fn restore(&self, planned: &Planned) -> Result<(), Refusal> {
        let _lock = self.lock(&planned.id).await;
        let stored = self.run_dir.plan(planned.token);
        if stored.is_err_and(|error| is_lost(&error)) {
            let Ok(plan) = self.copies.plan(planned.token) else {
                return Ok(());
            };
            self.store(planned.token, &plan)?;
            warn!(
                pod = plan.pod,
                container = plan.container,
                "restored its lost plan"
            );
        }
        self.run_dir.prepare()?;
        Ok(self.bind(planned)?)
    }

    /// Every file in `run_dir`, and the ids of the containers whose plans are in memory.
    pub(crate) fn contents(&self) -> Result<(Vec<PathBuf>, Vec<RuntimeId>), StateError> {
        Ok((
            self.run_dir.files()?,
            lock(&self.in_memory).keys().cloned().collect(),
        ))
    }

    pub(crate) fn copy_files(&self) -> Result<Vec<PathBuf>, StateError> {
        state_file::list(&self.copies.plans_dir())
    }

    pub(crate) fn are_none(&self) -> bool {
        let stored = state_file::list(&self.run_dir.plans_dir()).unwrap_or_default();
        stored.is_empty() && lock(&self.in_memory).is_empty()
    }

    pub(crate) fn forget(&self, id: &RuntimeId) {
        lock(&self.in_memory).remove(id);
    }
}

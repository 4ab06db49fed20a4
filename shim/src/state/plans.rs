//! Where the shim keeps containers' plans.
//!
//! They are in `run_dir`, for the wrapper. A started container's is copied to `state_dir`, so that
//! it keeps what it has if `run_dir` is wiped. One that only verifies stays in memory while
//! `run_dir` cannot be written.

mod collector;
mod copies;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;

use cri_shim_agent::gc::Outcome;
use cri_shim_agent::plan::{PLAN_LABEL, Plan};
use cri_shim_agent::{Labels, Refusal};
use cri_shim_oci::{
    BadName, PlanError, PlanToken, Receipt, RunDir, RuntimeId, StateError, state_file,
};
use tracing::warn;

use self::collector::Index;
use super::pending::{PendingAllocation, PendingAllocations};
use crate::config::Config;
use crate::error::CallError;
use crate::sync::{Guard, KeyedLocks, lock};

/// A plan in `run_dir`, whose container is yet to be made.
pub struct Stored {
    pub token: PlanToken,
    pub pending: PendingAllocation,
}

/// A container that has a plan.
#[derive(Clone)]
pub struct Planned {
    pub id: RuntimeId,
    pub token: PlanToken,
    pub labels: Labels,
}

/// Where a plan was read from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Original,
    /// `run_dir` has lost it.
    Copy,
}

pub struct Plans {
    run_dir: RunDir,
    copies: RunDir,
    in_memory: Mutex<HashMap<RuntimeId, (PlanToken, Plan)>>,
    locks: KeyedLocks<RuntimeId>,
    index: Mutex<Index>,
    /// The calls that keep the collector from the files in `run_dir`, by token or id.
    pending: PendingAllocations,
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
    pub fn new(config: &Config) -> Self {
        Self {
            run_dir: RunDir::new(&config.run_dir),
            copies: RunDir::new(&config.state_dir),
            in_memory: Mutex::default(),
            locks: KeyedLocks::default(),
            index: Mutex::default(),
            pending: PendingAllocations::default(),
            copying: tokio::sync::Mutex::default(),
        }
    }

    pub fn run_dir(&self) -> &RunDir {
        &self.run_dir
    }

    /// Keeps the files of this sandbox or container from the collector while a call lasts.
    pub fn begin(&self, id: &str) -> PendingAllocation {
        let pending = self.pending.begin(id.into());
        // The wrapper may have written a sandbox's receipt.
        if self.has_files(id) {
            self.remember(id.into());
        }
        pending
    }

    /// Finds a container's plan by its label or, if it has none, by its binding.
    pub fn find(&self, id: &str, labels: &Labels) -> Result<Option<Planned>, BadName> {
        let unlabelled = |id: RuntimeId| {
            let in_memory = lock(&self.in_memory).get(&id).map(|(token, _)| *token);
            in_memory.or_else(|| self.run_dir.binding(&id).ok()?)
        };
        let token = match labels.get(PLAN_LABEL) {
            Some(token) => Some(token.parse()?),
            None => id.parse().ok().and_then(unlabelled),
        };
        let Some(token) = token else {
            return Ok(None);
        };
        Ok(Some(Planned {
            id: id.parse()?,
            token,
            labels: labels.clone(),
        }))
    }

    /// The lock is held from reading a container's plan until the changed one is written.
    pub async fn lock(&self, id: &RuntimeId) -> Guard {
        self.locks.lock(id).await
    }

    pub fn read(&self, planned: &Planned) -> Result<Plan, PlanError> {
        self.read_with_source(planned).map(|(plan, _)| plan)
    }

    pub(crate) fn read_with_source(&self, planned: &Planned) -> Result<(Plan, Source), PlanError> {
        if let Some((_, plan)) = lock(&self.in_memory).get(&planned.id) {
            return Ok((plan.clone(), Source::Original));
        }
        match self.run_dir.plan(planned.token) {
            Ok(plan) => Ok((plan, Source::Original)),
            Err(error) if is_lost(&error) => {
                let copy = self.copies.plan(planned.token).or(Err(error))?;
                Ok((copy, Source::Copy))
            }
            Err(error) => Err(error),
        }
    }

    pub fn write(&self, planned: &Planned, plan: &Plan) -> Result<(), StateError> {
        if let Some((_, kept)) = lock(&self.in_memory).get_mut(&planned.id) {
            kept.clone_from(plan);
            return Ok(());
        }
        self.write_file(planned.token, plan)
    }

    fn write_file(&self, token: PlanToken, plan: &Plan) -> Result<(), StateError> {
        self.in_run_dir(|| self.run_dir.write_plan(token, plan))?;
        self.remember(token.to_string());
        Ok(())
    }

    pub fn store(&self, plan: &Plan) -> Result<Stored, CallError> {
        let token = new_token()?;
        let pending = self.pending.begin(token.to_string());
        self.write_file(token, plan)?;
        Ok(Stored { token, pending })
    }

    /// Returns `None` for an empty plan, and for one that only verifies and cannot be stored.
    pub(crate) fn store_if_needed(&self, plan: &Plan) -> Result<Option<Stored>, CallError> {
        if plan.is_empty() {
            return Ok(None);
        }
        match self.store(plan) {
            Err(error) if plan.only_verifies() => {
                warn!(
                    pod = plan.pod,
                    container = plan.container,
                    reason = error.to_string(),
                    "cannot store a plan that only verifies"
                );
                Ok(None)
            }
            stored => stored.map(Some),
        }
    }

    /// Keeps the plan of a created container, if it could not be stored.
    pub(crate) fn keep_in_memory(&self, id: &str, plan: &Plan) {
        if !plan.is_empty()
            && let Ok(id) = id.parse::<RuntimeId>()
            && let Ok(token) = new_token()
        {
            self.pending.begin(id.to_string()).release(Outcome::Known);
            lock(&self.in_memory).insert(id.clone(), (token, plan.clone()));
            self.remember(id.to_string());
        }
    }

    /// Lets the wrapper find the plan by the container's id.
    pub fn bind(&self, planned: &Planned) -> Result<(), StateError> {
        if lock(&self.in_memory).contains_key(&planned.id) {
            return Ok(());
        }
        self.run_dir.bind(&planned.id, planned.token)?;
        self.remember(planned.id.to_string());
        Ok(())
    }

    /// Returns an empty receipt if the container has none that can be read.
    pub fn receipt(&self, id: &RuntimeId) -> Receipt {
        self.run_dir.receipt(id).ok().flatten().unwrap_or_default()
    }

    pub(crate) fn write_receipt(
        &self,
        id: &RuntimeId,
        receipt: &Receipt,
    ) -> Result<(), StateError> {
        self.in_run_dir(|| self.run_dir.write_receipt(id, receipt))?;
        self.remember(id.to_string());
        Ok(())
    }

    /// Puts back what `run_dir` has lost of a running container, whose plan came from `source`.
    pub async fn restore(&self, planned: &Planned, source: Source) -> Result<(), CallError> {
        if source == Source::Copy {
            let _lock = self.lock(&planned.id).await;
            match self.read_with_source(planned) {
                Ok((plan, Source::Copy)) => {
                    self.write_file(planned.token, &plan)?;
                    warn!(
                        pod = plan.pod,
                        container = plan.container,
                        "restored its lost plan"
                    );
                }
                // An update has written it meanwhile.
                Ok((_, Source::Original)) => {}
                Err(_) => return Ok(()),
            }
        }
        Ok(self.in_run_dir(|| self.bind(planned))?)
    }

    /// Writes again if the first attempt fails, since the directories may have been wiped.
    fn in_run_dir(&self, write: impl Fn() -> Result<(), StateError>) -> Result<(), StateError> {
        write().or_else(|_| {
            self.run_dir.prepare()?;
            write()
        })
    }

    pub(crate) fn are_none(&self) -> bool {
        let stored = state_file::list(&self.run_dir.plans_dir()).unwrap_or_default();
        stored.is_empty() && lock(&self.in_memory).is_empty()
    }
}

/// The token or id that a file belongs to.
fn stem_of(file: &Path) -> &str {
    let stem = file.file_stem().unwrap_or_default();
    stem.to_str().unwrap_or_default()
}

fn new_token() -> Result<PlanToken, CallError> {
    let failed =
        |error| Refusal::internal(format!("cannot draw a name for the plan: {error}")).into();
    PlanToken::random().map_err(failed)
}

//! Where the shim keeps containers' plans.
//!
//! They are in `run_dir`, for the wrapper. A started container's is copied to `state_dir`, so that
//! it keeps what it has if `run_dir` is wiped. One that only verifies stays in memory while
//! `run_dir` cannot be written.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cri_shim_agent::Refusal;
use cri_shim_agent::gc::Outcome;
use cri_shim_oci::plan::PLAN_LABEL;
use cri_shim_oci::{
    BadName, Plan, PlanError, PlanToken, RunDir, RuntimeId, StateError, state_file,
};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::pending::{PendingAllocation, PendingAllocations};
use crate::config::Config;
use crate::error::CallError;
use crate::node::runtime::{Labels, Runtime};
use crate::node::snapshot::RuntimeSnapshot;
use crate::node::snapshot::is_running;
use crate::sync::lock;
use crate::sync::{Guard, KeyedLocks};
use crate::threads::DISK;

const COPY_TIMEOUT: Duration = Duration::from_secs(60);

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

pub struct Plans {
    run_dir: RunDir,
    copies: RunDir,
    in_memory: Mutex<HashMap<RuntimeId, (PlanToken, Plan)>>,
    locks: KeyedLocks<RuntimeId>,
    /// Over the files in `run_dir`, by token or id.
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
            pending: PendingAllocations::default(),
            copying: tokio::sync::Mutex::default(),
        }
    }

    pub fn run_dir(&self) -> &RunDir {
        &self.run_dir
    }

    /// Keeps the files of this sandbox or container from the collector while a call lasts.
    pub fn begin(&self, id: &str) -> PendingAllocation {
        self.pending.begin(id.into())
    }

    /// By its label or, for one that has none, by its binding.
    pub fn find(&self, id: &str, labels: &Labels) -> Result<Option<Planned>, BadName> {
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
    pub async fn lock(&self, id: &RuntimeId) -> Guard {
        self.locks.lock(id).await
    }

    pub fn read(&self, planned: &Planned) -> Result<Plan, PlanError> {
        if let Some((_, plan)) = lock(&self.in_memory).get(&planned.id) {
            return Ok(plan.clone());
        }
        match self.run_dir.plan(planned.token) {
            Err(error) if is_lost(&error) => self.copies.plan(planned.token).or(Err(error)),
            other => other,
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
        let write = || self.run_dir.write_plan(token, plan);
        write().or_else(|_| self.run_dir.prepare().and_then(|()| write()))
    }

    pub fn store(&self, plan: &Plan) -> Result<Stored, CallError> {
        let token = new_token()?;
        let pending = self.pending.begin(token.to_string());
        self.write_file(token, plan)?;
        Ok(Stored { token, pending })
    }

    /// `None` for an empty plan, and for one that only verifies and cannot be stored.
    pub fn store_if_needed(&self, plan: &Plan) -> Result<Option<Stored>, CallError> {
        if plan.is_empty() {
            return Ok(None);
        }
        match self.store(plan) {
            Err(error) if plan.only_verifies() => {
                let (pod, container, reason) = (&plan.pod, &plan.container, error.to_string());
                warn!(
                    pod,
                    container, reason, "cannot store a plan that only verifies"
                );
                Ok(None)
            }
            stored => stored.map(Some),
        }
    }

    /// For a created container whose plan could not be stored.
    pub fn keep_in_memory(&self, id: &str, plan: &Plan) {
        if let (false, Ok(id), Ok(token)) = (plan.is_empty(), id.parse::<RuntimeId>(), new_token())
        {
            self.begin(id.as_str()).release(Outcome::Known);
            lock(&self.in_memory).insert(id, (token, plan.clone()));
        }
    }

    /// Lets the wrapper find the plan by the container's id.
    pub fn bind(&self, planned: &Planned) -> Result<(), StateError> {
        if lock(&self.in_memory).contains_key(&planned.id) {
            return Ok(());
        }
        self.run_dir.bind(&planned.id, planned.token)
    }

    /// Brings the copy of a started container's plan up to date. No call waits for `state_dir` over it.
    pub fn copy_soon(self: &Arc<Self>, token: PlanToken) {
        let plans = Arc::clone(self);
        DISK.spawn(async move {
            if let Ok(Err(error)) = timeout(COPY_TIMEOUT, plans.copy(token)).await {
                debug!(%error, "cannot keep a copy of a plan");
            }
        });
    }

    async fn copy(&self, token: PlanToken) -> Result<(), StateError> {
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
    pub async fn restore(&self, planned: &Planned) -> Result<(), CallError> {
        let _lock = self.lock(&planned.id).await;
        let stored = self.run_dir.plan(planned.token);
        if stored.is_err_and(|error| is_lost(&error)) {
            let Ok(plan) = self.copies.plan(planned.token) else {
                return Ok(());
            };
            self.write_file(planned.token, &plan)?;
            warn!(
                pod = plan.pod,
                container = plan.container,
                "restored its lost plan"
            );
        }
        self.run_dir.prepare()?;
        Ok(self.bind(planned)?)
    }

    pub fn are_none(&self) -> bool {
        let stored = state_file::list(&self.run_dir.plans_dir()).unwrap_or_default();
        stored.is_empty() && lock(&self.in_memory).is_empty()
    }

    /// Removes the files of containers that are gone. Returns the snapshot, if there was need of one.
    pub async fn collect(
        &self,
        runtime: &Arc<Runtime>,
    ) -> Result<Option<Arc<RuntimeSnapshot>>, CallError> {
        let files = self.run_dir.files()?;
        let in_memory = Vec::from_iter(lock(&self.in_memory).keys().map(RuntimeId::to_string));
        if files.is_empty() && in_memory.is_empty() {
            return Ok(None);
        }
        let snapshot = runtime.snapshot().await?;
        let mut listed: HashSet<String> = snapshot.sandboxes.iter().map(|s| s.id.clone()).collect();
        for container in snapshot.containers().await? {
            let planned = self.find(&container.id, &container.labels).ok().flatten();
            listed.extend(planned.map(|planned| planned.token.to_string()));
            listed.insert(container.id.clone());
        }
        let keys = files.iter().map(|file| key(file)).chain(in_memory);
        let expired = self
            .pending
            .expired(keys, |key| listed.contains(key), snapshot.asked_at);
        let expired: HashSet<String> = expired.into_iter().collect();
        lock(&self.in_memory).retain(|id, _| !expired.contains(id.as_str()));
        let mut unlisted = files.iter().filter(|file| expired.contains(&key(file)));
        if let Err(error) = unlisted.try_for_each(|file| state_file::remove(file)) {
            warn!(%error, "cannot reconcile");
        }
        Ok(Some(snapshot))
    }

    /// The same for the copies, apart from it since `state_dir` may hang. It also restores a
    /// `run_dir` that was wiped.
    pub async fn collect_copies(&self, runtime: &Arc<Runtime>) -> Result<(), CallError> {
        // A plan is copied only once its container exists, so the later list has it or it is gone.
        let copies = state_file::list(&self.copies.plans_dir())?;
        if copies.is_empty() {
            return Ok(());
        }
        let (was_wiped, mut tokens) = (self.are_none(), HashSet::new());
        for container in runtime.snapshot().await?.containers().await? {
            if let Ok(Some(planned)) = self.find(&container.id, &container.labels) {
                tokens.insert(planned.token.to_string());
                if was_wiped && is_running(container) {
                    self.restore(&planned).await?;
                }
            }
        }
        let mut unlisted = copies.iter().filter(|file| !tokens.contains(&key(file)));
        Ok(unlisted.try_for_each(|file| state_file::remove(file))?)
    }
}

/// The token or id that a file belongs to.
fn key(file: &Path) -> String {
    file.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

fn new_token() -> Result<PlanToken, CallError> {
    let failed =
        |error| Refusal::internal(format!("cannot draw a name for the plan: {error}")).into();
    PlanToken::random().map_err(failed)
}

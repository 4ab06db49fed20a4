//! Brings the shim's files in line with the runtime, and the kernel with the plans, in the background.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cri_shim_oci::{PlanToken, RuntimeId, StateError, state_file};
use cri_shim_proto::cri::{Container, ContainerState};
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tonic::Code;
use tracing::{debug, warn};

use super::Shim;
use super::limits::Parts;
use super::verify::Occasion;
use crate::config::Config;
use crate::refusal::Refusal;
use crate::threads::DISK;

/// Catches what was made or removed behind the shim's back. It also bounds one job.
const INTERVAL: Duration = Duration::from_secs(60);
/// Joins a burst of removals into one pass, and spaces out attempts while the runtime is down.
const PAUSE: Duration = Duration::from_secs(1);
/// The callers that waited out a restart go first: a pass has the runtime list all that it has.
const HEAD_START: Duration = Duration::from_millis(100);
/// How long a pass waits for one job, before it goes on and leaves the job running.
const JOB_WAIT: Duration = Duration::from_millis(500);
const CONTAINERS_AT_ONCE: usize = 4;

impl Shim {
    pub(crate) async fn reconcile_forever(self: Arc<Self>) {
        sleep(HEAD_START).await;
        tokio::spawn(Arc::clone(&self).reconcile_when_pods_arrive());
        DISK.spawn(remove_unfinished_files(self.policy()));
        loop {
            // The CPUs first, so that those which are freed go back to the shared containers.
            self.job("CPUs", |shim| async move {
                shim.features.cpu.reconcile(&shim.policy()).await
            })
            .await;
            self.job("copies", Self::reconcile_copies).await;
            self.job("containers", Self::reconcile_containers).await;
            self.job("host ids", |shim| async move {
                shim.features.userns.reconcile(&shim.policy()).await
            })
            .await;
            self.job(
                "devices",
                |shim| async move { shim.hosting.reconcile().await },
            )
            .await;

            let _ = timeout(INTERVAL, self.reconcile_soon.notified()).await;
            sleep(PAUSE).await;
        }
    }

    /// So that a container which was made while the API server was away gets its limits soon.
    async fn reconcile_when_pods_arrive(self: Arc<Self>) {
        let Some(mut pods) = self.pods.clone() else {
            return;
        };
        loop {
            pods.changed().await;
            if self.awaits_pods.swap(false, Ordering::Relaxed) {
                self.reconcile_soon.notify_one();
            }
        }
    }

    /// Runs `work` beside the pass. If the last job of this name is still at it, this one follows it.
    async fn job<F>(self: &Arc<Self>, name: &str, work: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = Result<(), Refusal>> + Send + 'static,
    {
        let Some(next_in_line) = self.jobs.try_lock(&format!("next {name}")) else {
            return;
        };
        let (shim, job, work) = (Arc::clone(self), name.to_owned(), work(Arc::clone(self)));
        let running = DISK.spawn(async move {
            let _alone = shim.jobs.lock(&job).await;
            drop(next_in_line);
            match timeout(INTERVAL, work).await {
                Ok(Ok(())) => {}
                Ok(Err(Refusal::Status(status))) if status.code() == Code::Unavailable => {
                    shim.reconcile_soon.notify_one();
                }
                Ok(Err(error)) => warn!(job, reason = error.to_string(), "cannot reconcile"),
                Err(_) => {
                    warn!(job, limit = ?INTERVAL, "cannot reconcile: the runtime does not answer")
                }
            }
        });
        if let Some(running) = running {
            let _ = timeout(JOB_WAIT, running).await;
        }
    }

    /// In the background, since no call should wait for `state_dir` over it.
    pub(super) fn copy_plan(&self, token: PlanToken) {
        let plans = Arc::clone(&self.plans);
        DISK.spawn(async move {
            if let Ok(Err(error)) = timeout(INTERVAL, plans.copy(token)).await {
                debug!(%error, "cannot keep a copy of a plan");
            }
        });
    }

    /// Removes the copies of plans whose containers are gone, and restores a wiped `run_dir`.
    async fn reconcile_copies(self: Arc<Self>) -> Result<(), Refusal> {
        // A plan is copied only once its container exists, so the later list has it or it is gone.
        let copies = self.plans.copy_files()?;
        if copies.is_empty() {
            return Ok(());
        }
        let was_wiped = self.plans.are_none();
        let mut tokens = HashSet::new();
        for container in self.runtime.containers().await? {
            if let Ok(Some(planned)) = self.plans.find(&container.id, &container.labels) {
                tokens.insert(planned.token.to_string());
                if was_wiped && container.state() == ContainerState::ContainerRunning {
                    self.plans.restore(&planned).await?;
                }
            }
        }
        let mut unlisted = copies.iter().filter(|file| !tokens.contains(&key(file)));
        Ok(unlisted.try_for_each(|file| state_file::remove(file))?)
    }

    async fn reconcile_containers(self: Arc<Self>) -> Result<(), Refusal> {
        let (files, in_memory) = self.plans.contents()?;
        if files.is_empty() && in_memory.is_empty() {
            return Ok(());
        }
        let listed_at = Instant::now();
        let sandboxes = self.runtime.sandboxes().await?.into_iter();
        let mut listed: HashSet<String> = sandboxes.map(|sandbox| sandbox.id).collect();
        let containers = self.runtime.containers().await?;
        let is_first_pass = !self.has_listed.swap(true, Ordering::Relaxed);
        for container in &containers {
            listed.insert(container.id.clone());
            let Ok(Some(planned)) = self.plans.find(&container.id, &container.labels) else {
                continue;
            };
            listed.insert(planned.token.to_string());
            // The last shim may have forwarded its start.
            if is_first_pass
                && container.state() == ContainerState::ContainerCreated
                && matches!(self.run_dir.binding(&planned.id), Ok(Some(_)))
            {
                self.verify_once_started(planned);
            }
        }
        let removed = self.remove_unlisted(files, in_memory, &listed, listed_at);

        let running =
            (containers.into_iter()).filter(|c| c.state() == ContainerState::ContainerRunning);
        let shim = &self;
        let visit = |container: Container| async move {
            let name = format!("container {}", container.id);
            shim.job(&name, |shim| shim.reconcile_container(container))
                .await;
        };
        stream::iter(running)
            .for_each_concurrent(CONTAINERS_AT_ONCE, visit)
            .await;
        Ok(removed?)
    }

    async fn reconcile_container(self: Arc<Self>, container: Container) -> Result<(), Refusal> {
        if let Err(refusal) = self.verify_running(&container).await {
            warn!(
                id = container.id,
                reason = refusal.to_string(),
                "not as planned"
            );
        }
        Ok(())
    }

    async fn verify_running(&self, container: &Container) -> Result<(), Refusal> {
        let Some(planned) = self.adopt(container).await? else {
            return Ok(());
        };
        let Ok(plan) = self.plans.read(&planned) else {
            return Ok(());
        };
        let restored = self.plans.restore(&planned).await;
        self.copy_plan(planned.token);
        // A crash may have come between a start and its read-back.
        if self.start_report(&planned.id).is_none() {
            self.verify(&planned, &plan, Occasion::Later).await?;
        }
        self.hold_limits(&planned, Parts::All).await.and(restored)
    }

    fn remove_unlisted(
        &self,
        files: Vec<PathBuf>,
        in_memory: Vec<RuntimeId>,
        listed: &HashSet<String>,
        listed_at: Instant,
    ) -> Result<(), StateError> {
        let keys = files
            .iter()
            .map(|file| key(file))
            .chain(in_memory.iter().map(RuntimeId::to_string));
        let expired = self
            .holds
            .expired(keys, |key| listed.contains(key), listed_at);
        let expired: HashSet<String> = expired.into_iter().collect();
        for id in in_memory.iter().filter(|id| expired.contains(id.as_str())) {
            self.plans.forget(id);
        }
        let mut unlisted = files.iter().filter(|file| expired.contains(&key(file)));
        unlisted.try_for_each(|file| state_file::remove(file))
    }
}

/// The token or id that a file belongs to.
fn key(file: &Path) -> String {
    file.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// Only a killed predecessor leaves any. A draining one may still be writing, so the fresh ones
/// wait for a second pass.
async fn remove_unfinished_files(policy: Arc<Config>) {
    for pause in [Duration::ZERO, INTERVAL] {
        sleep(pause).await;
        for dir in [&policy.state_dir, &policy.run_dir] {
            if let Err(error) = state_file::remove_unfinished(dir, INTERVAL / 2) {
                warn!(%error, "cannot remove an unfinished file");
            }
        }
    }
}

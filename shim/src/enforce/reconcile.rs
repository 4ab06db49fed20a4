//! Brings the shim's files in line with the runtime, and the kernel with the plans, in the background.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cri_shim_oci::plan::PLAN_LABEL;
use cri_shim_oci::state_file;
use cri_shim_proto::cri::{Container, ContainerState};
use futures_util::future::{join, join_all, join3};
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::unreadable_plan::UnreadablePlans;
use super::{Background, LayerKeeper, Limits, Neighbours, Verifier};
use crate::config::{Config, LiveConfig};
use crate::edits::Edits;
use crate::error::CallError;
use crate::node::pod_watch::PodWatch;
use crate::node::runtime::Runtime;
use crate::node::snapshot::is_running;
use crate::state::collector::Collector;
use crate::state::plans::Plans;
use crate::threads::{DISK, SERVICES};

/// Catches what was made or removed behind the shim's back.
const INTERVAL: Duration = Duration::from_secs(60);
/// Joins a burst of removals into one pass, and spaces out attempts while the runtime is down.
const PAUSE: Duration = Duration::from_secs(1);
const CONTAINERS_AT_ONCE: usize = 4;

pub struct Reconciler {
    pub config: LiveConfig,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodWatch>,
    pub plans: Arc<Plans>,
    pub edits: Arc<Edits>,
    pub extension: Arc<dyn Collector>,
    pub limits: Arc<Limits>,
    pub verifier: Arc<Verifier>,
    pub neighbours: Arc<Neighbours>,
    pub layer_keeper: Arc<LayerKeeper>,
    pub background: Background,
    /// Whether a pass has seen the runtime's containers yet.
    pub has_listed: AtomicBool,
    /// Whether the last pass found no running container that names a plan.
    pub saw_no_plans: AtomicBool,
    pub unreadable_plans: UnreadablePlans,
}

impl Reconciler {
    pub async fn run(self: Arc<Self>) {
        DISK.spawn(remove_unfinished_files(self.config.get()));
        SERVICES.spawn(Arc::clone(&self.layer_keeper).watch());
        let passes = async {
            loop {
                self.pass().await;
                let _ = timeout(INTERVAL, self.background.until_asked_to_reconcile()).await;
                sleep(PAUSE).await;
            }
        };
        // So that a container which was made while the API server was away gets its limits soon.
        join(
            passes,
            self.pods
                .after_each_miss(|| self.background.reconcile_soon()),
        )
        .await;
    }

    /// Its jobs begin together, and so share one snapshot of the runtime.
    async fn pass(self: &Arc<Self>) {
        let mut collections = Vec::new();
        for edit in self.edits.all() {
            let (name, edit, policy) = (edit.name().into(), Arc::clone(edit), self.config.get());
            collections.push(
                self.background
                    .job(name, async move { edit.collect(&policy).await }),
            );
        }
        let extension = Arc::clone(&self.extension);
        let policy = self.config.get();
        let extended = self.background.job(extension.name().into(), async move {
            extension.collect(&policy).await
        });
        if self.edits.layers.may_exist() {
            let keeper = Arc::clone(&self.layer_keeper);
            DISK.spawn(async move { keeper.check_all().await });
        }
        let (plans, runtime) = (Arc::clone(&self.plans), Arc::clone(&self.runtime));
        let copies = self.background.job("copies".into(), async move {
            plans.collect_copies(&runtime).await
        });
        let containers =
            Arc::clone(self).reconcile_containers(join3(join_all(collections), extended, copies));
        self.background.job("containers".into(), containers).await;
    }

    async fn reconcile_containers(
        self: Arc<Self>,
        collections: impl Future,
    ) -> Result<(), CallError> {
        let mut snapshot = self.plans.collect(&self.runtime).await?;
        // They come first, so that CPUs which are freed go back to the shared containers.
        collections.await;
        if snapshot.is_none() && !self.plans.are_none() {
            snapshot = self.plans.collect(&self.runtime).await?;
        }
        if snapshot.is_none() && self.may_have_lost_all_plans().await {
            snapshot = Some(self.runtime.snapshot().await?);
        }
        let Some(snapshot) = snapshot else {
            return Ok(());
        };
        let containers = snapshot.containers().await?;
        if !self.has_listed.swap(true, Ordering::Relaxed) {
            containers
                .iter()
                .for_each(|container| self.follow_if_starting(container));
        }
        let visit = |container: &Container| {
            let (this, container) = (Arc::clone(&self), container.clone());
            self.background
                .job(format!("container {}", container.id), async move {
                    if let Err(refusal) = this.reconcile_container(&container).await {
                        warn!(
                            id = container.id,
                            reason = refusal.to_string(),
                            "not as planned"
                        );
                    }
                    Ok(())
                })
        };
        let running = Vec::from_iter(containers.iter().filter(|container| is_running(container)));
        let names_a_plan = |container: &&Container| container.labels.contains_key(PLAN_LABEL);
        self.saw_no_plans
            .store(!running.iter().any(names_a_plan), Ordering::Relaxed);
        self.unreadable_plans.forget_all_but(&running);
        stream::iter(running)
            .for_each_concurrent(CONTAINERS_AT_ONCE, visit)
            .await;
        Ok(())
    }

    /// Without any file, only the runtime's list shows the containers that had a plan.
    async fn may_have_lost_all_plans(&self) -> bool {
        let may_have_planned =
            !self.saw_no_plans.load(Ordering::Relaxed) && !self.edits.are_off(&self.config.get());
        may_have_planned || !self.edits.id_ranges.are_none().await
    }

    /// The last shim may have forwarded its start.
    fn follow_if_starting(&self, container: &Container) {
        if container.state() == ContainerState::ContainerCreated
            && let Ok(Some(planned)) = self.plans.find(&container.id, &container.labels)
            && matches!(self.plans.run_dir().binding(&planned.id), Ok(Some(_)))
        {
            self.verifier.verify_once_started(planned);
        }
    }

    async fn reconcile_container(&self, container: &Container) -> Result<(), CallError> {
        // This comes first, since adoption gives a container whose plan is lost a plan of CPUs alone.
        let named = self.plans.find(&container.id, &container.labels)?;
        let mut plan = named.map(|planned| self.plans.read(&planned));
        if let Some(Err(error)) = &plan {
            self.unreadable_plans.report(container, error);
            self.verifier.verify_isolation(container).await?;
        }
        let Some(planned) = self.neighbours.adopt(container).await? else {
            return Ok(());
        };
        if self.config.get().assigns_cpus() {
            plan = Some(self.plans.read(&planned));
        }
        let Some(Ok(plan)) = plan else {
            return Ok(());
        };
        let restored = self.plans.restore(&planned).await;
        self.plans.copy_soon(planned.token);
        self.verifier.catch_up(&planned, &plan).await?;
        self.limits.hold(&planned).await.and(restored)
    }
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

//! Brings the shim's files in line with the runtime, and the kernel with the plans, in the background.
//!
//! A stop or a removal runs only the collectors, which touch no file of any other container. Every
//! container is verified at the start, once a minute, and when [`Background::verify_soon`] asks.

mod containers;
mod workers;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use cri_shim_oci::state_file;
use futures_util::future::{join, join_all, join3};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;

use super::conditions::{Conditions, Scope};
use super::unreadable_plan::UnreadablePlans;
use super::{Background, CpusetConflicts, FuseMountKeeper, Limits, Verifier};
use crate::config::{Config, LiveConfig};
use crate::edits::Edits;
use crate::error::CallError;
use crate::node::pod_watch::PodWatch;
use crate::node::runtime::Runtime;
use crate::state::collector::Collector;
use crate::state::plans::Plans;
use crate::threads::{DISK, SERVICES};

/// Catches what was made, changed or removed behind the shim's back.
const INTERVAL: Duration = Duration::from_secs(60);
/// Joins a burst of removals into one pass, and spaces out attempts while the runtime is down.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Reconciler {
    pub config: LiveConfig,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodWatch>,
    pub plans: Arc<Plans>,
    pub edits: Arc<Edits>,
    pub extension: Arc<dyn Collector>,
    pub limits: Arc<Limits>,
    pub(crate) verifier: Arc<Verifier>,
    pub(crate) cpuset_conflicts: Arc<CpusetConflicts>,
    pub(crate) fuse_mount_keeper: Arc<FuseMountKeeper>,
    /// It is there if `[pods] conditions` is on.
    pub(crate) conditions: Option<Arc<Conditions>>,
    pub background: Background,
    /// Whether a pass has seen the runtime's containers yet.
    pub(crate) has_listed: AtomicBool,
    /// Whether the last pass found no running container that names a plan.
    pub(crate) saw_no_plans: AtomicBool,
    pub(crate) unreadable_plans: UnreadablePlans,
}

impl Reconciler {
    pub(crate) async fn run(self: Arc<Self>) {
        DISK.spawn(remove_unfinished_files(self.config.get()));
        SERVICES.spawn(Arc::clone(&self.fuse_mount_keeper).watch());
        // A container that was made while the API server was away then gets its limits soon.
        let late_facts = self.pods.after_each_miss(|| self.background.verify_soon());
        join3(self.run_passes(), self.share_freed_cpus(), late_facts).await;
    }

    async fn run_passes(self: &Arc<Self>) {
        let mut verify_at = Instant::now();
        loop {
            if self.background.take_request_to_verify() || Instant::now() >= verify_at {
                verify_at = Instant::now() + INTERVAL;
                self.collect_and_verify().await;
            } else {
                self.collect().await;
            }
            let _ = timeout_at(verify_at, self.background.until_asked_for_a_pass()).await;
            sleep(PAUSE).await;
        }
    }

    async fn share_freed_cpus(self: &Arc<Self>) {
        loop {
            self.cpuset_conflicts.cpus.until_freed().await;
            let work = Arc::clone(self).widen_shared_containers();
            self.background.enqueue("shared CPUs".into(), work).await;
        }
    }

    /// The jobs of a pass begin together, and so share one snapshot of the runtime.
    async fn collect(self: &Arc<Self>) {
        let allocations = self.collect_allocations();
        self.update_conditions(Scope::Started);
        if self.edits.fuse_mounts.may_exist() {
            self.fuse_mount_keeper.collect();
        }
        let plans = Arc::clone(self).collect_plans();
        join(allocations, self.background.job("plans".into(), plans)).await;
    }

    async fn collect_and_verify(self: &Arc<Self>) {
        let allocations = self.collect_allocations();
        self.update_conditions(Scope::All);
        if self.edits.fuse_mounts.may_exist() {
            self.fuse_mount_keeper.check_all();
        }
        let this = Arc::clone(self);
        let copies = async move { this.plans.sweep_copies(&this.runtime).await };
        let copies = self.background.job("copies".into(), copies);
        let containers = Arc::clone(self).verify_containers(join(allocations, copies));
        self.background
            .enqueue("containers".into(), containers)
            .await;
    }

    /// No pass waits for the API server.
    fn update_conditions(&self, scope: Scope) {
        if let Some(conditions) = self.conditions.clone() {
            drop(
                self.background
                    .job("conditions".into(), conditions.update(scope)),
            );
        }
    }

    /// Starts a job for each collector, so that a hung `state_dir` keeps no CPU from being freed.
    fn collect_allocations(&self) -> impl Future<Output: Send> + Send + use<> {
        let mut collectors = Vec::from(self.edits.collectors());
        collectors.push(Arc::clone(&self.extension));
        let mut jobs = Vec::new();
        for collector in collectors {
            let name = collector.name().into();
            let config = self.config.get();
            let work = async move { collector.collect(&config).await };
            jobs.push(self.background.job(name, work));
        }
        join_all(jobs)
    }

    async fn collect_plans(self: Arc<Self>) -> Result<(), CallError> {
        if let Some(snapshot) = self.plans.collect(&self.runtime).await?
            && self.plans.seem_wiped(snapshot.containers().await?)
        {
            self.background.verify_soon();
        }
        Ok(())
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

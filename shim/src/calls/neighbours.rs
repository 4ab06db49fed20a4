//! Keeps all other containers off a container's exclusive CPUs, from before it starts.

use std::time::Duration;

use cri_shim_oci::plan::{CpuRole, Cpus};
use cri_shim_oci::{CpuSet, Plan, PlanError, RuntimeId};
use cri_shim_proto::cri::{Container, ContainerState, LinuxContainerResources};
use futures_util::{StreamExt, TryStreamExt, stream};
use slab::Slab;
use tokio::sync::watch;
use tokio::time::timeout;

use super::Shim;
use super::limits::{Parts, cpus_of};
use crate::activity;
use crate::features::is_kubelets;
use crate::plans::Planned;
use crate::refusal::Refusal;
use crate::runtime::HandlerKind;

/// For starts that are under way to end, so that those containers can be moved too.
const PATIENCE: Duration = Duration::from_secs(10);
/// Each update is a runc process.
const UPDATES_AT_ONCE: usize = 8;

/// The CPUs of each shared container that is being started; `None` until they are chosen.
#[derive(Default)]
pub(super) struct SharedStarts(watch::Sender<Slab<Option<CpuSet>>>);

pub(super) struct SharedStart<'a>(&'a SharedStarts, usize);

impl Drop for SharedStart<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|starts| drop(starts.remove(self.1)));
    }
}

impl Shim {
    /// Gives a created container the shared CPUs as they are now.
    pub(super) async fn begin_shared_start(
        &self,
        planned: &Planned,
        plan: &mut Plan,
    ) -> Result<SharedStart<'_>, Refusal> {
        // Listed before it reads the pool, so that no exclusive start slips in between.
        let (starts, mut key) = (&self.shared_starts, 0);
        starts.0.send_modify(|starts| key = starts.insert(None));
        let under_way = SharedStart(starts, key);
        *plan = (self.refresh(planned, Parts::Cpus).await)
            .inspect_err(|_| self.reconcile_soon.notify_one())?;
        let allowed = plan.cpus.clone().unwrap_or_default().allowed;
        starts.0.send_modify(|starts| starts[key] = Some(allowed));

        // Also when the plan has not changed now: an earlier attempt may have changed it.
        let resources = LinuxContainerResources {
            cpuset_cpus: cpus_of(plan),
            ..LinuxContainerResources::default()
        };
        if let Err(status) = self.runtime.update(&planned.id, resources).await {
            // The runtime itself says best why a container in another state cannot start.
            let found = self.runtime.container(planned.id.as_str()).await?;
            if found.is_some_and(|found| found.state() == ContainerState::ContainerCreated) {
                let reason = status.message();
                return Err(Refusal::Unmet(format!("cannot set its CPUs: {reason}")));
            }
        }
        Ok(under_way)
    }

    /// Returns once no shared container can run on `cpus`.
    pub(super) async fn clear_cpus(&self, cpus: &CpuSet) -> Result<(), Refusal> {
        let mut starts = self.shared_starts.0.subscribe();
        let avoids = |start: &Option<CpuSet>| {
            start
                .as_ref()
                .is_some_and(|s| s.shared_with(cpus).is_empty())
        };
        let is_clear = |starts: &Slab<_>| starts.iter().all(|(_, start)| avoids(start));
        let cleared = timeout(PATIENCE, async { starts.wait_for(is_clear).await.is_ok() });
        if activity::waiting_for("other containers' starts", cleared)
            .await
            .is_err()
        {
            return Err(Refusal::Unmet(format!(
                "another container has been starting on its CPUs {cpus} for {PATIENCE:?}; try again"
            )));
        }
        let containers = self.runtime.containers().await?;
        let running = containers
            .into_iter()
            .filter(|c| c.state() == ContainerState::ContainerRunning);
        let settle = |container: Container| async move {
            self.move_aside(&container).await.map_err(|refusal| {
                let (id, name) = (container.id, container.metadata.unwrap_or_default().name);
                Refusal::Unmet(format!(
                    "container {name} ({id:.13}) does not leave its CPUs {cpus}: {refusal}"
                ))
            })
        };
        let moves = stream::iter(running)
            .map(settle)
            .buffer_unordered(UPDATES_AT_ONCE);
        moves.try_collect().await
    }

    async fn move_aside(&self, container: &Container) -> Result<(), Refusal> {
        let Some(planned) = self.adopt(container).await? else {
            return Ok(());
        };
        let cpus = self.plans.read(&planned).ok().and_then(|plan| plan.cpus);
        match cpus.is_some_and(|cpus| cpus.role == CpuRole::Shared) {
            true => self.hold_limits(&planned, Parts::Cpus).await,
            false => Ok(()),
        }
    }

    /// The running container's plan. One that predates the static policy, or was made behind the
    /// shim's back, becomes a shared container when it is found on another's CPUs.
    pub(super) async fn adopt(&self, container: &Container) -> Result<Option<Planned>, Refusal> {
        let find = || self.plans.find(&container.id, &container.labels);
        let stored = |planned: &Option<Planned>| match planned.as_ref().map(|p| self.plans.read(p))
        {
            None | Some(Err(PlanError::Missing(_))) => Ok(None),
            Some(plan) => plan.map(Some),
        };
        let is_settled = |plan: &Option<Plan>| {
            let cpus = plan.as_ref().and_then(|plan| plan.cpus.as_ref());
            let has_kubelets_set =
                |cpus: &Cpus| is_kubelets(&container.labels) && !cpus.asked.is_empty();
            cpus.is_some_and(|cpus| cpus.role != CpuRole::Agent || has_kubelets_set(cpus))
        };
        let (policy, planned) = (self.policy(), find()?);
        if !policy.assigns_cpus() || is_settled(&stored(&planned)?) {
            return Ok(planned);
        }
        let (taken, id) = (
            self.features.cpu.taken()?,
            container.id.parse::<RuntimeId>()?,
        );
        if taken.is_empty() {
            return Ok(planned);
        }
        let runtime = self.runtime.profile().await?;
        let handler = self
            .sandbox(&container.pod_sandbox_id, &runtime)
            .await?
            .handler;
        let path = self.cgroups_path(&id).await?;
        let held = path
            .and_then(|path| self.node.cgroups.cpus(&path).ok())
            .unwrap_or_default();
        if runtime.handler_kind(&handler) == HandlerKind::Unknown
            || held.shared_with(&taken).is_empty()
        {
            return Ok(planned);
        }
        let pod = self.runtime.sandbox(&container.pod_sandbox_id).await?;
        let pod = pod.and_then(|pod| pod.metadata).unwrap_or_default();

        // Afresh, since another call may have done the same meanwhile.
        let _lock = self.plans.lock(&id).await;
        let planned = find()?;
        let plan = stored(&planned)?;
        if is_settled(&plan) {
            return Ok(planned);
        }
        let mut plan = plan.unwrap_or_else(|| Plan {
            pod: format!("{}/{}", pod.namespace, pod.name),
            pod_uid: pod.uid,
            container: container.metadata.clone().unwrap_or_default().name,
            verifiable: true,
            ..Plan::default()
        });
        plan.cpus = Some(Cpus {
            allowed: held.clone(),
            reserved: policy.cpu.reserved.clone(),
            role: CpuRole::Shared,
            asked: held,
            exclusive: 0,
        });
        match planned {
            Some(planned) => self.plans.write(&planned, &plan)?,
            None => self.run_dir.bind(&id, self.store(&plan)?.token)?,
        }
        Ok(find()?)
    }
}

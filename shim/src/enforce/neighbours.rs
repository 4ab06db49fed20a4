//! Keeps all other containers off a container's exclusive CPUs, from before it starts.

use std::sync::Arc;
use std::time::Duration;

use cri_shim_agent::Refusal;
use cri_shim_agent::cpu::{CpuRole, CpuSet, Cpus};
use cri_shim_oci::{Plan, PlanError, RuntimeId};
use cri_shim_proto::cri::{Container, ContainerState, LinuxContainerResources};
use futures_util::{StreamExt, TryStreamExt, stream};
use slab::Slab;
use tokio::sync::watch;
use tokio::time::timeout;

use super::limits::Parts;
use super::{Background, Limits};
use crate::activity;
use crate::config::LiveConfig;
use crate::edits::is_kubelets;
use crate::error::CallError;
use crate::machine::Machine;
use crate::node::runtime::{HandlerKind, Runtime};
use crate::node::sandboxes::Sandboxes;
use crate::node::snapshot::is_running;
use crate::state::cpus::ExclusiveCpus;
use crate::state::plans::{Planned, Plans};

/// For starts that are under way to end, so that those containers can be moved too.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Each update is a runc process.
const UPDATES_AT_ONCE: usize = 8;

pub struct Neighbours {
    pub config: LiveConfig,
    pub runtime: Arc<Runtime>,
    pub machine: Arc<Machine>,
    pub sandboxes: Arc<Sandboxes>,
    pub plans: Arc<Plans>,
    pub cpus: Arc<ExclusiveCpus>,
    pub limits: Arc<Limits>,
    pub background: Background,
    pub shared_starts: SharedStarts,
}

/// The CPUs of each shared container that is being started; `None` until they are chosen.
#[derive(Default)]
pub struct SharedStarts(watch::Sender<Slab<Option<CpuSet>>>);

pub struct SharedStart<'a>(&'a SharedStarts, usize);

impl Drop for SharedStart<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|starts| drop(starts.remove(self.1)));
    }
}

impl Neighbours {
    /// For a container that is about to start. The result is to be kept until it has.
    pub async fn make_room(
        &self,
        planned: &Planned,
        plan: &mut Plan,
    ) -> Result<Option<SharedStart<'_>>, CallError> {
        match &plan.cpus {
            Some(cpus) if cpus.role == CpuRole::Exclusive => {
                self.clear_cpus(&cpus.allowed).await.map(|()| None)
            }
            Some(cpus) if cpus.role == CpuRole::Shared => {
                self.begin_shared_start(planned, plan).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// A container that predates the policy may have landed on another's CPUs.
    pub fn started_without_plan(&self) {
        if self.config.get().assigns_cpus() {
            self.background.reconcile_soon();
        }
    }

    /// Gives a created container the shared CPUs as they are now.
    async fn begin_shared_start(
        &self,
        planned: &Planned,
        plan: &mut Plan,
    ) -> Result<SharedStart<'_>, CallError> {
        // Listed before it reads the pool, so that no exclusive start slips in between.
        let (starts, mut key) = (&self.shared_starts, 0);
        starts.0.send_modify(|starts| key = starts.insert(None));
        let under_way = SharedStart(starts, key);
        *plan = (self.limits.refresh(planned, Parts::Cpus).await)
            .inspect_err(|_| self.background.reconcile_soon())?;
        let allowed = plan.cpus.clone().unwrap_or_default().allowed;
        let cpuset_cpus = allowed.to_string();
        starts.0.send_modify(|starts| starts[key] = Some(allowed));

        // Also when the plan has not changed now: an earlier attempt may have changed it.
        let resources = LinuxContainerResources {
            cpuset_cpus,
            ..LinuxContainerResources::default()
        };
        if let Err(status) = self.runtime.update(&planned.id, resources).await {
            // The runtime itself says best why a container in another state cannot start.
            let found = self.runtime.container(planned.id.as_str()).await?;
            if found.is_some_and(|found| found.state() == ContainerState::ContainerCreated) {
                let reason = status.message();
                return Err(
                    Refusal::failed_precondition(format!("cannot set its CPUs: {reason}")).into(),
                );
            }
        }
        Ok(under_way)
    }

    /// Returns once no shared container can run on `cpus`.
    async fn clear_cpus(&self, cpus: &CpuSet) -> Result<(), CallError> {
        let mut starts = self.shared_starts.0.subscribe();
        let avoids = |start: &Option<CpuSet>| {
            start
                .as_ref()
                .is_some_and(|s| s.shared_with(cpus).is_empty())
        };
        let is_clear = |starts: &Slab<_>| starts.iter().all(|(_, start)| avoids(start));
        let cleared = timeout(TIMEOUT, async { starts.wait_for(is_clear).await.is_ok() });
        if activity::waiting_for("other containers' starts", cleared)
            .await
            .is_err()
        {
            return Err(Refusal::failed_precondition(format!(
                "another container has been starting on its CPUs {cpus} for {TIMEOUT:?}"
            ))
            .way_out("try again")
            .into());
        }
        let snapshot = self.runtime.snapshot().await?;
        let running = Vec::from_iter(
            snapshot
                .containers()
                .await?
                .iter()
                .filter(|c| is_running(c))
                .cloned(),
        );
        let settle = |container: Container| async move {
            self.move_aside(&container).await.map_err(|refusal| {
                let (id, name) = (container.id, container.metadata.unwrap_or_default().name);
                Refusal::failed_precondition(format!(
                    "container {name} ({id:.13}) does not leave its CPUs {cpus}: {refusal}"
                ))
                .into()
            })
        };
        let moves = stream::iter(running)
            .map(settle)
            .buffer_unordered(UPDATES_AT_ONCE);
        moves.try_collect().await
    }

    async fn move_aside(&self, container: &Container) -> Result<(), CallError> {
        let Some(planned) = self.adopt(container).await? else {
            return Ok(());
        };
        match self
            .plans
            .read(&planned)
            .is_ok_and(|plan| plan.cpu_role() == Some(CpuRole::Shared))
        {
            true => self.limits.hold_parts(&planned, Parts::Cpus).await,
            false => Ok(()),
        }
    }

    /// The running container's plan. One that predates the static policy, or was made behind the
    /// shim's back, becomes a shared container when it is found on another's CPUs.
    pub(super) async fn adopt(&self, container: &Container) -> Result<Option<Planned>, CallError> {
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
        let (policy, planned) = (self.config.get(), find()?);
        if !policy.assigns_cpus() || is_settled(&stored(&planned)?) {
            return Ok(planned);
        }
        let (taken, id) = (self.cpus.taken()?, container.id.parse::<RuntimeId>()?);
        if taken.is_empty() {
            return Ok(planned);
        }
        let runtime = self.runtime.profile().await?;
        let sandbox = self
            .sandboxes
            .get(&container.pod_sandbox_id, &runtime)
            .await?
            .unwrap_or_default();
        let path = self.limits.cgroups_path(&id).await?;
        let held = path
            .and_then(|path| self.machine.cgroups.cpus(&path).ok())
            .unwrap_or_default();
        if runtime.handler_kind(&sandbox.handler) == HandlerKind::Unknown
            || held.shared_with(&taken).is_empty()
        {
            return Ok(planned);
        }
        let pod = sandbox.metadata.unwrap_or_default();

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
            None => self
                .plans
                .run_dir()
                .bind(&id, self.plans.store(&plan)?.token)?,
        }
        Ok(find()?)
    }
}

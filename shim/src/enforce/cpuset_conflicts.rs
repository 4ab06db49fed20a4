//! Keeps all other containers off a container's exclusive CPUs, from before it starts.

use std::sync::Arc;
use std::time::Duration;

use cri_shim_agent::Refusal;
use cri_shim_agent::cpu::{CpuRole, CpuSet, conflicts, is_kubelets};
use cri_shim_agent::plan::Plan;
use cri_shim_agent::runtime::HandlerKind;
use cri_shim_oci::{PlanError, RuntimeId};
use cri_shim_proto::cri::{Container, ContainerState, LinuxContainerResources};
use futures_util::{StreamExt, TryStreamExt, stream};
use slab::Slab;
use tokio::sync::watch;
use tokio::time::timeout;

use super::limits::Parts;
use super::{Background, Limits};
use crate::activity;
use crate::config::LiveConfig;
use crate::error::CallError;
use crate::machine::Machine;
use crate::node::runtime::Runtime;
use crate::node::sandboxes::Sandboxes;
use crate::state::cpus::ExclusiveCpus;
use crate::state::plans::{Planned, Plans};

/// How long the starts that are under way may take to end, so that those containers can be moved too.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Each update is a runc process.
const UPDATES_AT_ONCE: usize = 8;

pub(crate) struct CpusetConflicts {
    pub config: LiveConfig,
    pub runtime: Arc<Runtime>,
    pub machine: Arc<Machine>,
    pub sandboxes: Arc<Sandboxes>,
    pub plans: Arc<Plans>,
    pub cpus: Arc<ExclusiveCpus>,
    pub limits: Arc<Limits>,
    pub background: Background,
    pub(crate) shared_starts: SharedStarts,
}

/// The CPUs of each shared container that is being started; `None` until they are chosen.
#[derive(Default)]
pub(crate) struct SharedStarts(watch::Sender<Slab<Option<CpuSet>>>);

pub(crate) struct SharedStart<'a> {
    all: &'a SharedStarts,
    key: usize,
}

impl Drop for SharedStart<'_> {
    fn drop(&mut self) {
        self.all
            .0
            .send_modify(|starts| drop(starts.remove(self.key)));
    }
}

impl CpusetConflicts {
    /// Prepares the CPUs of a container that is about to start. The result is kept until it has.
    pub(crate) async fn make_room(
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
    pub(crate) fn started_without_plan(&self) {
        if self.config.get().assigns_cpus() {
            self.background.verify_soon();
        }
    }

    /// Gives a created container the shared CPUs as they are now.
    async fn begin_shared_start(
        &self,
        planned: &Planned,
        plan: &mut Plan,
    ) -> Result<SharedStart<'_>, CallError> {
        // The start is listed before it reads the pool, so that no exclusive start slips in between.
        let starts = &self.shared_starts;
        let mut key = 0;
        starts.0.send_modify(|starts| key = starts.insert(None));
        let under_way = SharedStart { all: starts, key };
        let refreshed = self.limits.refresh(planned, Parts::Cpus).await;
        *plan = refreshed.inspect_err(|_| self.background.verify_soon())?;
        let allowed = plan.cpus.clone().unwrap_or_default().allowed;
        let cpuset_cpus = allowed.to_string();
        starts.0.send_modify(|starts| starts[key] = Some(allowed));

        // The update is sent even if the plan has not changed: an earlier attempt may have changed it.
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
        let is_clear = |starts: &Slab<Option<CpuSet>>| {
            let mut chosen = starts.iter().map(|(_, chosen)| chosen.as_ref());
            !chosen.any(|chosen| conflicts::start_may_overlap(chosen, cpus))
        };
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
        let snapshot = self.runtime.snapshot().await?.with_containers().await?;
        let move_aside = |container: Container| async move {
            self.fit_to_shared_cpus(&container).await.map_err(|error| {
                let name = container.metadata.unwrap_or_default().name;
                let id = container.id;
                Refusal::failed_precondition(format!(
                    "container {name} ({id:.13}) does not leave its CPUs {cpus}: {error}"
                ))
                .into()
            })
        };
        let moves = stream::iter(snapshot.into_running()).map(move_aside);
        moves.buffer_unordered(UPDATES_AT_ONCE).try_collect().await
    }

    /// Gives a running container the shared CPUs as they are now, if it is a shared container or
    /// has to become one.
    pub(super) async fn fit_to_shared_cpus(&self, container: &Container) -> Result<(), CallError> {
        let found = self.plans.find(&container.id, &container.labels)?;
        let plan = found.as_ref().and_then(|found| self.plans.read(found).ok());
        let is_shared = |plan: &Plan| plan.cpu_role() == Some(CpuRole::Shared);
        let shared = match self.adopt(container, plan.as_ref()).await? {
            Some(adopted) => Some(adopted),
            None => found.filter(|_| plan.as_ref().is_some_and(is_shared)),
        };
        match shared {
            Some(planned) => self.limits.reapply_parts(&planned, Parts::Cpus).await,
            None => Ok(()),
        }
    }

    /// A running container that predates the static policy, or was made behind the shim's back,
    /// becomes a shared container when it is found on another's CPUs. Returns it if its plan is no
    /// longer `plan`, which is `None` if it has none that could be read.
    pub(super) async fn adopt(
        &self,
        container: &Container,
        plan: Option<&Plan>,
    ) -> Result<Option<Planned>, CallError> {
        let policy = self.config.get();
        if !policy.assigns_cpus() || plan.is_some_and(|plan| is_managed(container, plan)) {
            return Ok(None);
        }
        if plan.is_none() {
            // A plan that is there and cannot be read may name any CPU, which is an error.
            self.find_and_read(container)?;
        }
        let exclusive = self.cpus.taken()?;
        if exclusive.is_empty() {
            return Ok(None);
        }
        let id: RuntimeId = container.id.parse()?;
        let runtime = self.runtime.profile().await?;
        let sandbox = self.sandboxes.get(&container.pod_sandbox_id, &runtime);
        let sandbox = sandbox.await?.unwrap_or_default();
        if runtime.handler_kind(&sandbox.handler) == HandlerKind::Unknown {
            return Ok(None);
        }
        let path = self
            .limits
            .cgroups_path(&id, &self.plans.receipt(&id))
            .await?;
        let current = path.and_then(|path| self.machine.cgroups.cpus(&path).ok());
        let current = current.unwrap_or_default();
        let Some(cpus) = conflicts::adopt(current, &exclusive, &policy.cpu.reserved) else {
            return Ok(None);
        };

        // The plan is read afresh, since another call may have adopted the container meanwhile.
        let _lock = self.plans.lock(&id).await;
        let (planned, plan) = self.find_and_read(container)?;
        if plan
            .as_ref()
            .is_some_and(|plan| is_managed(container, plan))
        {
            return Ok(planned);
        }
        let pod = sandbox.metadata.unwrap_or_default();
        let mut plan = plan.unwrap_or_else(|| Plan {
            pod: format!("{}/{}", pod.namespace, pod.name),
            pod_uid: pod.uid,
            container: container.metadata.clone().unwrap_or_default().name,
            verifiable: true,
            ..Plan::default()
        });
        plan.cpus = Some(cpus);
        if let Some(planned) = planned {
            self.plans.write(&planned, &plan)?;
            return Ok(Some(planned));
        }
        let planned = Planned {
            id,
            token: self.plans.store(&plan)?.token,
            labels: container.labels.clone(),
        };
        self.plans.bind(&planned)?;
        Ok(Some(planned))
    }

    /// A container may name a plan that is missing.
    fn find_and_read(
        &self,
        container: &Container,
    ) -> Result<(Option<Planned>, Option<Plan>), CallError> {
        let planned = self.plans.find(&container.id, &container.labels)?;
        let plan = match planned.as_ref().map(|planned| self.plans.read(planned)) {
            None | Some(Err(PlanError::Missing(_))) => None,
            Some(plan) => Some(plan?),
        };
        Ok((planned, plan))
    }
}

fn is_managed(container: &Container, plan: &Plan) -> bool {
    let is_from_kubelet = is_kubelets(&container.labels);
    let cpus = plan.cpus.as_ref();
    cpus.is_some_and(|cpus| conflicts::is_managed(cpus, is_from_kubelet))
}

//! Reserves and starts what a decision names. It is the only step of an edit that changes the node.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cri_shim_agent::Refusal;
use cri_shim_agent::cpu::CpuRole;
use cri_shim_agent::decide::{ContainerDecision, SandboxDecision, Update, Warning};
use cri_shim_agent::gc::Owner;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::pod::Pod;
use cri_shim_agent::userns::id_range::IdRange;
use cri_shim_agent::userns::layers::FuseVolume;
use cri_shim_oci::RuntimeId;
use cri_shim_proto::cri::ContainerConfig;
use tracing::warn;

use super::gather::{self, about_container, about_pod};
use super::{Host, ThisNode};
use crate::config::{Config, LiveConfig};
use crate::error::CallError;
use crate::machine::Machine;
use crate::metrics::{self, Event};
use crate::node::runtime::Runtime;
use crate::state::collector::Collector;
use crate::state::cpus::ExclusiveCpus;
use crate::state::fuse_mounts::{FuseMounts, Part, Spec, Wanted};
use crate::state::id_ranges::IdRanges;
use crate::state::pending::Reservation;
use crate::state::plans::Plans;
use crate::state::pool::Pool;

pub struct Edits {
    pub node: ThisNode,
    pub id_ranges: Arc<IdRanges>,
    pub cpus: Arc<ExclusiveCpus>,
    pub fuse_mounts: Arc<FuseMounts>,
    has_told_of_kubelet: AtomicBool,
}

/// The name under which a container holds CPUs and devices.
pub fn owner_of(pod: &Pod, container: &ContainerConfig) -> Result<Owner, CallError> {
    match pod.sandbox.id.parse::<RuntimeId>() {
        Ok(_) => Ok(Owner::new(&pod.sandbox.id, container.name())),
        Err(_) => Err(Refusal::failed_precondition("the runtime does not know its pod").into()),
    }
}

impl Edits {
    pub fn new(
        config: &LiveConfig,
        runtime: &Arc<Runtime>,
        machine: &Arc<Machine>,
        plans: &Arc<Plans>,
    ) -> Self {
        let at_start = config.get();
        let id_ranges = Arc::new(IdRanges::new(&at_start, runtime));
        let cpus = Arc::new(ExclusiveCpus::new(runtime, machine, plans));
        Self {
            node: ThisNode {
                config: config.clone(),
                host: Host::new(&at_start, Arc::clone(machine)),
                runtime: Arc::clone(runtime),
                id_ranges: Arc::clone(&id_ranges),
                cpus: Arc::clone(&cpus),
            },
            id_ranges,
            cpus,
            fuse_mounts: Arc::new(FuseMounts::new(&at_start, runtime)),
            has_told_of_kubelet: AtomicBool::new(false),
        }
    }

    /// Reserves the pod's host ids, and returns them unless they are the kubelet's.
    pub(crate) async fn carry_out_sandbox(
        &self,
        pod: &Pod,
        decision: &SandboxDecision,
        reservation: &mut Reservation,
    ) -> Result<Option<IdRange>, CallError> {
        let Some(request) = &decision.host_ids else {
            return Ok(None);
        };
        let range = self.id_ranges.serve(request, &pod.policy, reservation);
        range.await.map_err(about_pod(pod))
    }

    /// Starts the container's FUSE layers and reserves its CPUs, which completes its plan.
    pub(crate) async fn carry_out_container(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        decision: ContainerDecision,
        reservation: &mut Reservation,
    ) -> Result<Plan, CallError> {
        let mut plan = decision.plan;
        self.log(&decision.warnings, &plan);
        let about = about_container(container);

        let volumes = decision.fuse_volumes;
        let wanted = volumes.iter().map(|volume| wanted(pod, volume)).collect();
        let mount_points = self.fuse_mounts.provide(wanted).await.map_err(&about)?;
        for (volume, point) in volumes.iter().zip(mount_points) {
            volume.set_mount_point(point.display().to_string(), &mut plan);
        }

        if let Some(request) = &decision.exclusive_cpus {
            let owner = owner_of(pod, container).map_err(&about)?;
            let cpus = self.cpus.assign(&owner, request, reservation).await;
            plan.cpus = Some(request.granted(cpus.map_err(&about)?));
        } else if plan.cpu_role() == Some(CpuRole::Shared) {
            // Its start reads the record, to see which CPUs are still shared by then.
            self.cpus.ensure_known().await.map_err(&about)?;
        }
        Ok(plan)
    }

    /// Brings `plan` up to date as far as it can, and returns the first failure.
    pub(crate) async fn update_plan(
        &self,
        update: Update<'_>,
        plan: &mut Plan,
    ) -> Result<(), CallError> {
        let mut warnings = Vec::new();
        let result = gather::update(&self.node, update, plan, &mut warnings).await;
        self.log(&warnings, plan);
        result
    }

    fn log(&self, warnings: &[Warning], plan: &Plan) {
        let Plan { pod, container, .. } = plan;
        for warning in warnings {
            match warning {
                Warning::PredatesPolicy => warn!(
                    pod,
                    "runs without a user namespace until it is re-created: it predates the policy"
                ),
                Warning::VolumeMayNotWork(fault) => {
                    warn!(
                        pod,
                        container,
                        fault = fault.to_string(),
                        "a volume may not work"
                    );
                }
                Warning::CdiDeviceMayNotWork(fault) => {
                    warn!(
                        pod,
                        container,
                        fault = fault.to_string(),
                        "a CDI device may not work"
                    );
                }
                Warning::KubeletAssignsCpus => {
                    if !self.has_told_of_kubelet.swap(true, Ordering::Relaxed) {
                        warn!(
                            "the kubelet's own static CPU policy is on, so cri-shim keeps the \
                             kubelet's sets; set [cpu] policy = \"none\""
                        );
                    }
                }
                Warning::KeepsMemoryRequest(reason) => {
                    let reason = reason.to_string();
                    warn!(pod, container, reason, "keeping the earlier memory request");
                }
                Warning::UpdateOnReservedCpus(reason) => {
                    metrics::count(Event::UpdateOnReservedCpus);
                    let reason = reason.to_string();
                    warn!(pod, container, reason, "forwarding a cpuset unchanged");
                }
            }
        }
    }

    pub(crate) fn collectors(&self) -> [Arc<dyn Collector>; 2] {
        [self.id_ranges.clone(), self.cpus.clone()]
    }

    /// Those that are configured or in use.
    pub async fn pools(&self, config: &Config) -> Vec<Pool> {
        let mut pools = Vec::new();
        for collector in self.collectors() {
            pools.extend(collector.pools(config).await);
        }
        pools
    }
}

fn wanted(pod: &Pod, volume: &FuseVolume) -> Wanted {
    let origin = &volume.origin;
    Wanted {
        name: format!("{} ({})", volume.container_path, volume.host_path),
        spec: Spec {
            sandbox_id: pod.sandbox.id.clone(),
            source: origin.volume.clone(),
            file: origin.file,
            mapping: volume.mapping.clone(),
            mounts: Some(origin.mounts.clone()),
        },
        part: (volume.real != origin.volume).then(|| Part {
            original: volume.real.clone(),
            within: origin.within.clone(),
        }),
        nested: volume.nested.clone(),
    }
}

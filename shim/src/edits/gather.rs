//! Runs the rules of `agent`, and answers their questions. Nothing here changes the node.

use std::path::PathBuf;

use cri_shim_agent::cpu::{CpuRequest, CpuSet};
use cri_shim_agent::decide::{self, ContainerDecision, SandboxDecision, Update, Warning};
use cri_shim_agent::facts::{Decided, Facts, Finding, Question, Undecided};
use cri_shim_agent::gc::Owner;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::pod::Pod;
use cri_shim_agent::policy::Policy;
use cri_shim_agent::userns::id_range::{HostIdsRequest, IdRange};
use cri_shim_proto::cri::{ContainerConfig, ImageSpec};
use tonic::async_trait;

use super::host::{self, Host};
use crate::error::CallError;
use crate::node::runtime::maps_mounts;

/// A node, real or imagined, that can be asked and cannot be changed. Most methods answer the
/// [`Question`] of their name.
#[async_trait]
pub trait Node: Sync {
    /// What even an imagined node takes from this machine.
    fn host(&self) -> &Host;

    /// One finding for each path.
    async fn mounts(&self, paths: Vec<PathBuf>) -> Vec<Finding>;

    fn has_fuse(&self) -> bool;

    async fn earlier_mounts(&self, sandbox_id: &str) -> Result<Vec<PathBuf>, CallError>;

    async fn earlier_range(&self, pod: &str) -> Result<Option<IdRange>, CallError>;

    async fn image_volumes(&self, image: Option<ImageSpec>) -> Result<Vec<String>, CallError>;

    async fn exclusive_cpus(&self) -> Result<CpuSet, CallError>;

    /// The range that the pod would get; `None` if the kubelet's ids would stand.
    async fn range_for(
        &self,
        request: &HostIdsRequest,
        policy: &Policy,
    ) -> Result<Option<IdRange>, CallError>;

    /// The CPUs that the container would get for itself.
    async fn cpus_for(&self, owner: &Owner, request: &CpuRequest) -> Result<CpuSet, CallError>;
}

pub async fn sandbox(node: &dyn Node, pod: &Pod) -> Result<SandboxDecision, CallError> {
    let decided = run(node, |facts| decide::sandbox(pod, facts)).await;
    decided.map_err(about_pod(pod))
}

pub(crate) async fn container(
    node: &dyn Node,
    pod: &Pod,
    container: &ContainerConfig,
) -> Result<ContainerDecision, CallError> {
    let decided = run(node, |facts| decide::container(pod, container, facts)).await;
    decided.map_err(about_container(container))
}

/// Brings `plan` up to date as far as it can, and returns the first failure.
pub(super) async fn update(
    node: &dyn Node,
    update: Update<'_>,
    plan: &mut Plan,
    warnings: &mut Vec<Warning>,
) -> Result<(), CallError> {
    let mut result = Ok(());
    for rule in decide::UPDATES {
        match run(node, |facts| rule(plan, update, facts)).await {
            Ok((updated, more)) => {
                *plan = updated;
                warnings.extend(more);
            }
            Err(error) => result = result.and(Err(error)),
        }
    }
    result
}

/// The range that the shim would give the pod, if any.
pub async fn forecast_sandbox(node: &dyn Node, pod: &Pod) -> Result<Option<IdRange>, CallError> {
    let Some(request) = sandbox(node, pod).await?.host_ids else {
        return Ok(None);
    };
    let range = node.range_for(&request, &pod.policy).await;
    range.map_err(about_pod(pod))
}

/// The plan that the container would get. `owner` tells it from others that ask for exclusive CPUs.
pub async fn forecast_container(
    node: &dyn Node,
    pod: &Pod,
    config: &ContainerConfig,
    owner: &Owner,
) -> Result<Plan, CallError> {
    let mut decision = container(node, pod, config).await?;
    if let Some(request) = &decision.exclusive_cpus {
        let cpus = node.cpus_for(owner, request).await;
        decision.plan.cpus = Some(request.granted(cpus.map_err(about_container(config))?));
    }
    Ok(decision.plan)
}

pub(super) fn about_pod(pod: &Pod) -> impl Fn(CallError) -> CallError {
    |error| error.about(format_args!("pod {}", pod.name()))
}

pub(super) fn about_container(container: &ContainerConfig) -> impl Fn(CallError) -> CallError {
    |error| error.about(format_args!("container {}", container.name()))
}

/// Runs `rule` until it has the facts that it needs. Each round adds one, so there are few.
async fn run<T>(
    node: &dyn Node,
    rule: impl Fn(&Facts) -> Decided<T> + Send,
) -> Result<T, CallError> {
    let mut facts = Facts::default();
    loop {
        let question = match rule(&facts) {
            Ok(decided) => return Ok(decided),
            Err(Undecided::Refused(refusal)) => return Err(refusal.into()),
            Err(Undecided::Needs(question)) => question,
        };
        answer(node, question, &mut facts).await?;
    }
}

async fn answer(node: &dyn Node, question: Question, facts: &mut Facts) -> Result<(), CallError> {
    let machine = &node.host().machine;
    match question {
        Question::Mounts(paths) => {
            let findings = node.mounts(paths.clone()).await;
            assert_eq!(findings.len(), paths.len(), "or it would be asked for ever");
            facts.mounts.extend(paths.into_iter().zip(findings));
        }
        Question::Files(paths) => {
            for path in paths {
                let status = host::file_status(&path);
                facts.files.insert(path, status);
            }
        }
        Question::DevicesBelow(paths) => {
            for path in paths {
                let devices = host::devices_below(&path);
                facts.devices_below.insert(path, devices);
            }
        }
        Question::HasFuse => facts.has_fuse = Some(node.has_fuse()),
        Question::HasCgroupV2 => facts.has_cgroup_v2 = Some(machine.has_cgroup_v2()),
        Question::EarlierMounts { sandbox_id } => {
            facts.earlier_mounts = Some(node.earlier_mounts(&sandbox_id).await?);
        }
        Question::EarlierRange { pod } => {
            facts.earlier_range = Some(node.earlier_range(&pod).await?);
        }
        Question::OciRuntimeMaps { binary } => {
            facts.oci_runtime_maps = Some(maps_mounts(&binary).await);
        }
        Question::ImageVolumes(image) => {
            facts.image_volumes = Some(node.image_volumes(image).await?);
        }
        Question::CdiDevices(names) => {
            facts.cdi_devices = Some(node.host().cdi_devices(&names).await?);
        }
        Question::Memory => facts.memory = Some((machine.capacity()?, machine.swap_control)),
        Question::PresentCpus => facts.present_cpus = Some(machine.present_cpus()?),
        Question::UsableCpus => facts.usable_cpus = Some(machine.cpus()?),
        Question::ExclusiveCpus => facts.exclusive_cpus = Some(node.exclusive_cpus().await?),
    }
    Ok(())
}

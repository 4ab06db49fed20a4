//! Writes a plan into a CRI request. Every field that the shim does not own survives.

pub mod devices;
mod limits;
mod privileged;
mod user_namespace;

use cri_shim_agent::decide::{OWN_KEYS, SandboxDecision};
use cri_shim_agent::plan::{PLAN_LABEL, Plan, TRIPWIRE};
use cri_shim_agent::pod::Pod;
use cri_shim_agent::sandbox::RANGE_LABEL;
use cri_shim_agent::userns::id_range::IdRange;
use cri_shim_agent::userns::sysctls::PING_GROUP_RANGE;
use cri_shim_oci::PlanToken;
use cri_shim_proto::cri::{
    ContainerConfig, CreateContainerRequest, LinuxContainerConfig, LinuxPodSandboxConfig, Mount,
    PodSandboxConfig,
};
use cri_shim_proto::{DecodeError, Editor};

pub(crate) use self::limits::update;
use crate::node::runtime::CRI_O_HANDLER;

type Edited = Result<(), DecodeError>;

fn is_ours(key: &[u8]) -> bool {
    OWN_KEYS.iter().any(|ours| ours.as_bytes() == key)
}

pub fn sandbox(
    config: &mut Editor<PodSandboxConfig>,
    decision: &SandboxDecision,
    range: Option<IdRange>,
) -> Edited {
    sandbox_labels(config, range)?;
    config.remove_keys(PodSandboxConfig::ANNOTATIONS, |key| {
        key == CRI_O_HANDLER.as_bytes()
    })?;
    if let Some(groups) = &decision.ping_group_range {
        config.nested(PodSandboxConfig::LINUX, |linux| {
            linux.insert(LinuxPodSandboxConfig::SYSCTLS, PING_GROUP_RANGE, groups)
        })?;
    }
    if let Some(range) = range {
        user_namespace::sandbox(config, &range.mapping())?;
    }
    if decision.drops_privileged {
        privileged::sandbox(config)?;
    }
    Ok(())
}

fn sandbox_labels(config: &mut Editor<PodSandboxConfig>, range: Option<IdRange>) -> Edited {
    config.remove_keys(PodSandboxConfig::LABELS, is_ours)?;
    config.remove_keys(PodSandboxConfig::ANNOTATIONS, is_ours)?;
    let Some(range) = range else { return Ok(()) };
    config.insert(PodSandboxConfig::LABELS, RANGE_LABEL, &range.to_string())
}

/// Takes out the keys that only the shim may set, and names the container's plan.
pub(crate) fn label(config: &mut Editor<ContainerConfig>, token: Option<PlanToken>) -> Edited {
    config.remove_keys(ContainerConfig::LABELS, is_ours)?;
    config.remove_keys(ContainerConfig::ANNOTATIONS, is_ours)?;
    let Some(token) = token else { return Ok(()) };
    config.insert(ContainerConfig::LABELS, PLAN_LABEL, &token.to_string())
}

/// `sent` is the request's container, decoded.
pub(crate) fn create(
    request: &mut Editor<CreateContainerRequest>,
    pod: &Pod,
    sent: &ContainerConfig,
    plan: &Plan,
    token: Option<PlanToken>,
) -> Edited {
    request.nested(CreateContainerRequest::CONFIG, |config| {
        label(config, token)?;
        container(config, sent, plan)
    })?;
    // containerd compares the container's user namespace with this copy, not with its own.
    request.nested(CreateContainerRequest::SANDBOX_CONFIG, |config| {
        sandbox_labels(config, pod.sandbox.range)?;
        match &plan.user_namespace {
            Some(planned) if planned.assigned => user_namespace::sandbox(config, &planned.mapping),
            _ => Ok(()),
        }
    })
}

fn container(config: &mut Editor<ContainerConfig>, sent: &ContainerConfig, plan: &Plan) -> Edited {
    if plan.is_empty() {
        return Ok(());
    }
    // This comes first, while the request's mounts have the positions that they were sent in.
    if let Some(planned) = &plan.user_namespace {
        user_namespace::container(config, sent, planned)?;
    }
    if plan.privileged().is_some() {
        privileged::container(config)?;
    }
    if let Some(planned) = &plan.devices {
        devices::container(config, planned, plan.user_namespace.as_ref())?;
    }
    if plan.needs_wrapper() {
        let tripwire = bind_mount("/dev/null", TRIPWIRE, true);
        config.extend(ContainerConfig::MOUNTS, [tripwire]);
    }
    let sent = sent.resources().cloned().unwrap_or_default();
    config.nested(ContainerConfig::LINUX, |linux| {
        linux.nested(LinuxContainerConfig::RESOURCES, |resources| {
            limits::create(resources, &sent, plan)
        })
    })
}

fn bind_mount(host_path: &str, container_path: &str, readonly: bool) -> Mount {
    Mount {
        host_path: host_path.into(),
        container_path: container_path.into(),
        readonly,
        ..Mount::default()
    }
}

//! Writes a plan into a CRI request. Every field that the shim does not own survives.

use cri_shim_agent::userns::id_range::IdRange;
use cri_shim_agent::userns::sysctls::PING_GROUP_RANGE;
use cri_shim_oci::plan::{PLAN_LABEL, TRIPWIRE};
use cri_shim_oci::{Plan, PlanToken};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{
    ContainerConfig, CreateContainerRequest, LinuxContainerConfig, LinuxContainerResources,
    LinuxPodSandboxConfig, Mount, PodSandboxConfig,
};

use super::edit::Edited;
use super::{Edits, Pod, SandboxPlan, userns};
use crate::node::runtime::CRI_O_HANDLER;
use crate::node::sandboxes::RANGE_LABEL;

/// Keys that only the shim may set.
pub(super) fn is_ours(key: &[u8]) -> bool {
    [PLAN_LABEL, RANGE_LABEL]
        .iter()
        .any(|ours| ours.as_bytes() == key)
}

pub fn sandbox(config: &mut Editor<PodSandboxConfig>, plan: &SandboxPlan) -> Edited {
    sandbox_labels(config, plan.range)?;
    config.remove_keys(PodSandboxConfig::ANNOTATIONS, |key| {
        key == CRI_O_HANDLER.as_bytes()
    })?;
    if let Some(groups) = &plan.ping_group_range {
        config.nested(PodSandboxConfig::LINUX, |linux| {
            linux.insert(LinuxPodSandboxConfig::SYSCTLS, PING_GROUP_RANGE, groups)
        })?;
    }
    let mapping = plan.range.map(IdRange::mapping);
    mapping.map_or(Ok(()), |mapping| {
        userns::rewrite::sandbox(config, &mapping, plan.drops_privileged)
    })
}

fn sandbox_labels(config: &mut Editor<PodSandboxConfig>, range: Option<IdRange>) -> Edited {
    config.remove_keys(PodSandboxConfig::LABELS, is_ours)?;
    config.remove_keys(PodSandboxConfig::ANNOTATIONS, is_ours)?;
    let Some(range) = range else { return Ok(()) };
    config.insert(PodSandboxConfig::LABELS, RANGE_LABEL, &range.to_string())
}

/// Takes out the keys that only the shim may set, and names the container's plan.
pub fn label(config: &mut Editor<ContainerConfig>, token: Option<PlanToken>) -> Edited {
    config.remove_keys(ContainerConfig::LABELS, is_ours)?;
    config.remove_keys(ContainerConfig::ANNOTATIONS, is_ours)?;
    token.map_or(Ok(()), |token| {
        config.insert(ContainerConfig::LABELS, PLAN_LABEL, &token.to_string())
    })
}

impl Edits {
    /// `sent` is the request's container, decoded.
    pub fn rewrite_create(
        &self,
        request: &mut Editor<CreateContainerRequest>,
        pod: &Pod,
        sent: &ContainerConfig,
        plan: &Plan,
        token: Option<PlanToken>,
    ) -> Edited {
        request.nested(CreateContainerRequest::CONFIG, |config| {
            label(config, token)?;
            if plan.is_empty() {
                return Ok(());
            }
            self.all
                .iter()
                .try_for_each(|edit| edit.rewrite(config, sent, plan))?;
            if plan.needs_wrapper() {
                config.extend(
                    ContainerConfig::MOUNTS,
                    [bind_mount("/dev/null", TRIPWIRE, true)],
                );
            }
            let sent = sent.resources().cloned().unwrap_or_default();
            config.nested(ContainerConfig::LINUX, |linux| {
                linux.nested(LinuxContainerConfig::RESOURCES, |resources| {
                    self.all
                        .iter()
                        .try_for_each(|edit| edit.rewrite_resources(resources, &sent, plan, false))
                })
            })
        })?;
        // containerd compares the container's user namespace with this copy, not with its own.
        request.nested(CreateContainerRequest::SANDBOX_CONFIG, |config| {
            sandbox_labels(config, pod.sandbox.range)?;
            let supplied = plan.user_namespace.as_ref().filter(|n| n.assigned);
            supplied.map_or(Ok(()), |n| {
                userns::rewrite::sandbox(config, &n.mapping, false)
            })
        })
    }

    pub fn rewrite_update(
        &self,
        resources: &mut Editor<LinuxContainerResources>,
        sent: &LinuxContainerResources,
        plan: &Plan,
    ) -> Edited {
        self.all
            .iter()
            .try_for_each(|edit| edit.rewrite_resources(resources, sent, plan, true))
    }
}

pub(super) fn bind_mount(host_path: &str, container_path: &str, readonly: bool) -> Mount {
    Mount {
        host_path: host_path.into(),
        container_path: container_path.into(),
        readonly,
        ..Mount::default()
    }
}

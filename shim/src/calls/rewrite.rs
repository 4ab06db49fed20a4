//! Turns a plan into edits of a CRI request. No other code changes one.

use std::collections::HashSet;

use bytes::Bytes;
use cri_shim_agent::id_range::IdRange;
use cri_shim_agent::plugins::Grant;
use cri_shim_cdi::{ANNOTATION_PREFIX, ContainerEdits, DeviceNode};
use cri_shim_oci::plan::{
    self, CpuRole, IdSpan, Injector, PLAN_LABEL, SWAP_MAX, SwapControl, TRIPWIRE,
};
use cri_shim_oci::{Plan, PlanToken};
use cri_shim_proto::cri::{
    CdiDevice, ContainerConfig, Device, IdMapping, KeyValue, LinuxContainerConfig,
    LinuxContainerResources, LinuxContainerSecurityContext, LinuxPodSandboxConfig,
    LinuxSandboxSecurityContext, Mount, NamespaceMode, NamespaceOption, PodSandboxConfig,
    UserNamespace,
};
use cri_shim_proto::{DecodeError, Editor};

use crate::features::{RANGE_LABEL, SandboxPlan};
use crate::runtime::CRI_O_HANDLER;

type Edited = Result<(), DecodeError>;

/// Keys that only the shim may set.
fn is_ours(key: &[u8]) -> bool {
    [PLAN_LABEL, RANGE_LABEL]
        .iter()
        .any(|ours| ours.as_bytes() == key)
}

pub(super) fn sandbox(config: &mut Editor<PodSandboxConfig>, plan: &SandboxPlan) -> Edited {
    sandbox_labels(config, plan.range)?;
    config.remove_keys(PodSandboxConfig::ANNOTATIONS, |key| {
        key == CRI_O_HANDLER.as_bytes()
    })?;
    if plan.drops_privileged {
        config.nested(PodSandboxConfig::LINUX, |linux| {
            linux.nested(LinuxPodSandboxConfig::SECURITY_CONTEXT, |context| {
                context.clear(LinuxSandboxSecurityContext::PRIVILEGED);
                Ok(())
            })
        })?;
    }
    plan.range
        .map_or(Ok(()), |range| sandbox_mapping(config, &range.mapping()))
}

pub(super) fn sandbox_labels(
    config: &mut Editor<PodSandboxConfig>,
    range: Option<IdRange>,
) -> Edited {
    config.remove_keys(PodSandboxConfig::LABELS, is_ours)?;
    config.remove_keys(PodSandboxConfig::ANNOTATIONS, is_ours)?;
    let Some(range) = range else { return Ok(()) };
    config.insert(PodSandboxConfig::LABELS, RANGE_LABEL, &range.to_string())
}

pub(super) fn sandbox_mapping(
    config: &mut Editor<PodSandboxConfig>,
    mapping: &plan::IdMapping,
) -> Edited {
    config.nested(PodSandboxConfig::LINUX, |linux| {
        linux.nested(LinuxPodSandboxConfig::SECURITY_CONTEXT, |context| {
            context.nested(LinuxSandboxSecurityContext::NAMESPACE_OPTIONS, |options| {
                set_user_namespace(options, mapping)
            })
        })
    })
}

pub(super) fn strip_container(config: &mut Editor<ContainerConfig>) -> Edited {
    config.remove_keys(ContainerConfig::LABELS, is_ours)?;
    config.remove_keys(ContainerConfig::ANNOTATIONS, is_ours)
}

/// Adds what hosted plugins and drivers gave. As in CDI, it wins over the container's own.
pub(super) fn grant(config: &mut Editor<ContainerConfig>, grant: Grant) -> Edited {
    for (key, value) in &grant.annotations {
        config.insert(ContainerConfig::ANNOTATIONS, key, value)?;
    }
    config.remove_items(ContainerConfig::CDI_DEVICES, |device| {
        grant.cdi_devices.contains(&device.name)
    })?;
    let names = grant.cdi_devices.into_iter();
    config.extend(
        ContainerConfig::CDI_DEVICES,
        names.map(|name| CdiDevice { name }),
    );

    let node = |(path, (host_path, permissions))| DeviceNode {
        path,
        host_path: Some(host_path),
        permissions: Some(permissions),
        ..DeviceNode::default()
    };
    let mount = |(container_path, (host_path, read_only))| cri_shim_cdi::Mount {
        container_path,
        host_path,
        options: vec![if read_only { "ro" } else { "rw" }.to_owned()],
        kind: None,
    };
    config.extend(
        ContainerConfig::ENVS,
        grant.env.iter().map(|(key, value)| variable(key, value)),
    );
    let edits = ContainerEdits {
        device_nodes: grant.devices.into_iter().map(node).collect(),
        mounts: grant.mounts.into_iter().map(mount).collect(),
        ..ContainerEdits::default()
    };
    device_fields(config, &edits)
}

pub(super) fn label(config: &mut Editor<ContainerConfig>, token: Option<PlanToken>) -> Edited {
    token.map_or(Ok(()), |token| {
        config.insert(ContainerConfig::LABELS, PLAN_LABEL, &token.to_string())
    })
}

/// `sent` is the same message as `config`, decoded.
pub(super) fn container(
    config: &mut Editor<ContainerConfig>,
    sent: &ContainerConfig,
    plan: &Plan,
    token: Option<PlanToken>,
) -> Edited {
    if plan.is_empty() {
        return Ok(());
    }
    label(config, token)?;
    // First, while the mounts still have the positions that they have in `sent`.
    if let Some(planned) = &plan.user_namespace {
        user_namespace(config, sent, planned)?;
    }
    if let Some(devices) = plan
        .devices
        .as_ref()
        .filter(|d| d.injected_by != Injector::Runtime)
    {
        // The request goes, or a runtime that can inject would do it a second time.
        config.clear(ContainerConfig::CDI_DEVICES);
        config.remove_keys(ContainerConfig::ANNOTATIONS, |key| {
            key.starts_with(ANNOTATION_PREFIX.as_bytes())
        })?;
        if devices.injected_by == Injector::CriFields {
            device_fields(config, &devices.edits)?;
        }
    }
    if plan.needs_wrapper() {
        config.extend(
            ContainerConfig::MOUNTS,
            [bind_mount("/dev/null", TRIPWIRE, true)],
        );
    }
    let sent = sent.resources().cloned().unwrap_or_default();
    config.nested(ContainerConfig::LINUX, |linux| {
        linux.nested(LinuxContainerConfig::RESOURCES, |resources| {
            cpus(resources, &sent, plan);
            quota(resources, &sent, plan);
            swap(resources, &sent, plan, false)
        })
    })
}

/// In an update, what is empty stays as it was.
pub(super) fn update(
    resources: &mut Editor<LinuxContainerResources>,
    sent: &LinuxContainerResources,
    plan: &Plan,
) -> Edited {
    if !sent.cpuset_cpus.is_empty() {
        cpus(resources, sent, plan);
    }
    quota(resources, sent, plan);
    // With a new memory limit and no word on swap, runtimes take away what the agent had granted.
    let changes_memory = sent.memory_limit_in_bytes != 0 || sent.memory_swap_limit_in_bytes != 0;
    let restate = changes_memory && !sent.unified.contains_key(SWAP_MAX);
    swap(resources, sent, plan, restate)
}

fn cpus(
    resources: &mut Editor<LinuxContainerResources>,
    sent: &LinuxContainerResources,
    plan: &Plan,
) {
    let Some(cpus) = &plan.cpus else { return };
    // Not every OCI runtime reads spaces.
    let is_as_planned = sent.cpuset_cpus.parse().as_ref() == Ok(&cpus.allowed);
    if !is_as_planned || sent.cpuset_cpus.contains(char::is_whitespace) {
        resources.set_text(
            LinuxContainerResources::CPUSET_CPUS,
            &cpus.allowed.to_string(),
        );
    }
}

/// As under the kubelet's static policy: a quota would only throttle a container on its own CPUs.
fn quota(
    resources: &mut Editor<LinuxContainerResources>,
    sent: &LinuxContainerResources,
    plan: &Plan,
) {
    let is_exclusive = |cpus: &&plan::Cpus| cpus.role == CpuRole::Exclusive;
    if let Some(cpus) = plan.cpus.as_ref().filter(is_exclusive)
        && sent.cpu_quota > 0
    {
        // A resize to fewer CPUs than it keeps is held to by the quota.
        let is_all = usize::try_from(sent.cpu_quota / sent.cpu_period())
            .is_ok_and(|count| count >= cpus.allowed.len());
        if is_all {
            resources.set_int(LinuxContainerResources::CPU_QUOTA, -1);
        }
    }
}

fn swap(
    resources: &mut Editor<LinuxContainerResources>,
    sent: &LinuxContainerResources,
    plan: &Plan,
    restate: bool,
) -> Edited {
    let Some(swap) = &plan.swap else {
        return Ok(());
    };
    let (both, is_ours) = (
        LinuxContainerResources::MEMORY_SWAP_LIMIT_IN_BYTES,
        plan.imposed_swap().is_some(),
    );
    if swap.control != SwapControl::V2 {
        if is_ours && sent.memory_limit().is_some() {
            resources.set_int(both, sent.memory_limit_in_bytes);
        }
        resources.remove_keys(LinuxContainerResources::UNIFIED, |key| {
            key == SWAP_MAX.as_bytes()
        })?;
    } else if is_ours || restate && plan.held_swap().is_some() {
        resources.clear(both);
        resources.insert(LinuxContainerResources::UNIFIED, SWAP_MAX, &swap.text())?;
    }
    Ok(())
}

fn user_namespace(
    config: &mut Editor<ContainerConfig>,
    sent: &ContainerConfig,
    planned: &plan::UserNamespace,
) -> Edited {
    if planned.assigned {
        config.nested(ContainerConfig::LINUX, |linux| {
            linux.nested(LinuxContainerConfig::SECURITY_CONTEXT, |context| {
                context.nested(
                    LinuxContainerSecurityContext::NAMESPACE_OPTIONS,
                    |options| set_user_namespace(options, &planned.mapping),
                )
            })
        })?;
    } else if !planned.changes_request() {
        return Ok(());
    }
    config.each(ContainerConfig::MOUNTS, |index, mount| {
        let Some(sent) = sent.mounts.get(index) else {
            return Ok(());
        };
        if let Some(real) = planned.real_paths.get(&sent.host_path) {
            mount.set_text(Mount::HOST_PATH, real);
        }
        mount.clear(Mount::UID_MAPPINGS);
        mount.clear(Mount::GID_MAPPINGS);
        let mapped = planned
            .mounts
            .iter()
            .find(|m| m.path == sent.container_path);
        if let Some(mapped) = mapped.filter(|_| !planned.mounts_by_wrapper) {
            mount.extend(Mount::UID_MAPPINGS, id_mappings(&mapped.mapping.uids));
            mount.extend(Mount::GID_MAPPINGS, id_mappings(&mapped.mapping.gids));
        }
        Ok(())
    })
}

fn set_user_namespace(options: &mut Editor<NamespaceOption>, mapping: &plan::IdMapping) -> Edited {
    options.nested(NamespaceOption::USERNS_OPTIONS, |userns| {
        const {
            assert!(
                NamespaceMode::Pod as i32 == 0,
                "an absent mode must mean POD"
            )
        };
        userns.clear(UserNamespace::MODE);
        userns.clear(UserNamespace::UIDS);
        userns.clear(UserNamespace::GIDS);
        userns.extend(UserNamespace::UIDS, id_mappings(&mapping.uids));
        userns.extend(UserNamespace::GIDS, id_mappings(&mapping.gids));
        Ok(())
    })
}

fn id_mappings(spans: &[IdSpan]) -> impl Iterator<Item = IdMapping> {
    spans.iter().map(|span| IdMapping {
        host_id: span.host,
        container_id: span.container,
        length: span.count,
    })
}

/// As in CDI, a device's edit replaces what the container has under the same name or path.
/// Runtimes do that themselves for a later variable or node, but not for a mount.
fn device_fields(config: &mut Editor<ContainerConfig>, edits: &ContainerEdits) -> Edited {
    let variables = edits.env.iter().filter_map(|entry| entry.split_once('='));
    config.extend(
        ContainerConfig::ENVS,
        variables.map(|(key, value)| variable(key, value)),
    );
    config.extend(
        ContainerConfig::DEVICES,
        edits.device_nodes.iter().map(|node| Device {
            container_path: node.path.clone(),
            host_path: node.path_on_host().into(),
            permissions: node.access().unwrap_or_default().into(),
        }),
    );
    let paths: HashSet<&String> = edits
        .mounts
        .iter()
        .map(|mount| &mount.container_path)
        .collect();
    config.remove_items(ContainerConfig::MOUNTS, |mount| {
        paths.contains(&mount.container_path)
    })?;
    config.extend(
        ContainerConfig::MOUNTS,
        edits.mounts.iter().map(|mount| {
            let access = mount
                .options
                .iter()
                .rfind(|option| *option == "ro" || *option == "rw");
            bind_mount(
                &mount.host_path,
                &mount.container_path,
                access.is_some_and(|a| a == "ro"),
            )
        }),
    );
    Ok(())
}

fn variable(key: &str, value: &str) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Bytes::from(value.to_owned()),
    }
}

fn bind_mount(host_path: &str, container_path: &str, readonly: bool) -> Mount {
    Mount {
        host_path: host_path.into(),
        container_path: container_path.into(),
        readonly,
        ..Mount::default()
    }
}

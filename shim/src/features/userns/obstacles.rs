//! What keeps a pod or a container from running in a user namespace.

use cri_shim_oci::OciRuntime;
use cri_shim_oci::plan::{IdMapping, IdSpan};
use cri_shim_proto::cri::{
    ContainerConfig, Int64Value, MountPropagation, NamespaceOption, PodSandboxConfig,
};

use crate::features::Pod;
use crate::refusal::Refusal;

pub(super) fn runtime(pod: Pod<'_>) -> Result<(), Refusal> {
    if pod.runtime.user_namespaces {
        return Ok(());
    }
    Err(Refusal::Unmet(format!(
        "it needs a user namespace, and {} would run it as host root; \
         that takes containerd 1.7 or CRI-O 1.25",
        pod.runtime.name
    )))
}

/// For a pod that must be isolated. What may go with a range `from_agent` is the runtime's to say.
pub(super) fn sandbox(pod: Pod<'_>, from_agent: bool, undo: &str) -> Result<(), Refusal> {
    let unknown_handler = || format!("its runtime handler {:?} is not runc or crun", pod.handler);
    let conflict = shared_namespace(pod, pod.config.namespace_options())
        .filter(|_| !from_agent)
        .or_else(|| (!pod.is_verifiable()).then(unknown_handler));
    refuse(conflict, undo)
}

pub(super) fn container(pod: Pod<'_>, container: &ContainerConfig) -> Result<(), Refusal> {
    let bidirectional = || {
        let mut mounts = container.mounts.iter();
        let mount = mounts.find(|m| m.propagation() == MountPropagation::PropagationBidirectional);
        mount.map(|mount| format!("its mount {} is bidirectional", mount.container_path))
    };
    let conflict = bidirectional()
        .or_else(|| shared_namespace(pod, container.namespace_options()))
        .or_else(|| container.is_privileged().then(|| "it is privileged".into()));
    refuse(conflict, "run it in a pod that is not isolated")
}

/// runc binds the node's devices into a privileged container, and its root cannot open them. Other
/// OCI runtimes may make nodes that are its own, the node's disks among them.
pub(super) fn privileged_devices(pod: Pod<'_>, container: &ContainerConfig) -> Result<(), Refusal> {
    if container.is_privileged() && pod.runtime.oci_runtime(pod.handler) != Some(OciRuntime::Runc) {
        return Err(Refusal::Unmet(
            "it is privileged, and so could write to the node's disks; change that, or add its \
             namespace to [userns] exempt_namespaces"
                .into(),
        ));
    }
    Ok(())
}

fn shared_namespace(pod: Pod<'_>, namespaces: Option<&NamespaceOption>) -> Option<String> {
    let is_possible =
        |shared: &str| shared == "network" && pod.runtime.user_namespaces_host_network;
    let shared = namespaces?
        .shared_with_node()
        .find(|shared| !is_possible(shared))?;
    Some(format!("it shares the node's {shared} namespace"))
}

fn refuse(conflict: Option<String>, undo: &str) -> Result<(), Refusal> {
    conflict.map_or(Ok(()), |conflict| {
        Err(Refusal::Unmet(format!(
            "it cannot have a user namespace, because {conflict}; change that, or {undo}"
        )))
    })
}

pub(super) fn sandbox_ids(config: &PodSandboxConfig, mapping: &IdMapping) -> Result<(), Refusal> {
    let linux = config.linux.as_ref();
    match linux.and_then(|linux| linux.security_context.as_ref()) {
        Some(c) => ids(
            c.run_as_user,
            c.run_as_group,
            &c.supplemental_groups,
            mapping,
        ),
        None => Ok(()),
    }
}

pub(super) fn container_ids(config: &ContainerConfig, mapping: &IdMapping) -> Result<(), Refusal> {
    let linux = config.linux.as_ref();
    match linux.and_then(|linux| linux.security_context.as_ref()) {
        Some(c) => ids(
            c.run_as_user,
            c.run_as_group,
            &c.supplemental_groups,
            mapping,
        ),
        None => Ok(()),
    }
}

fn ids(
    user: Option<Int64Value>,
    group: Option<Int64Value>,
    more_groups: &[i64],
    mapping: &IdMapping,
) -> Result<(), Refusal> {
    let check = |name: &str, id: i64, spans: &[IdSpan]| {
        let inside = spans.iter().map(|span| {
            let first = i64::from(span.container);
            first..first + i64::from(span.count)
        });
        // A mapping without ids is the runtime's to refuse.
        if spans.is_empty() || inside.clone().any(|ids| ids.contains(&id)) {
            return Ok(());
        }
        let inside = inside.map(|ids| format!("{}-{}", ids.start, ids.end - 1));
        Err(Refusal::Invalid(format!(
            "its {name} {id} is outside its user namespace, which has the ids {}; use one of those",
            inside.take(5).collect::<Vec<_>>().join(", ")
        )))
    };
    user.map_or(Ok(()), |id| check("runAsUser", id.value, &mapping.uids))?;
    group.map_or(Ok(()), |id| check("runAsGroup", id.value, &mapping.gids))?;
    (more_groups.iter())
        .try_for_each(|id| check("fsGroup or supplemental group", *id, &mapping.gids))
}

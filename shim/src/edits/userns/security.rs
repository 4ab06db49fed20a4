//! Reads from a request what bears on its admission to a user namespace.

use cri_shim_agent::userns::admission::{Abilities, Security};
use cri_shim_oci::OciRuntime;
use cri_shim_proto::cri::{ContainerConfig, MountPropagation, NamespaceOption, PodSandboxConfig};

use crate::edits::Pod;

pub(super) fn abilities(pod: &Pod) -> Abilities<'_> {
    Abilities {
        runtime: &pod.runtime.name,
        user_namespaces: pod.runtime.user_namespaces,
        host_network: pod.runtime.user_namespaces_host_network,
        unknown_handler: (!pod.is_verifiable()).then_some(&pod.sandbox.handler),
        binds_device_nodes: pod.oci_runtime() == Some(OciRuntime::Runc),
    }
}

fn shared(options: Option<&NamespaceOption>) -> Vec<&'static str> {
    options
        .into_iter()
        .flat_map(NamespaceOption::shared_with_node)
        .collect()
}

pub(super) fn of_sandbox(config: &PodSandboxConfig) -> Security<'_> {
    let context = config
        .linux
        .as_ref()
        .and_then(|linux| linux.security_context.as_ref());
    Security {
        shared: shared(config.namespace_options()),
        user: context.and_then(|c| Some(c.run_as_user?.value)),
        group: context.and_then(|c| Some(c.run_as_group?.value)),
        more_groups: context.map_or(&[], |c| &c.supplemental_groups),
        ..Security::default()
    }
}

pub(super) fn of_container(config: &ContainerConfig) -> Security<'_> {
    let context = config
        .linux
        .as_ref()
        .and_then(|linux| linux.security_context.as_ref());
    let bidirectional = config
        .mounts
        .iter()
        .find(|m| m.propagation() == MountPropagation::PropagationBidirectional);
    Security {
        shared: shared(config.namespace_options()),
        is_privileged: config.is_privileged(),
        bidirectional_mount: bidirectional.map(|mount| mount.container_path.as_str()),
        user: context.and_then(|c| Some(c.run_as_user?.value)),
        group: context.and_then(|c| Some(c.run_as_group?.value)),
        more_groups: context.map_or(&[], |c| &c.supplemental_groups),
    }
}

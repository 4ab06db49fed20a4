//! Reads from a request what bears on its admission to a user namespace.

use cri_shim_agent::userns::admission::{Abilities, Security};
use cri_shim_oci::OciRuntime;
use cri_shim_proto::cri::{ContainerConfig, MountPropagation, NamespaceOption, PodSandboxConfig};

use crate::edits::Pod;

pub(super) fn abilities(pod: &Pod) -> Abilities<'_> {
    Abilities {
        runtime: &pod.runtime.name,
        user_namespaces: pod.runtime.user_namespaces,
        host_network: pod.policy.runtime.user_namespaces_host_network == Some(true)
            || runs_in_nodes_network(pod),
        locks_read_only: pod.has_wrapper,
        unknown_handler: (!pod.is_verifiable()).then_some(&pod.sandbox.handler),
        binds_device_nodes: pod.oci_runtime() == Some(OciRuntime::Runc),
    }
}

/// Such a sandbox was admitted under other settings, and its containers must still restart. A dry
/// run asks about the pod's next sandbox.
fn runs_in_nodes_network(pod: &Pod) -> bool {
    let is_running = !pod.sandbox.id.is_empty() && !pod.policy.enforces_audited;
    is_running
        && pod.runtime.user_namespaces_host_network
        && of_sandbox(&pod.config).has_nodes_network()
}

/// What a pod in the node's network lacks in a user namespace, which does not own that network.
pub(super) fn loss(pod: &Pod) -> Option<String> {
    let loss = "hostNetwork: ports below 1024, raw sockets, and reading its own cgroup's limits";
    of_sandbox(&pod.config)
        .has_nodes_network()
        .then(|| loss.into())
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
        added_capabilities: config.capabilities().map_or(&[], |c| &c.add_capabilities),
        dropped_capabilities: config.capabilities().map_or(&[], |c| &c.drop_capabilities),
        bidirectional_mount: bidirectional.map(|mount| mount.container_path.as_str()),
        user: context.and_then(|c| Some(c.run_as_user?.value)),
        group: context.and_then(|c| Some(c.run_as_group?.value)),
        more_groups: context.map_or(&[], |c| &c.supplemental_groups),
    }
}

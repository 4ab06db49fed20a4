//! What keeps a pod or a container from running in a user namespace.

use cri_shim_proto::cri::{ContainerConfig, MountPropagation, NamespaceOption, PodSandboxConfig};

use super::IdMapping;
use super::high_ids::{Allocator, IdCheck};
use super::namespaces::Reason;
use crate::Refusal;
use crate::pod::Pod;

/// What a runtime and a pod's handler can do.
#[derive(Clone, Copy)]
pub(super) struct Abilities<'a> {
    /// For messages: "containerd 1.7.24".
    runtime: &'a str,
    user_namespaces: bool,
    /// Whether a pod in a user namespace may be in the node's network. There it cannot use low ports,
    /// and it gets the node's `/sys` with every pod's cgroups, so the operator has to ask for it.
    host_network: bool,
    /// Whether the wrapper is there to lock the flag of read-only mounts.
    locks_read_only: bool,
    /// The handler's name, unless it is runc, crun or NVIDIA's.
    unknown_handler: Option<&'a str>,
}

/// What a pod or a container asks for.
#[derive(Clone, Default)]
pub(super) struct Security<'a> {
    /// The node's namespaces that it shares: `network`, `PID` or `IPC`.
    shared: Vec<&'static str>,
    is_privileged: bool,
    added_capabilities: &'a [String],
    dropped_capabilities: &'a [String],
    bidirectional_mount: Option<&'a str>,
    user: Option<i64>,
    group: Option<i64>,
    more_groups: &'a [i64],
}

impl<'a> Abilities<'a> {
    pub(super) fn of(pod: &'a Pod) -> Self {
        // Such a sandbox was admitted under other settings, and its containers must still restart.
        let runs_in_nodes_network = pod.sandbox.exists()
            && pod.runtime.user_namespaces_host_network
            && Security::of_sandbox(&pod.config).has_nodes_network();
        Self {
            runtime: &pod.runtime.name,
            user_namespaces: pod.runtime.user_namespaces,
            host_network: pod.policy.allows_host_network || runs_in_nodes_network,
            locks_read_only: pod.has_wrapper,
            unknown_handler: (!pod.is_verifiable()).then_some(&pod.sandbox.handler),
        }
    }

    pub(super) fn require_user_namespaces(self) -> Result<(), Refusal> {
        if self.user_namespaces {
            return Ok(());
        }
        Err(Refusal::failed_precondition(format!(
            "it needs a user namespace, and {} would run it as host root",
            self.runtime
        ))
        .way_out("that takes containerd 1.7 or CRI-O 1.25")
        .or_exempt_it())
    }

    /// For a pod that must be isolated. Outside the policy, what may go with the kubelet's range is
    /// the runtime's to say. Privileged containers are refused one by one, so that the pod's others
    /// still run.
    pub(super) fn admit_pod(
        self,
        pod: &Security<'_>,
        has_kubelets_range: bool,
        reason: Reason,
    ) -> Result<(), Refusal> {
        self.require_user_namespaces()?;
        let handler = || {
            (self.unknown_handler)
                .map(|name| format!("its runtime handler {name:?} is not runc or crun"))
        };
        let is_ours = reason == Reason::Policy || !has_kubelets_range;
        let shared = self.shared_namespace(pod).filter(|_| is_ours);
        refuse(shared.or_else(handler), reason.way_out())
    }

    /// For a container to which the shim gives its pod's mapping.
    pub(super) fn admit_container(self, container: &Security<'_>) -> Result<(), Refusal> {
        let conflict = (container.bidirectional_mount)
            .map(|path| format!("its mount {path} is bidirectional"))
            .or_else(|| self.shared_namespace(container));
        refuse(conflict, "run it in a pod that is not isolated").map_err(Refusal::or_exempt_it)
    }

    /// For any container under the policy. It need have no read-only volume itself, since it could
    /// enter the mount namespace of another container of its pod.
    pub(super) fn admit_to_mounting(self, container: &Security<'_>) -> Result<(), Refusal> {
        if container.can_mount() && !self.locks_read_only {
            return Err(Refusal::failed_precondition(
                "with SYS_ADMIN it could make its pod's read-only volumes writable, which \
                 only cri-shim-oci prevents",
            )
            .way_out("install that and re-create the pod, or drop the capability"));
        }
        Ok(())
    }

    fn shared_namespace(self, asked: &Security<'_>) -> Option<String> {
        let is_impossible = |shared: &&&str| **shared != "network" || !self.host_network;
        let shared = asked.shared.iter().find(is_impossible)?;
        Some(format!("it shares the node's {shared} namespace"))
    }
}

fn refuse(conflict: Option<String>, way_out: &str) -> Result<(), Refusal> {
    conflict.map_or(Ok(()), |conflict| {
        Err(Refusal::failed_precondition(format!(
            "it cannot have a user namespace, because {conflict}"
        ))
        .way_out(format!("change that, or {way_out}")))
    })
}

fn shared(options: Option<&NamespaceOption>) -> Vec<&'static str> {
    options
        .into_iter()
        .flat_map(NamespaceOption::shared_with_node)
        .collect()
}

impl<'a> Security<'a> {
    pub(super) fn of_sandbox(config: &'a PodSandboxConfig) -> Self {
        let context = config
            .linux
            .as_ref()
            .and_then(|linux| linux.security_context.as_ref());
        Self {
            shared: shared(config.namespace_options()),
            user: context.and_then(|c| Some(c.run_as_user?.value)),
            group: context.and_then(|c| Some(c.run_as_group?.value)),
            more_groups: context.map_or(&[], |c| &c.supplemental_groups),
            ..Self::default()
        }
    }

    pub(super) fn of_container(config: &'a ContainerConfig) -> Self {
        let context = config
            .linux
            .as_ref()
            .and_then(|linux| linux.security_context.as_ref());
        let bidirectional = config
            .mounts
            .iter()
            .find(|m| m.propagation() == MountPropagation::PropagationBidirectional);
        Self {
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

    pub(super) fn has_nodes_network(&self) -> bool {
        self.shared.contains(&"network")
    }

    /// The runtime would give it the node's devices and cgroups, in a user namespace too.
    pub(super) fn refuse_privileged(&self) -> Result<(), Refusal> {
        let conflict = self.is_privileged.then(|| "it is privileged".into());
        let way_out = "enforce the policy for its namespace under [userns] privileged_namespaces, \
                       which makes it privileged in its pod only";
        refuse(conflict, way_out).map_err(Refusal::or_exempt_it)
    }

    fn can_mount(&self) -> bool {
        let has = |list: &[String], name: &str| {
            (list.iter()).any(|listed| listed.to_uppercase().trim_start_matches("CAP_") == name)
        };
        let added = self.added_capabilities;
        let dropped = self.dropped_capabilities;
        let is_added = has(added, "SYS_ADMIN") || has(added, "ALL");
        // containerd ignores a drop that is spelt with `CAP_`.
        let is_dropped = dropped
            .iter()
            .any(|name| name.eq_ignore_ascii_case("SYS_ADMIN"));
        self.is_privileged || is_added && !is_dropped
    }

    /// Refuses a user or a group that `mapping` lacks.
    pub(super) fn check_ids(
        &self,
        mapping: &IdMapping,
        allocator: Allocator,
    ) -> Result<(), Refusal> {
        let mut check = IdCheck::new(mapping, allocator);
        if let Some(id) = self.user {
            check.user("runAsUser", id);
        }
        if let Some(id) = self.group {
            check.group("runAsGroup", id);
        }
        for &id in self.more_groups {
            check.group("fsGroup or supplemental group", id);
        }
        check.finish().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::userns::id_range::IdRange;

    const CURRENT: Abilities<'_> = Abilities {
        runtime: "containerd",
        user_namespaces: true,
        host_network: true,
        locks_read_only: false,
        unknown_handler: None,
    };

    #[test]
    fn under_the_policy_the_nodes_namespaces_are_refused_unless_the_operator_allows_the_network() {
        let older = Abilities {
            host_network: false,
            ..CURRENT
        };
        for (runtime, shared, has_kubelets_range, is_admitted) in [
            (CURRENT, vec!["network"], false, true),
            (CURRENT, vec!["network", "PID"], false, false),
            (older, vec!["network"], false, false),
            (older, vec!["network"], true, false),
        ] {
            let pod = Security {
                shared,
                ..Security::default()
            };
            assert_eq!(
                runtime
                    .admit_pod(&pod, has_kubelets_range, Reason::Policy)
                    .is_ok(),
                is_admitted
            );
        }
    }

    #[test]
    fn privilege_is_refused_by_the_container() {
        let privileged = Security {
            is_privileged: true,
            ..Security::default()
        };
        CURRENT
            .admit_pod(&privileged, false, Reason::Policy)
            .unwrap();
        privileged.refuse_privileged().unwrap_err();
    }

    #[test]
    fn a_container_that_can_mount_needs_the_wrapper() {
        let list = |names: &str| Vec::from_iter(names.split_whitespace().map(String::from));
        let wrapped = Abilities {
            locks_read_only: true,
            ..CURRENT
        };
        for (added, dropped, is_privileged, can_mount) in [
            ("NET_ADMIN", "", false, false),
            ("cap_sys_admin", "ALL", false, true),
            ("ALL", "", false, true),
            ("ALL", "SYS_ADMIN", false, false),
            ("SYS_ADMIN", "CAP_SYS_ADMIN", false, true),
            ("", "SYS_ADMIN", true, true),
        ] {
            let container = Security {
                is_privileged,
                added_capabilities: &list(added),
                dropped_capabilities: &list(dropped),
                ..Security::default()
            };
            assert_eq!(CURRENT.admit_to_mounting(&container).is_err(), can_mount);
            wrapped.admit_to_mounting(&container).unwrap();
        }
    }

    #[test]
    fn every_id_must_be_inside() {
        let mapping = IdRange::new(65_536, 65_536).unwrap().mapping();
        let with = |user, more_groups| {
            Security {
                user: Some(user),
                more_groups,
                ..Security::default()
            }
            .check_ids(&mapping, Allocator::Kubelet)
            .is_ok()
        };
        assert_eq!(
            [with(65_535, &[5]), with(65_536, &[]), with(0, &[-1])],
            [true, false, false]
        );
    }
}

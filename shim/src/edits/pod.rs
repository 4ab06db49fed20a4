//! The facts that an edit plans from.

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::gc::Owner;
use cri_shim_agent::pods::{ContainerFacts, PodFacts};
use cri_shim_agent::qos::Qos;
use cri_shim_oci::{OciRuntime, RuntimeId};
use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources, PodSandboxConfig};

use crate::config::{Config, Mode};
use crate::error::CallError;
use crate::node::events::{self, Reason};
use crate::node::runtime::{HandlerKind, Labels, Profile};
use crate::node::sandboxes::Sandbox;

/// In the host path of an imagined volume that is on a file server.
pub const IMAGINED_REMOTE: &str = "/volumes/remote~";

/// A pod, and what will run its containers.
#[derive(Clone)]
pub struct Pod {
    /// The configuration as it was when the call began.
    pub policy: Arc<Config>,
    pub runtime: Arc<Profile>,
    pub sandbox: Sandbox,
    /// As the caller sent it. Its labels and annotations are the pod author's: they may tighten
    /// policy, never grant.
    pub config: PodSandboxConfig,
    /// From its manifest, where that is known.
    pub facts: Option<Arc<PodFacts>>,
    /// Whether the wrapper is proven to run this pod's containers.
    pub has_wrapper: bool,
    /// The plan will not be carried out, so nothing may be reserved for it.
    pub dry_run: bool,
    /// For a pod that is on no node: the sources of its subPaths' bind mounts. Its host paths are
    /// then taken as they are written.
    pub imagined_binds: Option<Labels>,
}

/// A reason to look at a container's plan again: a resize, or only the passing of time.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    /// What the kubelet sends. Fields that it leaves empty stay as they are.
    pub resources: &'a LinuxContainerResources,
    pub annotations: &'a Labels,
    /// The container's.
    pub labels: &'a Labels,
    pub facts: Option<&'a PodFacts>,
}

impl Pod {
    pub fn new(
        policy: Arc<Config>,
        runtime: Arc<Profile>,
        sandbox: Sandbox,
        config: PodSandboxConfig,
    ) -> Self {
        Self {
            policy,
            runtime,
            sandbox,
            config,
            facts: None,
            has_wrapper: false,
            dry_run: false,
            imagined_binds: None,
        }
    }

    /// `namespace/name`.
    pub fn name(&self) -> String {
        let metadata = self.config.metadata.clone().unwrap_or_default();
        format!("{}/{}", metadata.namespace, metadata.name)
    }

    /// Gives it an Event.
    pub fn report(&self, container: &str, reason: Reason, message: &str) {
        if let Some(metadata) = &self.config.metadata {
            events::report(metadata, container, reason, message);
        }
    }

    /// The mode of an edit, given what its own section sets.
    pub(super) fn mode_of(&self, section: Option<Mode>) -> Mode {
        self.policy.mode_of(section)
    }

    pub fn owner(&self, container: &ContainerConfig) -> Result<Owner, CallError> {
        match self.sandbox.id.parse::<RuntimeId>() {
            Err(_) if !self.dry_run => {
                Err(Refusal::failed_precondition("the runtime does not know its pod").into())
            }
            _ => Ok(Owner::new(&self.sandbox.id, container.name())),
        }
    }

    pub(super) fn qos(&self) -> Option<Qos> {
        let by_cgroup = || Qos::from_cgroup_parent(self.config.cgroup_parent());
        self.facts
            .as_ref()
            .map(|facts| facts.qos)
            .or_else(by_cgroup)
    }

    pub(super) fn container_facts(&self, container: &ContainerConfig) -> Option<&ContainerFacts> {
        self.facts.as_ref()?.container(container.name())
    }

    pub(super) fn handler_kind(&self) -> HandlerKind {
        self.runtime.handler_kind(&self.sandbox.handler)
    }

    pub(super) fn oci_runtime(&self) -> Option<OciRuntime> {
        self.runtime.oci_runtime(&self.sandbox.handler)
    }

    /// Whether its containers are ordinary processes in ordinary cgroups of this node.
    pub(super) fn is_verifiable(&self) -> bool {
        self.handler_kind() != HandlerKind::Unknown
    }
}

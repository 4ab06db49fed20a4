//! The pod that a decision is about.

use std::sync::Arc;

use cri_shim_proto::cri::{ContainerConfig, PodSandboxConfig, PodSandboxMetadata};

use crate::pods::{ContainerFacts, PodFacts};
use crate::policy::Policy;
use crate::qos::Qos;
use crate::runtime::{HandlerKind, OciRuntime, Profile};
use crate::sandbox::Sandbox;

/// A pod, and what will run its containers.
#[derive(Clone)]
pub struct Pod {
    /// As it was when the call began.
    pub policy: Policy,
    pub runtime: Arc<Profile>,
    pub sandbox: Sandbox,
    /// As the caller sent it. Its labels and annotations are the pod author's: they may tighten
    /// policy, never grant.
    pub config: PodSandboxConfig,
    /// What the API server says of it, where that is known.
    pub manifest: Option<Arc<PodFacts>>,
    /// Whether the wrapper is proven to run this pod's containers.
    pub has_wrapper: bool,
}

/// What a pod is known by through all of its sandboxes. The name counts too, since hand-written
/// pods reuse UIDs.
pub fn pod_key(metadata: Option<&PodSandboxMetadata>) -> String {
    let PodSandboxMetadata {
        name,
        uid,
        namespace,
    } = metadata.cloned().unwrap_or_default();
    format!("{namespace}/{name}/{uid}")
}

impl Pod {
    pub fn new(
        policy: Policy,
        runtime: Arc<Profile>,
        sandbox: Sandbox,
        config: PodSandboxConfig,
    ) -> Self {
        Self {
            policy: policy.for_namespace(config.namespace()),
            runtime,
            sandbox,
            config,
            manifest: None,
            has_wrapper: false,
        }
    }

    /// `namespace/name`.
    pub fn name(&self) -> String {
        self.config.pod_name()
    }

    /// See [`pod_key`].
    pub fn key(&self) -> String {
        pod_key(self.config.metadata.as_ref())
    }

    /// The pod as it would be if all that is audited were enforced.
    #[must_use]
    pub fn as_enforced(&self) -> Self {
        let mut pod = self
            .if_isolation_were_enforced()
            .unwrap_or_else(|| self.clone());
        if self.is_isolation_audited() {
            // It would have to be made again, and would keep nothing of the sandbox that it has.
            pod.sandbox.id.clear();
        }
        pod.policy = self.policy.as_enforced();
        pod
    }

    pub(crate) fn qos(&self) -> Option<Qos> {
        let by_cgroup = || Qos::from_cgroup_parent(self.config.cgroup_parent());
        let by_manifest = self.manifest.as_ref().map(|manifest| manifest.qos);
        by_manifest.or_else(by_cgroup)
    }

    pub(crate) fn manifest_of(&self, container: &ContainerConfig) -> Option<&ContainerFacts> {
        self.manifest.as_ref()?.container(container.name())
    }

    pub(crate) fn handler_kind(&self) -> HandlerKind {
        self.runtime.handler_kind(&self.sandbox.handler)
    }

    pub(crate) fn oci_runtime(&self) -> Option<OciRuntime> {
        self.runtime.oci_runtime(&self.sandbox.handler)
    }

    /// Whether its containers are ordinary processes in ordinary cgroups of this node.
    pub(crate) fn is_verifiable(&self) -> bool {
        self.handler_kind() != HandlerKind::Unknown
    }
}

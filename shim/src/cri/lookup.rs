//! Finds the pod or the container that a call is about.

use std::sync::Arc;

use cri_shim_agent::pod::Pod;
use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::pods::manifest::is_static;
use cri_shim_agent::policy::{Feature, Mode, Policy};
use cri_shim_agent::runtime::Profile;
use cri_shim_agent::sandbox::Sandbox;
use cri_shim_agent::text::excerpt;
use cri_shim_proto::cri::PodSandboxConfig;
use tonic::Status;

use crate::activity;
use crate::config::LiveConfig;
use crate::edits::Edits;
use crate::error::CallError;
use crate::node::pod_watch::PodWatch;
use crate::node::runtime::Runtime;
use crate::node::sandboxes::Sandboxes;
use crate::state::plans::{Planned, Plans};

pub struct Lookup {
    pub config: LiveConfig,
    pub runtime: Arc<Runtime>,
    pub sandboxes: Arc<Sandboxes>,
    pub pods: Arc<PodWatch>,
    pub plans: Arc<Plans>,
    pub edits: Arc<Edits>,
}

impl Lookup {
    pub(super) fn edits_are_off(&self) -> bool {
        self.config.get().policy().is_off()
    }

    /// Where nothing is enforced, no call fails for want of the runtime's configuration.
    pub(super) async fn profile(&self) -> Result<Arc<Profile>, CallError> {
        match self.runtime.profile().await {
            Err(_) if !self.config.get().policy().has_any_in(Mode::Enforce) => {
                Ok(self.runtime.profile_by_version().await)
            }
            profile => Ok(profile?),
        }
    }

    /// A pod whose sandbox is about to be made.
    pub async fn new_pod(&self, handler: &str, config: PodSandboxConfig) -> Result<Pod, CallError> {
        let policy = self.config.get().policy();
        let profile = self.profile().await?;
        let sandbox =
            Sandbox::requested(profile.handler_for(handler, &config.annotations), &config);
        self.complete(Pod::new(policy, profile, sandbox, config), "")
            .await
    }

    /// The pod that `container` is to join; `None` if nothing is to be planned for it.
    pub(super) async fn running_pod(
        &self,
        id: &str,
        config: PodSandboxConfig,
        container: &str,
    ) -> Result<Option<Pod>, CallError> {
        let Some(mut pod) = self.pod_of_sandbox(id, config, container).await? else {
            return Ok(None);
        };
        pod.manifest = self
            .manifest(&pod.policy, &pod.config, Some(container))
            .await;
        Ok(Some(pod))
    }

    /// The same without its manifest, and so without a wait for the API server.
    pub async fn pod_of_sandbox(
        &self,
        id: &str,
        mut config: PodSandboxConfig,
        container: &str,
    ) -> Result<Option<Pod>, CallError> {
        let policy = self.config.get().policy();
        if policy.is_off() && !self.has_user_namespace(id).await? {
            return Ok(None);
        }
        let profile = self.profile().await?;
        let sandbox = match self.sandboxes.get(id, &profile).await? {
            Some(sandbox) => sandbox,
            None if self.may_be_isolated(&policy, &config).await => return Err(no_status(id)),
            // Nothing rests on it, so it is the runtime's to refuse.
            None => Sandbox::default(),
        };
        // The policy goes by the sandbox that the container joins.
        config.metadata = sandbox.metadata.clone().or(config.metadata);
        let pod = self
            .complete(Pod::new(policy, profile, sandbox, config), container)
            .await?;
        Ok(Some(pod))
    }

    async fn complete(&self, mut pod: Pod, container: &str) -> Result<Pod, CallError> {
        activity::is_about(&pod.name(), pod.config.uid(), container);
        let Sandbox { id, handler, .. } = &pod.sandbox;
        pod.has_wrapper = self
            .runtime
            .has_wrapper(id, handler, &pod.runtime, self.plans.run_dir())
            .await?;
        Ok(pod)
    }

    /// Such a sandbox's containers must follow it in every mode.
    async fn has_user_namespace(&self, id: &str) -> Result<bool, CallError> {
        match self.sandboxes.has_user_namespace(id).await {
            Ok(Some(has_one)) => Ok(has_one),
            _ if self.edits.id_ranges.are_none().await => Ok(false),
            Ok(None) => Err(no_status(id)),
            Err(status) => Err(status.into()),
        }
    }

    /// Whether a sandbox of which the runtime gives no status may have a range of the shim's.
    async fn may_be_isolated(&self, policy: &Policy, pod: &PodSandboxConfig) -> bool {
        let reason = policy
            .userns
            .reason_to_isolate(pod.namespace(), &pod.annotations);
        let is_enforced = policy.enforces(Feature::Userns);
        is_enforced && !matches!(reason, Ok(None)) || !self.edits.id_ranges.are_none().await
    }

    /// What the API server says of the pod, after a short wait for it and for its `container`.
    pub(super) async fn manifest(
        &self,
        policy: &Policy,
        pod: &PodSandboxConfig,
        container: Option<&str>,
    ) -> Option<Arc<PodFacts>> {
        let is_on = |feature| policy.mode_of(feature) != Mode::Off;
        let is_used = is_on(Feature::Swap)
            || is_on(Feature::Cpu)
            || is_on(Feature::Userns) && policy.userns.covers(pod.namespace());
        // A static pod's mirror has another UID.
        let metadata = pod
            .metadata
            .as_ref()
            .filter(|_| is_used && !is_static(&pod.annotations))?;
        let has_container =
            |pod: &PodFacts| container.is_none_or(|name| pod.container(name).is_some());
        self.pods.wait_for(&metadata.uid, has_container).await
    }

    /// The container with this id or prefix, if it has a plan.
    pub(super) async fn planned(&self, id: &str) -> Result<Option<Planned>, CallError> {
        if self.edits_are_off() && self.plans.are_none() {
            return Ok(None);
        }
        let Some(status) = self.runtime.container(id).await? else {
            return Ok(None);
        };
        Ok(self.plans.find(&status.id, &status.labels)?)
    }
}

/// The runtime might make the container all the same, and without its pod's mapping.
fn no_status(sandbox_id: &str) -> CallError {
    CallError::Status(Status::not_found(format!(
        "cri-shim: the runtime gives no status for sandbox {:?}, so it is not known whether the \
         container needs a user namespace; re-create the pod if this lasts",
        excerpt(sandbox_id)
    )))
}

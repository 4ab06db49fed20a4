//! Finds the pod or the container that a call is about.

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::pod::{Pod, pod_key};
use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::pods::manifest::is_static;
use cri_shim_agent::policy::{Feature, Mode, Policy};
use cri_shim_agent::runtime::Profile;
use cri_shim_agent::sandbox::Sandbox;
use cri_shim_agent::text::excerpt;
use cri_shim_agent::userns::labels::Coverage;
use cri_shim_proto::cri::PodSandboxConfig;
use tonic::Status;

use crate::activity;
use crate::config::LiveConfig;
use crate::edits::Edits;
use crate::error::CallError;
use crate::node::pod_watch::PodWatch;
use crate::node::runtime::Runtime;
use crate::node::sandboxes::Sandboxes;
use crate::state::namespace_labels::NamespaceLabels;
use crate::state::plans::{Planned, Plans};

pub struct Lookup {
    pub config: LiveConfig,
    pub runtime: Arc<Runtime>,
    pub sandboxes: Arc<Sandboxes>,
    pub pods: Arc<PodWatch>,
    /// It is there if `[userns] namespace_labels` is on.
    pub labels: Option<Arc<NamespaceLabels>>,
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
        activity::is_about(&config.pod_name(), config.uid(), "");
        self.learn_label_for_sandbox(&config).await?;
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
        if sandbox.has_user_namespace() {
            self.learn_label_for_container(&config).await?;
        }
        let policy = self.config.get().policy();
        let pod = self
            .complete(Pod::new(policy, profile, sandbox, config), container)
            .await?;
        Ok(Some(pod))
    }

    /// The labels, if this pod's policy may depend on one.
    fn labels_for(&self, pod: &PodSandboxConfig) -> Option<&Arc<NamespaceLabels>> {
        let policy = self.config.get().policy();
        self.labels
            .as_ref()
            .filter(|_| policy.depends_on_label_of(pod.namespace()))
    }

    /// While the API server is away, a pod that has had a sandbox here goes by what was known then.
    /// So does a static pod, which may be the API server. Any other must wait.
    async fn learn_label_for_sandbox(&self, pod: &PodSandboxConfig) -> Result<(), CallError> {
        let Some(labels) = self.labels_for(pod) else {
            return Ok(());
        };
        let answered = labels.ask(pod.namespace()).await;
        if self.config.get().policy().coverage(pod.namespace()) == Some(Coverage::Enforce) {
            return Ok(labels.save().await?);
        }
        let Err(reason) = answered else {
            return Ok(());
        };
        if is_static(&pod.annotations)
            || labels.are_complete().await && self.has_had_a_sandbox(pod).await?
        {
            return Ok(());
        }
        Err(label_is_unknown(pod, &reason))
    }

    /// The label decides on which of the node's paths an isolated container may be root.
    async fn learn_label_for_container(&self, pod: &PodSandboxConfig) -> Result<(), CallError> {
        match self.labels_for(pod) {
            Some(labels) if !labels.are_complete().await && !is_static(&pod.annotations) => {
                let answered = labels.ask(pod.namespace()).await;
                answered.map_err(|reason| label_is_unknown(pod, &reason))
            }
            _ => Ok(()),
        }
    }

    async fn has_had_a_sandbox(&self, pod: &PodSandboxConfig) -> Result<bool, CallError> {
        let key = pod_key(pod.metadata.as_ref());
        let snapshot = self.runtime.snapshot().await?;
        let mut sandboxes = snapshot.sandboxes.iter();
        Ok(sandboxes.any(|sandbox| pod_key(sandbox.metadata.as_ref()) == key))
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
        let reason = policy.reason_to_isolate(pod.namespace(), &pod.annotations);
        let is_enforced = policy.enforces(Feature::Userns)
            || policy.coverage(pod.namespace()) == Some(Coverage::Enforce);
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
            || policy.coverage(pod.namespace()).is_some();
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

fn label_is_unknown(pod: &PodSandboxConfig, reason: &str) -> CallError {
    Refusal::unavailable(format!(
        "the API server cannot be asked whether the namespace {} is labelled for isolation: {reason}",
        pod.namespace()
    ))
    .way_out("the kubelet tries again; if this lasts, run `cri-shim doctor` on the node")
    .about(format_args!("pod {}", pod.pod_name()))
    .into()
}

/// The runtime might make the container all the same, and without its pod's mapping.
fn no_status(sandbox_id: &str) -> CallError {
    CallError::Status(Status::not_found(format!(
        "cri-shim: the runtime gives no status for sandbox {:?}, so it is not known whether the \
         container needs a user namespace; re-create the pod if this lasts",
        excerpt(sandbox_id)
    )))
}

//! CRI-O forgets its pods' user namespaces when it restarts. A sandbox stays ready and reports its
//! mapping, and its next container would run as host root.
//!
//! Such a container never starts. Its sandbox is stopped, so that the kubelet makes a new one.

use std::sync::Arc;
use std::time::Duration;

use cri_shim_agent::Refusal;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::runtime::{Family, Profile};
use cri_shim_oci::plan::{LOST_USER_NAMESPACE, is_in_config};
use cri_shim_proto::cri::{Container, ContainerState};
use futures_util::future::try_join_all;
use tonic::Status;
use tracing::warn;

use super::Background;
use crate::error::CallError;
use crate::node::runtime::Runtime;
use crate::node::snapshot::is_running;

/// The kubelet's record of the pod's `terminationGracePeriodSeconds`, on each container.
const GRACE_PERIOD: &str = "io.kubernetes.pod.terminationGracePeriod";
const USUAL_GRACE_SECONDS: i64 = 30;
/// How long the caller waits for the sandbox to stop. The stop goes on after that.
const STOP_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct LostNamespaces {
    pub runtime: Arc<Runtime>,
    pub background: Background,
}

impl LostNamespaces {
    /// Removes a created container that is not known to have its user namespace.
    pub(crate) async fn check(
        &self,
        id: &str,
        plan: &Plan,
        runtime: &Profile,
    ) -> Result<(), CallError> {
        let Some(planned) = plan
            .user_namespace
            .as_ref()
            .filter(|_| runtime.family == Family::CriO && plan.verifiable)
        else {
            return Ok(());
        };
        let Some((status, info)) = self.runtime.inspect(id).await? else {
            return Ok(());
        };
        let spec = &info["runtimeSpec"];
        if status.state() != ContainerState::ContainerCreated || is_in_config(planned, spec) {
            return Ok(());
        }
        if let Err(status) = self.runtime.remove(id).await {
            warn!(id, reason = status.message(), "cannot remove a container");
        }
        match info["sandboxID"].as_str() {
            Some(sandbox) if spec.is_object() => Err(self.replace_sandbox(sandbox, plan).await),
            _ => {
                let reason =
                    "CRI-O does not show its OCI spec, so its user namespace cannot be verified";
                let subject = format!("container {}", plan.container);
                Err(Refusal::internal(reason).about(subject).into())
            }
        }
    }

    /// Stops the sandbox, and returns the refusal of its container.
    pub(crate) async fn replace_sandbox(&self, id: &str, plan: &Plan) -> CallError {
        let name = format!("stop of {id}");
        let this = self.clone();
        let pod = plan.pod.clone();
        let id = id.to_owned();
        let stop = async move {
            warn!(
                pod,
                id, "stopping a sandbox that has lost its user namespace"
            );
            if let Err(status) = this.stop_gracefully(&id).await {
                // The next container that is made in it tries again.
                warn!(id, reason = status.message(), "cannot stop a sandbox");
            }
            this.background.collect_soon();
        };
        self.background.once(name, STOP_WAIT, stop).await;
        Refusal::failed_precondition(format!(
            "container {} would run as host root: {LOST_USER_NAMESPACE}, as CRI-O does \
                 when it restarts",
            plan.container
        ))
        .way_out("the pod's sandbox is being stopped, so that the kubelet makes a new one")
        .into()
    }

    /// StopPodSandbox alone would give a database ten seconds.
    async fn stop_gracefully(&self, sandbox: &str) -> Result<(), Status> {
        let mut containers = self.runtime.containers().await?;
        containers.retain(|c| c.pod_sandbox_id == sandbox && is_running(c));
        let stop = |Container { id, .. }| async move {
            let annotations = self
                .runtime
                .container(&id)
                .await?
                .unwrap_or_default()
                .annotations;
            let grace = annotations
                .get(GRACE_PERIOD)
                .and_then(|text| text.parse().ok());
            self.runtime
                .stop(&id, grace.unwrap_or(USUAL_GRACE_SECONDS))
                .await
        };
        try_join_all(containers.into_iter().map(stop)).await?;
        self.runtime.stop_sandbox(sandbox).await
    }
}

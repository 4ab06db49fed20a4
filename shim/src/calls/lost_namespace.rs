//! CRI-O forgets its pods' user namespaces when it restarts. A sandbox stays ready and reports its
//! mapping, and its next container would run as host root.
//!
//! Such a container never starts. Its sandbox is stopped, so that the kubelet makes a new one.

use std::sync::Arc;
use std::time::Duration;

use cri_shim_oci::plan::LOST_USER_NAMESPACE;
use cri_shim_oci::{Plan, has_user_namespace};
use cri_shim_proto::cri::{Container, ContainerState};
use futures_util::future::try_join_all;
use tokio::time::timeout;
use tonic::Status;
use tracing::warn;

use super::Shim;
use crate::refusal::Refusal;
use crate::runtime::{Family, Profile};
use crate::threads::DISK;

/// The kubelet's record of the pod's `terminationGracePeriodSeconds`, on each container.
const GRACE_PERIOD: &str = "io.kubernetes.pod.terminationGracePeriod";
const USUAL_GRACE_SECONDS: i64 = 30;
/// How long the caller waits for the sandbox to stop. The stop goes on after that.
const STOP_WAIT: Duration = Duration::from_secs(10);

impl Shim {
    /// For a created container. One that is not known to have its user namespace is removed.
    pub(super) async fn require_user_namespace(
        self: &Arc<Self>,
        id: &str,
        plan: &Plan,
        runtime: &Profile,
    ) -> Result<(), Refusal> {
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
        if status.state() != ContainerState::ContainerCreated
            || has_user_namespace(spec, &planned.mapping)
        {
            return Ok(());
        }
        if let Err(status) = self.runtime.remove(id).await {
            warn!(id, reason = status.message(), "cannot remove a container");
        }
        Err(
            match info["sandboxID"].as_str().filter(|_| spec.is_object()) {
                Some(sandbox) => self.replace_sandbox(sandbox, plan).await,
                None => Refusal::Broken(format!(
                    "container {}: CRI-O does not show its OCI spec, so its user namespace cannot be verified",
                    plan.container
                )),
            },
        )
    }

    pub(super) async fn replace_sandbox(self: &Arc<Self>, id: &str, plan: &Plan) -> Refusal {
        if let Some(alone) = self.jobs.try_lock(&format!("stop of {id}")) {
            warn!(
                pod = plan.pod,
                id, "stopping a sandbox that has lost its user namespace"
            );
            let (shim, id) = (Arc::clone(self), id.to_owned());
            let stopping = DISK.spawn(async move {
                let _alone = alone;
                if let Err(status) = shim.stop_gracefully(&id).await {
                    // The next container that is made in it tries again.
                    warn!(id, reason = status.message(), "cannot stop a sandbox");
                }
                shim.reconcile_soon.notify_one();
            });
            if let Some(stopping) = stopping {
                let _ = timeout(STOP_WAIT, stopping).await;
            }
        }
        Refusal::Unmet(format!(
            "container {} would run as host root: {LOST_USER_NAMESPACE}, as CRI-O does when it \
             restarts; the pod's sandbox is being stopped, so that the kubelet makes a new one",
            plan.container
        ))
    }

    /// StopPodSandbox alone would give a database ten seconds.
    async fn stop_gracefully(&self, sandbox: &str) -> Result<(), Status> {
        let mut containers = self.runtime.containers().await?;
        containers.retain(|c| {
            c.pod_sandbox_id == sandbox && c.state() == ContainerState::ContainerRunning
        });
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

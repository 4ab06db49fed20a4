//! What runs a sandbox's containers: its handler, and whether that calls the wrapper.

use cri_shim_agent::runtime::{Family, HandlerKind, Profile};
use cri_shim_oci::RunDir;
use cri_shim_proto::cri::{PodSandboxStatus, PodSandboxStatusRequest};
use serde_json::Value;
use tonic::Status;

use super::{Runtime, handler, if_known, info_document};

/// In the OCI spec of CRI-O's sandbox. A pod's annotation would overwrite it, so the shim removes that.
pub(crate) const CRI_O_HANDLER: &str = "io.kubernetes.cri-o.RuntimeHandler";

impl Runtime {
    async fn sandbox_info(&self, id: &str) -> Result<Value, Status> {
        let request = PodSandboxStatusRequest {
            pod_sandbox_id: id.into(),
            verbose: true,
        };
        let reply = if_known(self.client().pod_sandbox_status(request).await)?;
        Ok(info_document(&reply.unwrap_or_default().info, "info"))
    }

    /// CRI-O leaves it out of the status.
    pub async fn handler_of(
        &self,
        sandbox: &PodSandboxStatus,
        profile: &Profile,
    ) -> Result<String, Status> {
        // In a pod that predates the shim, the annotation must not get it out of its edits.
        if profile.family != Family::CriO
            || !sandbox.runtime_handler.is_empty()
            || sandbox.annotations.contains_key(CRI_O_HANDLER)
        {
            return Ok(profile.handler_for(&sandbox.runtime_handler, &sandbox.annotations));
        }
        let info = self.sandbox_info(&sandbox.id).await?;
        let is_plain = |name| profile.handler_kind(name) == HandlerKind::Plain;
        match info["runtimeSpec"]["annotations"][CRI_O_HANDLER].as_str() {
            Some(handler) => Ok(handler.into()),
            None if profile.handler_names().all(is_plain) => Ok(String::new()),
            None => Err(Status::failed_precondition(format!(
                "cri-shim: CRI-O does not say which runtime handler sandbox {} has; re-create the pod",
                sandbox.id
            ))),
        }
    }

    /// Whether the wrapper is proven to run this sandbox's containers, and to look in `run_dir`.
    pub async fn has_wrapper(
        &self,
        sandbox_id: &str,
        handler: &str,
        profile: &Profile,
        run_dir: &RunDir,
    ) -> Result<bool, Status> {
        let is_configured = profile.wrapper_run_dir(handler) == Some(run_dir.path());
        // CRI-O looks the handler up anew for each container, and may run no pause container.
        if profile.family == Family::CriO {
            return Ok(is_configured);
        }
        // Under containerd a pod keeps for life the binary that made its sandbox.
        let Ok(id) = sandbox_id.parse() else {
            return Ok(false);
        };
        let has_receipt = matches!(run_dir.receipt(&id), Ok(Some(_)));
        if has_receipt || !is_configured {
            return Ok(has_receipt);
        }
        // The receipt may have been lost.
        let info = self.sandbox_info(sandbox_id).await?;
        let binary = info["runtimeOptions"]["binary_name"].as_str();
        let wrapper = binary.and_then(|binary| handler::of_binary(binary).wrapper);
        Ok(wrapper.is_some_and(|wrapper| wrapper.run_dir == run_dir.path()))
    }
}

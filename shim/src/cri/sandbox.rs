//! RunPodSandbox: give the pod its host ids, and remember the sandbox.

use std::sync::Arc;

use cri_shim_agent::decide::SandboxDecision;
use cri_shim_agent::gc::Outcome;
use cri_shim_agent::policy::Mode;
use cri_shim_proto::cri::{RunPodSandboxRequest, RunPodSandboxResponse};
use tracing::info;

use super::{Lookup, hints};
use crate::edits::{Edits, audit, gather, rewrite};
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::node::sandboxes::Sandboxes;
use crate::proxy::{Reply, UnaryCall};
use crate::state::pending::Reservation;
use crate::state::plans::Plans;

pub(crate) struct RunPodSandbox {
    pub lookup: Arc<Lookup>,
    pub edits: Arc<Edits>,
    pub plans: Arc<Plans>,
    pub sandboxes: Arc<Sandboxes>,
}

impl RunPodSandbox {
    pub(crate) async fn call(self: Arc<Self>, mut call: UnaryCall) -> Result<Reply, CallError> {
        if self.lookup.edits_are_off() {
            call.edit_field(RunPodSandboxRequest::CONFIG, |config| {
                rewrite::sandbox(config, &SandboxDecision::default(), None)
            })?;
            return Ok(call.forward().await?);
        }
        let request: RunPodSandboxRequest = call.decode()?;
        let pod = self
            .lookup
            .new_pod(&request.runtime_handler, request.config.unwrap_or_default())
            .await?;

        let node = &self.edits.node;
        let decision = gather::sandbox(node, &pod).await?;

        let mut reservation = Reservation::new(None);
        let range = self
            .edits
            .carry_out_sandbox(&pod, &decision, &mut reservation)
            .await?;
        if audit::sandbox(node, &pod, range.is_some()).await {
            // Later forecasts must count this pod, though the runtime does not list it yet.
            reservation.add(self.edits.id_ranges.begin(pod.key()));
        }
        call.edit_field(RunPodSandboxRequest::CONFIG, |config| {
            rewrite::sandbox(config, &decision, range)
        })?;
        if let Some(range) = range {
            metrics::count(Event::Edit("userns", Mode::Enforce));
            info!(pod = pod.name(), %range, "assigned host ids");
        }
        // The wrapper never makes directories, and its receipt for the sandbox needs one.
        let _ = self.plans.run_dir().prepare();

        reservation.outcome = Outcome::Unknown;
        let mut reply = call.forward().await?;
        reservation.outcome = reply.outcome();

        let mut sandbox = pod.sandbox;
        sandbox.assign(range);
        if sandbox.has_user_namespace() {
            hints::half_copy(&mut reply)?;
        }
        if range.is_some() {
            hints::isolated(&mut reply, "the sandbox")?;
        }
        if let Some(RunPodSandboxResponse { pod_sandbox_id }) = reply.message() {
            self.plans.begin(&pod_sandbox_id).release(reply.outcome());
            sandbox.id = pod_sandbox_id;
            self.sandboxes.remember(sandbox);
        }
        Ok(reply)
    }
}

//! RestorePod, which makes a sandbox and its containers in one step that no plan can enter.

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::drift::Cause;
use cri_shim_agent::gc::Owner;
use cri_shim_proto::cri::RestorePodRequest;

use super::Lookup;
use crate::edits::{Edits, audit, gather, rewrite};
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::proxy::{Reply, UnaryCall};
use crate::state::plans::Plans;

pub(crate) struct RestorePod {
    pub lookup: Arc<Lookup>,
    pub edits: Arc<Edits>,
    pub plans: Arc<Plans>,
}

impl RestorePod {
    /// Passes a pod that the shim would not have edited, and refuses any other. Its containers
    /// come back as created ones, and are verified at their starts.
    pub(crate) async fn call(self: Arc<Self>, mut call: UnaryCall) -> Result<Reply, CallError> {
        let request: RestorePodRequest = call.decode()?;
        let mut pod = self
            .lookup
            .new_pod(&request.runtime_handler, request.config.unwrap_or_default())
            .await?;
        pod.manifest = self.lookup.manifest(&pod.policy, &pod.config, None).await;
        let refuse = |need: &str| {
            Err(Refusal::failed_precondition(format!(
                "pod {} cannot be restored with {need}",
                pod.name()
            ))
            .way_out("run it afresh")
            .into())
        };

        let node = &self.edits.node;
        let sandbox = gather::sandbox(node, &pod).await?;
        if gather::forecast_sandbox(node, &pod).await?.is_some() {
            return refuse("a user namespace from the shim");
        }
        audit::sandbox(node, &pod, false).await;
        let mut stored = Vec::new();
        for container in &request.container_configs {
            let owner = Owner::new(&pod.sandbox.id, container.name());
            let mut plan = gather::forecast_container(node, &pod, container, &owner).await?;
            audit::container(node, &pod, container, &mut plan).await;
            if !plan.only_verifies() {
                return refuse(&plan.to_string());
            }
            let kept = self.plans.store_if_needed(&plan)?;
            if kept.is_none() && !plan.is_empty() {
                metrics::count(Event::Unverified(Cause::Unreadable));
            }
            stored.push(kept);
        }
        call.edit(|request| {
            request.nested(RestorePodRequest::CONFIG, |config| {
                rewrite::sandbox(config, &sandbox, None)
            })?;
            request.each(RestorePodRequest::CONTAINER_CONFIGS, |index, config| {
                let stored = stored.get(index).and_then(Option::as_ref);
                rewrite::label(config, stored.map(|stored| stored.token))
            })
        })?;
        let reply = call.forward().await?;
        for stored in stored.into_iter().flatten() {
            stored.pending.release(reply.outcome());
        }
        Ok(reply)
    }
}

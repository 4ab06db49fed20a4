//! UpdateContainerResources: carry the plan through a resize, which is always forwarded.

use std::sync::Arc;

use cri_shim_agent::decide::Update;
use cri_shim_agent::gc::Outcome;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::refusal::Kind;
use cri_shim_proto::cri::{LinuxContainerResources, UpdateContainerResourcesRequest};
use tonic::Code;
use tracing::{info, warn};

use super::Lookup;
use crate::activity;
use crate::edits::{Edits, Node, rewrite};
use crate::enforce::Limits;
use crate::error::CallError;
use crate::node::pod_watch::PodWatch;
use crate::proxy::{Reply, UnaryCall};
use crate::state::plans::{Planned, Plans};

pub(crate) struct UpdateContainerResources {
    pub lookup: Arc<Lookup>,
    pub pods: Arc<PodWatch>,
    pub edits: Arc<Edits>,
    pub plans: Arc<Plans>,
    pub limits: Arc<Limits>,
}

struct Amendment {
    planned: Planned,
    before: Plan,
    after: Plan,
}

impl UpdateContainerResources {
    pub(crate) async fn call(self: Arc<Self>, mut call: UnaryCall) -> Result<Reply, CallError> {
        // A malformed request is the runtime's to refuse.
        let request: UpdateContainerResourcesRequest = call.decode().unwrap_or_default();
        let Some(resources) = &request.linux else {
            return Ok(call.forward().await?);
        };
        let amendment = self
            .amend(&request, resources)
            .await
            .unwrap_or_else(|error| {
                let container = &request.container_id;
                let reason = error.to_string();
                warn!(container, reason, "forwarding an update without its plan");
                None
            });
        let Some(Amendment {
            planned,
            before,
            after,
        }) = amendment
        else {
            return Ok(call.forward().await?);
        };
        call.edit_field(UpdateContainerResourcesRequest::LINUX, |editor| {
            rewrite::update(editor, resources, &after, &self.edits.node.host().machine)
        })?;

        let reply = call.forward().await?;
        let Plan { pod, container, .. } = &after;
        if reply.code() == Code::Ok {
            if after.to_string() != before.to_string() {
                info!(pod, container, plan = after.to_string(), "updated");
            }
            self.plans.copy_soon(planned.token);
            match self.limits.reapply(&planned).await {
                Err(refusal) if refusal.is(Kind::FailedPrecondition) => {
                    return Err(refusal.about(format_args!("container {container} was updated")));
                }
                Err(error) => warn!(pod, container, reason = error.to_string(), "unverified"),
                Ok(()) => {}
            }
        } else if reply.outcome() == Outcome::Known {
            let _lock = self.plans.lock(&planned.id).await;
            if self
                .plans
                .read(&planned)
                .is_ok_and(|stored| stored == after)
                && let Err(error) = self.plans.write(&planned, &before)
            {
                warn!(pod, container, %error, "the plan keeps the values of an update that failed");
            }
        }
        Ok(reply)
    }

    /// The plan is stored before the call is forwarded, because the wrapper reads the plan during it.
    async fn amend(
        &self,
        request: &UpdateContainerResourcesRequest,
        resources: &LinuxContainerResources,
    ) -> Result<Option<Amendment>, CallError> {
        let Some(planned) = self.lookup.planned(&request.container_id).await? else {
            return Ok(None);
        };
        let manifest = self.manifest(&planned, resources).await?;
        let _lock = self.plans.lock(&planned.id).await;
        let before = self.plans.read(&planned)?;
        activity::is_about(&before.pod, &before.pod_uid, &before.container);
        let mut after = before.clone();
        let update = Update {
            resources,
            annotations: &request.annotations,
            labels: &planned.labels,
            manifest: manifest.as_deref(),
        };
        let mut result = self.edits.update_plan(update, &mut after).await;
        if after != before {
            result = result.and(self.plans.write(&planned, &after).map_err(CallError::from));
        }
        if let Err(error) = result {
            let Plan { pod, container, .. } = &after;
            let reason = error.to_string();
            warn!(
                pod,
                container, reason, "cannot bring all of its plan up to date"
            );
        }
        Ok(Some(Amendment {
            planned,
            before,
            after,
        }))
    }

    /// The kubelet may have heard of the resize before the shim's own watch has.
    async fn manifest(
        &self,
        planned: &Planned,
        resources: &LinuxContainerResources,
    ) -> Result<Option<Arc<PodFacts>>, CallError> {
        let plan = self.plans.read(planned)?;
        let has_caught_up = |pod: &PodFacts| {
            let own = pod.container(&plan.container).and_then(|c| c.memory_limit);
            own.zip(resources.memory_limit())
                .is_none_or(|(own, sent)| own == sent)
        };
        match self.pods.get(&plan.pod_uid) {
            Some(_) => Ok(self.pods.wait_for(&plan.pod_uid, has_caught_up).await),
            None => Ok(None),
        }
    }
}

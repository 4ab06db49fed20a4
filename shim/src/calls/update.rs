//! UpdateContainerResources: carry the plan through a resize, which is always forwarded.

use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::retention::Outcome;
use cri_shim_oci::Plan;
use cri_shim_proto::cri::{LinuxContainerResources, UpdateContainerResourcesRequest};
use tonic::Code;
use tracing::{info, warn};

use super::limits::Parts;
use super::{Shim, forward, rewrite};
use crate::activity;
use crate::features::Update;
use crate::plans::Planned;
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;

struct Amendment {
    planned: Planned,
    before: Plan,
    after: Plan,
    /// The cpuset cannot be read or names no CPU of this node. It is the runtime's to refuse.
    has_bad_cpus: bool,
}

impl Shim {
    pub(super) async fn update(&self, mut call: UnaryCall) -> Result<Reply, Refusal> {
        // A malformed request is the runtime's to refuse.
        let request: UpdateContainerResourcesRequest = call.decode().unwrap_or_default();
        let Some(resources) = &request.linux else {
            return Ok(forward(call).await?);
        };
        let amendment = self
            .amend(&request, resources)
            .await
            .unwrap_or_else(|error| {
                let (container, reason) = (&request.container_id, error.to_string());
                warn!(container, reason, "forwarding an update without its plan");
                None
            });
        let Some(Amendment {
            planned,
            before,
            after,
            has_bad_cpus,
        }) = amendment
        else {
            return Ok(forward(call).await?);
        };
        let mut edits = after.clone();
        edits.cpus.take_if(|_| has_bad_cpus);
        call.edit(|request| {
            request.nested(UpdateContainerResourcesRequest::LINUX, |editor| {
                rewrite::update(editor, resources, &edits)
            })
        })?;

        let reply = forward(call).await?;
        let (pod, container) = (&after.pod, &after.container);
        if reply.code() == Code::Ok {
            if after.to_string() != before.to_string() {
                info!(pod, container, plan = after.to_string(), "updated");
            }
            self.copy_plan(planned.token);
            match self.hold_limits(&planned, Parts::All).await {
                Err(refusal @ Refusal::Unmet(_)) => {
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

    /// Stored before the call is forwarded, because the wrapper reads the plan during it.
    async fn amend(
        &self,
        request: &UpdateContainerResourcesRequest,
        resources: &LinuxContainerResources,
    ) -> Result<Option<Amendment>, Refusal> {
        let Some(planned) = self.planned(&request.container_id).await? else {
            return Ok(None);
        };
        let mut facts = None;
        if let Some(watch) = &self.pods {
            let Plan {
                pod_uid, container, ..
            } = self.plans.read(&planned)?;
            // The kubelet may have heard of the resize first.
            let has_caught_up = |pod: &PodFacts| {
                let own = pod.container(&container).and_then(|c| c.memory_limit);
                (own.zip(resources.memory_limit())).is_none_or(|(own, sent)| own == sent)
            };
            if watch.get(&pod_uid).is_some() {
                let waited = watch.wait_for(&pod_uid, has_caught_up);
                facts = activity::waiting_for("the API server", waited).await;
            }
        }
        let _lock = self.plans.lock(&planned.id).await;
        let before = self.plans.read(&planned)?;
        activity::is_about(&before.pod, &before.container);
        let mut after = before.clone();
        let update = Update {
            resources,
            annotations: &request.annotations,
            labels: &planned.labels,
            facts: facts.as_deref(),
        };
        let mut result = self.features.plan_update(update, &mut after);
        let has_bad_cpus = self.features.cpu.parse(&resources.cpuset_cpus).is_err();
        if after != before {
            result = result.and(self.plans.write(&planned, &after).map_err(Refusal::from));
        }
        if let Err(error) = result {
            let (pod, container, reason) = (&after.pod, &after.container, error.to_string());
            warn!(
                pod,
                container, reason, "cannot bring all of its plan up to date"
            );
        }
        Ok(Some(Amendment {
            planned,
            before,
            after,
            has_bad_cpus,
        }))
    }
}

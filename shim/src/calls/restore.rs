//! RestorePod, which makes a sandbox and its containers in one step that no plan can enter.

use cri_shim_proto::cri::RestorePodRequest;

use super::sandbox::Sandbox;
use super::{Shim, forward, rewrite};
use crate::activity;
use crate::features::{Hosting, Pod, Reservation};
use crate::metrics::{self, Event};
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;

impl Shim {
    /// Passes a pod that the shim would not have edited, and refuses any other. Its containers
    /// come back as created ones, and are verified at their starts.
    pub(super) async fn restore_pod(&self, mut call: UnaryCall) -> Result<Reply, Refusal> {
        let request: RestorePodRequest = call.decode()?;
        let config = request.config.unwrap_or_default();
        let policy = self.policy();
        let runtime = self.profile(&policy).await?;
        let sandbox = Sandbox::new(&request.runtime_handler, &config, &runtime);
        let facts = self.pod_facts(&config, None).await;
        let pod = Pod {
            dry_run: true,
            facts: facts.as_deref(),
            ..self.pod(&policy, &sandbox, &config, &runtime).await?
        };
        activity::is_about(&pod.name(), "");
        let refuse = |need: String| {
            let name = pod.name();
            Err(Refusal::Unmet(format!(
                "pod {name} cannot be restored with {need}; run it afresh"
            )))
        };

        let mut nothing = Reservation::new();
        let sandbox = self.features.plan_sandbox(pod, &mut nothing).await?;
        if sandbox.range.is_some() {
            return refuse("a user namespace from the shim".into());
        }
        let mut stored = Vec::new();
        for container in &request.container_configs {
            if Hosting::is_asked_by(&policy, container) {
                return refuse("devices that the shim hosts".into());
            }
            let plan = self
                .features
                .plan_container(pod, container, &mut nothing)
                .await?;
            if !plan.only_verifies() {
                return refuse(plan.to_string());
            }
            let kept = self.store_if_needed(&plan)?;
            if kept.is_none() && !plan.is_empty() {
                metrics::count(Event::Unverified("unreadable"));
            }
            stored.push(kept);
        }
        call.edit(|request| {
            request.nested(RestorePodRequest::CONFIG, |config| {
                rewrite::sandbox(config, &sandbox)
            })?;
            request.each(RestorePodRequest::CONTAINER_CONFIGS, |index, config| {
                rewrite::strip_container(config)?;
                let stored = stored.get(index).and_then(Option::as_ref);
                rewrite::label(config, stored.map(|stored| stored.token))
            })
        })?;
        let mut reply = forward(call).await?;
        for stored in stored.into_iter().flatten() {
            stored.hold.release(reply.outcome());
        }
        self.redact(&mut reply)?;
        Ok(reply)
    }
}

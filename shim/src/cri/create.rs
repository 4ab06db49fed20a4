//! CreateContainer: gather and decide, act, forward, and record the outcome.

use std::sync::Arc;

use cri_shim_agent::gc::Outcome;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::pod::Pod;
use cri_shim_agent::policy::Mode;
use cri_shim_agent::runtime::Family;
use cri_shim_agent::text::joined;
use cri_shim_oci::plan::LOST_USER_NAMESPACE;
use cri_shim_proto::DecodeError;
use cri_shim_proto::cri::{ContainerConfig, CreateContainerRequest, CreateContainerResponse};
use tracing::info;

use super::{Lookup, hints};
use crate::edits::{Edits, audit, gather, rewrite};
use crate::enforce::{Background, ImageCheck, LostNamespaces};
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::node::events::{self, Reason};
use crate::proxy::{Reply, UnaryCall};
use crate::state::plans::Plans;

pub(crate) struct CreateContainer {
    pub lookup: Arc<Lookup>,
    pub edits: Arc<Edits>,
    pub plans: Arc<Plans>,
    pub(crate) lost_namespaces: Arc<LostNamespaces>,
    pub background: Background,
}

impl CreateContainer {
    pub(crate) async fn call(self: Arc<Self>, mut call: UnaryCall) -> Result<Reply, CallError> {
        let request = without_variables(&call)?;
        let container = request.config.unwrap_or_default();
        let sandbox_config = request.sandbox_config.unwrap_or_default();
        let pod =
            self.lookup
                .running_pod(&request.pod_sandbox_id, sandbox_config, container.name());
        let Some(pod) = pod.await? else {
            call.edit_field(CreateContainerRequest::CONFIG, |config| {
                rewrite::label(config, None)
            })?;
            return Ok(call.forward().await?);
        };

        let node = &self.edits.node;
        let decision = gather::container(node, &pod, &container).await?;

        let mut reservation = self.background.reservation();
        let mut plan = self
            .edits
            .carry_out_container(&pod, &container, decision, &mut reservation)
            .await?;
        audit::container(node, &pod, &container, &mut plan).await;
        let stored = self.plans.store_if_needed(&plan)?;
        let token = stored.as_ref().map(|stored| stored.token);
        call.edit(|request| rewrite::create(request, &pod, &container, &plan, token))?;
        report(&plan);

        reservation.outcome = Outcome::Unknown;
        let mut reply = call.forward().await?;
        reservation.outcome = reply.outcome();

        if let Some(stored) = stored {
            stored.pending.release(reply.outcome());
        }
        let image = ImageCheck::new(&self.lookup.runtime, &pod, &container, &plan);
        if let Some(CreateContainerResponse { container_id: id }) = reply.message() {
            if token.is_none() {
                self.plans.keep_in_memory(&id, &plan);
            }
            self.lost_namespaces.check(&id, &plan, &pod.runtime).await?;
            let lost_of_image = match image {
                Some(image) => image.of_created(&id).await?,
                None => Vec::new(),
            };
            reservation.confirm().await;
            report_privilege(&pod, &plan);
            report_losses(&pod, &plan, &lost_of_image);
            ImageCheck::audit(&self.lookup.runtime, &pod, &container, &id).await;
        } else if pod.runtime.family == Family::CriO
            && reply
                .error_text()
                .is_some_and(|text| text.contains(LOST_USER_NAMESPACE))
        {
            return Err(self
                .lost_namespaces
                .replace_sandbox(&pod.sandbox.id, &plan)
                .await);
        } else if let (Some(image), Some(error)) = (image, reply.error_text()) {
            image.of_failed(&error).await?;
        }
        hints::explain(&mut reply, &plan)?;
        Ok(reply)
    }
}

/// No decision reads them, and the kubelet adds seven or more for each service in the namespace.
pub fn without_variables(call: &UnaryCall) -> Result<CreateContainerRequest, DecodeError> {
    call.decode_part(|request| {
        request.nested(CreateContainerRequest::CONFIG, |config| {
            config.clear(ContainerConfig::ENVS);
            Ok(())
        })
    })
}

/// One line for each create that is edited, or that policy could not be applied to.
fn report(plan: &Plan) {
    let Plan { pod, container, .. } = plan;
    let left = Some(plan.unenforced.join("; ")).filter(|left| !left.is_empty());
    if left.is_some() || plan.swap.is_some() && plan.held_swap().is_none() {
        metrics::count(Event::NotEnforced);
    }
    metrics::count_edits(plan.parts(), Mode::Enforce);
    if !plan.is_empty() {
        info!(pod, container, plan = plan.to_string(), left, "planned");
    } else if left.is_some() {
        info!(pod, container, left, "unchanged");
    }
}

/// Tells the pod's owner that `privileged` does not mean the node.
fn report_privilege(pod: &Pod, plan: &Plan) {
    if let Some(privileged) = plan.privileged() {
        let container = &plan.container;
        let message = format!(
            "container {container} is {privileged}; it has none of the node's devices, and what \
             it runs counts against its limits"
        );
        events::report_on(pod, container, Reason::PrivilegedInPod, &message);
    }
}

/// Tells the pod's owner what a container cannot do in its user namespace.
fn report_losses(pod: &Pod, plan: &Plan, of_image: &[String]) {
    let planned = plan
        .user_namespace
        .iter()
        .flat_map(|ns| &ns.adjustments.losses);
    let losses = joined(of_image.iter().chain(planned), "; ");
    if losses.is_empty() {
        return;
    }
    let container = &plan.container;
    info!(pod = plan.pod, container, losses, "lost to isolation");
    let message =
        format!("container {container} is isolated in a user namespace, where it loses {losses}");
    events::report_on(pod, container, Reason::LostToIsolation, &message);
}

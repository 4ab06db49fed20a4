//! Audit mode decides a second time, as if all were enforced, and reports how that differs.

use cri_shim_agent::gc::Owner;
use cri_shim_agent::plan::Plan;
use cri_shim_agent::pod::Pod;
use cri_shim_agent::policy::Mode;
use cri_shim_agent::text::joined;
use cri_shim_agent::userns::mesh::Mesh;
use cri_shim_proto::cri::ContainerConfig;
use tracing::{info, warn};

use super::Node;
use super::gather::{forecast_container, forecast_sandbox};
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::node::events::{self, Reason};

/// `has_range` is whether the pod gets a range under what is enforced. Returns whether it would
/// get one only if the rest were enforced too.
pub async fn sandbox(node: &dyn Node, pod: &Pod, has_range: bool) -> bool {
    if !pod.policy.has_any_in(Mode::Audit) {
        return false;
    }
    match forecast_sandbox(node, &pod.as_enforced()).await {
        Ok(Some(range)) if !has_range => {
            metrics::count(Event::Edit("userns", Mode::Audit));
            info!(pod = pod.name(), %range, "audit: would assign host ids");
            return true;
        }
        Ok(_) => {}
        Err(refusal) => report_refusal(pod, "", &refusal),
    }
    false
}

/// `enforced` is the container's plan. It gets the forecast's notes on what would not be enforced.
pub(crate) async fn container(
    node: &dyn Node,
    pod: &Pod,
    config: &ContainerConfig,
    enforced: &mut Plan,
) {
    if !pod.policy.has_any_in(Mode::Audit) {
        return;
    }
    let container = config.name();
    let owner = Owner::new(&pod.sandbox.id, container);
    let audited = match forecast_container(node, &pod.as_enforced(), config, &owner).await {
        Ok(audited) => audited,
        Err(refusal) => return report_refusal(pod, container, &refusal),
    };
    if audited.user_namespace.is_some() && enforced.user_namespace.is_none() {
        report_mesh(pod, container);
    }
    enforced.unenforced.clone_from(&audited.unenforced);

    let in_force = Vec::from_iter(enforced.parts().map(ToString::to_string));
    let others = audited.parts();
    let others = Vec::from_iter(others.filter(|part| !in_force.contains(&part.to_string())));
    if !others.is_empty() {
        let plan = joined(&others, "; ");
        info!(pod = audited.pod, container, plan, "audit: would plan");
        metrics::count_edits(others.into_iter(), Mode::Audit);
    }
}

pub fn report_refusal(pod: &Pod, container: &str, refusal: &CallError) {
    let reason = refusal.to_string();
    let message = format!("audit: in enforce mode, cri-shim would refuse {reason}");
    events::report_on(pod, container, Reason::WouldBeRefused, &message);
    metrics::count(Event::Refusal(Mode::Audit));
    warn!(pod = pod.name(), reason, "audit: would refuse");
}

/// The shim would not refuse such a pod, but whoever looks for refusals must hear of it.
fn report_mesh(pod: &Pod, container: &str) {
    if let Some(reason) = Mesh::warning(container) {
        let message = format!("audit: in enforce mode, this pod may fail: {reason}");
        events::report_on(pod, container, Reason::WouldBeRefused, &message);
        warn!(pod = pod.name(), reason, "audit: would fail");
    }
}

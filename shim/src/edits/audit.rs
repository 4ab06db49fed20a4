//! Audit mode plans a second time, as if all were enforced, and logs how that differs.

use std::sync::Arc;

use cri_shim_agent::text::joined;
use cri_shim_agent::userns::mesh::Mesh;
use cri_shim_oci::Plan;
use tracing::{info, warn};

use super::{Pod, SandboxPlan};
use crate::config::Mode;
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::node::events::Reason;

pub(super) fn as_enforced(pod: &Pod) -> Pod {
    Pod {
        policy: Arc::new(pod.policy.as_enforced()),
        dry_run: true,
        ..pod.clone()
    }
}

pub fn report_refusal(pod: &Pod, container: &str, refusal: &CallError) {
    pod.report(
        container,
        Reason::WouldBeRefused,
        &format!("audit: in enforce mode, cri-shim would refuse {refusal}"),
    );
    metrics::count(Event::Refusal(Mode::Audit));
    warn!(
        pod = pod.name(),
        reason = refusal.to_string(),
        "audit: would refuse"
    );
}

pub(super) fn report_sandbox(
    pod: &Pod,
    audited: Result<SandboxPlan, CallError>,
    enforced: &SandboxPlan,
) {
    match audited.map(|plan| plan.range) {
        Ok(Some(range)) if enforced.range.is_none() => {
            metrics::count(Event::Edit("userns", Mode::Audit));
            info!(pod = pod.name(), %range, "audit: would assign host ids");
        }
        Ok(_) => {}
        Err(refusal) => report_refusal(pod, "", &refusal),
    }
}

/// The shim would not refuse such a pod, but whoever looks for refusals must hear of it.
fn report_mesh(pod: &Pod, container: &str) {
    if let Some(reason) = Mesh::warning(container) {
        let message = format!("audit: in enforce mode, this pod may fail: {reason}");
        pod.report(container, Reason::WouldBeRefused, &message);
        warn!(pod = pod.name(), reason, "audit: would fail");
    }
}

pub(super) fn report_container(pod: &Pod, audited: Result<Plan, CallError>, enforced: &mut Plan) {
    let audited = match audited {
        Ok(audited) => audited,
        Err(refusal) => return report_refusal(pod, &enforced.container, &refusal),
    };
    if audited.user_namespace.is_some() && enforced.user_namespace.is_none() {
        report_mesh(pod, &audited.container);
    }
    enforced.unenforced.clone_from(&audited.unenforced);
    let in_force = Vec::from_iter(enforced.parts().map(ToString::to_string));
    let others = Vec::from_iter(
        audited
            .parts()
            .filter(|part| !in_force.contains(&part.to_string())),
    );
    if !others.is_empty() {
        info!(
            pod = audited.pod,
            container = audited.container,
            plan = joined(&others, "; "),
            "audit: would plan"
        );
        metrics::count_edits(others.into_iter(), Mode::Audit);
    }
}

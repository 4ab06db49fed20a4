//! Adds the cause, and the way out, to errors of the runtime that hide them.

use std::fmt::Display;

use cri_shim_agent::gc::Outcome;
use cri_shim_agent::plan::{Plan, TRIPWIRE};
use cri_shim_agent::userns::start_failure::likely_cause;
use tonic::Status;

use crate::proxy::Reply;

/// For the reply to a create or a start.
pub(super) fn explain(reply: &mut Reply, plan: &Plan) -> Result<(), Status> {
    bypassed_wrapper(reply)?;
    devices(reply, plan)?;
    if plan.user_namespace.is_some() {
        half_copy(reply)?;
        upgrade(reply)?;
    }
    if plan.user_namespace.as_ref().is_some_and(|ns| ns.assigned) {
        isolated(reply, format_args!("container {}", plan.container))?;
    }
    Ok(())
}

/// The pod's owner may not know that it has a user namespace, and no runtime's error says so.
pub(super) fn isolated(reply: &mut Reply, subject: impl Display) -> Result<(), Status> {
    const OURS: &str = "cri-shim: ";
    let has_failed = reply.outcome() == Outcome::Known;
    let Some(text) = reply.error_text().filter(|_| has_failed) else {
        return Ok(());
    };
    let cause = match likely_cause(&text) {
        // The wrapper or another hint has given the cause already.
        _ if text.contains(OURS) => String::new(),
        Some(cause) => format!("; likely cause: {cause}; the runtime says"),
        None => ", which is probably not the cause; the runtime says".into(),
    };
    let text = text.strip_prefix(OURS).unwrap_or(&text);
    let text = format!(
        "{OURS}{subject} did not start, and the pod is isolated in a user namespace{cause}: {text}"
    );
    reply.set_error(reply.code(), text)
}

/// Puts the cause in front of the OCI runtime's complaint about the [`TRIPWIRE`] mount.
fn bypassed_wrapper(reply: &mut Reply) -> Result<(), Status> {
    let name = TRIPWIRE.trim_start_matches("/proc/");
    let Some(text) = reply.error_text().filter(|text| text.contains(name)) else {
        return Ok(());
    };
    let text = format!(
        "cri-shim: the container needs cri-shim-oci, and the runtime bypassed it; restore the \
         handler's link and its run_dir, or re-create the pod: {text}"
    );
    reply.set_error(reply.code(), text)
}

/// containerd 1.7 chowns a copy of the image for each range. If it is cut short, the half-made
/// copy blocks that image for that range.
pub(super) fn half_copy(reply: &mut Reply) -> Result<(), Status> {
    let Some(text) = reply.error_text() else {
        return Ok(());
    };
    let before = text.split_once("-remap\": already exists");
    let Some((_, name)) = before.and_then(|(before, _)| before.rsplit_once('"')) else {
        return Ok(());
    };
    let text = format!(
        "{text}; cri-shim: containerd has not finished its copy of the image for these host ids; \
         if this persists, it was interrupted: run `ctr -n k8s.io snapshots rm {name}-remap`"
    );
    reply.set_error(reply.code(), text)
}

/// A pod keeps its runc shim through an upgrade, and 1.7's rejects the id-mapped root of 2.x.
fn upgrade(reply: &mut Reply) -> Result<(), Status> {
    let symptom = "failed to mount rootfs component: invalid argument";
    match reply.error_text() {
        Some(text) if text.contains(symptom) => {
            let text = format!(
                "{text}; cri-shim: containerd 2.x cannot start containers in a pod that got its \
                 user namespace under 1.7; if this pod did, delete it and create it again"
            );
            reply.set_error(reply.code(), text)
        }
        _ => Ok(()),
    }
}

/// Adds the shim's own finding to a runtime's complaint about devices that were left to it.
fn devices(reply: &mut Reply, plan: &Plan) -> Result<(), Status> {
    let cause = plan
        .devices
        .as_ref()
        .and_then(|d| d.likely_failure.as_ref());
    let is_about_devices = |text: &str| text.contains("CDI") || text.contains("/dev/");
    match (cause, reply.error_text()) {
        (Some(cause), Some(text)) if is_about_devices(&text) => {
            let text = format!("{text}; cri-shim: {cause}");
            reply.set_error(reply.code(), text)
        }
        _ => Ok(()),
    }
}

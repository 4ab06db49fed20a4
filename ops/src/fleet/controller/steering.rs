//! Keeps the scheduler away from the nodes that the door is closed to.
//!
//! The door denies a binding and does not steer, so the scheduler would choose the same empty node
//! again and again. A taint makes it prefer the others, and a label lets pods rule a node out.

use cri_shim_daemon::config::IsolationPolicy;
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, json};

use super::Sighting;
use crate::fleet::marks::{CLOSED, Enforced};
use crate::fleet::standing::Standing;
use crate::fleet::values::Release;

/// The values of the label: the node is closed to every covered pod, or to those that a pattern covers.
const TO_ALL: &str = "all";
const TO_PATTERNS: &str = "patterns";
const SOFT: &str = "PreferNoSchedule";

/// What the door asks of a node, or `None` while it keeps no pod out.
pub(super) fn guarded(release: &Release, has_enforced_label: bool) -> Option<Enforced> {
    let values = &release.values;
    if !values.door.enabled || values.uninstall.enabled {
        return None;
    }
    let mut enforced = Enforced::of(&IsolationPolicy::of(&release.config(None).ok()?))?;
    enforced.reads_labels = has_enforced_label;
    (has_enforced_label || !enforced.patterns.is_empty()).then_some(enforced)
}

/// Returns the taint's effect and the label's value, if the door is closed to the node.
///
/// A kubelet that restarts ends the pods whose affinity rules its node out. So a node that may run
/// isolated pods and is only out of order gets no label. Nor does another release's, whose own
/// tenants would obey it too.
fn closed<'a>(
    seen: &Sighting<'_>,
    release: &'a Release,
    guarded: &Enforced,
) -> Option<(&'a str, Option<&'static str>)> {
    let node = seen.node;
    // An autoscaler would take a further taint on a starting node for a lasting one.
    if node.has_start_up_taint() {
        return None;
    }
    let Some(enforced) = node.enforced() else {
        let has_shim = node.report.as_ref().is_some_and(|report| report.has_shim);
        return Some((
            &release.values.door.taint_effect,
            (!has_shim).then_some(TO_ALL),
        ));
    };
    let lacks_patterns = !enforced.has_patterns_of(guarded);
    let lacks_labels = guarded.reads_labels && !enforced.reads_labels;
    match seen.standing {
        // It is about to have the values.
        Standing::Lagging => None,
        Standing::Ready if lacks_patterns => Some((SOFT, Some(TO_PATTERNS))),
        _ => (lacks_patterns || lacks_labels).then_some((SOFT, None)),
    }
}

/// The taint's value names the release, and no other takes it off.
pub(super) fn patch(
    seen: &Sighting<'_>,
    release: &Release,
    guarded: Option<&Enforced>,
) -> Option<Value> {
    let node = seen.node;
    let (own, mut taints): (Vec<_>, Vec<_>) = node
        .taints
        .iter()
        .cloned()
        .partition(|taint| taint.key == CLOSED);
    if own
        .iter()
        .any(|taint| taint.value.as_ref() != Some(&release.name))
    {
        return None;
    }
    let closed = guarded.and_then(|guarded| closed(seen, release, guarded));
    let label = closed.and_then(|(_, label)| label);
    let wanted = Vec::from_iter(closed.map(|(effect, _)| Taint {
        key: CLOSED.into(),
        value: Some(release.name.clone()),
        effect: effect.into(),
        time_added: None,
    }));
    if own == wanted && node.labels.get(CLOSED).map(String::as_str) == label {
        return None;
    }
    taints.extend(wanted);
    let mut patch = node.patch_to_taint(taints);
    patch["metadata"]["labels"] = json!({CLOSED: label});
    Some(patch)
}

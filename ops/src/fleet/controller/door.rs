//! What the door's admission policies cannot do by themselves.
//!
//! They deny a binding and do not steer, so the scheduler would choose the same empty node again and
//! again. They also see only the Nodes that exist, and a pod may name one that is yet to register.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cri_shim_daemon::config::IsolationPolicy;
use k8s_openapi::api::core::v1::Taint;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::Sighting;
use crate::fleet::marks::{CLOSED, Enforced, MarkedNode};
use crate::fleet::standing::Standing;
use crate::fleet::values::Release;

/// The values of the label: the node is closed to every covered pod, or to those that a pattern covers.
const TO_ALL: &str = "all";
const TO_PATTERNS: &str = "patterns";

#[derive(Default)]
pub(super) struct Door {
    /// The names that the ClusterRole has.
    listed: Option<Vec<String>>,
}

/// What the door asks of a node, or `None` while it keeps no pod out.
pub(super) fn guarded(release: &Release, has_enforced_label: bool) -> Option<Enforced> {
    let values = &release.values;
    if !values.door.enabled || values.uninstall.enabled {
        return None;
    }
    let enforced = Enforced::of(&IsolationPolicy::of(&release.config(None).ok()?))?;
    (has_enforced_label || !enforced.patterns.is_empty()).then_some(enforced)
}

/// The taint's value names the release, and no other takes it off.
pub(super) fn patch_to_steer(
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
    let closed = match (guarded, node.enforced()) {
        (None, _) => None,
        // An autoscaler would take a further taint on a starting node for a lasting one.
        _ if node.has_start_up_taint() => None,
        (Some(_), None) => Some(TO_ALL),
        (Some(guarded), Some(enforced)) => {
            // Any other node is about to have the patterns, or is another release's to judge.
            let is_final = matches!(
                seen.standing,
                Standing::Ready | Standing::Failed | Standing::Down
            );
            (is_final && !enforced.has_patterns_of(guarded)).then_some(TO_PATTERNS)
        }
    };
    let wanted = Vec::from_iter(closed.map(|_| Taint {
        key: CLOSED.into(),
        value: Some(release.name.clone()),
        effect: release.values.door.taint_effect.clone(),
        time_added: None,
    }));
    if own == wanted && node.labels.get(CLOSED).map(String::as_str) == closed {
        return None;
    }
    taints.extend(wanted);
    let mut patch = node.patch_to_taint(taints);
    patch["metadata"]["labels"] = json!({CLOSED: closed});
    Some(patch)
}

impl Door {
    /// Keeps the list against which a pod's `nodeName` is checked.
    ///
    /// It is a ClusterRole that is bound to nobody. The API server watches those anyway, while a
    /// ConfigMap as a policy's parameter would have it hold all of the cluster's ConfigMaps twice.
    pub(super) async fn list_nodes(
        &mut self,
        client: &Client,
        release: &Release,
        nodes: &BTreeMap<String, MarkedNode>,
    ) -> Result<()> {
        if self
            .listed
            .as_ref()
            .is_some_and(|listed| listed.iter().eq(nodes.keys()))
        {
            return Ok(());
        }
        let names = Vec::from_iter(nodes.keys().cloned());
        let rule = json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"], "resourceNames": names});
        let patch = Patch::Merge(json!({"rules": [rule]}));
        let name = format!("{}-known-nodes", release.name);
        let roles = Api::<ClusterRole>::all(client.clone());
        let patched = roles.patch(&name, &PatchParams::default(), &patch).await;
        patched.with_context(|| format!("cannot list the nodes in the ClusterRole {name}"))?;
        self.listed = Some(names);
        Ok(())
    }
}

//! The little that the controller stores. It is in a ClusterRole that is bound to nobody.
//!
//! The door needs the list of Nodes as a policy's parameter. The API server watches ClusterRoles
//! anyway, while a ConfigMap as a parameter would have it hold all of the cluster's ConfigMaps twice.

use anyhow::{Context, Result};
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::turns::Casualty;

const CASUALTIES: &str = "cri-shim/casualties";

#[derive(Default, PartialEq)]
pub(super) struct Memory {
    /// A pod's `nodeName` is checked against them.
    pub(super) nodes: Vec<String>,
    /// A halt must outlast the Node that has caused it.
    pub(super) casualties: Vec<Casualty>,
}

pub(super) fn name(release: &str) -> String {
    format!("{release}-memory")
}

impl Memory {
    pub(super) fn of(role: ClusterRole) -> Self {
        let casualties = role
            .annotations()
            .get(CASUALTIES)
            .and_then(|text| serde_json::from_str(text).ok());
        let rules = role.rules.into_iter().flatten();
        Self {
            nodes: rules
                .filter_map(|rule| rule.resource_names)
                .flatten()
                .collect(),
            casualties: casualties.unwrap_or_default(),
        }
    }

    pub(super) async fn store(&self, client: &Client, release: &str) -> Result<()> {
        let rule = json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"], "resourceNames": self.nodes});
        let casualties = (!self.casualties.is_empty()).then(|| json!(self.casualties).to_string());
        let patch = json!({"metadata": {"annotations": {CASUALTIES: casualties}}, "rules": [rule]});
        let name = name(release);
        let roles = Api::<ClusterRole>::all(client.clone());
        let patched = roles
            .patch(&name, &PatchParams::default(), &Patch::Merge(patch))
            .await;
        patched
            .map(drop)
            .with_context(|| format!("cannot write to the ClusterRole {name}"))
    }
}

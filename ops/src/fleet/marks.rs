//! The labels, annotations and taints that the chart's pods put on a Node.
//!
//! The chart's admission policies name the same keys.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use cri_shim_agent::userns::namespaces::matches_any;
use cri_shim_daemon::config::IsolationPolicy;
use k8s_openapi::api::core::v1::{Node, Taint};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::digest;

/// Its value is the release's name.
const OWNER: &str = "cri-shim/owner";
/// Its value is the mode of the isolation policy.
const MODE: &str = "cri-shim/mode";
/// No kubelet may set a label below this domain. Its value is a digest of [`Enforced`], by which
/// the door skips the nodes that have just the release's policy.
const VERIFIED: &str = "cri-shim.node-restriction.kubernetes.io/verified";
const ENFORCED: &str = "cri-shim/enforced-namespaces";
const EXEMPT: &str = "cri-shim/exempt-namespaces";
const READS_LABELS: &str = "cri-shim/reads-labels";
const REPORT: &str = "cri-shim/report";
pub(super) const TURN: &str = "cri-shim/turn";
/// It is both a label and a taint, of the nodes that the door is closed to.
pub(super) const CLOSED: &str = "cri-shim/closed";
/// These stand for a revision, and need no canary.
pub(super) const REMOVAL: &str = "removal";
pub(super) const REPAIR: &str = "repair";
/// Cluster Autoscaler knows a start-up taint only by the second one's domain.
const START_UP_TAINTS: [&str; 2] = [
    "cri-shim/not-ready",
    "startup-taint.cluster-autoscaler.kubernetes.io/cri-shim",
];

/// What matters of a Node.
#[derive(Clone, Default)]
pub(crate) struct MarkedNode {
    pub(crate) name: String,
    resource_version: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    pub(super) taints: Vec<Taint>,
    pub(crate) is_up: bool,
    pub(super) is_cordoned: bool,
    pub(super) created: Option<Timestamp>,
    /// Such as `containerd://2.1.9`.
    pub(crate) runtime: String,
    pub(crate) report: Option<Report>,
}

/// What a manager says of its node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Report {
    pub(crate) state: State,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) reason: String,
    /// The values that it speaks of.
    pub(super) values_id: String,
    /// Nodes with the same programs and the same keys that take a restart have the same revision.
    pub(super) revision: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) pool: String,
    /// That of the running shim, if there is one.
    pub(crate) version: Option<String>,
    pub(crate) policy: Option<String>,
    pub(super) has_shim: bool,
    pub(super) serves_metrics: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    /// It is as the values want it.
    Ready,
    /// It needs a turn.
    #[default]
    Waiting,
    Working,
    /// It has what it had before.
    Failed,
    /// It has the shim, and isolated pods cannot start there.
    Unfit,
    Unsupported,
}

/// Whose pods a node isolates.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Enforced {
    pub(super) patterns: Vec<String>,
    exempt: Vec<String>,
    pub(super) reads_labels: bool,
}

/// The permission to make a change that restarts something.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Turn {
    pub(super) kind: TurnKind,
    pub(super) revision: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum TurnKind {
    /// It is the first node, and was verified before. So a failure is the release's fault.
    Canary,
    /// It is the first node, and nothing shows that it is sound.
    Trial,
    Batch,
    /// The node has just joined, and waits for no other.
    New,
}

/// All that a manager marks its node with.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Marks {
    pub(super) owner: Option<String>,
    pub(super) report: Option<Report>,
    /// `None` leaves them as they are.
    pub(super) vouching: Option<Vouching>,
}

/// The marks by which pods are placed.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Vouching {
    pub(super) mode: Option<String>,
    pub(super) enforced: Option<Enforced>,
}

impl Enforced {
    /// Returns `None` if the policy is off.
    pub(crate) fn of(policy: &IsolationPolicy) -> Option<Self> {
        let patterns = match policy.mode.as_str() {
            "off" => return None,
            "enforce" => policy.patterns(),
            _ => Vec::new(),
        };
        Some(Self {
            patterns,
            exempt: policy.exempt_namespaces.clone(),
            reads_labels: policy.namespace_labels,
        })
    }

    /// Whether each of the other's patterns, read as a name, matches one of these.
    pub(super) fn has_patterns_of(&self, other: &Self) -> bool {
        other
            .patterns
            .iter()
            .all(|pattern| matches_any(&self.patterns, pattern))
    }

    fn digest(&self) -> String {
        let patterns = self.patterns.join(",");
        let exempt = self.exempt.join(",");
        digest::of(format!("{patterns};{exempt};{}", self.reads_labels))
    }
}

impl TurnKind {
    const ALL: [Self; 4] = [Self::Canary, Self::Trial, Self::Batch, Self::New];

    fn name(self) -> &'static str {
        match self {
            Self::Canary => "canary",
            Self::Trial => "trial",
            Self::Batch => "batch",
            Self::New => "new",
        }
    }
}

impl fmt::Display for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.name(), self.revision)
    }
}

impl From<Node> for MarkedNode {
    fn from(node: Node) -> Self {
        let name = node.name_any();
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let mut conditions = status.conditions.iter().flatten();
        let mut annotations = node.metadata.annotations.unwrap_or_default();
        annotations.retain(|key, _| key.starts_with("cri-shim/"));
        let report = annotations
            .get(REPORT)
            .map(|text| serde_json::from_str(text));
        Self {
            name,
            resource_version: node.metadata.resource_version,
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec.taints.unwrap_or_default(),
            is_up: conditions
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            is_cordoned: spec.unschedulable == Some(true),
            created: node.metadata.creation_timestamp.map(|time| time.0),
            runtime: status
                .node_info
                .unwrap_or_default()
                .container_runtime_version,
            report: report.and_then(Result::ok),
            annotations,
        }
    }
}

impl MarkedNode {
    pub(crate) fn owner(&self) -> Option<&str> {
        self.labels.get(OWNER).map(String::as_str)
    }

    /// Returns `None` unless it is verified.
    pub(crate) fn enforced(&self) -> Option<Enforced> {
        let list = |key| {
            let text = self.annotations.get(key).map_or("", String::as_str);
            text.split_terminator(',').map(String::from).collect()
        };
        self.labels.contains_key(VERIFIED).then(|| Enforced {
            patterns: list(ENFORCED),
            exempt: list(EXEMPT),
            reads_labels: self.annotations.contains_key(READS_LABELS),
        })
    }

    pub(super) fn turn(&self) -> Option<Turn> {
        let (kind, revision) = self.annotations.get(TURN)?.split_once('/')?;
        Some(Turn {
            kind: TurnKind::ALL
                .into_iter()
                .find(|known| known.name() == kind)?,
            revision: revision.into(),
        })
    }

    pub(super) fn has_start_up_taint(&self) -> bool {
        self.taints.iter().any(is_start_up_taint)
    }

    /// Returns the merge patch that gives it these marks, or `None` if it has them.
    pub(super) fn patch_to_mark(&self, marks: &Marks) -> Option<Value> {
        let report = marks
            .report
            .as_ref()
            .map(|report| json!(report).to_string());
        let mut labels = vec![(OWNER, marks.owner.clone())];
        let mut annotations = vec![(REPORT, report)];
        if let Some(Vouching { mode, enforced }) = &marks.vouching {
            let enforced = enforced.as_ref();
            let reads_labels = enforced.filter(|enforced| enforced.reads_labels);
            labels.extend([
                (MODE, mode.clone()),
                (VERIFIED, enforced.map(Enforced::digest)),
            ]);
            annotations.extend([
                (
                    ENFORCED,
                    enforced.map(|enforced| enforced.patterns.join(",")),
                ),
                (EXEMPT, enforced.map(|enforced| enforced.exempt.join(","))),
                (READS_LABELS, reads_labels.map(|_| "true".into())),
            ]);
        }
        // The next repair must wait for a turn of its own.
        let is_repairing = marks
            .report
            .as_ref()
            .is_some_and(|report| report.revision == REPAIR);
        let is_repaired = !is_repairing && self.turn().is_some_and(|turn| turn.revision == REPAIR);
        if marks.owner.is_none() || is_repaired {
            annotations.push((TURN, None));
        }
        let has_all = |has: &BTreeMap<String, String>, wanted: &[(&str, Option<String>)]| {
            wanted
                .iter()
                .all(|(key, value)| has.get(*key) == value.as_ref())
        };
        if has_all(&self.labels, &labels) && has_all(&self.annotations, &annotations) {
            return None;
        }
        Some(json!({"metadata": {
            "labels": BTreeMap::from_iter(labels),
            "annotations": BTreeMap::from_iter(annotations),
        }}))
    }

    pub(super) fn patch_to_lift_start_up_taints(&self) -> Option<Value> {
        let kept = self.taints.iter().filter(|taint| !is_start_up_taint(taint));
        self.has_start_up_taint()
            .then(|| self.patch_to_taint(kept.cloned().collect()))
    }

    /// The list is replaced as a whole, so the patch fails if the Node has changed since it was read.
    pub(super) fn patch_to_taint(&self, taints: Vec<Taint>) -> Value {
        json!({"metadata": {"resourceVersion": self.resource_version}, "spec": {"taints": taints}})
    }

    /// Returns the node as it is afterwards.
    pub(super) async fn patched(&self, nodes: &Api<Node>, patch: &Value) -> kube::Result<Self> {
        let params = PatchParams::default();
        Ok(nodes
            .patch(&self.name, &params, &Patch::Merge(patch))
            .await?
            .into())
    }
}

impl Marks {
    /// They take every mark of a manager off.
    pub(super) fn none() -> Self {
        Self {
            vouching: Some(Vouching::default()),
            ..Self::default()
        }
    }
}

fn is_start_up_taint(taint: &Taint) -> bool {
    START_UP_TAINTS.contains(&taint.key.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(object: Value) -> MarkedNode {
        serde_json::from_value::<Node>(object).unwrap().into()
    }

    #[test]
    fn marks_read_back_as_they_were_written_and_are_written_once() {
        let enforced = Enforced {
            patterns: Vec::new(),
            exempt: vec!["a".into(), "b-*".into()],
            reads_labels: true,
        };
        let marks = Marks {
            owner: Some("one".into()),
            report: Some(Report::default()),
            vouching: Some(Vouching {
                mode: Some("audit".into()),
                enforced: Some(enforced.clone()),
            }),
        };
        let marked = node(MarkedNode::default().patch_to_mark(&marks).unwrap());
        assert_eq!(marked.enforced(), Some(enforced));
        assert_eq!(marked.report, marks.report);
        assert_eq!(marked.patch_to_mark(&marks), None);
        let removal = marked.patch_to_mark(&Marks::none()).unwrap();
        for (kind, keys) in [
            ("labels", &marked.labels),
            ("annotations", &marked.annotations),
        ] {
            let removed = &removal["metadata"][kind];
            assert!(
                keys.keys()
                    .all(|key| removed.get(key) == Some(&Value::Null))
            );
        }
    }

    #[test]
    fn other_taints_stay_whole() {
        let other = json!({"key": "a", "value": "b", "effect": "NoExecute", "timeAdded": "2020-01-01T00:00:00Z"});
        let [own, autoscalers] =
            START_UP_TAINTS.map(|key| json!({"key": key, "effect": "NoSchedule"}));
        let tainted = node(json!({"spec": {"taints": [own, other, autoscalers]}}));
        let patch = tainted.patch_to_lift_start_up_taints().unwrap();
        assert_eq!(patch["spec"]["taints"], json!([other]));
        assert_eq!(
            node(json!({"spec": patch["spec"]})).patch_to_lift_start_up_taints(),
            None
        );
    }
}

//! The releases, and their nodes by state, version and policy.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use cri_shim_agent::userns::labels::{Coverage, Labelled};
use cri_shim_daemon::config::IsolationPolicy;
use serde::Serialize;

use crate::commands::output::table;
use crate::fleet::marks::MarkedNode;
use crate::fleet::standing::Standing;
use crate::fleet::values::Release;

/// The text names no more; the JSON has all.
const MOST_NAMED: usize = 50;

#[derive(Default, Serialize)]
pub(super) struct Overview {
    pub(super) releases: Vec<ReleaseOverview>,
    nodes: Vec<NodeOverview>,
}

#[derive(Serialize)]
pub(super) struct ReleaseOverview {
    name: String,
    namespace: String,
    image: String,
    policy: String,
    door: Door,
    /// The namespaces with an enforcing label that it does not cover, since they are exempt or it reads no labels.
    ignored_labels: Vec<String>,
}

/// Whether admission keeps covered pods off the nodes that are not verified.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Door {
    Closed,
    Disabled,
    Unsupported,
    Missing,
}

#[derive(Serialize)]
struct NodeOverview {
    name: String,
    #[serde(flatten)]
    kind: Kind,
    reason: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Kind {
    state: Standing,
    release: Option<String>,
    pool: Option<String>,
    verified: bool,
    version: Option<String>,
    policy: Option<String>,
}

impl ReleaseOverview {
    pub(super) fn new(release: &Release, door: Door, labelled: &Labelled) -> Result<Self> {
        let config = release.config(None)?;
        let policy = config.policy();
        let enforcing = labelled
            .iter()
            .filter(|(_, label)| **label == Coverage::Enforce);
        let is_ignored = |name: &&String| !policy.reads_labels() || policy.userns.exempts(name);
        Ok(Self {
            name: release.name.clone(),
            namespace: release.namespace.clone(),
            image: release.values.image_reference.clone(),
            policy: IsolationPolicy::of(&config).to_string(),
            door,
            ignored_labels: enforcing
                .map(|(name, _)| name)
                .filter(is_ignored)
                .cloned()
                .collect(),
        })
    }

    fn describe(&self) -> String {
        let door = match self.door {
            Door::Closed => "closed",
            Door::Disabled => "open, so a covered pod can be put on any node",
            Door::Unsupported => "open, since it takes Kubernetes 1.30",
            Door::Missing => "open, since its admission policies are missing; run `helm upgrade`",
        };
        let mut text = format!(
            "Release {}/{}\n  image   {}\n  policy  {}\n  door    {door}\n",
            self.namespace, self.name, self.image, self.policy
        );
        if !self.ignored_labels.is_empty() {
            text += &format!(
                "  labels  have no effect on {}\n",
                self.ignored_labels.join(", ")
            );
        }
        text
    }
}

impl Overview {
    /// `managed` are the nodes for which the release has a manager.
    pub(super) fn add_nodes(
        &mut self,
        release: &Release,
        nodes: &BTreeMap<String, MarkedNode>,
        managed: &HashSet<String>,
    ) {
        for node in nodes.values() {
            let standing = Standing::of(node, release, managed.contains(&node.name));
            if standing != Standing::Unmanaged {
                self.add(node, standing, Some(release));
            }
        }
    }

    /// Adds the nodes that no release has.
    pub(super) fn add_unmanaged(&mut self, nodes: &BTreeMap<String, MarkedNode>) {
        let known = HashSet::<String>::from_iter(self.nodes.iter().map(|node| node.name.clone()));
        for node in nodes.values().filter(|node| !known.contains(&node.name)) {
            self.add(node, Standing::Unmanaged, None);
        }
    }

    fn add(&mut self, node: &MarkedNode, state: Standing, release: Option<&Release>) {
        let report = node.report.clone().unwrap_or_default();
        self.nodes.push(NodeOverview {
            name: node.name.clone(),
            kind: Kind {
                state,
                release: release.map(|release| release.name.clone()),
                pool: Some(report.pool).filter(|pool| !pool.is_empty()),
                verified: node.enforced().is_some(),
                version: report.version,
                policy: report.policy,
            },
            reason: state.reason(node),
        });
    }

    pub(super) fn has_findings(&self) -> bool {
        let is_amiss = |release: &ReleaseOverview| {
            release.door == Door::Missing || !release.ignored_labels.is_empty()
        };
        self.releases.iter().any(is_amiss)
            || self.nodes.iter().any(|node| !node.kind.state.is_settled())
    }

    pub(super) fn describe(&self) -> String {
        let mut parts = Vec::from_iter(self.releases.iter().map(ReleaseOverview::describe));
        let mut kinds = BTreeMap::<&Kind, usize>::new();
        for node in &self.nodes {
            *kinds.entry(&node.kind).or_default() += 1;
        }
        let cell = |text: &Option<String>| text.clone().unwrap_or("-".into());
        let row = |(kind, count): (&Kind, usize)| {
            let verified = if kind.verified { "yes" } else { "no" };
            [
                count.to_string(),
                kind.state.name(),
                cell(&kind.release),
                cell(&kind.pool),
                verified.into(),
                cell(&kind.version),
                cell(&kind.policy),
            ]
        };
        let head = [
            "NODES", "STATE", "RELEASE", "POOL", "VERIFIED", "VERSION", "POLICY",
        ];
        parts.push(table(head, kinds.into_iter().map(row)));

        let mut listed = Vec::from_iter(
            self.nodes
                .iter()
                .filter(|node| !node.kind.state.is_settled()),
        );
        // Those that only wait come last.
        listed.sort_by_key(|node| node.kind.state == Standing::Waiting);
        if !listed.is_empty() {
            let row = |node: &&NodeOverview| {
                [
                    node.name.clone(),
                    node.kind.state.name(),
                    node.reason.clone(),
                ]
            };
            let mut text = table(
                ["NODE", "STATE", "WHY"],
                listed.iter().take(MOST_NAMED).map(row),
            );
            if listed.len() > MOST_NAMED {
                text += &format!(
                    "and {} more, which -o json names\n",
                    listed.len() - MOST_NAMED
                );
            }
            parts.push(text);
        }
        parts.join("\n")
    }
}

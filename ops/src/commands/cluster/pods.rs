//! Says of each covered pod whether it is isolated, and whether it would be refused.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use cri_shim_agent::pods::manifest::is_static;
use cri_shim_agent::policy::{Mode, Policy};
use cri_shim_agent::runtime::{Profile, RuntimeOverrides};
use cri_shim_agent::userns::condition::Condition;
use cri_shim_agent::userns::labels::{Coverage, Labelled};
use cri_shim_daemon::config::Config;
use cri_shim_daemon::edits::Host;
use cri_shim_daemon::machine::Machine;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::commands::explain::{first_refusal, kubelet, runtime};
use crate::fleet::marks::MarkedNode;
use crate::fleet::values::Release;

/// A covered pod that needs attention.
#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) node: Option<String>,
    pub(super) coverage: Coverage,
    pub(super) state: PodState,
    /// How that is known.
    pub(super) reason: String,
    /// Why the node would refuse it if it were made anew, with the policy enforced.
    pub(super) refusal: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PodState {
    Isolated,
    HostRoot,
    /// It runs, and nothing shows how.
    Unproven,
    NotRunning,
}

/// Each counts covered pods that have not ended.
#[derive(Default, Serialize)]
pub(super) struct Counts {
    pub(super) covered: usize,
    pub(super) isolated: usize,
    pub(super) host_root: usize,
    pub(super) unproven: usize,
    pub(super) not_running: usize,
    pub(super) would_be_refused: usize,
}

impl Counts {
    pub(super) fn has_findings(&self) -> bool {
        self.host_root + self.unproven + self.would_be_refused > 0
    }
}

pub(super) struct Examiner<'a> {
    nodes: &'a BTreeMap<String, MarkedNode>,
    /// Each release's own, which hold for a pod on any node.
    common: Vec<Arc<Rules>>,
    /// Those of its pool, by node.
    of_node: HashMap<&'a str, Arc<Rules>>,
    host: Host,
    pub(super) counts: Counts,
}

struct Rules {
    policy: Policy,
    overrides: RuntimeOverrides,
}

impl Rules {
    fn new(mut config: Config, labelled: &Arc<Labelled>) -> Arc<Self> {
        if config.userns.namespace_labels {
            config.labelled = Arc::clone(labelled);
        }
        // Devices, swap and CPUs depend on files that only the node has.
        config.userns.mode = Some(config.mode_of(config.userns.mode));
        for mode in [
            &mut config.cdi.mode,
            &mut config.swap.mode,
            &mut config.cpu.mode,
        ] {
            *mode = Some(Mode::Off);
        }
        Arc::new(Self {
            policy: config.policy(),
            overrides: config.runtime,
        })
    }
}

impl<'a> Examiner<'a> {
    pub(super) fn new(
        releases: &[Release],
        labelled: Labelled,
        nodes: &'a BTreeMap<String, MarkedNode>,
    ) -> Result<Self> {
        let labelled = Arc::new(labelled);
        let mut common = Vec::new();
        let mut of_node = HashMap::new();
        for release in releases {
            let own = Rules::new(release.config(None)?, &labelled);
            let mut pools = HashMap::new();
            for pool in &release.values.pools {
                let config = release
                    .config(Some(pool))
                    .with_context(|| format!("the pool {}", pool.name))?;
                pools.insert(&pool.name, Rules::new(config, &labelled));
            }
            for node in nodes
                .values()
                .filter(|node| node.owner() == Some(&release.name))
            {
                let rules = release
                    .pool_of(&node.labels)
                    .map_or(&own, |pool| &pools[&pool.name]);
                of_node.insert(node.name.as_str(), Arc::clone(rules));
            }
            common.push(own);
        }
        Ok(Self {
            nodes,
            common,
            of_node,
            host: Host::new(&Config::default(), Arc::new(Machine::detect())),
            counts: Counts::default(),
        })
    }

    /// Counts the pod, and returns it if it needs attention.
    pub(super) async fn examine(&mut self, pod: &Value) -> Option<Finding> {
        if matches!(
            pod["status"]["phase"].as_str(),
            Some("Succeeded" | "Failed")
        ) {
            return None;
        }
        let namespace = pod["metadata"]["namespace"].as_str()?;
        let name = pod["metadata"]["name"].as_str()?;
        let node = pod["spec"]["nodeName"].as_str();
        let nodes_own = node.and_then(|node| self.of_node.get(node));
        // Among equals the last wins, which is the node's own.
        let all = self.common.iter().chain(nodes_own);
        let rules = all.max_by_key(|rules| rules.policy.coverage(namespace))?;
        let coverage = rules.policy.coverage(namespace)?;

        let marked = node.and_then(|node| self.nodes.get(node));
        let (state, reason) = state_of(pod, marked);
        let refusal = match kubelet::subject(pod, Vec::new(), namespace, name) {
            Ok(subject) => {
                let runtime = profile(marked, rules.overrides);
                let refusal = first_refusal(&subject, rules.policy.clone(), &runtime, &self.host);
                refusal.await.map(|refusal| refusal.to_string())
            }
            Err(error) => Some(format!("its manifest cannot be read: {error:#}")),
        };
        let counts = &mut self.counts;
        counts.covered += 1;
        counts.would_be_refused += usize::from(refusal.is_some());
        *match state {
            PodState::Isolated => &mut counts.isolated,
            PodState::HostRoot => &mut counts.host_root,
            PodState::Unproven => &mut counts.unproven,
            PodState::NotRunning => &mut counts.not_running,
        } += 1;
        let is_listed =
            refusal.is_some() || matches!(state, PodState::HostRoot | PodState::Unproven);
        is_listed.then(|| Finding {
            namespace: namespace.into(),
            name: name.into(),
            node: node.map(Into::into),
            coverage,
            state,
            reason,
            refusal,
        })
    }
}

fn profile(node: Option<&MarkedNode>, overrides: RuntimeOverrides) -> Arc<Profile> {
    let own = node.and_then(|node| runtime::Release::parse(&node.runtime).ok());
    let release =
        own.unwrap_or_else(|| runtime::Release::parse(runtime::DEFAULT).expect("it is a release"));
    Arc::new(release.profile(overrides))
}

/// With the reason.
fn state_of(pod: &Value, node: Option<&MarkedNode>) -> (PodState, String) {
    let lists =
        ["initContainerStatuses", "containerStatuses"].map(|key| pod["status"][key].as_array());
    let mut containers = lists.into_iter().flatten().flatten();
    let is_running = containers.any(|container| container["state"]["running"].is_object());
    let has_shim = node
        .and_then(|node| node.report.as_ref())
        .is_some_and(|report| report.version.is_some());
    let has_own_namespace = pod["spec"]["hostUsers"] == false;
    let annotations = Deserialize::deserialize(&pod["metadata"]["annotations"]).unwrap_or_default();
    match Condition::in_pod(pod) {
        Some(condition) if condition.is_host_root() => (PodState::HostRoot, condition.message),
        _ if !is_running => (PodState::NotRunning, "none of its containers runs".into()),
        // A container that restarts there is host root, and nobody would change the condition.
        _ if !has_shim && !has_own_namespace => (
            PodState::HostRoot,
            "no shim is known to run on its node".into(),
        ),
        Some(condition) if condition.is_isolated() => (PodState::Isolated, condition.message),
        Some(condition) => (PodState::Unproven, condition.message),
        None if is_static(&annotations) => (
            PodState::Unproven,
            "a static pod gets no condition; run `cri-shim status` on its node".into(),
        ),
        None => (
            PodState::Unproven,
            "its node has not given it the condition".into(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fleet::marks::Report;

    #[test]
    fn only_a_true_condition_on_a_node_with_the_shim_counts_as_isolated() {
        let mut served = MarkedNode::default();
        let mut report = Report::default();
        report.version = Some("1".into());
        served.report = Some(report);
        for (status, is_running, node, expected) in [
            (Some("True"), true, Some(&served), PodState::Isolated),
            (Some("True"), true, None, PodState::HostRoot),
            (Some("False"), false, Some(&served), PodState::HostRoot),
            (Some("Unknown"), true, Some(&served), PodState::Unproven),
            (None, true, Some(&served), PodState::Unproven),
            (None, false, None, PodState::NotRunning),
        ] {
            let state = if is_running { "running" } else { "waiting" };
            let condition =
                status.map(|status| json!({"type": "cri-shim/Isolated", "status": status}));
            let pod = json!({"status": {"conditions": [condition], "containerStatuses": [{"state": {state: {}}}]}});
            assert!(state_of(&pod, node).0 == expected, "{pod}");
        }
    }
}

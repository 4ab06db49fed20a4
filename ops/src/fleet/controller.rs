//! `cri-shim manage-rollout`: what the chart's Deployment runs.
//!
//! It gives nodes their turns, steers tenants away from the nodes that the door is closed to, and
//! says how the rollout fares. It times each node by its own clock, so a restart only makes it
//! wait longer. No policy and no CRI call depends on it.

mod events;
mod gauges;
mod memory;
mod steering;
mod turns;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use cri_shim_agent::userns::labels::{Coverage, LABEL};
use cri_shim_daemon::daemon::metrics_server;
use cri_shim_daemon::sync::lock;
use futures_util::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod};
use k8s_openapi::api::rbac::v1::ClusterRole;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{timeout, timeout_at};

use self::events::Reporter;
use self::gauges::Gauges;
use self::memory::Memory;
use self::turns::Candidate;
use super::marks::{MarkedNode, Marks, TURN, Turn};
use super::mirror::{self, Mirror};
use super::standing::{Standing, current_report};
use super::values::Release;
use crate::install::live::block_on;

/// The hidden subcommand.
pub const COMMAND: &str = "manage-rollout";
/// A pass looks only at what the watches have brought.
const INTERVAL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(30);
/// A Node that gets its manager's pod this soon has just joined, and was not merely selected late.
const JOINING: SignedDuration = SignedDuration::from_mins(3);
const PATCHES_AT_ONCE: usize = 16;
/// The rest wait for the next pass, so that turns do not queue behind thousands of taints.
const PATCHES_IN_A_PASS: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// The name of the release, and of its ConfigMap
    #[arg(long)]
    release: String,
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    #[arg(long)]
    metrics_address: Option<SocketAddr>,
}

struct Controller {
    client: Client,
    release: Mirror<Result<Release>>,
    nodes: Mirror<MarkedNode>,
    managers: Mirror<Manager>,
    labels: Mirror<Option<Coverage>>,
    /// By node: how it was when it last changed, and when that was by this process's clock.
    seen: HashMap<String, (Appearance, Instant)>,
    memory: Mirror<Memory>,
    reporter: Reporter,
    gauges: Arc<Mutex<Gauges>>,
}

/// A pod of the release's DaemonSet.
struct Manager {
    node: Option<String>,
    daemon_set_uid: Option<String>,
    created: Option<Timestamp>,
    keeps_marks: bool,
}

type Appearance = (Standing, Option<Turn>, bool);

/// One node in one pass.
struct Sighting<'a> {
    node: &'a MarkedNode,
    has_manager: bool,
    /// The node's pod, even if it is one that keeps no marks.
    pod: Option<&'a Manager>,
    standing: Standing,
    unchanged_for: Duration,
}

enum Change {
    Release(Box<Event<ConfigMap>>),
    Node(Box<Event<Node>>),
    Manager(Box<Event<Pod>>),
    Label(Box<Event<Namespace>>),
    Memory(Box<Event<ClusterRole>>),
}

pub fn run(args: &Args) -> Result<ExitCode> {
    block_on(async {
        let mut controller = Controller::new(Client::try_default().await?);
        if let Some(address) = args.metrics_address {
            let gauges = Arc::clone(&controller.gauges);
            let render = move || std::future::ready(lock(&gauges).render());
            tokio::spawn(metrics_server::serve(address, render));
        }
        let mut changes = changes(&controller.client, args);
        let mut pause = INTERVAL;
        loop {
            let next_pass = tokio::time::Instant::now() + pause;
            while let Ok(Some(change)) = timeout_at(next_pass, changes.next()).await {
                change
                    .into_iter()
                    .for_each(|change| controller.take(change));
            }
            pause = INTERVAL;
            let pass = timeout(TIMEOUT, Box::pin(controller.pass())).await;
            if let Err(error) = pass.context("the API server does not answer").flatten() {
                println!("{error:#}");
                pause = PAUSE_AFTER_FAILURE;
            }
        }
    })
}

fn changes(client: &Client, args: &Args) -> BoxStream<'static, Option<Change>> {
    fn as_changes<K: 'static>(
        events: BoxStream<'static, Option<Event<K>>>,
        change: fn(Box<Event<K>>) -> Change,
    ) -> BoxStream<'static, Option<Change>> {
        events.map(move |event| Some(change(event?.into()))).boxed()
    }
    let all = watcher::Config::default;
    let values = Api::namespaced(client.clone(), &args.namespace);
    let pods = Api::namespaced(client.clone(), &args.namespace);
    let managers = all().labels(&super::manager_selector(&args.release));
    let memory = mirror::named(&memory::name(&args.release));
    let changes = [
        as_changes(
            mirror::watch(values, mirror::named(&args.release)),
            Change::Release,
        ),
        as_changes(mirror::watch(Api::all(client.clone()), all()), Change::Node),
        as_changes(mirror::watch(pods, managers), Change::Manager),
        as_changes(
            mirror::watch(Api::all(client.clone()), all().labels(LABEL)),
            Change::Label,
        ),
        as_changes(
            mirror::watch(Api::all(client.clone()), memory),
            Change::Memory,
        ),
    ];
    stream::select_all(changes).boxed()
}

impl Controller {
    fn new(client: Client) -> Self {
        Self {
            client,
            release: Mirror::default(),
            nodes: Mirror::default(),
            managers: Mirror::default(),
            labels: Mirror::default(),
            seen: HashMap::new(),
            memory: Mirror::default(),
            reporter: Reporter::default(),
            gauges: Arc::default(),
        }
    }

    fn take(&mut self, change: Change) {
        match change {
            Change::Release(event) => self.release.take(*event, |map| Release::of(&map)),
            Change::Node(event) => self.nodes.take(*event, MarkedNode::from),
            Change::Manager(event) => self.managers.take(*event, |pod| Manager {
                node: super::node_of_manager(&pod),
                created: pod.creation_timestamp().map(|time| time.0),
                keeps_marks: super::keeps_marks(&pod),
                daemon_set_uid: pod
                    .owner_references()
                    .first()
                    .map(|owner| owner.uid.clone()),
            }),
            Change::Memory(event) => self.memory.take(*event, Memory::of),
            Change::Label(event) => self.labels.take(*event, |namespace| {
                namespace
                    .labels()
                    .get(LABEL)
                    .map(|value| Coverage::of_label(value))
            }),
        }
    }

    async fn pass(&mut self) -> Result<()> {
        let has_all =
            self.nodes.is_complete && self.managers.is_complete && self.labels.is_complete;
        let release = self.release.items.values().next().filter(|_| has_all);
        let (Some(release), Some(memory)) = (release, self.memory.items.values().next()) else {
            return Ok(());
        };
        let release = release.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let sightings = sight(&self.nodes, &self.managers, release, &mut self.seen);

        let rollout = &release.values.rollout;
        let mut candidates =
            Vec::from_iter(sightings.iter().filter_map(|seen| candidate(seen, release)));
        turns::recall(&mut candidates, &memory.casualties, &rollout.faulty_nodes);
        let managed = sightings.iter().filter(|seen| seen.has_manager).count();
        let decision = turns::decide(&candidates, &turns::Limits::of(rollout, managed));
        *lock(&self.gauges) = Gauges::of(&sightings, !decision.halts.is_empty());

        let mut patches = Vec::new();
        for (name, turn) in &decision.grants {
            println!("node {name} has its turn: {turn}");
            let patch = json!({"metadata": {"annotations": {TURN: turn.to_string()}}});
            patches.push((&self.nodes.items[*name], patch));
        }
        let has_enforced_label = self
            .labels
            .items
            .values()
            .any(|label| *label == Some(Coverage::Enforce));
        let is_rolled_back = managed == 0 && !self.managers.items.is_empty();
        let guarded = steering::guarded(release, has_enforced_label).filter(|_| !is_rolled_back);
        for seen in &sightings {
            let patch = patch_to_forget(seen, release)
                .or_else(|| steering::patch(seen, release, guarded.as_ref()));
            patches.extend(patch.map(|patch| (seen.node, patch)));
        }

        let remembered = Memory {
            nodes: self.nodes.items.keys().cloned().collect(),
            casualties: decision.casualties,
        };
        let mut stored = Ok(());
        if remembered != *memory {
            stored = remembered.store(&self.client, &release.name).await;
        }
        let (patched, failure) = patch_all(&self.client, patches).await;
        let uid = self
            .managers
            .items
            .values()
            .find_map(|pod| pod.daemon_set_uid.clone());
        let reported = self
            .reporter
            .report(&self.client, release, uid, &sightings, &decision.halts)
            .await;
        // The next pass must not give a second turn because the watch has not shown the first.
        self.nodes
            .items
            .extend(patched.into_iter().map(|node| (node.name.clone(), node)));
        failure.map_or(stored.and(reported), Err)
    }
}

/// It also brings `seen` up to date.
fn sight<'a>(
    nodes: &'a Mirror<MarkedNode>,
    managers: &'a Mirror<Manager>,
    release: &Release,
    seen: &mut HashMap<String, (Appearance, Instant)>,
) -> Vec<Sighting<'a>> {
    let mut pods = Vec::from_iter(managers.items.values());
    pods.sort_by_key(|pod| pod.created);
    let newest = HashMap::<_, _>::from_iter(
        pods.into_iter()
            .filter_map(|pod| Some((pod.node.as_ref()?, pod))),
    );
    seen.retain(|name, _| nodes.items.contains_key(name));
    let mut sightings = Vec::new();
    for node in nodes.items.values() {
        let pod = newest.get(&node.name).copied();
        let has_manager = pod.is_some_and(|pod| pod.keeps_marks);
        let standing = Standing::of(node, release, has_manager);
        let appearance = (standing, node.turn(), has_manager);
        let seen = seen.entry(node.name.clone());
        let seen = seen.or_insert_with(|| (appearance.clone(), Instant::now()));
        if seen.0 != appearance {
            *seen = (appearance, Instant::now());
        }
        sightings.push(Sighting {
            node,
            has_manager,
            pod,
            standing,
            unchanged_for: seen.1.elapsed(),
        });
    }
    sightings
}

fn has_just_joined(
    node: Option<Timestamp>,
    pod: Option<Timestamp>,
    release: Option<Timestamp>,
) -> bool {
    node > release
        && node
            .zip(pod)
            .is_some_and(|(node, pod)| pod.duration_since(node) < JOINING)
}

/// The node, if it is this release's and its manager has reported.
fn candidate<'a>(seen: &Sighting<'a>, release: &Release) -> Option<Candidate<'a>> {
    let node = seen.node;
    let report = node
        .report
        .as_ref()
        .filter(|_| node.owner() == Some(&release.name))?;
    let turn = node.turn().filter(|turn| turn.revision == report.revision);
    Some(Candidate {
        name: &node.name,
        state: report.state,
        revision: &report.revision,
        turn: turn.map(|turn| turn.kind),
        is_current: current_report(node, release).is_some(),
        is_up: node.is_up,
        is_cordoned: node.is_cordoned,
        is_verified: node.enforced().is_some(),
        is_faulty: release.values.rollout.faulty_nodes.contains(&node.name),
        is_new: !report.has_shim
            && has_just_joined(
                node.created,
                seen.pod.and_then(|pod| pod.created),
                release.installed,
            ),
        unchanged_for: seen.unchanged_for,
    })
}

/// Takes the marks off a node that no manager will keep true: one that the selector has left, one
/// that is down during a removal, or one that has been rolled back to a chart without these marks.
fn patch_to_forget(seen: &Sighting<'_>, release: &Release) -> Option<Value> {
    let values = &release.values;
    let is_left =
        !seen.has_manager && seen.unchanged_for.as_secs() >= values.rollout.timeout_seconds;
    let is_missed = values.uninstall.enabled && !seen.node.is_up;
    let is_rolled_back = seen.pod.is_some() && !seen.has_manager;
    if seen.node.owner() == Some(&release.name) && (is_left || is_missed || is_rolled_back) {
        return seen.node.patch_to_mark(&Marks::none());
    }
    None
}

/// Returns the nodes that have changed, and the first failure.
async fn patch_all(
    client: &Client,
    patches: Vec<(&MarkedNode, Value)>,
) -> (Vec<MarkedNode>, Option<anyhow::Error>) {
    let api = &Api::<Node>::all(client.clone());
    let patches = stream::iter(patches).take(PATCHES_IN_A_PASS);
    let results =
        patches.map(|(node, patch)| async move { (node, node.patched(api, &patch).await) });
    let mut results = results.buffer_unordered(PATCHES_AT_ONCE);
    let mut patched = Vec::new();
    let mut failure = None;
    while let Some((node, result)) = results.next().await {
        match result {
            Ok(node) => patched.push(node),
            // The watch brings what has become of it.
            Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {}
            Err(error) => {
                failure = failure.or(Some(anyhow!("cannot mark node {}: {error}", node.name)))
            }
        }
    }
    (patched, failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_is_selected_late_or_predates_the_release_is_not_new() {
        let at = |minutes: i64| Timestamp::from_second(minutes * 60).ok();
        assert!(has_just_joined(at(10), at(11), at(0)));
        assert!(!has_just_joined(at(10), at(60), at(0)));
        assert!(!has_just_joined(at(10), at(11), at(11)));
    }
}

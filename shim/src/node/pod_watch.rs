//! Follows this node's pods on the API server, and keeps their [`PodFacts`] alone.

pub(super) mod failure;

use std::collections::HashMap;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::pods::manifest::Pod;
use futures_util::StreamExt;
use kube::core::params::WatchParams;
use kube::core::{Request, WatchEvent};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::api_server::{self, Failure};
use crate::threads::SERVICES;
use crate::{activity, config};

/// The kubelet's own watch may be a moment ahead of this one.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The server ends each watch after this long; one that outlives it by far is dead.
const WATCH_SECONDS: u32 = 240;
const WATCH_LIMIT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 30);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Begins a watch with every pod as the server's cache has it, one event each.
const FROM_SCRATCH: &str = "0";

#[derive(Default)]
struct State {
    /// By UID. They outlast an outage: requests seldom change.
    pods: HashMap<String, Arc<PodFacts>>,
    is_failing: bool,
}

/// Without a kubeconfig it knows no pod, and waits for none.
pub struct PodWatch {
    state: watch::Receiver<State>,
    /// Some container's plan was made without its pod's manifest.
    has_missed: AtomicBool,
}

impl PodWatch {
    pub fn start(config: &config::Pods) -> Self {
        let (sender, state) = watch::channel(State::default());
        if let Some(kubeconfig) = config.kubeconfig.clone() {
            let node = config.node_name();
            SERVICES.spawn(async move { follow(&kubeconfig, &node, &sender).await });
        }
        Self {
            state,
            has_missed: AtomicBool::new(false),
        }
    }

    /// What is known of the pod now.
    pub fn get(&self, uid: &str) -> Option<Arc<PodFacts>> {
        self.state.borrow().pods.get(uid).cloned()
    }

    /// The same, after a short wait for the pod to appear and be `current`.
    pub async fn wait_for(
        &self,
        uid: &str,
        current: impl Fn(&PodFacts) -> bool,
    ) -> Option<Arc<PodFacts>> {
        let mut changes = self.state.clone();
        let is_final =
            |state: &State| state.is_failing || state.pods.get(uid).is_some_and(|pod| current(pod));
        let waited = async { timeout(TIMEOUT, changes.wait_for(is_final)).await.is_ok() };
        activity::waiting_for("the API server", waited).await;
        let facts = self.get(uid);
        if !facts.as_deref().is_some_and(current) {
            self.missed();
        }
        facts
    }

    pub fn missed(&self) {
        self.has_missed.store(true, Ordering::Relaxed);
    }

    /// Calls `arrived` at the first change after each miss.
    pub async fn after_each_miss(&self, arrived: impl Fn()) {
        let mut changes = self.state.clone();
        while changes.changed().await.is_ok() {
            if self.has_missed.swap(false, Ordering::Relaxed) {
                arrived();
            }
        }
    }

    pub fn is_failing(&self) -> bool {
        self.state.borrow().is_failing
    }
}

async fn follow(kubeconfig: &Path, node: &str, state: &watch::Sender<State>) {
    let (mut version, mut pause) = (FROM_SCRATCH.to_owned(), FIRST_PAUSE);
    loop {
        let began = Instant::now();
        let result = timeout(
            WATCH_LIMIT,
            watch_once(kubeconfig, node, &mut version, state),
        )
        .await;
        if let Err(error) = result.unwrap_or_else(|_| Err("it does not answer".into())) {
            let reason = failure::describe(&*error);
            if state.send_if_modified(|state| !std::mem::replace(&mut state.is_failing, true)) {
                warn!(?kubeconfig, reason, "cannot watch pods on the API server");
            }
        }
        if began.elapsed() > LONGEST_PAUSE {
            pause = FIRST_PAUSE;
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn watch_once(
    kubeconfig: &Path,
    node: &str,
    version: &mut String,
    state: &watch::Sender<State>,
) -> Result<(), Failure> {
    let is_fresh = version == FROM_SCRATCH;
    let mut params = WatchParams::default()
        .fields(&format!("spec.nodeName={node}"))
        .timeout(WATCH_SECONDS);
    // Kubernetes 1.34 takes a fresh watch with bookmarks for a streaming list, which it refuses
    // on an older etcd.
    params.bookmarks = !is_fresh;
    let request = Request::new("/api/v1/pods").watch(&params, version)?;
    let client = api_server::client(kubeconfig).await?;
    let mut events = pin!(client.request_events::<Pod>(request).await?);

    state.send_modify(|state| {
        if std::mem::take(&mut state.is_failing) || is_fresh {
            info!(node, "watching pods on the API server");
        }
        if is_fresh {
            state.pods.clear();
        }
    });
    loop {
        let event = events.next().await.transpose();
        // The opening events are all additions and come in no order, so none is safe to go on from.
        if let Ok(Some(WatchEvent::Modified(pod) | WatchEvent::Deleted(pod))) = &event {
            version.clone_from(&pod.metadata.resource_version);
        }
        match event {
            Ok(Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod))) => {
                let facts = Arc::new(pod.facts());
                state.send_modify(|state| drop(state.pods.insert(pod.metadata.uid, facts)));
            }
            Ok(Some(WatchEvent::Deleted(pod))) => {
                state.send_modify(|state| drop(state.pods.remove(&pod.metadata.uid)));
            }
            Ok(Some(WatchEvent::Bookmark(mark))) => *version = mark.metadata.resource_version,
            // Most often the version has expired.
            Ok(Some(WatchEvent::Error(status))) => {
                FROM_SCRATCH.clone_into(version);
                return match status.code {
                    410 => Ok(()),
                    _ => Err(status.message.into()),
                };
            }
            // One pod that cannot be read must not hide all later ones.
            Err(kube::Error::SerdeError(error)) => warn!(%error, "cannot read a pod"),
            // The crate tries such an event as a Status next, and any object passes for one.
            Err(kube::Error::Api(status)) if status.code == 0 => warn!("cannot read a pod"),
            Err(error) => return Err(error.into()),
            Ok(None) => return Ok(()),
        }
    }
}

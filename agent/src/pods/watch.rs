//! Follows this node's pods on the API server, and keeps their [`PodFacts`] alone.

use std::collections::HashMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::params::WatchParams;
use kube::core::{Request, WatchEvent};
use kube::{Client, Config};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::manifest::Pod;
use super::{PodFacts, failure};

/// The kubelet's own watch may be a moment ahead of this one.
const PATIENCE: Duration = Duration::from_secs(1);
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

#[derive(Clone)]
pub struct PodWatch(watch::Receiver<State>);

impl PodWatch {
    /// With the work that keeps it up to date. That never ends, and it reads files as it goes.
    pub fn new(kubeconfig: PathBuf, node: String) -> (Self, impl Future<Output = ()>) {
        let (sender, receiver) = watch::channel(State::default());
        let following = async move { follow(&kubeconfig, &node, &sender).await };
        (Self(receiver), following)
    }

    /// What is known of the pod now.
    pub fn get(&self, uid: &str) -> Option<Arc<PodFacts>> {
        self.0.borrow().pods.get(uid).cloned()
    }

    /// The same, after a short wait for the pod to appear and be `current`.
    pub async fn wait_for(
        &self,
        uid: &str,
        current: impl Fn(&PodFacts) -> bool,
    ) -> Option<Arc<PodFacts>> {
        let mut changes = self.0.clone();
        let is_final =
            |state: &State| state.is_failing || state.pods.get(uid).is_some_and(|pod| current(pod));
        let _ = timeout(PATIENCE, changes.wait_for(is_final)).await;
        self.get(uid)
    }

    /// Returns when the watch has heard of a change since this last returned.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub fn is_failing(&self) -> bool {
        self.0.borrow().is_failing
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

/// Reads the kubeconfig each time, since the kubelet rotates the certificate that it names.
async fn watch_once(
    kubeconfig: &Path,
    node: &str,
    version: &mut String,
    state: &watch::Sender<State>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    let is_fresh = version == FROM_SCRATCH;
    let mut params = WatchParams::default()
        .fields(&format!("spec.nodeName={node}"))
        .timeout(WATCH_SECONDS);
    // Kubernetes 1.34 takes a fresh watch with bookmarks for a streaming list, which it refuses
    // on an older etcd.
    params.bookmarks = !is_fresh;
    let request = Request::new("/api/v1/pods").watch(&params, version)?;
    let client = Client::try_from(config)?;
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

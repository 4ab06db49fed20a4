//! Follows this node's pods on the API server, and keeps little more than their [`PodFacts`].

mod pod;

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cri_shim_agent::pods::PodFacts;
use kube::runtime::watcher::{self, ListSemantic};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{info, warn};

pub(crate) use self::pod::KnownPod;
use self::pod::WatchedPod;
use super::api_server::ApiServer;
use super::watch::{Change, follow};
use crate::activity;
use crate::threads::SERVICES;

/// The kubelet's own watch may be a moment ahead of this one.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The key is the pod's UID.
type Pods = HashMap<String, Arc<KnownPod>>;

#[derive(Default)]
struct State {
    /// They outlast an outage, since requests seldom change.
    pods: Pods,
    /// The list that is arriving.
    listed: Pods,
    has_watched: bool,
    is_failing: bool,
}

/// Without a kubeconfig it knows no pod, and waits for none.
pub struct PodWatch {
    state: watch::Receiver<State>,
    /// Some container's plan was made without its pod's manifest.
    has_missed: AtomicBool,
}

impl PodWatch {
    pub fn start(server: Option<ApiServer>) -> Self {
        let (sender, state) = watch::channel(State::default());
        if let Some(server) = server {
            let selection = watcher::Config {
                field_selector: Some(format!("spec.nodeName={}", server.node_name)),
                // The kubelet lists in the same way.
                list_semantic: ListSemantic::Any,
                ..watcher::Config::default()
            };
            SERVICES.spawn(follow(server.clone(), selection, move |change| {
                sender.send_if_modified(|state| state.take(change, &server));
            }));
        }
        Self {
            state,
            has_missed: AtomicBool::new(false),
        }
    }

    /// What is known of the pod now.
    pub fn get(&self, uid: &str) -> Option<Arc<PodFacts>> {
        Some(Arc::clone(&self.state.borrow().pods.get(uid)?.facts))
    }

    pub(crate) fn all(&self) -> Vec<Arc<KnownPod>> {
        self.state.borrow().pods.values().cloned().collect()
    }

    /// Waits briefly for the pod to appear and be `current`, and returns what is then known of it.
    pub async fn wait_for(
        &self,
        uid: &str,
        current: impl Fn(&PodFacts) -> bool,
    ) -> Option<Arc<PodFacts>> {
        let mut changes = self.state.clone();
        let is_final = |state: &State| {
            state.is_failing || state.pods.get(uid).is_some_and(|pod| current(&pod.facts))
        };
        let waited = async { timeout(TIMEOUT, changes.wait_for(is_final)).await.is_ok() };
        activity::waiting_for("the API server", waited).await;
        let facts = self.get(uid);
        if !facts.as_deref().is_some_and(current) {
            self.missed();
        }
        facts
    }

    pub(crate) fn missed(&self) {
        self.has_missed.store(true, Ordering::Relaxed);
    }

    /// Calls `arrived` at the first change after each miss.
    pub(crate) async fn after_each_miss(&self, arrived: impl Fn()) {
        let mut changes = self.state.clone();
        while changes.changed().await.is_ok() {
            if self.has_missed.swap(false, Ordering::Relaxed) {
                arrived();
            }
        }
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.state.borrow().is_failing
    }
}

impl State {
    /// Returns whether those who wait should look again.
    fn take(&mut self, change: Change<WatchedPod>, server: &ApiServer) -> bool {
        match change {
            Change::ListBegins => {
                self.listed.clear();
                return false;
            }
            Change::Listed(pod) => {
                insert(&mut self.listed, pod);
                return false;
            }
            Change::ListEnds => self.pods = mem::take(&mut self.listed),
            Change::Applied(pod) => insert(&mut self.pods, pod),
            Change::Deleted(pod) => drop(self.pods.remove(pod.uid())),
            Change::Watching => {
                if self.is_failing || !self.has_watched {
                    info!(node = &*server.node_name, "watching pods on the API server");
                }
                self.has_watched = true;
                self.is_failing = false;
            }
            Change::Failed(_) if self.is_failing => return false,
            Change::Failed(reason) => {
                let kubeconfig = &server.kubeconfig;
                warn!(?kubeconfig, reason, "cannot watch pods on the API server");
                self.is_failing = true;
            }
        }
        true
    }
}

fn insert(pods: &mut Pods, pod: WatchedPod) {
    let uid = pod.uid().to_owned();
    match pod.known {
        Ok(known) => drop(pods.insert(uid, known)),
        Err(error) => warn!(uid, error, "cannot read a pod"),
    }
}

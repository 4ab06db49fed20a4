//! Follows this node's pods on the API server, and keeps their [`PodFacts`] alone.

mod connection;
pub(super) mod failure;
mod list;
mod pod;

use std::collections::HashMap;
use std::error::Error;
use std::mem;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cri_shim_agent::pods::PodFacts;
use futures_util::StreamExt;
use http::StatusCode;
use kube::Api;
use kube::runtime::watcher::{self, Event, ListSemantic, watcher};
use tokio::sync::watch;
use tokio::task::yield_now;
use tokio::time::timeout;
use tracing::{info, warn};

use self::pod::WatchedPod;
use crate::sync::lock;
use crate::threads::SERVICES;
use crate::{activity, config};

/// The kubelet's own watch may be a moment ahead of this one.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The server ends each watch after this long, and the watcher drops one that is silent for longer.
const WATCH_SECONDS: u32 = 240;

/// The key is the pod's UID.
type Pods = HashMap<String, Arc<PodFacts>>;

#[derive(Default)]
struct State {
    /// They outlast an outage, since requests seldom change.
    pods: Pods,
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
    pub fn start(config: &config::Pods) -> Self {
        let (sender, state) = watch::channel(State::default());
        if let Some(kubeconfig) = config.kubeconfig.clone() {
            SERVICES.spawn(follow(kubeconfig, config.node_name(), sender));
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

    /// Waits briefly for the pod to appear and be `current`, and returns what is then known of it.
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

async fn follow(kubeconfig: PathBuf, node: String, state: watch::Sender<State>) {
    let config = watcher::Config {
        field_selector: Some(format!("spec.nodeName={node}")),
        timeout: Some(WATCH_SECONDS),
        // The kubelet lists in the same way. The server's cache answers it, while a list in pages
        // would have etcd read every pod of the cluster.
        list_semantic: ListSemantic::Any,
        page_size: None,
        ..watcher::Config::default()
    };
    let listed = Arc::new(Mutex::new(Pods::new()));
    let on_listed = {
        let listed = Arc::clone(&listed);
        move |pod: WatchedPod| insert(&mut lock(&listed), &pod)
    };
    let on_watch = {
        let state = state.clone();
        move || note_watching(&state, &node)
    };
    let client = connection::client(kubeconfig.clone(), on_listed, on_watch);
    let mut events = pin!(watcher(Api::<WatchedPod>::all(client), config));
    while let Some(event) = events.next().await {
        if event.is_err() {
            // Once the executor shuts down, every request fails at once. The process can end only
            // if this loop gives its thread back.
            yield_now().await;
        }
        match event {
            Ok(Event::Init) => lock(&listed).clear(),
            Ok(Event::InitApply(pod)) => insert(&mut lock(&listed), &pod),
            Ok(Event::InitDone) => {
                state.send_modify(|state| state.pods = mem::take(&mut *lock(&listed)))
            }
            Ok(Event::Apply(pod)) => state.send_modify(|state| insert(&mut state.pods, &pod)),
            Ok(Event::Delete(pod)) => state.send_modify(|state| {
                state.pods.remove(pod.uid());
            }),
            // The version has expired, and the watcher lists again.
            Err(watcher::Error::WatchError(status)) if status.code == StatusCode::GONE => {}
            Err(error) => {
                if state.send_if_modified(|state| !mem::replace(&mut state.is_failing, true)) {
                    let reason = failure::describe(error.source().unwrap_or(&error));
                    warn!(?kubeconfig, reason, "cannot watch pods on the API server");
                }
            }
        }
    }
}

fn note_watching(state: &watch::Sender<State>, node: &str) {
    state.send_modify(|state| {
        if state.is_failing || !state.has_watched {
            info!(node, "watching pods on the API server");
        }
        state.has_watched = true;
        state.is_failing = false;
    });
}

fn insert(pods: &mut Pods, pod: &WatchedPod) {
    match &pod.facts {
        Ok(facts) => {
            pods.insert(pod.uid().to_owned(), Arc::clone(facts));
        }
        Err(error) => warn!(uid = pod.uid(), error, "cannot read a pod"),
    }
}

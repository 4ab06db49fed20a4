//! Keeps the policy's list of labelled namespaces as the API server has it.
//!
//! A watch brings changes within moments, and a file carries them over a restart. Neither can show
//! that a namespace has no label, since it may have been made a moment ago. So the API server is
//! asked before such a namespace gets a new sandbox.

use std::mem;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cri_shim_agent::userns::labels::{Coverage, KnownLabels, LABEL, Label, Labelled};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, OnceCell};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::activity::waiting_for;
use crate::config::{Config, LiveConfig};
use crate::node::api_server::{ApiServer, describe, is_namespace};
use crate::node::watch::{Change, follow};
use crate::sync::lock;
use crate::threads::{DISK, SERVICES};

const QUESTION_TIMEOUT: Duration = Duration::from_secs(5);
/// A `state_dir` that hangs must not keep the labels from being watched.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1);
/// Joins a burst of changes into one write.
const SAVE_PAUSE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Stored {
    namespaces: Labelled,
}

impl StateFile for Stored {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

/// How the watch fares.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LabelWatch {
    #[default]
    Starting,
    Watching,
    /// With the reason.
    Failing(String),
}

pub struct NamespaceLabels {
    server: ApiServer,
    config: LiveConfig,
    state: Mutex<State>,
    loaded: OnceCell<()>,
    changed: Notify,
    /// What the file holds. It is locked while the file is written.
    saved: tokio::sync::Mutex<Option<Arc<Labelled>>>,
}

#[derive(Default)]
struct State {
    known: KnownLabels,
    /// The file or a list has been read.
    is_complete: bool,
    watch: LabelWatch,
}

fn file(config: &Config) -> PathBuf {
    config.state_dir.join("namespace-labels.json")
}

/// Gives a command's configuration the labels that the daemon has stored.
pub fn add_stored(config: &mut Config) -> Result<(), StateError> {
    if config.userns.namespace_labels
        && let Some(Stored { namespaces }) = state_file::read(&file(config))?
    {
        config.labelled = Arc::new(namespaces);
    }
    Ok(())
}

fn label_of(namespace: &Namespace) -> Option<Label> {
    Some(Label {
        coverage: Coverage::of_label(namespace.labels().get(LABEL)?),
        uid: namespace.uid().unwrap_or_default(),
    })
}

impl NamespaceLabels {
    /// `on_change` is called soon after the list in `config` has changed.
    pub(crate) fn start(
        server: ApiServer,
        config: LiveConfig,
        on_change: impl Fn() + Send + 'static,
    ) -> Arc<Self> {
        let this = Arc::new(Self {
            server,
            config,
            state: Mutex::default(),
            loaded: OnceCell::new(),
            changed: Notify::new(),
            saved: tokio::sync::Mutex::default(),
        });
        SERVICES.spawn(Arc::clone(&this).watch());
        DISK.spawn(Arc::clone(&this).save_changes(on_change));
        this
    }

    pub(crate) fn watch_state(&self) -> LabelWatch {
        lock(&self.state).watch.clone()
    }

    /// Whether every label is known that the API server had when it was last reached.
    pub(crate) async fn are_complete(self: &Arc<Self>) -> bool {
        self.load_once().await;
        lock(&self.state).is_complete
    }

    /// Makes sure that the policy has this namespace's label. The error says why that cannot be.
    pub(crate) async fn ask(self: &Arc<Self>, name: &str) -> Result<(), String> {
        self.load_once().await;
        if !is_namespace(name) || lock(&self.state).known.is_watched_as_enforced(name) {
            return Ok(());
        }
        let get = |client| async move { Ok(Api::<Namespace>::all(client).get_opt(name).await?) };
        let answer = waiting_for("the API server", self.server.call(QUESTION_TIMEOUT, get)).await;
        let namespace = answer.map_err(|error| describe(&*error))?;
        let mut state = lock(&self.state);
        state
            .known
            .answer(name, namespace.as_ref().and_then(label_of));
        self.publish(&state);
        Ok(())
    }

    /// Returns once the file holds all that is known now.
    pub(crate) async fn save(&self) -> Result<(), StateError> {
        let mut saved = waiting_for("the disk", self.saved.lock()).await;
        let config = self.config.get();
        // A part of the list would pass for the whole after a restart.
        if lock(&self.state).is_complete && saved.as_ref() != Some(&config.labelled) {
            let namespaces = Labelled::clone(&config.labelled);
            state_file::create_dir(&config.state_dir)?;
            state_file::write(&file(&config), &Stored { namespaces })?;
            *saved = Some(Arc::clone(&config.labelled));
        }
        Ok(())
    }

    async fn load_once(self: &Arc<Self>) {
        let load = || async {
            let path = file(&self.config.get());
            let read = DISK.run(async move { state_file::read::<Stored>(&path) });
            match timeout(LOAD_TIMEOUT, read).await {
                Ok(Ok(Some(Stored { namespaces }))) => {
                    let mut state = lock(&self.state);
                    state.known = KnownLabels::from_stored(namespaces);
                    state.is_complete = true;
                    self.publish(&state);
                }
                Ok(Err(error)) => warn!(%error, "only the API server can tell namespaces' labels"),
                Ok(Ok(None)) | Err(_) => {}
            }
        };
        self.loaded.get_or_init(load).await;
    }

    async fn watch(self: Arc<Self>) {
        self.load_once().await;
        let selection = watcher::Config::default().labels(LABEL);
        follow(self.server.clone(), selection, move |change| {
            self.take(change)
        })
        .await;
    }

    fn take(&self, change: Change<Namespace>) {
        let mut state = lock(&self.state);
        match change {
            Change::ListBegins => state.known.begin_list(),
            Change::Listed(namespace) => {
                if let Some(label) = label_of(&namespace) {
                    state.known.add_to_list(namespace.name_any(), &label);
                }
            }
            Change::ListEnds => {
                state.known.end_list();
                state.is_complete = true;
                self.publish(&state);
                // Even an empty list must be stored.
                self.changed.notify_one();
            }
            Change::Applied(namespace) => {
                if let Some(label) = label_of(&namespace) {
                    state.known.apply(namespace.name_any(), &label);
                    self.publish(&state);
                }
            }
            Change::Deleted(namespace) => {
                let uid = namespace.uid().unwrap_or_default();
                state.known.delete(&namespace.name_any(), &uid);
                self.publish(&state);
            }
            Change::Watching => {
                if mem::replace(&mut state.watch, LabelWatch::Watching) != LabelWatch::Watching {
                    info!("watching namespaces' labels on the API server");
                }
            }
            Change::Failed(reason) => {
                if !matches!(state.watch, LabelWatch::Failing(_)) {
                    warn!(reason, "cannot watch namespaces' labels on the API server");
                }
                state.watch = LabelWatch::Failing(reason);
            }
        }
    }

    fn publish(&self, state: &State) {
        if self.config.set_labelled(state.known.all()) {
            self.changed.notify_one();
        }
    }

    async fn save_changes(self: Arc<Self>, on_change: impl Fn()) {
        loop {
            self.changed.notified().await;
            on_change();
            if let Err(error) = self.save().await {
                warn!(%error, "cannot store namespaces' labels");
            }
            sleep(SAVE_PAUSE).await;
        }
    }
}

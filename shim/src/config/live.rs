//! The configuration in force, which a reload replaces.

use std::sync::{Arc, Mutex};

use cri_shim_agent::userns::labels::Labelled;

use super::Config;
use crate::sync::lock;

macro_rules! restart_keys {
    ($($name:literal => $($field:ident).+),+ $(,)?) => {
        /// The keys that a reload cannot change, each as its path in the file.
        pub const RESTART_KEYS: &[&[&str]] = &[$(&[$(stringify!($field)),+]),+];

        /// Returns the names of those that differ.
        fn keep_restart_keys(new: &mut Config, old: &Config) -> Vec<String> {
            let mut kept = Vec::new();
            $(if new.$($field).+ != old.$($field).+ {
                new.$($field).+.clone_from(&old.$($field).+);
                kept.push($name.to_owned());
            })+
            kept
        }
    };
}

restart_keys! {
    "listen" => listen,
    "runtime_endpoint" => runtime_endpoint,
    "image_endpoint" => image_endpoint,
    "state_dir" => state_dir,
    "run_dir" => run_dir,
    "drain_seconds" => drain_seconds,
    "metrics_address" => metrics_address,
    "[runtime]" => runtime,
    "[cdi] spec_dirs" => cdi.spec_dirs,
    "[hosting]" => hosting,
    "[userns] namespace_labels" => userns.namespace_labels,
    "[pods]" => pods,
}

#[derive(Clone)]
pub struct LiveConfig(Arc<Mutex<State>>);

struct State {
    config: Arc<Config>,
    error: Option<String>,
    copy_error: Option<String>,
    awaiting_restart: Vec<String>,
}

impl LiveConfig {
    pub fn new(config: Config) -> Self {
        Self(Arc::new(Mutex::new(State {
            config: Arc::new(config),
            error: None,
            copy_error: None,
            awaiting_restart: Vec::new(),
        })))
    }

    pub fn get(&self) -> Arc<Config> {
        Arc::clone(&lock(&self.0).config)
    }

    /// How it differs from the file: the file's error, and the keys that wait for a restart.
    pub(crate) fn caveats(&self) -> (Option<String>, Vec<String>) {
        let state = lock(&self.0);
        (state.error.clone(), state.awaiting_restart.clone())
    }

    /// Why `state_dir` has no copy of it.
    pub(crate) fn copy_error(&self) -> Option<String> {
        lock(&self.0).copy_error.clone()
    }

    pub(crate) fn set_copy_error(&self, error: Option<String>) {
        lock(&self.0).copy_error = error;
    }

    pub(crate) fn file_is_bad(&self, error: String) {
        lock(&self.0).error = Some(error);
    }

    /// Returns whether that changes anything.
    pub(crate) fn set_labelled(&self, labelled: Labelled) -> bool {
        let config = &mut lock(&self.0).config;
        let is_new = *config.labelled != labelled;
        if is_new {
            Arc::make_mut(config).labelled = Arc::new(labelled);
        }
        is_new
    }

    /// Returns the keys that have changed and keep their old values until a restart.
    pub fn replace(&self, mut new: Config) -> Vec<String> {
        let mut state = lock(&self.0);
        let awaiting = keep_restart_keys(&mut new, &state.config);
        new.labelled = Arc::clone(&state.config.labelled);
        *state = State {
            config: Arc::new(new),
            error: None,
            copy_error: state.copy_error.take(),
            awaiting_restart: awaiting.clone(),
        };
        awaiting
    }
}

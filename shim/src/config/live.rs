//! The configuration in force, which a reload replaces.

use std::sync::{Arc, Mutex};

use super::Config;
use crate::sync::lock;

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

    /// Returns the keys that have changed and keep their old values until a restart.
    pub fn replace(&self, mut new: Config) -> Vec<String> {
        let mut state = lock(&self.0);
        let mut awaiting = Vec::new();
        macro_rules! keep {
            ($($name:literal => $($field:ident).+),+ $(,)?) => {$(
                if new.$($field).+ != state.config.$($field).+ {
                    new.$($field).+.clone_from(&state.config.$($field).+);
                    awaiting.push($name.to_owned());
                }
            )+};
        }
        keep! {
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
            "[pods]" => pods,
        }
        *state = State {
            config: Arc::new(new),
            error: None,
            copy_error: state.copy_error.take(),
            awaiting_restart: awaiting.clone(),
        };
        awaiting
    }
}

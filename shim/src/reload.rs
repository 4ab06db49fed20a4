//! Puts the configuration file in force again at each SIGHUP, and keeps its last good copy.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::Signal;
use tokio::time::timeout;
use tracing::{error, info, warn};

use crate::calls::Shim;
use crate::config::{ConfigFile, IsolationPolicy, LiveConfig, Loaded, SocketFlags};

/// For a copy that could not be written.
const RETRY: Duration = Duration::from_secs(10);

pub(crate) struct Reloader {
    pub(crate) file: ConfigFile,
    pub(crate) sockets: SocketFlags,
    pub(crate) live: LiveConfig,
    pub(crate) loaded: Loaded,
    pub(crate) shim: Arc<Shim>,
}

impl Reloader {
    pub(crate) async fn run(mut self, mut hang_up: Signal) {
        loop {
            match timeout(RETRY, hang_up.recv()).await {
                Ok(Some(())) => self.reload(),
                Ok(None) => return,
                Err(_) if self.live.copy_error().is_some() => self.keep_copy(),
                Err(_) => {}
            }
        }
    }

    fn reload(&mut self) {
        let now = NotifyState::monotonic_usec_now();
        notify_systemd(&Vec::from_iter(
            [NotifyState::Reloading].into_iter().chain(now),
        ));
        match self.file.reload(&self.loaded.config) {
            Ok(loaded) => {
                let awaiting = self.live.replace(self.sockets.over(&loaded.config));
                self.loaded = loaded;
                self.shim.reloaded();
                self.keep_copy();
                if !awaiting.is_empty() {
                    warn!(keys = awaiting.join(", "), "these changes need a restart");
                }
                notify_systemd(&[NotifyState::Status("")]);
                let config = &self.loaded.config;
                let (mode, isolation) =
                    (config.mode.name(), IsolationPolicy::of(config).to_string());
                info!(mode, isolation, "reloaded the configuration");
            }
            Err(error) => self.report_bad_file(format!("{error:#}")),
        }
        notify_systemd(&[NotifyState::Ready]);
    }

    pub(crate) fn keep_copy(&self) {
        let error = self
            .file
            .remember(&self.loaded)
            .err()
            .map(|error| error.to_string());
        if let (Some(reason), None) = (&error, self.live.copy_error()) {
            error!(reason, "cannot keep a copy of the configuration");
        }
        self.live.set_copy_error(error);
    }

    pub(crate) fn report_bad_file(&self, reason: String) {
        self.live.file_is_bad(reason.clone());
        error!(reason, "the last good configuration stays in force");
        let status = "The configuration file is bad; see cri-shim config check";
        notify_systemd(&[NotifyState::Status(status)]);
    }
}

pub(crate) fn notify_systemd(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        warn!(%error, "cannot notify systemd");
    }
}

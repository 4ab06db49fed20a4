//! Puts the configuration file in force again at each SIGHUP, and keeps its last good copy.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::Signal;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tracing::{error, info, warn};

use crate::config::{ConfigFile, IsolationPolicy, LiveConfig, Loaded, SocketFlags};
use crate::threads::SERVICES;

/// A copy that could not be written is tried again this often.
const RETRY: Duration = Duration::from_secs(10);
/// A disk that hangs must not keep later reloads from working.
const COPY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Reloader {
    pub(crate) file: ConfigFile,
    pub(crate) sockets: SocketFlags,
    pub(crate) live: LiveConfig,
    pub(crate) loaded: Loaded,
    pub(crate) on_reload: Box<dyn Fn() + Send + Sync>,
    /// This is held while a copy is written.
    pub(crate) copying: Arc<Mutex<()>>,
}

impl Reloader {
    pub(crate) async fn run(mut self, mut hang_up: Signal) {
        loop {
            match timeout(RETRY, hang_up.recv()).await {
                Ok(Some(())) => self.reload().await,
                Ok(None) => return,
                Err(_) if self.live.copy_error().is_some() => self.keep_copy().await,
                Err(_) => {}
            }
        }
    }

    async fn reload(&mut self) {
        let now = NotifyState::monotonic_usec_now();
        notify_systemd(&Vec::from_iter(
            [NotifyState::Reloading].into_iter().chain(now),
        ));
        match self.file.reload(&self.loaded) {
            Ok(loaded) => {
                let awaiting = self.live.replace(self.sockets.over(&loaded.config));
                self.loaded = loaded;
                (self.on_reload)();
                self.keep_copy().await;
                if !awaiting.is_empty() {
                    warn!(keys = awaiting.join(", "), "these changes need a restart");
                }
                notify_systemd(&[NotifyState::Status("")]);
                let config = &self.loaded.config;
                let mode = config.mode.name();
                let isolation = IsolationPolicy::of(config).to_string();
                info!(mode, isolation, "reloaded the configuration");
            }
            Err(error) => self.report_bad_file(format!("{error:#}")),
        }
        notify_systemd(&[NotifyState::Ready]);
    }

    pub(crate) async fn keep_copy(&self) {
        let file = self.file.clone();
        let loaded = self.loaded.clone();
        let write = async {
            let alone = Arc::clone(&self.copying).lock_owned().await;
            SERVICES
                .run(async move {
                    let _alone = alone;
                    file.remember(&loaded)
                })
                .await
        };
        let error = match timeout(COPY_TIMEOUT, write).await {
            Ok(written) => written.err().map(|error| error.to_string()),
            Err(_) => Some(format!("the disk has not answered for {COPY_TIMEOUT:?}")),
        };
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

//! Keeps the history of failed pulls in a file for `cri-shim status`. No call waits for the disk.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cri_shim_agent::pull::{Failure, History};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime};
use tokio::sync::watch;
use tracing::warn;

use crate::threads::SERVICES;

pub(crate) fn history_file(run_dir: &Path) -> PathBuf {
    run_dir.join("pulls.json")
}

pub(super) struct Journal(watch::Sender<History>);

impl Journal {
    pub(super) fn open(run_dir: &Path) -> Self {
        let sender = watch::Sender::default();
        SERVICES.spawn(record(
            run_dir.to_owned(),
            sender.clone(),
            sender.subscribe(),
        ));
        Self(sender)
    }

    pub(super) fn failed(&self, failure: &Failure) {
        let now = SystemTime::now();
        self.0.send_modify(|history| history.failed(failure, now));
    }

    pub(super) fn pulled(&self, image: &str) {
        (self.0).send_if_modified(|history| history.forget(image).is_some());
    }
}

/// Goes on from what an earlier process recorded. Changes during a write all go into the next.
async fn record(
    run_dir: PathBuf,
    history: watch::Sender<History>,
    mut changes: watch::Receiver<History>,
) {
    let file = history_file(&run_dir);
    match state_file::read(&file) {
        Ok(Some(earlier)) => {
            history.send_if_modified(|history| {
                if history.failures_by_cause.is_empty() {
                    *history = earlier;
                }
                false
            });
        }
        Ok(None) => {}
        Err(error @ StateError::OtherVersion { .. }) => {
            return warn!(%error, "failed pulls will not be recorded");
        }
        Err(error) => warn!(%error, "starting a new record of failed pulls"),
    }
    let mut failing = false;
    while changes.changed().await.is_ok() {
        let history = changes.borrow_and_update().clone();
        let written = state_file::create_dir(&run_dir)
            .and_then(|()| state_file::write(&file, &history, Lifetime::UntilReboot));
        if let (Err(error), false) = (&written, failing) {
            warn!(%error, "cannot record failed pulls");
        }
        failing = written.is_err();
    }
}

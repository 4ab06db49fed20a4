//! Keeps the history of failed pulls in a file for `cri-shim status`. No call waits for the disk.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cri_shim_agent::pull::{Failure, History};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use crate::threads::SERVICES;

const FILE: &str = "pulls.json";

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct File(History);

impl StateFile for File {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

pub fn read(run_dir: &Path) -> Result<History, StateError> {
    Ok(state_file::read(&run_dir.join(FILE))?
        .map(|File(history)| history)
        .unwrap_or_default())
}

pub(crate) struct PullHistory(watch::Sender<History>);

impl PullHistory {
    pub(crate) fn open(run_dir: &Path) -> Self {
        let sender = watch::Sender::default();
        SERVICES.spawn(record(
            run_dir.to_owned(),
            sender.clone(),
            sender.subscribe(),
        ));
        Self(sender)
    }

    pub(crate) fn failed(&self, failure: &Failure) {
        let now = SystemTime::now();
        self.0.send_modify(|history| history.failed(failure, now));
    }

    pub(crate) fn pulled(&self, image: &str) {
        (self.0).send_if_modified(|history| history.forget(image).is_some());
    }
}

/// Goes on from what an earlier process recorded. Changes during a write all go into the next.
async fn record(
    run_dir: PathBuf,
    history: watch::Sender<History>,
    mut changes: watch::Receiver<History>,
) {
    match read(&run_dir) {
        Ok(earlier) => {
            history.send_if_modified(|history| {
                if history.failures_by_cause.is_empty() {
                    *history = earlier;
                }
                false
            });
        }
        Err(error @ StateError::OtherVersion { .. }) => {
            return warn!(%error, "failed pulls will not be recorded");
        }
        Err(error) => warn!(%error, "starting a new record of failed pulls"),
    }
    let mut failing = false;
    while changes.changed().await.is_ok() {
        let history = changes.borrow_and_update().clone();
        let written = state_file::create_dir(&run_dir)
            .and_then(|()| state_file::write(&run_dir.join(FILE), &File(history)));
        if let (Err(error), false) = (&written, failing) {
            warn!(%error, "cannot record failed pulls");
        }
        failing = written.is_err();
    }
}

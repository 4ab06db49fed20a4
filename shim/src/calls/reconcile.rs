//! Brings the shim's files in line with the runtime, and the kernel with the plans, in the background.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cri_shim_oci::{RunDir, StateError, state_file};
use cri_shim_proto::cri::{Container, ContainerState};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use tonic::Code;
use tracing::warn;

use super::limits::Parts;
use super::{Planned, Shim};
use crate::config::Config;
use crate::holds::Holds;
use crate::refusal::{Refusal, blocking};

/// Catches what was made or removed behind the shim's back. It also bounds one pass.
const INTERVAL: Duration = Duration::from_secs(60);
/// Joins a burst of removals into one pass, and spaces out attempts while the runtime is down.
const PAUSE: Duration = Duration::from_secs(1);
/// The callers that waited out a restart go first: a pass has the runtime list all that it has.
const HEAD_START: Duration = Duration::from_millis(100);

impl Shim {
    pub(crate) async fn reconcile_forever(self: Arc<Self>) {
        sleep(HEAD_START).await;
        tokio::spawn(remove_unfinished_files(self.policy()));
        loop {
            let pass = async {
                // The features first, so that CPUs which they free go back to the shared containers.
                (self.features.reconcile(&self.policy()).await)
                    .and(self.reconcile_run_dir().await)
                    .and(self.hosting.reconcile().await)
            };
            match timeout(INTERVAL, pass).await {
                Ok(Ok(())) => {}
                Ok(Err(Refusal::Status(status))) if status.code() == Code::Unavailable => {
                    self.reconcile_soon.notify_one();
                }
                Ok(Err(error)) => warn!(reason = error.to_string(), "cannot reconcile"),
                Err(_) => warn!(limit = ?INTERVAL, "cannot reconcile: the runtime does not answer"),
            }
            let _ = timeout(INTERVAL, self.reconcile_soon.notified()).await;
            sleep(PAUSE).await;
        }
    }

    async fn reconcile_run_dir(&self) -> Result<(), Refusal> {
        let run_dir = self.run_dir.clone();
        let is_empty = move || run_dir.each_file().map(|mut files| files.next().is_none());
        if blocking(is_empty).await?? {
            return Ok(());
        }
        let listed_at = Instant::now();
        let sandboxes = self.runtime.sandboxes().await?.into_iter();
        let mut listed: HashSet<String> = sandboxes.map(|sandbox| sandbox.id).collect();
        let containers = self.runtime.containers().await?;
        for Container { id, labels, .. } in &containers {
            let planned = Planned::find(&self.run_dir, id, labels).ok().flatten();
            listed.extend(planned.map(|planned| planned.token.to_string()));
            listed.insert(id.clone());
        }
        let (run_dir, holds) = (self.run_dir.clone(), self.holds.clone());
        let removed =
            blocking(move || remove_unlisted(&run_dir, &holds, &listed, listed_at)).await?;

        for container in &containers {
            if container.state() == ContainerState::ContainerRunning
                && let Err(refusal) = self.verify_running(container).await
            {
                warn!(
                    id = container.id,
                    reason = refusal.to_string(),
                    "not as planned"
                );
            }
            yield_now().await;
        }
        Ok(removed?)
    }

    async fn verify_running(&self, container: &Container) -> Result<(), Refusal> {
        let Some(planned) = self.adopt(container).await? else {
            return Ok(());
        };
        let Ok(plan) = self.run_dir.plan(planned.token) else {
            return Ok(());
        };
        // A crash or a caller that hung up may have come between a start and its read-back.
        if self.start_report(&planned.id).is_none() {
            self.verify_start(&planned, &plan).await?;
        }
        self.hold_limits(&planned, Parts::All).await
    }
}

fn remove_unlisted(
    run_dir: &RunDir,
    holds: &Holds,
    listed: &HashSet<String>,
    listed_at: Instant,
) -> Result<(), StateError> {
    let key = |file: &PathBuf| -> String {
        file.file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into()
    };
    // Gathered first, since calls wait while the holds are locked.
    let reserved = run_dir.each_file()?.map(|file| Ok(key(&file?)));
    let reserved: Vec<String> = reserved.collect::<Result<_, StateError>>()?;
    let expired = holds.expired(reserved, |key| listed.contains(key), listed_at);
    let expired: HashSet<String> = expired.into_iter().collect();
    if expired.is_empty() {
        return Ok(());
    }
    for file in run_dir.each_file()? {
        let file = file?;
        if expired.contains(&key(&file)) {
            state_file::remove(&file)?;
        }
    }
    Ok(())
}

/// Only a killed predecessor leaves any. A draining one may still be writing, so the fresh ones
/// wait for a second pass.
async fn remove_unfinished_files(policy: Arc<Config>) {
    for pause in [Duration::ZERO, INTERVAL] {
        sleep(pause).await;
        for dir in [policy.state_dir.clone(), policy.run_dir.clone()] {
            let removed = blocking(move || state_file::remove_unfinished(&dir, INTERVAL / 2));
            if let Ok(Err(error)) = removed.await {
                warn!(%error, "cannot remove an unfinished file");
            }
        }
    }
}

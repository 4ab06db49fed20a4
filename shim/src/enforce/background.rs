//! Work that no call waits for. Each job has a name, so that one which hangs is not begun again.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;
use tonic::Code;
use tracing::warn;

use crate::error::CallError;
use crate::state::pending::Reservation;
use crate::sync::KeyedLocks;
use crate::threads::DISK;

const JOB_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a pass waits for one job, before it goes on and leaves the job running.
const JOB_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct Background {
    jobs: Arc<KeyedLocks<String>>,
    next_pass: Arc<Notify>,
}

impl Background {
    pub fn reconcile_soon(&self) {
        self.next_pass.notify_one();
    }

    pub(super) async fn until_asked_to_reconcile(&self) {
        self.next_pass.notified().await;
    }

    /// One that is soon freed if its call fails.
    pub fn reservation(&self) -> Reservation {
        Reservation::new(Some(Arc::clone(&self.next_pass)))
    }

    /// Starts `work`, unless a job of this name is running. The result waits for it, at most `wait`.
    pub(super) fn once<F>(
        &self,
        name: String,
        wait: Duration,
        work: F,
    ) -> impl Future<Output = ()> + use<F>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let running = self
            .jobs
            .try_lock(&name)
            .and_then(|alone| DISK.spawn(async move { (work.await, alone).0 }));
        wait_for(running, wait)
    }

    /// Starts a job of a pass. If the last of this name is still running, this one follows it.
    pub(super) fn job<F>(&self, job: String, work: F) -> impl Future<Output = ()> + use<F>
    where
        F: Future<Output = Result<(), CallError>> + Send + 'static,
    {
        let this = self.clone();
        let running = self.jobs.try_lock(&format!("next {job}")).and_then(|next_in_line| {
            DISK.spawn(async move {
                let _alone = this.jobs.lock(&job).await;
                drop(next_in_line);
                match timeout(JOB_TIMEOUT, work).await {
                    Ok(Ok(())) => {}
                    Ok(Err(CallError::Status(status))) if status.code() == Code::Unavailable => this.reconcile_soon(),
                    Ok(Err(error)) => warn!(job, reason = error.to_string(), "cannot reconcile"),
                    Err(_) => warn!(job, limit = ?JOB_TIMEOUT, "cannot reconcile: the runtime does not answer"),
                }
            })
        });
        wait_for(running, JOB_WAIT)
    }
}

async fn wait_for(running: Option<impl Future>, wait: Duration) {
    if let Some(running) = running {
        let _ = timeout(wait, running).await;
    }
}

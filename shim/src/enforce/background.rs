//! Work that no call waits for. Each job has a name, so that one which hangs is not begun again.
//!
//! Work is boxed as it comes in. A future that awaits another holds it twice, so each wrapper would
//! double its size, and a few of them would overflow a thread's stack.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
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
pub(super) const JOB_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct Background {
    jobs: Arc<KeyedLocks<String>>,
    next_pass: Arc<Notify>,
    next_pass_verifies: Arc<AtomicBool>,
}

impl Background {
    /// Has what stopped pods and removed containers had freed in about a second.
    pub(crate) fn collect_soon(&self) {
        self.next_pass.notify_one();
    }

    /// Has every container verified as well, ahead of the next minute's pass.
    pub(crate) fn verify_soon(&self) {
        self.next_pass_verifies.store(true, Ordering::Relaxed);
        self.next_pass.notify_one();
    }

    pub(super) async fn until_asked_for_a_pass(&self) {
        self.next_pass.notified().await;
    }

    /// Returns whether [`Self::verify_soon`] was called since the last time.
    pub(super) fn take_request_to_verify(&self) -> bool {
        self.next_pass_verifies.swap(false, Ordering::Relaxed)
    }

    /// Returns a reservation that is soon freed if its call fails.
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
        let work = Box::pin(work);
        let running = self.jobs.try_lock(&name).and_then(|alone| {
            DISK.spawn(async move {
                work.await;
                drop(alone);
            })
        });
        wait_for(running, wait)
    }

    /// Starts `work` once the last job of this name has ended, unless another is waiting for that
    /// already. The result waits for it, at most [`JOB_WAIT`].
    pub(super) fn enqueue<F>(&self, name: String, work: F) -> impl Future<Output = ()> + use<F>
    where
        F: Future + Send + 'static,
    {
        let work = Box::pin(work);
        let jobs = Arc::clone(&self.jobs);
        let next_in_line = self.jobs.try_lock(&format!("next {name}"));
        let running = next_in_line.and_then(|next_in_line| {
            DISK.spawn(async move {
                let _alone = jobs.lock(&name).await;
                drop(next_in_line);
                work.await;
            })
        });
        wait_for(running, JOB_WAIT)
    }

    /// Enqueues an [attempt](Self::attempt) at `work`.
    pub(super) fn job<F>(&self, name: String, work: F) -> impl Future<Output = ()> + use<F>
    where
        F: Future<Output = Result<(), CallError>> + Send + 'static,
    {
        let work = Box::pin(work);
        let this = self.clone();
        self.enqueue(name.clone(), async move { this.attempt(&name, work).await })
    }

    /// Attempts `work` in the caller's own task. If a job of this name is still running, `work` is
    /// enqueued instead, and the result is `None`.
    pub(super) fn job_in_this_task<T, F>(
        &self,
        name: String,
        work: F,
    ) -> impl Future<Output = Option<T>>
    where
        F: Future<Output = Result<T, CallError>> + Send + 'static,
    {
        let work = Box::pin(work);
        async move {
            let Some(_alone) = self.jobs.try_lock(&name) else {
                drop(self.job(name, async move { work.await.map(drop) }));
                return None;
            };
            self.attempt(&name, work).await
        }
    }

    /// Gives `work` a deadline, and logs its failure. While the runtime is down, a whole pass is
    /// asked for instead.
    pub(super) async fn attempt<T>(
        &self,
        job: &str,
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Option<T> {
        match timeout(JOB_TIMEOUT, work).await {
            Ok(Ok(output)) => return Some(output),
            Ok(Err(CallError::Status(status))) if status.code() == Code::Unavailable => {
                self.verify_soon();
            }
            Ok(Err(error)) => warn!(job, reason = error.to_string(), "cannot reconcile"),
            Err(_) => {
                warn!(job, limit = ?JOB_TIMEOUT, "cannot reconcile: the runtime does not answer");
            }
        }
        None
    }
}

async fn wait_for(running: Option<impl Future>, wait: Duration) {
    if let Some(running) = running {
        let _ = timeout(wait, running).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_wraps_a_job_does_not_grow_with_it() {
        let large = || async {
            let held = [0_u8; 16 << 10];
            tokio::task::yield_now().await;
            Ok(std::hint::black_box(held).len())
        };
        let background = Background::default();
        let in_this_task = background.job_in_this_task("a".into(), large());
        let on_a_thread = DISK.run(large());
        assert!(size_of_val(&in_this_task) < 1 << 10);
        assert!(size_of_val(&on_a_thread) < 1 << 10);
        assert_eq!(in_this_task.await, Some(16 << 10));
        assert_eq!(on_a_thread.await.unwrap(), 16 << 10);
    }
}

//! Keeps what may block off the thread that carries every call.
//!
//! Work that reads files or long texts is written with ordinary, blocking calls. Each stretch of it
//! between two `await`s runs on a thread of tokio's blocking pool, so it has a thread only while it
//! works. A hung disk then stalls those who need that disk, and nobody else.

use std::io;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Notify, Semaphore};
use tokio::task::{JoinHandle, spawn_blocking};

/// A share of the pool's threads.
pub struct Threads(Semaphore);

/// The threads for work that may wait on a filesystem.
pub static DISK: Threads = Threads(Semaphore::const_new(64));
/// The few lasting tasks, such as the pod watch, have these threads, so that none waits for one.
pub static SERVICES: Threads = Threads(Semaphore::const_new(8));
/// The threads for work on a registry's texts, which goes on while a disk hangs.
pub(crate) static TEXT: Threads = Threads(Semaphore::const_new(4));

/// An idle thread keeps its stack and its malloc cache. The pool wakes its threads in turn, so with
/// a longer time than that between two collections, none that a burst has started would ever end.
const IDLE_THREAD_LIFETIME: Duration = Duration::from_millis(250);

/// One thread carries the calls: each message is a few system calls, and more threads would only
/// add wake-ups.
pub(crate) fn executor() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .max_blocking_threads(80)
        .thread_keep_alive(IDLE_THREAD_LIFETIME)
        .thread_stack_size(1 << 20)
        .enable_all()
        .build()
}

impl Threads {
    /// Dropping the result cancels `work`, once its present stretch has ended.
    pub(crate) fn run<F>(&'static self, work: F) -> impl Future<Output = F::Output> + use<F>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        // An `async fn` would hold `work` itself, and be copied through every frame of a spawn.
        self.run_boxed(Box::pin(work))
    }

    async fn run_boxed<F>(&'static self, work: Pin<Box<F>>) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let woken = Arc::new(Woken::default());
        let mut work = Unfinished {
            work: Some(work),
            threads: self,
        };
        loop {
            let permit = self.0.acquire().await;
            let waker = Waker::from(Arc::clone(&woken));
            let stretch = spawn_blocking(move || {
                let _permit = permit;
                (work.poll(&waker), work)
            });
            match stretch
                .await
                .map_err(tokio::task::JoinError::try_into_panic)
            {
                Ok((Poll::Ready(output), _)) => return output,
                Ok((Poll::Pending, rest)) => work = rest,
                Err(Ok(panic)) => resume_unwind(panic),
                // The process is exiting.
                Err(Err(_)) => return std::future::pending().await,
            }
            woken.0.notified().await;
        }
    }

    /// Runs `work` in the background, unless the process is exiting.
    pub fn spawn<F>(&'static self, work: F) -> Option<JoinHandle<F::Output>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        Some(Handle::try_current().ok()?.spawn(self.run(work)))
    }
}

#[derive(Default)]
struct Woken(Notify);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Work that is dropped on the pool too, since it may hold a lock file.
struct Unfinished<F: Send + 'static> {
    work: Option<Pin<Box<F>>>,
    threads: &'static Threads,
}

impl<F: Future + Send> Unfinished<F> {
    fn poll(&mut self, waker: &Waker) -> Poll<F::Output> {
        let Some(mut work) = self.work.take() else {
            return Poll::Pending;
        };
        let polled = work.as_mut().poll(&mut Context::from_waker(waker));
        self.work = polled.is_pending().then_some(work);
        polled
    }
}

impl<F: Send> Drop for Unfinished<F> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take()
            && let Ok(runtime) = Handle::try_current()
        {
            let threads = self.threads;
            runtime.spawn(async move {
                let permit = threads.0.acquire().await;
                spawn_blocking(move || drop((work, permit)));
            });
        }
    }
}

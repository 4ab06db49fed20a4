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

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Notify, Semaphore};
use tokio::task::{JoinHandle, spawn_blocking};

/// A share of the pool's threads.
pub struct Threads(Semaphore);

/// For work that may wait on a filesystem.
pub static DISK: Threads = Threads(Semaphore::const_new(64));
/// For the few tasks of which there is one each, such as the pod watch, so that each has a thread.
pub static SERVICES: Threads = Threads(Semaphore::const_new(8));
/// For work on a registry's texts, which goes on while a disk hangs.
pub static TEXT: Threads = Threads(Semaphore::const_new(4));

/// One thread carries the calls: each message is a few system calls, and more threads would only
/// add wake-ups.
pub fn executor() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .max_blocking_threads(80)
        .thread_stack_size(1 << 20)
        .enable_all()
        .build()
}

impl Threads {
    /// Dropping the result cancels `work`, once its present stretch has ended.
    pub async fn run<F>(&'static self, work: F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let woken = Arc::new(Woken::default());
        let mut work = Unfinished(Some(Box::pin(work)), self);
        loop {
            let (permit, waker) = (self.0.acquire().await, Waker::from(Arc::clone(&woken)));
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
struct Unfinished<F: Send + 'static>(Option<Pin<Box<F>>>, &'static Threads);

impl<F: Future + Send> Unfinished<F> {
    fn poll(&mut self, waker: &Waker) -> Poll<F::Output> {
        let Some(mut work) = self.0.take() else {
            return Poll::Pending;
        };
        let polled = work.as_mut().poll(&mut Context::from_waker(waker));
        self.0 = polled.is_pending().then_some(work);
        polled
    }
}

impl<F: Send> Drop for Unfinished<F> {
    fn drop(&mut self) {
        if let (Some(work), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            let threads = self.1;
            runtime.spawn(async move {
                let permit = threads.0.acquire().await;
                spawn_blocking(move || drop((work, permit)));
            });
        }
    }
}

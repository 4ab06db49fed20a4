//! Visits many containers with few tasks, and so with few threads.
//!
//! A worker takes one container after another. If it hangs on one, it is left with that one, and a
//! new worker takes the rest.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::enforce::background::JOB_WAIT;
use crate::sync::lock;
use crate::threads::DISK;

/// Returns once each visit has ended or is hanging.
pub(super) async fn visit_each<I, V, F>(items: I, workers: usize, visit: V)
where
    I: Iterator<Item: Send> + Send + 'static,
    V: Fn(I::Item) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = ()> + Send,
{
    let queue = Arc::new(Mutex::new(items.fuse()));
    let mut lanes = Vec::new();
    for _ in 0..workers {
        lanes.push(async { while run_worker(&queue, visit.clone()).await == End::Stuck {} });
    }
    join_all(lanes).await;
}

#[derive(PartialEq)]
enum End {
    Finished,
    Stuck,
}

async fn run_worker<I, V, F>(queue: &Arc<Mutex<I>>, visit: V) -> End
where
    I: Iterator<Item: Send> + Send + 'static,
    V: Fn(I::Item) -> F + Send + 'static,
    F: Future<Output = ()> + Send,
{
    // The reference is weak, so that a worker which hangs keeps no list in memory.
    let queue = Arc::downgrade(queue);
    let next = move || lock(&*queue.upgrade()?).next();
    let (progress, mut watched) = watch::channel(());
    let worker = DISK.spawn(async move {
        while let Some(item) = next() {
            progress.send_replace(());
            visit(item).await;
            // Nobody watches a worker that has been replaced.
            if progress.is_closed() {
                break;
            }
        }
    });
    let Some(mut worker) = worker else {
        return End::Finished;
    };
    // Until its first visit a worker is only waiting for a thread, as a new one would be.
    if watched.changed().await.is_err() {
        return End::Finished;
    }
    loop {
        match timeout(JOB_WAIT, &mut worker).await {
            Ok(Ok(())) => return End::Finished,
            Err(_) if matches!(watched.has_changed(), Ok(true)) => watched.mark_unchanged(),
            // A visit hangs, or has panicked.
            Err(_) | Ok(Err(_)) => return End::Stuck,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_visit_that_blocks_its_thread_delays_the_others_only_for_a_while() {
        let (_release, released) = mpsc::channel::<()>();
        let released = Arc::new(Mutex::new(released));
        let visited = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&visited);
        let visit = move |item| {
            if item == 1 {
                let _ = lock(&released).recv();
            }
            lock(&log).push(item);
            std::future::ready(())
        };
        visit_each(0..4, 1, visit).await;
        assert_eq!(*lock(&visited), [0, 2, 3]);
    }
}

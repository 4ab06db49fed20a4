//! The threads that carry requests out, which come and go with the load.
//!
//! One thread reads all requests, in the order in which the kernel has queued them, and never
//! blocks. So a request can be made to wait for those that came before it.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use rustix::io::Errno;
use tokio::runtime::{Builder, Runtime};

use crate::{Result, lock};

const IDLE_LIFE: Duration = Duration::from_secs(2);
const STACK_BYTES: usize = 256 << 10;
/// This bounds the writes that wait for a thread or for the server. One more gets ENOMEM.
const MOST_WRITE_BYTES: usize = 96 << 20;
/// Each has a thread. More get ENOLCK.
pub(crate) const MOST_LOCK_WAITERS: usize = 1024;

/// Each lane has threads of its own, and waits only for the lanes above it. So a full lane cannot
/// keep from running what it is waiting for.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    /// The page cache's reads and writes, and closes.
    Prompt,
    /// The kernel holds changed pages back during a truncation, so none of these may wait for one.
    Calls,
    /// The requests on an open file that may have to write changed pages out first.
    Files,
    Locks,
}

pub(crate) struct Workers {
    lanes: [Runtime; 4],
    write_bytes: AtomicUsize,
    /// close(2) returns before the layer hears of it. What the process does next must not find the
    /// file still open below, with its lock still held, or kept by NFS as `.nfsXXXX`.
    pub(crate) closes: InProgress,
    /// The kernel does not always wait for the pages that it has begun to write out.
    pub(crate) write_backs: InProgress,
}

/// The requests of one sort that are under way.
#[derive(Default)]
pub(crate) struct InProgress {
    tickets: Mutex<Tickets>,
    ended: Condvar,
}

#[derive(Default)]
struct Tickets {
    next: u64,
    out: BTreeSet<u64>,
}

pub(crate) struct Ticket<'a>(&'a InProgress, u64);

pub(crate) struct WriteRoom<'a>(&'a AtomicUsize, usize);

impl Workers {
    pub(crate) fn new() -> io::Result<Self> {
        let lane = |name, threads| {
            Builder::new_current_thread()
                .thread_name(name)
                .max_blocking_threads(threads)
                .thread_keep_alive(IDLE_LIFE)
                .thread_stack_size(STACK_BYTES)
                .build()
        };
        Ok(Self {
            lanes: [
                lane("prompt", 32)?,
                lane("calls", 48)?,
                lane("files", 48)?,
                lane("locks", MOST_LOCK_WAITERS + 32)?,
            ],
            write_bytes: AtomicUsize::new(0),
            closes: InProgress::default(),
            write_backs: InProgress::default(),
        })
    }

    pub(crate) fn run(&self, lane: Lane, work: impl FnOnce() + Send + 'static) {
        self.lanes[lane as usize].spawn_blocking(work);
    }

    pub(crate) fn room_for_write(&self, bytes: usize) -> Result<WriteRoom<'_>> {
        let before = self.write_bytes.fetch_add(bytes, Ordering::Relaxed);
        let room = WriteRoom(&self.write_bytes, bytes);
        let fits = before + bytes <= MOST_WRITE_BYTES;
        fits.then_some(room).ok_or(Errno::NOMEM)
    }
}

impl InProgress {
    pub(crate) fn begin(&self) -> Ticket<'_> {
        let mut tickets = lock(&self.tickets);
        let number = tickets.next;
        tickets.next += 1;
        tickets.out.insert(number);
        Ticket(self, number)
    }

    /// Waits for those that have begun by now, and for no later ones.
    pub(crate) fn wait(&self) {
        let tickets = lock(&self.tickets);
        let now = tickets.next;
        let has_earlier = |tickets: &mut Tickets| tickets.out.range(..now).next().is_some();
        drop(self.ended.wait_while(tickets, has_earlier));
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.0.tickets).out.remove(&self.1);
        self.0.ended.notify_all();
    }
}

impl Drop for WriteRoom<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

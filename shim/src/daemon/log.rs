//! The daemon's log. A thread of its own writes it, so that a reader who stalls holds up no call.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::metrics::{self, Event};
use crate::sync::lock;

/// A line is waited for this long, so that a `kill -9` loses none while the reader keeps up.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);
/// After a line has timed out, none is waited for during this time.
const STALL: Duration = Duration::from_secs(10);
/// Lines are dropped while this many bytes wait.
const QUEUE_LIMIT: usize = 1 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

struct Line {
    text: Vec<u8>,
    /// Dropped once the line is written.
    _written: Sender<()>,
}

struct Queue {
    lines: Sender<Line>,
    bytes: Arc<AtomicUsize>,
    stalled_at: Mutex<Option<Instant>>,
}

pub(crate) fn start(level: Level, format: Format) -> io::Result<()> {
    let (lines, queued) = mpsc::channel();
    let bytes = Arc::<AtomicUsize>::default();
    let queue = Queue {
        lines,
        bytes: Arc::clone(&bytes),
        stalled_at: Mutex::default(),
    };
    thread::Builder::new().spawn(move || write_out(queued, &bytes))?;

    // Libraries' own debug lines may hold headers, and with them credentials.
    let ours = Targets::new().with_target("cri_shim", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(Arc::new(queue))
        .with_target(false);
    let log = tracing_subscriber::registry().with(ours);
    match format {
        Format::Text => log.with(lines).init(),
        Format::Json => log.with(lines.json().flatten_event(true)).init(),
    }
    Ok(())
}

fn write_out(lines: Receiver<Line>, bytes: &AtomicUsize) {
    for line in lines {
        // A closed log must not take the node's runtime with it.
        let _ = io::stderr().write_all(&line.text);
        bytes.fetch_sub(line.text.len(), Ordering::Relaxed);
    }
}

/// The subscriber hands over each line in one write.
impl Write for &Queue {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        if self.bytes.load(Ordering::Relaxed) > QUEUE_LIMIT {
            metrics::count(Event::LogLineDropped);
            return Ok(text.len());
        }
        self.bytes.fetch_add(text.len(), Ordering::Relaxed);
        let (_written, written) = mpsc::channel();
        let _ = self.lines.send(Line {
            text: text.into(),
            _written,
        });
        let is_stalled = lock(&self.stalled_at).is_some_and(|at| at.elapsed() < STALL);
        if !is_stalled
            && written.recv_timeout(WRITE_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            *lock(&self.stalled_at) = Some(Instant::now());
        }
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

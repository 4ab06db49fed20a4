//! A Unix socket under an HTTP/2 connection, which spends few system calls and wake-ups on it.
//!
//! With a plain socket in its place, a small call takes longer than through HAProxy or nginx.

mod stream;

use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use rustix::net::sockopt::set_socket_send_buffer_size;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::UnixStream;

use self::stream::Stream;
use super::STREAM_WINDOW;
use crate::sync::lock;

/// Output is sent once there is this much of it, or when the connection has no more to say.
const BATCH: usize = 64 << 10;
/// h2 would read one frame at a time.
const READ_AHEAD: usize = BATCH;

/// The end that h2 holds. What it writes is only gathered; the [`Outbox`] sends it.
pub(super) struct Socket(BufReader<Input>);

struct Input {
    shared: Arc<Mutex<Shared>>,
    /// The last read filled the buffer.
    has_more: bool,
}

pub(super) struct Outbox(Arc<Mutex<Shared>>);

struct Shared {
    stream: Stream,
    unsent: Vec<u8>,
    /// The connection learns of it once it has read what had arrived.
    failure: Option<io::Error>,
}

pub(super) fn split(stream: UnixStream) -> io::Result<(Socket, Outbox)> {
    // A full node's list then fits, and is passed on without waiting for the caller to read it.
    // The kernel grants no more than `net.core.wmem_max`.
    set_socket_send_buffer_size(&stream, STREAM_WINDOW as usize)?;
    let shared = Arc::new(Mutex::new(Shared {
        stream: Stream::new(stream)?,
        unsent: Vec::new(),
        failure: None,
    }));
    let input = Input {
        shared: Arc::clone(&shared),
        has_more: false,
    };
    let socket = Socket(BufReader::with_capacity(READ_AHEAD, input));
    Ok((socket, Outbox(shared)))
}

impl Outbox {
    /// Runs the future that drives the socket's connection, and sends its output after each turn.
    pub(super) async fn carry<F: Future>(self, connection: F) -> F::Output {
        let mut connection = pin!(connection);
        std::future::poll_fn(|context| {
            let progress = connection.as_mut().poll(context);
            lock(&self.0).end_turn(context);
            progress
        })
        .await
    }
}

impl Shared {
    fn end_turn(&mut self, context: &mut Context<'_>) {
        let was_full = self.unsent.len() >= BATCH;
        if let Poll::Ready(Err(error)) = self.poll_send(context) {
            self.unsent.clear();
            self.failure = Some(error);
            context.waker().wake_by_ref();
        }
        if was_full && self.unsent.is_empty() {
            // The connection may have been waiting for this room.
            context.waker().wake_by_ref();
        }
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.poll_send(context, &mut self.unsent)
    }
}

impl Socket {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        lock(&self.0.get_ref().shared)
    }
}

impl AsyncRead for Input {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Each part of a long message is passed on before the next is read, while it is in the cache.
        if std::mem::take(&mut self.has_more) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut shared = lock(&self.shared);
        if shared.stream.poll_read(context, buffer)?.is_pending() {
            return shared
                .failure
                .take()
                .map_or(Poll::Pending, |error| Poll::Ready(Err(error)));
        }
        drop(shared);
        self.has_more = buffer.remaining() == 0;
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut shared = self.shared();
        if shared.unsent.len() >= BATCH {
            ready!(shared.poll_send(context))?;
        }
        let taken = &bytes[..bytes.len().min(BATCH)];
        shared.unsent.extend_from_slice(taken);
        Poll::Ready(Ok(taken.len()))
    }

    /// Sends nothing: h2 flushes in the middle of a reply, which would wake the caller twice.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// The stream closes when the connection is dropped, which follows at once.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shared().poll_send(context)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, OwnedFd};

    use super::*;

    #[tokio::test]
    async fn more_leaves_unread_than_through_a_plain_socket() {
        let fill = |stream: &OwnedFd| {
            let writes = std::iter::repeat_with(|| nix::unistd::write(stream, &[0; BATCH]));
            writes.map_while(Result::ok).sum::<usize>()
        };
        let (ours, theirs) = UnixStream::pair().unwrap();
        let [widened, plain] = [&ours, &theirs].map(|end| end.as_fd().try_clone_to_owned());
        let _socket = split(ours).unwrap();
        assert!(fill(&widened.unwrap()) > fill(&plain.unwrap()));
    }
}

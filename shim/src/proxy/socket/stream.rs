//! A Unix stream that is watched for room to write only while it has none.
//!
//! tokio's `UnixStream` always watches both directions, and so wakes the process whenever the peer
//! reads. Its pipe end watches one. The descriptor changes hands between the two.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;

/// One task must do both the reading and the writing.
#[derive(Default)]
pub(super) enum Stream {
    Flowing(Receiver),
    Congested(UnixStream),
    #[default]
    Closed,
}

impl Stream {
    pub(super) fn new(stream: UnixStream) -> io::Result<Self> {
        Receiver::from_owned_fd_unchecked(stream.into_std()?.into()).map(Self::Flowing)
    }

    pub(super) fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self {
            Self::Flowing(input) => {
                ready!(Pin::new(&mut *input).poll_read(context, buffer))?;
                // After a short read a socket, unlike a pipe, is known to be empty; this spares the
                // read that would say so. No event can come between, as this thread polls for them.
                if buffer.remaining() > 0 {
                    let _ = input.try_io(|| Err::<(), _>(ErrorKind::WouldBlock.into()));
                }
                Poll::Ready(Ok(()))
            }
            Self::Congested(stream) => Pin::new(stream).poll_read(context, buffer),
            Self::Closed => Poll::Ready(Err(ErrorKind::BrokenPipe.into())),
        }
    }

    /// Writes all of `unsent`, and takes out of it what has gone.
    pub(super) fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        unsent: &mut Vec<u8>,
    ) -> Poll<io::Result<()>> {
        while !unsent.is_empty() {
            let written = match self {
                Self::Flowing(input) => nix::unistd::write(input, unsent).map_err(Into::into),
                Self::Congested(stream) => ready!(Pin::new(stream).poll_write(context, unsent)),
                Self::Closed => Err(ErrorKind::BrokenPipe.into()),
            };
            match written {
                Ok(count) => drop(unsent.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.change_hands(context)?
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        if let Self::Congested(_) = self {
            self.change_hands(context)?;
        }
        Poll::Ready(Ok(()))
    }

    fn change_hands(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        // A read that was waiting has to ask the new owner.
        context.waker().wake_by_ref();
        *self = match std::mem::take(self) {
            Self::Flowing(input) => {
                Self::Congested(UnixStream::from_std(input.into_nonblocking_fd()?.into())?)
            }
            Self::Congested(stream) => Self::new(stream)?,
            Self::Closed => Self::Closed,
        };
        Ok(())
    }
}

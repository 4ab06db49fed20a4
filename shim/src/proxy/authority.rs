//! Admits clients that send the socket's path as `:authority`.
//!
//! Older kubelets and crictl do, and so does Python. Go servers accept it, but h2 resets such a
//! call before we see it, so the header is replaced in the byte stream.

mod transcoder;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use self::transcoder::Transcoder;

pub struct AuthorityFix<T> {
    io: T,
    /// `None` once the client has shown that it needs no help.
    transcoder: Option<Box<Transcoder>>,
    output: BytesMut,
}

impl<T> AuthorityFix<T> {
    pub fn new(io: T) -> Self {
        Self {
            io,
            transcoder: Some(Box::default()),
            output: BytesMut::new(),
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for AuthorityFix<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.output.is_empty() {
            let start = buffer.filled().len();
            ready!(Pin::new(&mut this.io).poll_read(context, buffer))?;
            let read = &buffer.filled()[start..];
            let Some(transcoder) = this.transcoder.as_mut().filter(|_| !read.is_empty()) else {
                return Poll::Ready(Ok(()));
            };
            if transcoder.feed(read, &mut this.output)?.is_break() {
                this.transcoder = None;
            }
            buffer.set_filled(start);
        }
        let count = this.output.len().min(buffer.remaining());
        buffer.put_slice(&this.output.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for AuthorityFix<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

//! gRPC to a plugin's Unix socket.

use std::io;
use std::path::Path;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper::http::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Context, Poll, Service};
use tonic::{Code, Status};

use super::PluginError;

/// A plugin's text ends up in a status header and in logs.
const MAX_REASON_CHARS: usize = 1000;

/// One connection, which closes with its last clone and call.
#[derive(Clone)]
pub(super) struct Channel(SendRequest<Body>);

impl Channel {
    pub(super) async fn connect(socket: &Path) -> io::Result<Self> {
        let stream = TokioIo::new(UnixStream::connect(socket).await?);
        let handshake = http2::handshake(TokioExecutor::new(), stream).await;
        let (sender, connection) = handshake.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}

pub(super) fn origin() -> Uri {
    Uri::from_static("http://localhost")
}

/// Names one call in errors, and bounds it.
pub(super) struct Call<'a> {
    pub(super) who: &'a str,
    pub(super) name: &'static str,
    pub(super) limit: Duration,
}

impl Call<'_> {
    pub(super) async fn answer<T>(
        &self,
        reply: impl Future<Output = Result<tonic::Response<T>, Status>>,
    ) -> Result<T, PluginError> {
        let status = match tokio::time::timeout(self.limit, reply).await {
            Ok(Ok(reply)) => return Ok(reply.into_inner()),
            Ok(Err(status)) => status,
            Err(_) => Status::deadline_exceeded(format!("it had {} s", self.limit.as_secs())),
        };
        // Only a failure of the connection has a source.
        let is_lost = std::error::Error::source(&status).is_some();
        if is_lost || matches!(status.code(), Code::DeadlineExceeded | Code::Cancelled) {
            return Err(PluginError::Silent {
                who: self.who.to_owned(),
                call: self.name,
                reason: one_line(status.message()),
            });
        }
        Err(self.refused(status.message()))
    }

    pub(super) fn refused(&self, reason: &str) -> PluginError {
        PluginError::Refused {
            who: self.who.to_owned(),
            call: self.name,
            reason: one_line(reason),
        }
    }
}

fn one_line(text: &str) -> String {
    let printable = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    printable.take(MAX_REASON_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test]
    async fn a_refusal_is_told_from_silence() {
        let call = Call {
            who: "it",
            name: "Prepare",
            limit: Duration::from_millis(1),
        };
        let refused = call
            .answer::<()>(ready(Err(Status::unknown("no\nway"))))
            .await;
        assert_eq!(
            refused.unwrap_err().to_string(),
            "it refused Prepare: no way"
        );
        let silent = call.answer::<()>(pending()).await;
        assert!(matches!(silent, Err(PluginError::Silent { .. })));
    }
}

//! Accepts connections, answers their calls, and drains them at shutdown.

use std::error::Error;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream};
use http_body::Body as _;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tonic::body::Body;
use tracing::{debug, info, warn};

use super::authority::AuthorityFix;
use super::body::{Received, Transfer, peer_reset};
use super::{CONNECTION_WINDOW, HEADER_LIMIT, Listeners, Response, Route, STREAM_WINDOW, socket};
use crate::activity::KubeletConnection;

/// Accepting fails when descriptors run out; trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until `stop`, then gives calls in flight `drain` to finish.
pub(crate) async fn serve(
    listeners: Listeners,
    stack: Route,
    stop: impl Future<Output = ()>,
    drain: Duration,
) {
    // Each connection holds a receiver for as long as it lasts.
    let draining = watch::Sender::new(());
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            accepted = listeners.accept() => accepted,
            () = &mut stop => break,
        };
        match accepted {
            Ok(stream) => {
                let connection = serve_connection(stream, stack.clone(), draining.subscribe());
                tokio::spawn(async move {
                    if let Err(error) = connection.await {
                        debug!(?error, "a caller's connection failed");
                    }
                });
            }
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }

    drop(listeners);
    info!(limit = ?drain, "draining calls in flight");
    draining.send_replace(());
    if tokio::time::timeout(drain, draining.closed())
        .await
        .is_err()
    {
        warn!("cutting off the calls that are still in flight");
    }
}

async fn serve_connection(
    stream: UnixStream,
    stack: Route,
    mut draining: watch::Receiver<()>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let _counted = stream.peer_cred()?.pid().and_then(KubeletConnection::of);
    let (socket, outbox) = socket::split(stream)?;
    // Callers are root and the runtime sets its own limits, so h2's guards against strangers could
    // only cut off a busy kubelet.
    let handshake = Builder::new()
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .max_header_list_size(HEADER_LIMIT)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .handshake(AuthorityFix::new(socket));
    let calls = async {
        let mut connection = handshake.await?;
        let mut drain = pin!(Some(draining.changed()));
        while let Some((request, respond)) = poll_fn(|context| {
            if drain
                .as_mut()
                .as_pin_mut()
                .is_some_and(|signal| signal.poll(context).is_ready())
            {
                drain.set(None);
                connection.graceful_shutdown();
            }
            connection.poll_accept(context)
        })
        .await
        .transpose()?
        {
            tokio::spawn(answer(stack.clone(), request, respond));
        }
        Ok(())
    };
    outbox.carry(calls).await
}

/// Dropping the work when the caller cancels also cancels the call to the runtime.
async fn answer(
    stack: Route,
    request: http::Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) {
    let routed = {
        let mut work = stack.answer(request.map(|body| Body::new(Received(body))));
        poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending => respond.poll_reset(context).map(|_| None),
        })
        .await
    };
    let response: Response = match routed {
        None => return,
        Some(Ok(response)) => response,
        Some(Err(status)) => match peer_reset(&status) {
            Some(reason) => return respond.send_reset(reason),
            None => status.into_http(),
        },
    };
    let (head, body) = response.into_parts();
    let is_whole = body.is_end_stream();
    match respond.send_response(http::Response::from_parts(head, ()), is_whole) {
        Ok(_) if is_whole => {}
        Ok(stream) => Transfer::new(body, stream).await,
        Err(_) => respond.send_reset(Reason::INTERNAL_ERROR),
    }
}

//! The connection to the runtime: dialled on demand, shared by all calls, redialled when lost.

use std::error::Error;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use cri_shim_agent::Refusal;
use h2::client::{Builder, SendRequest};
use http_body::{Body as _, Frame};
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tonic::Status;
use tonic::body::Body;
use tracing::{info, warn};

use super::body::{Received, Transfer, peer_reset};
use super::{CONNECTION_WINDOW, HEADER_LIMIT, Request, Response, STREAM_WINDOW, TIMEOUT, socket};
use crate::config::Endpoint;
use crate::error::CallError;
use crate::sync::lock;

pub const USUAL_SOCKETS: [&str; 3] = [
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/k3s/containerd/containerd.sock",
];

/// How many calls go out before the runtime has stated its own limit: the least that HTTP/2 advises.
const FIRST_CALLS: usize = 100;

#[derive(Clone)]
pub struct Upstream(Arc<Shared>);

struct Shared {
    /// Once found it is kept, so that a second runtime can never take the calls over.
    endpoint: OnceLock<Endpoint>,
    own_sockets: Vec<PathBuf>,
    link: Mutex<Link>,
    /// Held while dialling, which never waits for the runtime to answer. It guards whether the
    /// current outage has been logged.
    dialling: tokio::sync::Mutex<bool>,
}

#[derive(Default)]
struct Link {
    sender: Option<SendRequest<Bytes>>,
    generation: u64,
}

pub(super) fn own_socket(endpoint: &Endpoint) -> String {
    format!(
        "the runtime endpoint {endpoint} is cri-shim's own socket; \
         set runtime_endpoint to the socket of containerd or CRI-O"
    )
}

impl Upstream {
    /// Fails on an endpoint that can never work. A runtime that is not up yet is no error.
    pub fn new(endpoint: Option<Endpoint>, own_sockets: Vec<PathBuf>) -> Result<Self, CallError> {
        let upstream = Self::unchecked(endpoint, own_sockets);
        upstream.0.endpoint()?;
        Ok(upstream)
    }

    /// The endpoint is not looked at until the first call.
    pub fn unchecked(endpoint: Option<Endpoint>, own_sockets: Vec<PathBuf>) -> Self {
        let endpoint = endpoint.map(OnceLock::from).unwrap_or_default();
        let shared = Shared {
            endpoint,
            own_sockets,
            link: Mutex::default(),
            dialling: tokio::sync::Mutex::default(),
        };
        Self(Arc::new(shared))
    }

    /// A number that changes with each new connection, after which the runtime may be another.
    pub(crate) async fn generation(&self) -> Result<u64, Status> {
        Ok(self.sender().await?.1)
    }

    /// Forwards a call, once.
    pub async fn send(&self, request: Request) -> Result<Response, Status> {
        let (mut head, body) = request.into_parts();
        // Each call has another timeout. Unless it is marked so, h2 fills its header table with
        // them, and searches them all for every call.
        if let Some(timeout) = head.headers.get_mut(TIMEOUT) {
            timeout.set_sensitive(true);
        }
        let head = http::Request::from_parts(head, ());
        let is_whole = body.is_end_stream();
        let opened = self.sender().await?.0.send_request(head, is_whole);
        let (response, stream) = opened.map_err(|error| self.failure(error))?;
        let upload = if is_whole {
            None
        } else {
            upload(Transfer::new(body, stream))
        };
        let response = response.await.map_err(|error| self.failure(error))?;
        Ok(response.map(|body| {
            Body::new(ResponseBody {
                body: Some(Received(body)),
                upstream: self.clone(),
                _upload: upload,
            })
        }))
    }

    async fn sender(&self) -> Result<(SendRequest<Bytes>, u64), CallError> {
        match self.0.open_link() {
            Some(link) => Ok(link),
            // Boxed, so that every call does not carry this future's size.
            None => Box::pin(self.0.redial()).await,
        }
    }

    fn failure(&self, error: h2::Error) -> Status {
        if peer_reset(&error).is_some() {
            return Status::from_error(error.into());
        }
        let socket = self
            .0
            .endpoint
            .get()
            .map(Endpoint::to_string)
            .unwrap_or_default();
        let lost = format!("lost the connection to the runtime at {socket}: {error}");
        CallError::from(Refusal::unavailable(lost)).into()
    }
}

/// Most requests have arrived whole and are sent at once. Any other goes on in a task, which ends
/// with the returned set.
fn upload(mut transfer: Transfer) -> Option<JoinSet<()>> {
    let sent = Pin::new(&mut transfer).poll(&mut Context::from_waker(Waker::noop()));
    sent.is_pending().then(|| JoinSet::from_iter([transfer]))
}

impl Shared {
    /// The connection, unless it has failed, is closing or has run out of stream ids.
    fn open_link(&self) -> Option<(SendRequest<Bytes>, u64)> {
        let link = lock(&self.link);
        let mut sender = link.sender.clone()?;
        let state = sender.poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(state, Poll::Ready(Ok(()))).then_some((sender, link.generation))
    }

    async fn redial(&self) -> Result<(SendRequest<Bytes>, u64), CallError> {
        let mut outage_logged = self.dialling.lock().await;
        if let Some(link) = self.open_link() {
            return Ok(link);
        }
        let sender = self.dial().await.inspect_err(|refusal| {
            if !std::mem::replace(&mut *outage_logged, true) {
                warn!("{refusal}");
            }
        })?;
        *outage_logged = false;
        let mut link = lock(&self.link);
        link.sender = Some(sender.clone());
        link.generation += 1;
        Ok((sender, link.generation))
    }

    /// The runtime's socket; `None` while none is configured and none is found.
    fn endpoint(&self) -> Result<Option<&Endpoint>, CallError> {
        let endpoint = match self.endpoint.get() {
            Some(endpoint) => endpoint,
            None => {
                let found = USUAL_SOCKETS
                    .into_iter()
                    .filter(|socket| Path::new(socket).exists() && !self.is_own(Path::new(socket)));
                match found.collect::<Vec<_>>()[..] {
                    [] => return Ok(None),
                    [only] => self.endpoint.get_or_init(|| Endpoint::at(only)),
                    ref several => {
                        return Err(Refusal::unavailable(format!(
                            "found several runtimes ({})",
                            several.join(", ")
                        ))
                        .way_out("set runtime_endpoint to the one to use")
                        .into());
                    }
                }
            }
        };
        if self.is_own(endpoint.path()) {
            return Err(Refusal::unavailable(own_socket(endpoint)).into());
        }
        Ok(Some(endpoint))
    }

    /// By inode, since links can give a socket many names.
    fn is_own(&self, socket: &Path) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        identity(socket)
            .is_some_and(|id| self.own_sockets.iter().any(|own| identity(own) == Some(id)))
    }

    async fn dial(&self) -> Result<SendRequest<Bytes>, CallError> {
        let endpoint = self.endpoint()?.ok_or_else(|| {
            let usual = USUAL_SOCKETS.join(", ");
            Refusal::unavailable(format!("found no runtime at {usual}"))
                .way_out("start one, or set runtime_endpoint")
        })?;
        let down = |cause: &dyn Error| {
            Refusal::unavailable(format!("cannot reach the runtime at {endpoint}: {cause}"))
        };
        let stream = UnixStream::connect(endpoint.path())
            .await
            .map_err(|e| down(&e))?;
        let (socket, outbox) = socket::split(stream).map_err(|e| down(&e))?;
        let (sender, connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(FIRST_CALLS)
            .max_header_list_size(HEADER_LIMIT)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            // Replies that cross a caller's cancellation count against this limit for life.
            .max_local_error_reset_streams(None)
            .handshake(socket)
            .await
            .map_err(|e| down(&e))?;
        tokio::spawn(outbox.carry(connection));
        info!(socket = ?endpoint.path(), "connected to the runtime");
        Ok(sender)
    }
}

/// For the shim's own gRPC client.
impl tower::Service<Request> for Upstream {
    type Response = Response;
    type Error = Status;
    type Future = Pin<Box<dyn Future<Output = Result<Response, Status>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let upstream = self.clone();
        Box::pin(async move { upstream.send(request).await })
    }
}

/// A reply that ends with a status naming the socket, if the runtime dies in the middle of it.
struct ResponseBody {
    body: Option<Received>,
    upstream: Upstream,
    _upload: Option<JoinSet<()>>,
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(body) = &mut self.body else {
            return Poll::Ready(None);
        };
        let status = match ready!(Pin::new(body).poll_frame(context)) {
            Some(Err(error)) => self.upstream.failure(error),
            Some(Ok(frame)) => return Poll::Ready(Some(Ok(frame))),
            None => return Poll::Ready(None),
        };
        self.body = None;
        if peer_reset(&status).is_some() {
            return Poll::Ready(Some(Err(status)));
        }
        let mut trailers = http::HeaderMap::new();
        Poll::Ready(Some(
            status
                .add_header(&mut trailers)
                .map(|()| Frame::trailers(trailers)),
        ))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Received::is_end_stream)
    }
}

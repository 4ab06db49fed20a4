//! The HTTP/2 proxy. Calls that the shim has no reason to read stream through it undecoded.

mod authority;
mod body;
mod listeners;
mod server;
mod service;
mod socket;
mod unary;
mod upstream;

use http::HeaderName;
use tonic::Status;
use tonic::body::Body;

pub use self::authority::AuthorityFix;
pub(crate) use self::listeners::Listeners;
pub(crate) use self::server::serve;
pub(crate) use self::service::Shared;
pub use self::unary::{Reply, UnaryCall};
pub use self::upstream::{USUAL_SOCKETS, Upstream};

pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;
/// What answers calls.
pub(crate) type Route = Shared<Request, Response, Status>;

/// A gRPC message is preceded by a compression flag and its length.
pub(crate) const PREFIX: usize = 5;
/// The header that says how long the caller waits.
const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// The most that a stalled call can make the shim buffer in one direction.
const STREAM_WINDOW: u32 = 1 << 20;
/// As large as HTTP/2 allows, so that stalled calls never starve the others on their connection.
/// h2 also derives from it how many small messages may wait before it suspects a flood.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// grpc-go's limit. Error texts travel in headers, and percent-encoding can triple them.
const HEADER_LIMIT: u32 = 16 << 20;

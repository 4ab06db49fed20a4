//! Why a pod or a container cannot have what it was meant to get.

/// Named after the gRPC code that the caller gets. The text names the thing, the numbers and the
/// way out.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request is wrong.
    #[error("{0}")]
    InvalidArgument(String),
    /// The request is sound, and this node cannot give what it asks.
    #[error("{0}")]
    FailedPrecondition(String),
    /// Something that there is a fixed amount of has run out.
    #[error("{0}")]
    ResourceExhausted(String),
}

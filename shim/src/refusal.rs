//! The shim's own errors, and the one place where they get a gRPC code.

use std::fmt::Display;

use cri_shim_agent::text::brief;
use cri_shim_oci::{BadName, PlanError, StateError};
use cri_shim_proto::DecodeError;
use tonic::{Code, Status};

/// Its text may quote anything that a caller has sent, and is shortened wherever it is shown.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The request is wrong.
    #[error("{}", brief(.0))]
    InvalidArgument(String),
    /// The request is sound, and this node cannot give what it asks.
    #[error("{}", brief(.0))]
    FailedPrecondition(String),
    /// Something that there is a fixed amount of has run out.
    #[error("{}", brief(.0))]
    ResourceExhausted(String),
    /// The shim's own files or the kernel's cannot be used.
    #[error("{}", brief(.0))]
    Internal(String),
    #[error("{}", brief(.0))]
    Unavailable(String),
    /// An error that is already a status, such as the runtime's answer to a look-up.
    #[error("{}", .0.message())]
    Status(#[from] Status),
}

impl Refusal {
    /// Says whom the refusal is about: `subject` goes in front, as in "container app".
    pub(crate) fn about(mut self, subject: impl Display) -> Self {
        if let Self::InvalidArgument(text)
        | Self::FailedPrecondition(text)
        | Self::ResourceExhausted(text)
        | Self::Internal(text) = &mut self
        {
            *text = format!("{subject}: {text}");
        }
        self
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::InvalidArgument(_) => Code::InvalidArgument,
            Refusal::FailedPrecondition(_) => Code::FailedPrecondition,
            Refusal::ResourceExhausted(_) => Code::ResourceExhausted,
            Refusal::Internal(_) => Code::Internal,
            Refusal::Unavailable(_) => Code::Unavailable,
            Refusal::Status(status) => return status,
        };
        Self::new(code, format!("cri-shim: {refusal}"))
    }
}

impl From<cri_shim_agent::Refusal> for Refusal {
    fn from(refusal: cri_shim_agent::Refusal) -> Self {
        match refusal {
            cri_shim_agent::Refusal::InvalidArgument(text) => Self::InvalidArgument(text),
            cri_shim_agent::Refusal::FailedPrecondition(text) => Self::FailedPrecondition(text),
            cri_shim_agent::Refusal::ResourceExhausted(text) => Self::ResourceExhausted(text),
        }
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        Self::InvalidArgument(format!("the request is malformed: {error}"))
    }
}

impl From<StateError> for Refusal {
    fn from(error: StateError) -> Self {
        Self::Internal(error.to_string())
    }
}

impl From<PlanError> for Refusal {
    fn from(error: PlanError) -> Self {
        Self::Internal(error.to_string())
    }
}

impl From<BadName> for Refusal {
    fn from(error: BadName) -> Self {
        Self::Internal(error.to_string())
    }
}

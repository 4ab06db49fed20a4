//! The shim's own errors, and the one place where they get a gRPC code.

use std::fmt::Display;

use cri_shim_oci::{BadName, PlanError, StateError};
use cri_shim_proto::DecodeError;
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The request is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The request is sound, and this node cannot give what it asks.
    #[error("{0}")]
    Unmet(String),
    /// Something that there is a fixed amount of has run out.
    #[error("{0}")]
    Exhausted(String),
    /// The shim's own files or the kernel's cannot be used.
    #[error("{0}")]
    Broken(String),
    #[error("{0}")]
    RuntimeDown(String),
    /// An error that is already a status, such as the runtime's answer to a look-up.
    #[error("{}", .0.message())]
    Status(#[from] Status),
}

impl Refusal {
    /// Says whom the refusal is about: `subject` goes in front, as in "container app".
    pub(crate) fn about(mut self, subject: impl Display) -> Self {
        if let Self::Invalid(text)
        | Self::Unmet(text)
        | Self::Exhausted(text)
        | Self::Broken(text) = &mut self
        {
            *text = format!("{subject}: {text}");
        }
        self
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Invalid(_) => Code::InvalidArgument,
            Refusal::Unmet(_) => Code::FailedPrecondition,
            Refusal::Exhausted(_) => Code::ResourceExhausted,
            Refusal::Broken(_) => Code::Internal,
            Refusal::RuntimeDown(_) => Code::Unavailable,
            Refusal::Status(status) => return status,
        };
        Self::new(code, format!("cri-shim: {refusal}"))
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        Self::Invalid(format!("the request is malformed: {error}"))
    }
}

impl From<StateError> for Refusal {
    fn from(error: StateError) -> Self {
        Self::Broken(error.to_string())
    }
}

impl From<PlanError> for Refusal {
    fn from(error: PlanError) -> Self {
        Self::Broken(error.to_string())
    }
}

impl From<BadName> for Refusal {
    fn from(error: BadName) -> Self {
        Self::Broken(error.to_string())
    }
}

//! The errors that end a call, and the one place where they get a gRPC code.

use std::fmt::Display;

use cri_shim_agent::refusal::{Kind, Refusal};
use cri_shim_oci::{BadName, PlanError, StateError};
use cri_shim_proto::DecodeError;
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// An error that is already a status, such as the runtime's answer to a look-up.
    #[error("{}", .0.message())]
    Status(#[from] Status),
}

impl CallError {
    /// See [`Refusal::about`]. A status passes unchanged.
    pub fn about(self, subject: impl Display) -> Self {
        match self {
            Self::Refused(refusal) => refusal.about(subject).into(),
            status => status,
        }
    }

    pub fn is(&self, kind: Kind) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.kind == kind)
    }
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        let refusal = match error {
            CallError::Refused(refusal) => refusal,
            CallError::Status(status) => return status,
        };
        let code = match refusal.kind {
            Kind::InvalidArgument => Code::InvalidArgument,
            Kind::FailedPrecondition => Code::FailedPrecondition,
            Kind::ResourceExhausted => Code::ResourceExhausted,
            Kind::Internal => Code::Internal,
            Kind::Unavailable => Code::Unavailable,
        };
        Self::new(code, format!("cri-shim: {refusal}"))
    }
}

impl From<DecodeError> for CallError {
    fn from(error: DecodeError) -> Self {
        Refusal::invalid_argument(format!("the request is malformed: {error}")).into()
    }
}

impl From<StateError> for CallError {
    fn from(error: StateError) -> Self {
        Refusal::internal(error).into()
    }
}

impl From<PlanError> for CallError {
    fn from(error: PlanError) -> Self {
        Refusal::internal(error).into()
    }
}

impl From<BadName> for CallError {
    fn from(error: BadName) -> Self {
        Refusal::internal(error).into()
    }
}

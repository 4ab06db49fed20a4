//! Why a pod or a container cannot have what it was meant to get.

use std::fmt::{self, Display};

use crate::text::brief;

/// Its text is "subject: reason; way out". That may quote anything that a caller has sent, so it is
/// shortened wherever it is shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub kind: Kind,
    /// Whom it is about, as in "container app".
    pub subject: Option<String>,
    /// It names the thing and the numbers.
    pub reason: String,
    pub way_out: Option<String>,
    /// The pod would run outside the policy, and `way_out` does not say so.
    pub yields_to_exemption: bool,
}

/// Each is named after the gRPC code that the caller gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The request is wrong.
    InvalidArgument,
    /// The request is sound, and this node cannot give what it asks.
    FailedPrecondition,
    /// Something that there is a fixed amount of has run out.
    ResourceExhausted,
    /// The shim's own files or the kernel's cannot be used.
    Internal,
    Unavailable,
}

impl Refusal {
    fn new(kind: Kind, reason: impl Display) -> Self {
        Self {
            kind,
            subject: None,
            reason: reason.to_string(),
            way_out: None,
            yields_to_exemption: false,
        }
    }

    pub fn invalid_argument(reason: impl Display) -> Self {
        Self::new(Kind::InvalidArgument, reason)
    }

    pub fn failed_precondition(reason: impl Display) -> Self {
        Self::new(Kind::FailedPrecondition, reason)
    }

    pub fn resource_exhausted(reason: impl Display) -> Self {
        Self::new(Kind::ResourceExhausted, reason)
    }

    pub fn internal(reason: impl Display) -> Self {
        Self::new(Kind::Internal, reason)
    }

    pub fn unavailable(reason: impl Display) -> Self {
        Self::new(Kind::Unavailable, reason)
    }

    #[must_use]
    pub fn way_out(mut self, way_out: impl Display) -> Self {
        self.way_out = Some(way_out.to_string());
        self
    }

    /// See [`Self::yields_to_exemption`].
    #[must_use]
    pub fn or_exempt_it(mut self) -> Self {
        self.yields_to_exemption = true;
        self
    }

    /// An earlier subject, such as one of the container's claims, becomes part of the reason.
    #[must_use]
    pub fn about(mut self, subject: impl Display) -> Self {
        if let Some(earlier) = self.subject.replace(subject.to_string()) {
            self.reason = format!("{earlier}: {}", self.reason);
        }
        self
    }
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.reason.clone();
        if let Some(subject) = &self.subject {
            text = format!("{subject}: {text}");
        }
        if let Some(way_out) = &self.way_out {
            text = format!("{text}; {way_out}");
        }
        f.write_str(&brief(&text))
    }
}

impl std::error::Error for Refusal {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_stay_apart_whatever_they_quote() {
        let refusal = Refusal::failed_precondition("its volume /a; b: c hangs")
            .way_out("repair it")
            .about("claim gpu")
            .about("container app");
        assert_eq!(refusal.reason, "claim gpu: its volume /a; b: c hangs");
        assert_eq!(
            refusal.to_string(),
            "container app: claim gpu: its volume /a; b: c hangs; repair it"
        );
    }
}

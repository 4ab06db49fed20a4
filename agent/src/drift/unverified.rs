//! Why a container could not be compared with its plan.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// A receipt stores its text alone, which every release can read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Unverified {
    pub cause: Cause,
    /// What could not be read, as in "its cgroup for swap".
    pub subject: Option<String>,
    pub reason: String,
}

/// A container that is unverified for several causes is counted under the first in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The host's kernel may not show the containers of its runtime handler.
    Handler,
    Exited,
    Unreadable,
    /// The runtime did not answer, or the shim was short of descriptors or memory.
    Transient,
    /// It was read from a receipt, and was counted when that was written.
    Recorded,
}

impl Cause {
    /// The label `reason` of `cri_shim_unverified_total`; `None` for what is not counted.
    pub fn label(self) -> Option<&'static str> {
        match self {
            Self::Handler => Some("handler"),
            Self::Exited => Some("exited"),
            Self::Unreadable | Self::Transient => Some("unreadable"),
            Self::Recorded => None,
        }
    }

    /// The one under which a container is counted.
    pub fn chief_of(all: &[Unverified]) -> Option<Self> {
        all.iter().map(|unverified| unverified.cause).min()
    }
}

impl Unverified {
    pub fn new(cause: Cause, reason: impl Display) -> Self {
        Self {
            cause,
            subject: None,
            reason: reason.to_string(),
        }
    }

    pub fn exited() -> Self {
        Self::new(Cause::Exited, "it is not running")
    }

    pub fn unknown_handler() -> Self {
        let reason = "the runtime handler is not one that cri-shim knows";
        Self::new(Cause::Handler, reason)
    }

    #[must_use]
    pub fn about(mut self, subject: impl Display) -> Self {
        self.subject = Some(subject.to_string());
        self
    }

    /// Whether a later attempt may succeed.
    pub fn is_transient(&self) -> bool {
        self.cause == Cause::Transient
    }
}

impl Display for Unverified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subject {
            Some(subject) => write!(f, "cannot read {subject}: {}", self.reason),
            None => f.write_str(&self.reason),
        }
    }
}

impl From<String> for Unverified {
    fn from(text: String) -> Self {
        Self::new(Cause::Recorded, text)
    }
}

impl From<Unverified> for String {
    fn from(unverified: Unverified) -> Self {
        unverified.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_stored_as_its_text_and_not_counted_twice() {
        let stored = serde_json::to_string(&Unverified::exited().about("the process")).unwrap();
        assert_eq!(stored, r#""cannot read the process: it is not running""#);
        let read: Unverified = serde_json::from_str(&stored).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), stored);
        assert_eq!(read.cause.label(), None);
    }

    #[test]
    fn an_exit_explains_the_cgroup_that_vanished_with_it() {
        let cgroup = Unverified::new(Cause::Unreadable, "no such file");
        let label = |all: &[Unverified]| Cause::chief_of(all)?.label();
        assert_eq!(label(std::slice::from_ref(&cgroup)), Some("unreadable"));
        assert_eq!(label(&[cgroup, Unverified::exited()]), Some("exited"));
        assert_eq!(label(&[]), None);
    }
}

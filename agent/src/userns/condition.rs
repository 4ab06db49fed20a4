//! The pod condition that says whether a pod is isolated, and with which ids.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::IdMapping;
use super::labels::Coverage;
use crate::text::{brief, joined};

pub const TYPE: &str = "cri-shim/Isolated";

/// What is known of one container that has started.
#[derive(Clone, Debug, PartialEq)]
pub enum Evidence {
    /// The kernel has shown its process within these ids.
    Verified(IdMapping),
    /// Its sandbox has no user namespace.
    HostRoot,
    /// With the reason.
    Unverified(String),
}

/// The fields of Kubernetes' `PodCondition` that say something.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    fn new(status: &str, reason: &str, message: &str) -> Self {
        Self {
            status: status.into(),
            reason: reason.into(),
            message: brief(message).into(),
        }
    }

    /// The one that a Pod object has.
    pub fn in_pod(pod: &Value) -> Option<Self> {
        let mut all = pod["status"]["conditions"].as_array()?.iter();
        Self::deserialize(all.find(|condition| condition["type"] == TYPE)?).ok()
    }

    pub fn is_isolated(&self) -> bool {
        self.status == "True"
    }

    pub fn is_host_root(&self) -> bool {
        self.status == "False"
    }

    /// The worst container decides. A pod outside the policy has a condition only if it has a user
    /// namespace all the same.
    pub fn of(coverage: Option<Coverage>, containers: &[Evidence]) -> Option<Self> {
        if containers.contains(&Evidence::HostRoot) {
            return Some(match coverage? {
                Coverage::Audit => Self::new(
                    "False",
                    "Audited",
                    "it runs as host root, since the policy for its namespace is only audited",
                ),
                Coverage::Enforce => Self::new(
                    "False",
                    "PredatesPolicy",
                    "it runs as host root, since it is older than the policy; re-create it",
                ),
            });
        }
        let mut mapping = None;
        for evidence in containers {
            match evidence {
                Evidence::Unverified(why) => return Some(Self::new("Unknown", "Unverified", why)),
                Evidence::Verified(ids) => mapping = Some(ids),
                Evidence::HostRoot => {}
            }
        }
        let Some(mapping) = mapping else {
            let message = "none of its containers has started; its Events say why";
            return coverage.map(|_| Self::new("Unknown", "NotStarted", message));
        };
        let uids = joined(&mapping.uids, ", ");
        let gids = joined(&mapping.gids, ", ");
        let message = format!("host uids {uids} and gids {gids}");
        Some(Self::new("True", "Verified", &message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::userns::id_range::IdRange;

    fn verified() -> Evidence {
        Evidence::Verified("1048576:65536".parse::<IdRange>().unwrap().mapping())
    }

    #[test]
    fn it_is_true_only_if_every_container_is_verified() {
        let of = |containers: &[Evidence]| Condition::of(Some(Coverage::Enforce), containers);
        let whole = of(&[verified(), verified()]).unwrap();
        assert!(whole.is_isolated());
        assert_eq!(
            whole.message,
            "host uids 1048576:65536 and gids 1048576:65536"
        );
        let unread = Evidence::Unverified("it has exited".into());
        for (other, reason) in [
            (unread, "Unverified"),
            (Evidence::HostRoot, "PredatesPolicy"),
        ] {
            assert_eq!(of(&[other.clone(), verified()]).unwrap().reason, reason);
            assert_eq!(of(&[verified(), other]).unwrap().reason, reason);
        }
        assert_eq!(of(&[]).unwrap().reason, "NotStarted");
    }

    #[test]
    fn a_plain_pod_outside_the_policy_has_none() {
        assert_eq!(Condition::of(None, &[Evidence::HostRoot]), None);
        assert_eq!(Condition::of(None, &[]), None);
        assert!(Condition::of(None, &[verified()]).unwrap().is_isolated());
    }
}

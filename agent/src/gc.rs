//! What may be freed: who keeps a CPU, a device or a claim, by the runtime's lists.

mod retention;

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::retention::{Outcome, Retention, UNKNOWN_OUTCOME_GRACE};

/// A container through all of its restarts: `<sandbox id>/<name>`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner(String);

/// Says what some containers have been given.
pub trait Record: Clone + PartialEq {
    fn owners(&self) -> Vec<Owner>;

    /// Drops the owners that `keeps` rejects. It may also note that one was created, after which
    /// that one keeps what it has through its restarts.
    fn retain(&mut self, keeps: impl FnMut(&Owner, &mut bool) -> bool);
}

/// What the runtime has, at one moment.
#[derive(Default)]
pub struct Liveness {
    /// Those that have stopped or gone, and in which nothing runs.
    pub ended_sandboxes: HashSet<String>,
    pub containers: HashSet<Owner>,
    /// Those whose create has failed, or has long been without a trace.
    pub never_created: HashSet<String>,
}

impl Owner {
    pub fn new(sandbox_id: &str, container_name: &str) -> Self {
        Self(format!("{sandbox_id}/{container_name}"))
    }

    pub fn sandbox(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Liveness {
    /// Takes out of `record` the owners that keep nothing, and returns them.
    pub fn collect(&self, record: &mut impl Record) -> Vec<Owner> {
        let mut freed = Vec::new();
        record.retain(|owner, was_created| {
            *was_created |= self.containers.contains(owner);
            let keeps = !self.ended_sandboxes.contains(owner.sandbox())
                && (*was_created || !self.never_created.contains(&owner.0));
            freed.extend((!keeps).then(|| owner.clone()));
            keeps
        });
        freed
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    impl Record for BTreeMap<Owner, bool> {
        fn owners(&self) -> Vec<Owner> {
            self.keys().cloned().collect()
        }

        fn retain(&mut self, keeps: impl FnMut(&Owner, &mut bool) -> bool) {
            self.retain(keeps);
        }
    }

    #[test]
    fn a_container_keeps_what_it_has_until_its_pod_ends() {
        let [ended, failed, restarting, pending, listed] =
            ["ended", "failed", "restarting", "pending", "listed"].map(|id| Owner::new(id, "app"));
        let liveness = Liveness {
            ended_sandboxes: ["ended".into()].into(),
            containers: [listed.clone(), ended.clone()].into(),
            never_created: [failed.to_string(), restarting.to_string()].into(),
        };
        let mut record = BTreeMap::from(
            [&ended, &failed, &restarting, &pending, &listed]
                .map(|owner| (owner.clone(), *owner == restarting)),
        );
        assert_eq!(liveness.collect(&mut record), [ended, failed]);
        assert_eq!([record[&listed], record[&pending]], [true, false]);
    }
}

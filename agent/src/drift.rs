//! What to do about a difference between a container and its plan.

use std::time::Duration;

/// The kubelet's own limit for a start. A container no older than this is taken to be starting.
pub const START_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Start,
    /// The background has found it unverified, after it has run for this long, if that is known.
    Later(Option<Duration>),
}

impl Occasion {
    /// A container that has lost its isolation is always stopped. For anything else that it lacks,
    /// it is stopped only while that still means that it does not start.
    pub fn stops_for_a_lack(self) -> bool {
        match self {
            Self::Start => true,
            Self::Later(age) => age.is_some_and(|age| age < START_TIMEOUT),
        }
    }
}

/// How one limit of a running container stands.
#[derive(Clone, Copy)]
pub struct Limit {
    /// Its plan has changed since the runtime was last told.
    pub is_replanned: bool,
    /// The kernel does not hold a value that the shim answers for.
    pub is_unheld: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Leave,
    Update,
    /// An update that undoes another's change, and so is counted and logged.
    Repair,
}

impl Limit {
    pub fn step(self) -> Step {
        match (self.is_replanned, self.is_unheld) {
            (true, _) => Step::Update,
            (false, true) => Step::Repair,
            (false, false) => Step::Leave,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_that_has_run_for_long_is_left_running() {
        let later = |seconds| Occasion::Later(Some(Duration::from_secs(seconds)));
        let occasions = [
            Occasion::Start,
            later(5),
            later(3600),
            Occasion::Later(None),
        ];
        assert_eq!(
            occasions.map(Occasion::stops_for_a_lack),
            [true, true, false, false]
        );
    }
}

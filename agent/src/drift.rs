//! What to do about a difference between a container and its plan.

mod unverified;

use std::time::Duration;

pub use self::unverified::{Cause, Unverified};
use crate::cpu::CpuRole;

/// The kubelet's own limit for a start. A container no older than this is taken to be starting.
pub const START_TIMEOUT: Duration = Duration::from_secs(120);

/// When a container is compared with its whole plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Starting,
    /// The background has found it unverified, after it has run for `age`, if that is known.
    Running {
        age: Option<Duration>,
    },
}

/// How a container falls short of its plan.
#[derive(Clone, Copy, Default)]
pub struct Faults<'a> {
    /// How it is outside its user namespace.
    pub unisolated: &'a [String],
    /// The devices, mounts and exclusive CPUs that it lacks.
    pub lacking: &'a [String],
    /// The limits that the shim set and the kernel does not hold.
    pub unheld: &'a [String],
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The container is stopped, for these faults.
    Stop(Vec<String>),
    /// Its start succeeds only if its limits can be set.
    ReapplyLimits,
    /// It keeps running. Whatever differs is only reported.
    Leave,
}

impl Verdict {
    /// A container that has lost its isolation is always stopped. For anything else that it lacks,
    /// it is stopped only while that still means that it does not start.
    pub fn of(faults: Faults<'_>, phase: Phase, cpu_role: Option<CpuRole>) -> Self {
        let has_just_started = match phase {
            Phase::Starting => true,
            Phase::Running { age } => age.is_some_and(|age| age < START_TIMEOUT),
        };
        let mut reasons = faults.unisolated.to_vec();
        if has_just_started {
            reasons.extend_from_slice(faults.lacking);
        }
        // Exclusive CPUs may have come free while a shared container was starting.
        let may_have_wrong_limits = !faults.unheld.is_empty() || cpu_role == Some(CpuRole::Shared);
        if !reasons.is_empty() {
            Self::Stop(reasons)
        } else if phase == Phase::Starting && may_have_wrong_limits {
            Self::ReapplyLimits
        } else {
            Self::Leave
        }
    }
}

/// How one limit of a running container stands.
#[derive(Clone, Copy, Default)]
pub struct Limit {
    /// Its plan has changed since the runtime was last told.
    pub is_replanned: bool,
    /// The kernel does not hold a value that the shim answers for.
    pub is_unheld: bool,
    /// The kernel holds a permitted value, but an update to the planned one may have been lost.
    pub may_lag: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Leave,
    /// An update that brings a changed plan to the runtime, and so is logged.
    Update,
    /// An update that undoes another's change, and so is counted and logged.
    Repair,
    /// An update that may have been sent before, and so is neither counted nor logged.
    Resend,
}

impl Limit {
    pub fn step(self) -> Step {
        if self.is_replanned {
            Step::Update
        } else if self.is_unheld {
            Step::Repair
        } else if self.may_lag {
            Step::Resend
        } else {
            Step::Leave
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running_for(seconds: u64) -> Phase {
        let age = Some(Duration::from_secs(seconds));
        Phase::Running { age }
    }

    #[test]
    fn a_container_outside_its_user_namespace_is_stopped_at_any_age() {
        let unisolated = ["its uid_map is the host's".to_owned()];
        let faults = Faults {
            unisolated: &unisolated,
            ..Faults::default()
        };
        for phase in [
            Phase::Starting,
            running_for(3600),
            Phase::Running { age: None },
        ] {
            let stop = Verdict::Stop(unisolated.to_vec());
            assert_eq!(Verdict::of(faults, phase, None), stop, "{phase:?}");
        }
    }

    #[test]
    fn a_missing_device_stops_only_a_container_that_has_just_started() {
        let lacking = ["it has no device /dev/gpu".to_owned()];
        let faults = Faults {
            lacking: &lacking,
            ..Faults::default()
        };
        let verdict = |phase| Verdict::of(faults, phase, None);
        assert_eq!(verdict(Phase::Starting), Verdict::Stop(lacking.to_vec()));
        assert_eq!(verdict(running_for(119)), Verdict::Stop(lacking.to_vec()));
        assert_eq!(verdict(running_for(120)), Verdict::Leave);
        assert_eq!(verdict(Phase::Running { age: None }), Verdict::Leave);
    }

    #[test]
    fn a_limit_holds_up_a_start_and_never_stops_a_running_container() {
        let unheld = ["it may run on reserved CPUs 0".to_owned()];
        let faults = Faults {
            unheld: &unheld,
            ..Faults::default()
        };
        let verdict = |phase| Verdict::of(faults, phase, None);
        assert_eq!(verdict(Phase::Starting), Verdict::ReapplyLimits);
        assert_eq!(verdict(running_for(1)), Verdict::Leave);
    }

    #[test]
    fn only_a_shared_containers_cpus_are_reapplied_at_a_faultless_start() {
        let verdict = |role| Verdict::of(Faults::default(), Phase::Starting, Some(role));
        assert_eq!(verdict(CpuRole::Shared), Verdict::ReapplyLimits);
        assert_eq!(verdict(CpuRole::Exclusive), Verdict::Leave);
    }

    #[test]
    fn a_limit_counts_as_repaired_only_if_its_plan_has_not_changed() {
        let mut limit = Limit::default();
        assert_eq!(limit.step(), Step::Leave);
        limit.may_lag = true;
        assert_eq!(limit.step(), Step::Resend);
        limit.is_unheld = true;
        assert_eq!(limit.step(), Step::Repair);
        limit.is_replanned = true;
        assert_eq!(limit.step(), Step::Update);
    }
}

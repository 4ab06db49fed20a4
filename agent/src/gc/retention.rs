//! When something that was reserved for a sandbox or container may be freed.
//!
//! The runtime's list is the authority, but only once it can be expected to show the owner.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

/// CRI-O keeps the result of an abandoned call, unlisted, for the caller's retry.
pub const UNKNOWN_OUTCOME_GRACE: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The runtime answered, with success or failure.
    Known,
    /// A timeout, a cancellation or a lost connection.
    Unknown,
}

pub struct Retention<K>(HashMap<K, Claim>);

struct Claim {
    calls_in_flight: u32,
    /// Lists that were asked for earlier prove nothing by the owner's absence.
    decidable_from: Instant,
    /// [`Retention::expired`] has been told that something is reserved under this key.
    is_reserved: bool,
    /// A call for it has come to this process.
    was_called: bool,
}

impl Claim {
    fn is_settled(&self, listed_at: Instant) -> bool {
        self.calls_in_flight == 0 && self.decidable_from <= listed_at
    }
}

impl<K> Default for Retention<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash + Clone> Retention<K> {
    /// A call that may create the owner of `key` begins.
    pub fn call_began(&mut self, key: K, now: Instant) {
        if self.0.len() == self.0.capacity() {
            self.forget_unreserved(now);
        }
        let claim = Claim {
            calls_in_flight: 0,
            decidable_from: now,
            is_reserved: false,
            was_called: true,
        };
        let claim = self.0.entry(key).or_insert(claim);
        claim.calls_in_flight += 1;
        claim.was_called = true;
    }

    /// Where nothing is ever reserved, nobody asks what has expired. Forgetting a key too soon
    /// only keeps its reservation longer.
    fn forget_unreserved(&mut self, now: Instant) {
        self.0.retain(|_, claim| {
            let is_recent = now < claim.decidable_from + UNKNOWN_OUTCOME_GRACE;
            claim.is_reserved || claim.calls_in_flight > 0 || is_recent
        });
    }

    pub fn call_ended(&mut self, key: &K, outcome: Outcome, now: Instant) {
        let Some(claim) = self.0.get_mut(key) else {
            return;
        };
        let grace = match outcome {
            Outcome::Known => Duration::ZERO,
            Outcome::Unknown => UNKNOWN_OUTCOME_GRACE,
        };
        claim.calls_in_flight -= 1;
        claim.decidable_from = claim.decidable_from.max(now + grace);
    }

    /// Whether a list that was asked for at `listed_at` shows all that this process's calls for
    /// `key` have made.
    pub fn is_settled(&self, key: &K, listed_at: Instant) -> bool {
        self.0
            .get(key)
            .is_none_or(|claim| !claim.was_called || claim.is_settled(listed_at))
    }

    /// Of all `reserved` keys, those to free, given a list that was asked for at `listed_at`.
    pub fn expired(
        &mut self,
        reserved: impl IntoIterator<Item = K>,
        is_listed: impl Fn(&K) -> bool,
        listed_at: Instant,
    ) -> Vec<K> {
        // In place: a table that is built anew at each pass wears holes into the heap.
        for claim in self.0.values_mut() {
            claim.is_reserved = false;
        }
        let mut expired = Vec::new();
        for key in reserved {
            let listed = is_listed(&key);
            // One that we never saw made may be from a call that a crash cut short.
            let grace = if listed {
                Duration::ZERO
            } else {
                UNKNOWN_OUTCOME_GRACE
            };
            let claim = self.0.entry(key.clone()).or_insert(Claim {
                calls_in_flight: 0,
                decidable_from: listed_at + grace,
                is_reserved: false,
                was_called: false,
            });
            let is_repeat = std::mem::replace(&mut claim.is_reserved, true);
            if !listed && claim.is_settled(listed_at) && !is_repeat {
                expired.push(key);
            }
        }
        (self.0).retain(|_, claim| claim.is_reserved || claim.calls_in_flight > 0);
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Clocked(Retention<()>, Instant);

    impl Clocked {
        fn new() -> Self {
            Self(Retention::default(), Instant::now())
        }

        fn at(&self, second: u64) -> Instant {
            self.1 + Duration::from_secs(second)
        }

        fn call(&mut self, outcome: Outcome, second: u64) {
            self.0.call_began((), self.at(second));
            self.0.call_ended(&(), outcome, self.at(second));
        }

        fn frees(&mut self, listed: bool, second: u64) -> bool {
            !self
                .0
                .expired([()], |()| listed, self.at(second))
                .is_empty()
        }
    }

    #[test]
    fn a_list_decides_only_after_the_call_has_ended() {
        let mut clocked = Clocked::new();
        clocked.0.call_began((), clocked.at(0));
        assert!(!clocked.frees(false, 1000));
        clocked.0.call_ended(&(), Outcome::Known, clocked.at(1002));
        assert!(
            !clocked.frees(false, 1001),
            "this list is older than the owner"
        );
        assert!(!clocked.frees(true, 1003));
        assert!(clocked.frees(false, 1004));
    }

    #[test]
    fn an_unknown_outcome_is_kept_five_minutes_even_if_the_retry_fails() {
        let mut clocked = Clocked::new();
        clocked.call(Outcome::Unknown, 0);
        clocked.call(Outcome::Known, 10);
        assert!(!clocked.frees(false, 299));
        assert!(clocked.frees(false, 300));
    }

    #[test]
    fn calls_that_reserve_nothing_do_not_pile_up() {
        let mut retention = Retention::default();
        let start = Instant::now();
        let at = |minute: u64| start + Duration::from_secs(60 * minute);
        let reserved = 0;
        let in_flight = 1;
        retention.call_began(in_flight, start);
        retention.call_began(reserved, start);
        retention.call_ended(&reserved, Outcome::Known, start);
        assert!(retention.expired([reserved], |_| true, start).is_empty());
        for key in 2..1000 {
            retention.call_began(key, at(key));
            retention.call_ended(&key, Outcome::Known, at(key));
        }
        assert!(retention.0.len() < 100, "{} keys", retention.0.len());
        assert_eq!(retention.0[&in_flight].calls_in_flight, 1);
        let expired = retention.expired([reserved, in_flight], |_| false, at(1000));
        assert_eq!(expired, [reserved]);
    }

    #[test]
    fn what_a_crash_left_is_kept_until_seen_or_long_absent() {
        let mut unseen = Clocked::new();
        assert_eq!(
            [0, 299, 300].map(|s| unseen.frees(false, s)),
            [false, false, true]
        );
        let mut seen = Clocked::new();
        assert_eq!([seen.frees(true, 0), seen.frees(false, 1)], [false, true]);
    }
}

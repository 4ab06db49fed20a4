//! Each pod's latest failed pull of each image: the back-off, and one text for all credentials.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::{Credentials, Failure};

const FIRST_DELAY: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_secs(300);
/// As in the kubelet, a failure this old no longer lengthens the next delay.
const MEMORY: Duration = Duration::from_secs(600);
/// The kubelet tries its next credential at once, and its next round after 10 s at the soonest.
const SAME_ROUND: Duration = Duration::from_secs(5);
/// Twice the pods of a very full node, and at most a mebibyte of text.
const CAPACITY: usize = 1024;

/// One PullImage call. It keeps only keyed hashes, so neither a secret nor a name of any length.
#[derive(Clone, Copy)]
pub struct Attempt {
    pod_and_image: u64,
    credentials: Option<u64>,
    began: Instant,
}

struct Failed {
    failure: Failure,
    credentials: Option<u64>,
    at: Instant,
    delay: Duration,
}

#[derive(Default)]
pub struct Attempts {
    hasher: RandomState,
    failed: HashMap<u64, Failed>,
}

impl Attempts {
    pub fn begin(&self, pod: &str, image: &str, with: &Credentials<'_>, now: Instant) -> Attempt {
        Attempt {
            pod_and_image: self.hasher.hash_one((pod, image)),
            credentials: (*with != Credentials::default()).then(|| self.hasher.hash_one(with)),
            began: now,
        }
    }

    /// The answer to give in place of a pull, if the attempt comes during back-off.
    pub fn back_off(&self, attempt: Attempt) -> Option<String> {
        let last = self.failed.get(&attempt.pod_and_image)?;
        if last.credentials != attempt.credentials || attempt.began >= last.at + last.delay {
            return None;
        }
        let Failure { image, cause, text } = &last.failure;
        let reason = if cause.is_some() {
            ""
        } else {
            "ErrImagePull: "
        };
        Some(format!(
            "Back-off pulling image \"{image}\": {reason}{text}"
        ))
    }

    pub fn succeeded(&mut self, attempt: Attempt) {
        self.failed.remove(&attempt.pod_and_image);
    }

    /// Records a failure, and returns the one to report.
    ///
    /// The kubelet joins the texts of one round of credentials unless they are equal, and then
    /// finds no reason in front. Texts differ in ports, request ids and more; so while the cause
    /// stays the same, the round's first text stands for all.
    pub fn failed(&mut self, attempt: Attempt, mut failure: Failure, now: Instant) -> Failure {
        let mut delay = FIRST_DELAY;
        if let Some(last) = self.failed.remove(&attempt.pod_and_image) {
            let pause = attempt.began.saturating_duration_since(last.at);
            if last.credentials == attempt.credentials && pause <= MEMORY {
                // Pulls that ran side by side count once.
                let factor = if attempt.began < last.at { 1 } else { 2 };
                delay = LONGEST_DELAY.min(last.delay * factor);
            }
            let same_round =
                pause <= SAME_ROUND && last.credentials.and(attempt.credentials).is_some();
            if same_round && failure.cause.is_some() && failure.cause == last.failure.cause {
                failure = last.failure;
            }
        }
        self.make_room(now);
        let failed = Failed {
            failure: failure.clone(),
            credentials: attempt.credentials,
            at: now,
            delay,
        };
        self.failed.insert(attempt.pod_and_image, failed);
        failure
    }

    fn make_room(&mut self, now: Instant) {
        self.failed.retain(|_, failed| now <= failed.at + MEMORY);
        if self.failed.len() >= CAPACITY
            && let Some((&oldest, _)) = self.failed.iter().min_by_key(|(_, failed)| failed.at)
        {
            self.failed.remove(&oldest);
        }
    }
}

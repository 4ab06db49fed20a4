//! What the threads of one soak share: how far it has come, and a count of what has happened.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};

use super::wish::Wish;

pub(super) struct Progress {
    fewest_pods: u32,
    deadline: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) pods_begun: u32,
    pub(super) kills: u32,
    /// The numbers of the kills under which a create or start lost its connection.
    pub(super) hits: BTreeSet<u32>,
    pub(super) faults_over: bool,
    abandoned: bool,
    counts: BTreeMap<&'static str, u64>,
}

impl Progress {
    pub(super) fn new(fewest_pods: u32, patience: Duration) -> Self {
        Self {
            fewest_pods,
            deadline: Instant::now() + patience,
            state: Mutex::default(),
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of the next pod, unless there have been enough and every feature has been used.
    pub(super) fn next_pod(&self) -> Option<u32> {
        let mut state = self.state();
        let features = Wish::default().features();
        let is_unused = |(feature, _): &(&str, bool)| !state.counts.contains_key(feature);
        let is_over = state.faults_over && !features.iter().any(is_unused);
        (state.pods_begun < self.fewest_pods || !is_over).then(|| {
            state.pods_begun += 1;
            state.pods_begun
        })
    }

    pub(super) fn add(&self, event: &'static str, amount: u64) {
        *self.state().counts.entry(event).or_default() += amount;
    }

    pub(super) fn count(&self, event: &'static str) {
        self.add(event, 1);
    }

    /// Fails once another thread has, or when time is up.
    pub(super) fn go_on(&self) -> Result<()> {
        let state = self.state();
        ensure!(!state.abandoned, "abandoned");
        let pods = state.pods_begun;
        ensure!(Instant::now() < self.deadline, "time is up at pod {pods}");
        Ok(())
    }

    /// Stops the other threads. Only the first error is returned; the rest follow from it.
    pub(super) fn abandon(&self, error: Error) -> Result<()> {
        if std::mem::replace(&mut self.state().abandoned, true) {
            Ok(())
        } else {
            Err(error)
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state();
        writeln!(f, "{:>7} pod lives", state.pods_begun)?;
        let (kills, hits) = (state.kills, state.hits.len());
        writeln!(
            f,
            "{kills:>7} kills of the shim, {hits} in a create or start"
        )?;
        (state.counts.iter()).try_for_each(|(event, count)| writeln!(f, "{count:>7} {event}"))
    }
}

//! Which pod has which host ids: decided in memory, and on disk before the sandbox is made.
//!
//! Three sources add to it: this process's decisions, the files, and the runtime's sandboxes.
//! A pod's absence from the runtime takes away, and so does a shortage from a pod that has ended.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;
use std::{fs, io};

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::id_range::{
    Claim, Demand, HostIds, IdRange, RangeAllocator, Source, subordinate_ids,
};
use cri_shim_oci::StateError;
use tracing::{info, warn};

use super::files::Files;
use super::listing::Listing;
use crate::error::CallError;
use crate::state::pending::{PendingAllocation, PendingAllocations};
use crate::sync::lock;

/// Its methods wait for the disk, but for [`Allocations::begin`].
pub(super) struct Allocations {
    state: Mutex<State>,
    subordinate_files: Vec<PathBuf>,
    pending: PendingAllocations,
}

struct State {
    allocator: RangeAllocator,
    files: Files,
    /// The ids whose file lags behind the allocator.
    unsaved: BTreeSet<HostIds>,
    listed_at: Option<Instant>,
    /// The pods that were made, and of which that list shows nothing running.
    ended: HashSet<String>,
    /// The pods that would hold a range if the policy had been enforced on them.
    unisolated: HashSet<String>,
}

impl Allocations {
    pub(super) fn new(dir: PathBuf, subordinate_files: Vec<PathBuf>) -> Self {
        Self {
            state: Mutex::new(State {
                allocator: RangeAllocator::default(),
                files: Files::new(dir),
                unsaved: BTreeSet::new(),
                listed_at: None,
                ended: HashSet::new(),
                unisolated: HashSet::new(),
            }),
            subordinate_files,
            pending: PendingAllocations::default(),
        }
    }

    pub(super) fn begin(&self, pod: String) -> PendingAllocation {
        self.pending.begin(pod)
    }

    pub(super) fn claims(&self) -> Result<Vec<Claim>, CallError> {
        let mut state = lock(&self.state);
        state.load()?;
        Ok(state.allocator.claims().cloned().collect())
    }

    pub(super) fn is_empty(&self) -> Result<bool, CallError> {
        Ok(lock(&self.state).is_empty()?)
    }

    /// The pod's range: the one that it has, else a new one. It is on disk when this returns.
    pub(super) fn assign(&self, demand: Demand<'_>) -> Result<IdRange, CallError> {
        let mut state = lock(&self.state);
        let locked = state.lock_files();
        let range = self.choose(&state, demand)?;
        let is_new = state.add(range.into(), demand.pod, Source::Shim);
        state.await_sandbox(demand.pod);
        match locked.and_then(|_lock| state.save()) {
            Err(refusal) if is_new => {
                state
                    .allocator
                    .remove(|claim| claim.pod == demand.pod && claim.ids == range.into());
                return Err(refusal);
            }
            // Its file or its last sandbox records it already.
            saved => warn_if_unsaved(saved),
        }
        Ok(range)
    }

    /// What [`Self::assign`] would answer if it had served the unisolated pods. It writes nothing.
    pub(super) fn preview(&self, demand: Demand<'_>) -> Result<IdRange, CallError> {
        let mut state = lock(&self.state);
        state.load()?;
        let pods_ahead = state
            .unisolated
            .iter()
            .filter(|pod| *pod != demand.pod)
            .count();
        let range = self.choose(
            &state,
            Demand {
                pods_ahead,
                ..demand
            },
        )?;
        state.unisolated.insert(demand.pod.into());
        Ok(range)
    }

    pub(super) fn range_of(&self, pod: &str) -> Option<IdRange> {
        lock(&self.state).allocator.range_of(pod)
    }

    /// Whether a pod for which the kubelet has chosen these ids needs, or has, others from the shim.
    pub(super) fn must_move(&self, pod: &str, sent: &[HostIds]) -> bool {
        let allocator = &lock(&self.state).allocator;
        let mut rivals = sent.iter().flat_map(|ids| allocator.rivals(pod, *ids));
        rivals.any(|claim| claim.source == Source::Shim) || allocator.range_of(pod).is_some()
    }

    /// Frees some of the pool that a pod which has ended still holds. Returns whether there was any.
    pub(super) fn reclaim(&self, pool: IdRange) -> bool {
        let mut state = lock(&self.state);
        let is_spare = |claim: &&Claim| {
            claim.ids.overlaps(pool.into())
                && state.ended.contains(&claim.pod)
                && !state.files.is_foreign(claim.ids)
                && state
                    .listed_at
                    .is_some_and(|at| self.pending.is_settled(&claim.pod, at))
        };
        let Some(spare) = state.allocator.claims().find(is_spare).cloned() else {
            return false;
        };
        info!(pod = spare.pod, ids = %spare.ids, "took back the host ids of a pod that has ended");
        state.allocator.remove(|claim| *claim == spare);
        state.unsaved.insert(spare.ids);
        true
    }

    /// Refuses ids from the kubelet that the shim has assigned, and with `record` keeps the others
    /// from being assigned. Unusable files are no reason to refuse.
    pub(super) fn admit(&self, pod: &str, sent: &[HostIds], record: bool) -> Result<(), CallError> {
        let mut state = lock(&self.state);
        let locked = record.then(|| state.lock_files());
        for ids in sent {
            let mut rivals = state.allocator.rivals(pod, *ids);
            if let Some(rival) = rivals.find(|claim| claim.source == Source::Shim) {
                return Err(Refusal::failed_precondition(format!(
                    "its host ids {ids} overlap {}, which cri-shim gave to pod {}",
                    rival.ids, rival.pod
                ))
                .way_out("delete this pod to draw other ids, or set [userns] pool")
                .into());
            }
        }
        if let Some(locked) = locked {
            for ids in sent {
                state.add(*ids, pod, Source::Agent);
            }
            state.await_sandbox(pod);
            warn_if_unsaved(locked.and_then(|_lock| state.save()));
        }
        Ok(())
    }

    /// Records the ids that sandboxes have, and frees those of pods that are gone.
    pub(super) fn agree_with(&self, listing: Listing) {
        let mut state = lock(&self.state);
        // An older list could bring back a pod whose range has gone to another since.
        if state.listed_at > Some(listing.asked_at) {
            return;
        }
        state.listed_at = Some(listing.asked_at);
        let has_work = !listing.claims.is_empty()
            || !listing.ended_claims.is_empty()
            || state.is_empty().is_ok_and(|empty| !empty);
        let locked = has_work.then(|| state.lock_files());
        if let Some(Err(_)) = locked {
            // A failure shows again when there is something to write.
            let _ = state.load();
        }

        for claim in listing.claims {
            state.add(claim.ids, &claim.pod, claim.source);
        }
        for claim in listing.ended_claims {
            // Its label stays after the ids were taken back.
            let has_moved = state.allocator.range_of(&claim.pod).is_some();
            let is_taken = state
                .allocator
                .rivals(&claim.pod, claim.ids)
                .any(|c| c.source != Source::Unknown);
            if !has_moved && !is_taken {
                state.add(claim.ids, &claim.pod, claim.source);
            }
        }
        state
            .unisolated
            .retain(|pod| !self.pending.is_settled(pod, listing.asked_at));
        state.unisolated.extend(listing.unisolated);
        state.forget_repaired();
        let ours = state.allocator.claims();
        let ours = ours.filter(|claim| !state.files.is_foreign(claim.ids));
        let pods = ours.map(|claim| claim.pod.clone());
        let is_listed = |pod: &String| listing.pods.contains(pod);
        let gone = self.pending.expired(pods, is_listed, listing.asked_at);
        let gone: HashSet<String> = gone.into_iter().collect();
        for Claim { ids, pod, .. } in state.allocator.remove(|claim| gone.contains(&claim.pod)) {
            info!(pod, %ids, "freed host ids");
            state.unsaved.insert(ids);
        }

        state.files.created.retain(|pod| !gone.contains(pod));
        state.record_created(|pod| {
            listing.pods.contains(pod) && self.pending.is_settled(pod, listing.asked_at)
        });
        state.ended = &state.files.created - &listing.live_pods;

        if let Some(locked) = locked {
            warn_if_unsaved(locked.and_then(|_lock| state.save()));
        }
    }

    /// Reads the subordinate ids each time, since `useradd` may hand some out at any moment.
    fn choose(&self, state: &State, demand: Demand<'_>) -> Result<IdRange, CallError> {
        let mut reserved = Vec::new();
        for path in &self.subordinate_files {
            match fs::read(path) {
                Ok(text) => reserved.extend(subordinate_ids(&String::from_utf8_lossy(&text))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    let path = path.display();
                    return Err(Refusal::internal(format!("cannot read {path}: {error}")).into());
                }
            }
        }
        let range = state.allocator.choose(demand, &reserved);
        range.map_err(|full| Refusal::resource_exhausted(full).into())
    }
}

fn warn_if_unsaved(saved: Result<(), CallError>) {
    if let Err(error) = saved {
        warn!(reason = error.to_string(), "cannot record host ids");
    }
}

impl State {
    fn is_empty(&self) -> Result<bool, StateError> {
        Ok(self.allocator.claims().next().is_none() && self.files.are_absent()?)
    }

    /// Returns whether the claim is new.
    fn add(&mut self, ids: HostIds, pod: &str, source: Source) -> bool {
        let pod = pod.into();
        let is_new = self.allocator.insert(Claim { ids, pod, source });
        self.unsaved.extend(is_new.then_some(ids));
        is_new
    }

    /// A RunPodSandbox for `pod` is about to be forwarded.
    fn await_sandbox(&mut self, pod: &str) {
        self.ended.remove(pod);
        if self.files.created.remove(pod) {
            let own = self.allocator.claims().filter(|claim| claim.pod == pod);
            self.unsaved.extend(own.map(|claim| claim.ids));
        }
    }

    fn record_created(&mut self, exists: impl Fn(&String) -> bool) {
        let is_news =
            |claim: &&Claim| !self.files.created.contains(&claim.pod) && exists(&claim.pod);
        for claim in Vec::from_iter(self.allocator.claims().filter(is_news)) {
            self.unsaved.insert(claim.ids);
            self.files.created.insert(claim.pod.clone());
        }
    }

    /// Takes in the files, unless this process was the last to write them.
    fn load(&mut self) -> Result<(), CallError> {
        let Some(stored) = self.files.read_if_changed()? else {
            return Ok(());
        };
        let lost = self
            .allocator
            .claims()
            .filter(|claim| !stored.contains(claim));
        self.unsaved.extend(lost.map(|claim| claim.ids));
        for claim in stored {
            self.allocator.insert(claim);
        }
        Ok(())
    }

    fn lock_files(&mut self) -> Result<fs::File, CallError> {
        let lock = self.files.lock()?;
        self.load()?;
        self.files.sign()?;
        Ok(lock)
    }

    /// Drops the stand-in for a damaged file once a pod is known to hold those very ids.
    fn forget_repaired(&mut self) {
        let known = self
            .allocator
            .claims()
            .filter(|c| c.source != Source::Unknown);
        let known: HashSet<HostIds> = known.map(|claim| claim.ids).collect();
        let repaired = self.allocator.remove(|claim| {
            claim.source == Source::Unknown
                && known.contains(&claim.ids)
                && !self.files.is_foreign(claim.ids)
        });
        self.unsaved.extend(repaired.iter().map(|claim| claim.ids));
    }

    fn save(&mut self) -> Result<(), CallError> {
        while let Some(&ids) = self.unsaved.first() {
            let claims = self.allocator.claims().filter(|claim| claim.ids == ids);
            self.files.write(ids, claims)?;
            self.unsaved.remove(&ids);
        }
        Ok(())
    }
}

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
    HeldIds, HostIds, HostIdsRequest, IdRange, RangeAllocator, Source, subordinate_ids,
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

    pub(super) fn held_ids(&self) -> Result<Vec<HeldIds>, CallError> {
        let mut state = lock(&self.state);
        state.load()?;
        Ok(state.allocator.held_ids().cloned().collect())
    }

    pub(super) fn is_empty(&self) -> Result<bool, CallError> {
        Ok(lock(&self.state).is_empty()?)
    }

    /// The pod's range, which is on disk when this returns; `None` if the kubelet's ids stand.
    pub(super) fn serve(&self, request: &HostIdsRequest) -> Result<Option<IdRange>, CallError> {
        let pod = &request.pod;
        let mut state = lock(&self.state);
        // Without a pool the shim assigns nothing, and so need not record the kubelet's ids.
        if request.pool.is_none() {
            request.needs_of_pool(&state.allocator)?;
            return Ok(None);
        }
        let locked = state.lock_files();
        let Some(needed) = request.needs_of_pool(&state.allocator)? else {
            for ids in request.kubelets.iter().flatten() {
                state.add(*ids, pod, Source::Kubelet);
            }
            state.await_sandbox(pod);
            // Unusable files are no reason to refuse what the kubelet has chosen.
            warn_if_unsaved(locked.and_then(|_lock| state.save()));
            return Ok(None);
        };
        let reserved = read_subordinate_ids(&self.subordinate_files)?;
        let range = state.allocator.choose(needed, &reserved)?;
        let is_new = state.add(range.into(), pod, Source::Shim);
        state.await_sandbox(pod);
        match locked.and_then(|_lock| state.save()) {
            Err(refusal) if is_new => {
                let is_it = |held: &HeldIds| held.pod == *pod && held.ids == range.into();
                state.allocator.remove(is_it);
                return Err(refusal);
            }
            // Its file or its last sandbox records it already.
            saved => warn_if_unsaved(saved),
        }
        Ok(Some(range))
    }

    /// What [`Self::serve`] would answer if it had served the unisolated pods. It writes nothing.
    pub(super) fn preview(&self, request: &HostIdsRequest) -> Result<Option<IdRange>, CallError> {
        let mut state = lock(&self.state);
        if request.needs_of_pool(&state.allocator)?.is_none() {
            return Ok(None);
        }
        state.load()?;
        let Some(mut needed) = request.needs_of_pool(&state.allocator)? else {
            return Ok(None);
        };
        let others = state.unisolated.iter().filter(|pod| **pod != request.pod);
        needed.pods_ahead = others.count();
        let reserved = read_subordinate_ids(&self.subordinate_files)?;
        let range = state.allocator.choose(needed, &reserved).or_else(|_| {
            let mut reclaimed = state.allocator.clone();
            reclaimed.remove(|held| self.is_spare(&state, held));
            reclaimed.choose(needed, &reserved)
        })?;
        state.unisolated.insert(request.pod.clone());
        Ok(Some(range))
    }

    pub(super) fn range_of(&self, pod: &str) -> Option<IdRange> {
        lock(&self.state).allocator.range_of(pod)
    }

    /// Whether the pod that holds these ids has ended, so that another may have them.
    fn is_spare(&self, state: &State, held: &HeldIds) -> bool {
        let is_settled = |at| self.pending.is_settled(&held.pod, at);
        state.ended.contains(&held.pod)
            && !state.files.is_foreign(held.ids)
            && state.listed_at.is_some_and(is_settled)
    }

    /// Frees some of the pool that a pod which has ended still holds. Returns whether there was any.
    pub(super) fn reclaim(&self, pool: IdRange) -> bool {
        let mut state = lock(&self.state);
        let is_spare =
            |held: &&HeldIds| held.ids.overlaps(pool.into()) && self.is_spare(&state, held);
        let Some(spare) = state.allocator.held_ids().find(is_spare).cloned() else {
            return false;
        };
        info!(pod = spare.pod, ids = %spare.ids, "took back the host ids of a pod that has ended");
        state.allocator.remove(|held| *held == spare);
        state.unsaved.insert(spare.ids);
        true
    }

    /// Records the ids that sandboxes have, and frees those of pods that are gone.
    pub(super) fn agree_with(&self, listing: Listing) {
        let mut state = lock(&self.state);
        let locked = state.is_concerned_by(&listing).then(|| state.lock_files());
        if let Some(Err(_)) = locked {
            // A failure shows again when there is something to write.
            let _ = state.load();
        }
        self.merge(&mut state, listing);
        if let Some(locked) = locked {
            warn_if_unsaved(locked.and_then(|_lock| state.save()));
        }
    }

    /// The same in memory alone. The next writer saves what it has changed.
    pub(super) fn take_in(&self, listing: Listing) {
        let mut state = lock(&self.state);
        if state.is_concerned_by(&listing) {
            let _ = state.load();
        }
        self.merge(&mut state, listing);
    }

    fn merge(&self, state: &mut State, listing: Listing) {
        // An older list could bring back a pod whose range has gone to another since.
        if state.listed_at > Some(listing.asked_at) {
            return;
        }
        state.listed_at = Some(listing.asked_at);
        for held in listing.held_ids {
            state.add(held.ids, &held.pod, held.source);
        }
        for held in listing.held_by_ended {
            // Its label stays after the ids were taken back.
            let has_moved = state.allocator.range_of(&held.pod).is_some();
            let is_taken = state
                .allocator
                .held_by_others(&held.pod, held.ids)
                .any(|c| c.source != Source::Unknown);
            if !has_moved && !is_taken {
                state.add(held.ids, &held.pod, held.source);
            }
        }
        state
            .unisolated
            .retain(|pod| !self.pending.is_settled(pod, listing.asked_at));
        state.unisolated.extend(listing.unisolated);
        state.forget_repaired();
        let ours = state.allocator.held_ids();
        let ours = ours.filter(|held| !state.files.is_foreign(held.ids));
        let pods = ours.map(|held| held.pod.clone());
        let is_listed = |pod: &String| listing.pods.contains(pod);
        let gone = self.pending.expired(pods, is_listed, listing.asked_at);
        let gone: HashSet<String> = gone.into_iter().collect();
        for HeldIds { ids, pod, .. } in state.allocator.remove(|held| gone.contains(&held.pod)) {
            info!(pod, %ids, "freed host ids");
            state.unsaved.insert(ids);
        }

        state.files.created.retain(|pod| !gone.contains(pod));
        state.record_created(|pod| {
            listing.pods.contains(pod) && self.pending.is_settled(pod, listing.asked_at)
        });
        state.ended = &state.files.created - &listing.live_pods;
    }
}

/// They are read for each decision, since `useradd` may hand some out at any moment.
pub(super) fn read_subordinate_ids(files: &[PathBuf]) -> Result<Vec<HostIds>, CallError> {
    let mut reserved = Vec::new();
    for path in files {
        match fs::read(path) {
            Ok(text) => reserved.extend(subordinate_ids(&String::from_utf8_lossy(&text))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                let path = path.display();
                return Err(Refusal::internal(format!("cannot read {path}: {error}")).into());
            }
        }
    }
    Ok(reserved)
}

fn warn_if_unsaved(saved: Result<(), CallError>) {
    if let Err(error) = saved {
        warn!(reason = error.to_string(), "cannot record host ids");
    }
}

impl State {
    fn is_empty(&self) -> Result<bool, StateError> {
        Ok(self.allocator.held_ids().next().is_none() && self.files.are_absent()?)
    }

    /// Whether there is anything to record or to free. If not, the files are left alone.
    fn is_concerned_by(&self, listing: &Listing) -> bool {
        !listing.held_ids.is_empty()
            || !listing.held_by_ended.is_empty()
            || self.is_empty().is_ok_and(|is_empty| !is_empty)
    }

    /// Returns whether the pod did not hold the ids before.
    fn add(&mut self, ids: HostIds, pod: &str, source: Source) -> bool {
        let pod = pod.into();
        let is_new = self.allocator.insert(HeldIds { ids, pod, source });
        self.unsaved.extend(is_new.then_some(ids));
        is_new
    }

    /// A RunPodSandbox for `pod` is about to be forwarded.
    fn await_sandbox(&mut self, pod: &str) {
        self.ended.remove(pod);
        if self.files.created.remove(pod) {
            let own = self.allocator.held_ids().filter(|held| held.pod == pod);
            self.unsaved.extend(own.map(|held| held.ids));
        }
    }

    fn record_created(&mut self, exists: impl Fn(&String) -> bool) {
        let is_news =
            |held: &&HeldIds| !self.files.created.contains(&held.pod) && exists(&held.pod);
        for held in Vec::from_iter(self.allocator.held_ids().filter(is_news)) {
            self.unsaved.insert(held.ids);
            self.files.created.insert(held.pod.clone());
        }
    }

    /// Takes in the files, unless this process was the last to write them.
    fn load(&mut self) -> Result<(), CallError> {
        let Some(stored) = self.files.read_if_changed()? else {
            return Ok(());
        };
        let lost = self
            .allocator
            .held_ids()
            .filter(|held| !stored.contains(held));
        self.unsaved.extend(lost.map(|held| held.ids));
        for held in stored {
            self.allocator.insert(held);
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
            .held_ids()
            .filter(|c| c.source != Source::Unknown);
        let known: HashSet<HostIds> = known.map(|held| held.ids).collect();
        let repaired = self.allocator.remove(|held| {
            held.source == Source::Unknown
                && known.contains(&held.ids)
                && !self.files.is_foreign(held.ids)
        });
        self.unsaved.extend(repaired.iter().map(|held| held.ids));
    }

    fn save(&mut self) -> Result<(), CallError> {
        while let Some(&ids) = self.unsaved.first() {
            let held_ids = self.allocator.held_ids().filter(|held| held.ids == ids);
            self.files.write(ids, held_ids)?;
            self.unsaved.remove(&ids);
        }
        Ok(())
    }
}

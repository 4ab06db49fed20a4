//! Which pod has which host ids: decided in memory, and on disk before the sandbox is made.
//!
//! Three sources add to it: this process's decisions, the files, and the runtime's sandboxes.
//! Only a pod's absence from the runtime takes away.

mod files;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{fs, io};

use cri_shim_agent::id_range::{Book, Claim, HostIds, IdRange, Source, subordinate_ids};
use cri_shim_oci::StateError;
use tracing::{info, warn};

use self::files::Files;
use super::census::Listing;
use crate::holds::{Hold, Holds, lock};
use crate::refusal::Refusal;

/// Its methods wait for the disk, but for [`Ledger::hold`] and the two about the runtime.
pub(super) struct Ledger {
    state: Mutex<State>,
    subordinate_files: Vec<PathBuf>,
    holds: Holds,
    seen_runtime: AtomicBool,
}

struct State {
    book: Book,
    files: Files,
    /// The ids whose file lags behind the book.
    unsaved: BTreeSet<HostIds>,
    listed_at: Option<Instant>,
}

impl Ledger {
    pub(super) fn new(dir: PathBuf, subordinate_files: Vec<PathBuf>) -> Self {
        Self {
            state: Mutex::new(State {
                book: Book::default(),
                files: Files::new(dir),
                unsaved: BTreeSet::new(),
                listed_at: None,
            }),
            subordinate_files,
            holds: Holds::default(),
            seen_runtime: AtomicBool::new(false),
        }
    }

    pub(super) fn hold(&self, pod: String) -> Hold {
        self.holds.hold(pod)
    }

    pub(super) fn has_seen_runtime(&self) -> bool {
        self.seen_runtime.load(Ordering::Relaxed)
    }

    pub(super) fn forget_runtime(&self) {
        self.seen_runtime.store(false, Ordering::Relaxed);
    }

    pub(super) fn claims(&self) -> Result<Vec<Claim>, Refusal> {
        let mut state = lock(&self.state);
        state.load()?;
        Ok(state.book.claims().cloned().collect())
    }

    pub(super) fn is_empty(&self) -> Result<bool, Refusal> {
        Ok(lock(&self.state).is_empty()?)
    }

    /// The pod's range: the one that it has, else a new one. It is on disk when this returns.
    pub(super) fn assign(&self, pod: &str, pool: IdRange) -> Result<IdRange, Refusal> {
        let mut state = lock(&self.state);
        let _lock = state.lock_files()?;
        let range = self.choose(&state, pod, pool)?;
        state.add(range.into(), pod, Source::Shim);
        state.save()?;
        Ok(range)
    }

    /// What [`Self::assign`] would answer; it writes nothing.
    pub(super) fn preview(&self, pod: &str, pool: IdRange) -> Result<IdRange, Refusal> {
        let mut state = lock(&self.state);
        state.load()?;
        self.choose(&state, pod, pool)
    }

    /// Refuses ids from the agent that the shim has assigned, and with `record` keeps the others
    /// from being assigned. Unusable files are no reason to refuse.
    pub(super) fn admit(&self, pod: &str, sent: &[HostIds], record: bool) -> Result<(), Refusal> {
        let mut state = lock(&self.state);
        let locked = record.then(|| state.lock_files());
        for ids in sent {
            let mut rivals = state.book.rivals(pod, *ids);
            if let Some(rival) = rivals.find(|claim| claim.source == Source::Shim) {
                return Err(Refusal::Unmet(format!(
                    "its host ids {ids} overlap {}, which cri-shim gave to pod {}; delete this pod \
                     to draw other ids, and give the user kubelet a range in /etc/subuid and \
                     /etc/subgid that is outside [userns] pool",
                    rival.ids, rival.pod
                )));
            }
        }
        if let Some(locked) = locked {
            for ids in sent {
                state.add(*ids, pod, Source::Agent);
            }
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
        let has_work = !listing.claims.is_empty() || state.is_empty().is_ok_and(|empty| !empty);
        let locked = has_work.then(|| state.lock_files());
        if let Some(Err(_)) = locked {
            // A failure shows again when there is something to write.
            let _ = state.load();
        }

        for claim in listing.claims {
            state.add(claim.ids, &claim.pod, claim.source);
        }
        state.forget_repaired();
        let ours = state.book.claims();
        let ours = ours.filter(|claim| !state.files.is_foreign(claim.ids));
        let pods = ours.map(|claim| claim.pod.clone());
        let is_listed = |pod: &String| listing.pods.contains(pod);
        let gone = self.holds.expired(pods, is_listed, listing.asked_at);
        let gone: HashSet<String> = gone.into_iter().collect();
        for Claim { ids, pod, .. } in state.book.remove(|claim| gone.contains(&claim.pod)) {
            info!(pod, %ids, "freed host ids");
            state.unsaved.insert(ids);
        }

        self.seen_runtime.store(true, Ordering::Relaxed);
        if let Some(locked) = locked {
            warn_if_unsaved(locked.and_then(|_lock| state.save()));
        }
    }

    /// Reads the subordinate ids each time, since `useradd` may hand some out at any moment.
    fn choose(&self, state: &State, pod: &str, pool: IdRange) -> Result<IdRange, Refusal> {
        let mut reserved = Vec::new();
        for path in &self.subordinate_files {
            match fs::read(path) {
                Ok(text) => reserved.extend(subordinate_ids(&String::from_utf8_lossy(&text))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    let path = path.display();
                    return Err(Refusal::Broken(format!("cannot read {path}: {error}")));
                }
            }
        }
        let range = state.book.choose(pod, pool, &reserved);
        range.map_err(|full| Refusal::Exhausted(full.to_string()))
    }
}

fn warn_if_unsaved(saved: Result<(), Refusal>) {
    if let Err(error) = saved {
        warn!(reason = error.to_string(), "cannot record host ids");
    }
}

impl State {
    fn is_empty(&self) -> Result<bool, StateError> {
        Ok(self.book.claims().next().is_none() && self.files.are_absent()?)
    }

    fn add(&mut self, ids: HostIds, pod: &str, source: Source) {
        let pod = pod.into();
        if self.book.insert(Claim { ids, pod, source }) {
            self.unsaved.insert(ids);
        }
    }

    /// Takes in the files, unless this process was the last to write them.
    fn load(&mut self) -> Result<(), Refusal> {
        let Some(stored) = self.files.read_if_changed()? else {
            return Ok(());
        };
        let lost = self.book.claims().filter(|claim| !stored.contains(claim));
        self.unsaved.extend(lost.map(|claim| claim.ids));
        for claim in stored {
            self.book.insert(claim);
        }
        Ok(())
    }

    fn lock_files(&mut self) -> Result<fs::File, Refusal> {
        let lock = self.files.lock()?;
        self.load()?;
        self.files.sign()?;
        Ok(lock)
    }

    /// Drops the stand-in for a damaged file once a pod is known to hold those very ids.
    fn forget_repaired(&mut self) {
        let known = self.book.claims().filter(|c| c.source != Source::Unknown);
        let known: HashSet<HostIds> = known.map(|claim| claim.ids).collect();
        let repaired = self.book.remove(|claim| {
            claim.source == Source::Unknown
                && known.contains(&claim.ids)
                && !self.files.is_foreign(claim.ids)
        });
        self.unsaved.extend(repaired.iter().map(|claim| claim.ids));
    }

    fn save(&mut self) -> Result<(), Refusal> {
        while let Some(&ids) = self.unsaved.first() {
            let claims = self.book.claims().filter(|claim| claim.ids == ids);
            self.files.write(ids, claims)?;
            self.unsaved.remove(&ids);
        }
        Ok(())
    }
}

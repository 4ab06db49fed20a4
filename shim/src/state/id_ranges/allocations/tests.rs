//! The allocations on real files, next to a runtime that is a list of held ids.

use std::path::Path;

use cri_shim_agent::gc::{Outcome, UNKNOWN_OUTCOME_GRACE};
use cri_shim_agent::userns::{IdMapping, IdSpan};

use super::*;

fn pool(ranges: u64) -> IdRange {
    IdRange::new(65_536, ranges * 65_536).unwrap()
}

fn slot(index: u64) -> HostIds {
    IdRange::new(65_536 * (index + 1), 65_536).unwrap().into()
}

fn listing(sandboxes: &[HeldIds]) -> Listing {
    Listing {
        pods: sandboxes.iter().map(|held| held.pod.clone()).collect(),
        live_pods: sandboxes.iter().map(|held| held.pod.clone()).collect(),
        held_ids: sandboxes.to_vec(),
        ..Listing::new(Instant::now())
    }
}

fn after_the_grace(sandboxes: &[HeldIds]) -> Listing {
    Listing {
        asked_at: Instant::now() + UNKNOWN_OUTCOME_GRACE,
        ..listing(sandboxes)
    }
}

fn start(dir: &Path, sandboxes: &[HeldIds]) -> Allocations {
    let allocations = Allocations::new(dir.join("ranges"), vec![dir.join("subuid")]);
    allocations.agree_with(listing(sandboxes));
    allocations
}

fn assign(allocations: &Allocations, pod: &str, ranges: u64) -> Option<HostIds> {
    let request = HostIdsRequest::of_pool(pod.into(), pool(ranges), 65_536);
    allocations.serve(&request).ok()?.map(Into::into)
}

/// The ids that a pod gets for which the kubelet has chosen `ids`, and who has chosen those.
fn admit(
    allocations: &Allocations,
    pod: &str,
    ids: HostIds,
    ranges: u64,
) -> Option<(HostIds, Source)> {
    let spans = vec![IdSpan {
        container: 0,
        host: ids.to_string().split(':').next()?.parse().ok()?,
        count: 65_536,
    }];
    let mapping = IdMapping {
        uids: spans.clone(),
        gids: spans,
    };
    let request = HostIdsRequest::of_kubelet(pod.into(), &mapping, Some(pool(ranges)));
    let moved_to = allocations.serve(&request).ok()?;
    Some(moved_to.map_or((ids, Source::Kubelet), |range| (range.into(), Source::Shim)))
}

fn range_files(dir: &Path) -> Vec<PathBuf> {
    let mut files = cri_shim_oci::state_file::list(&dir.join("ranges")).unwrap();
    files.retain(|file| !file.ends_with("last-writer.json"));
    files.sort();
    files
}

/// A node on which anything may happen between a decision and the sandbox that it is for.
struct World {
    dir: tempfile::TempDir,
    allocations: Allocations,
    sandboxes: Vec<HeldIds>,
    /// Forwarded and not listed yet. A crash takes the hold and leaves the call.
    in_flight: Vec<(HeldIds, Option<PendingAllocation>)>,
}

impl World {
    const RANGES: u64 = 6;

    fn run_pod(&mut self, pod: String, from_kubelet: Option<HostIds>) -> bool {
        let hold = self.allocations.begin(pod.clone());
        let served = match from_kubelet {
            Some(ids) => admit(&self.allocations, &pod, ids, Self::RANGES),
            None => assign(&self.allocations, &pod, Self::RANGES).map(|ids| (ids, Source::Shim)),
        };
        let Some((ids, source)) = served else {
            return false;
        };
        let in_flight = self.in_flight.iter().map(|(held, _)| held);
        for other in self.sandboxes.iter().chain(in_flight) {
            match (source, other.source) {
                (Source::Kubelet, Source::Kubelet) => {}
                _ if other.pod == pod => assert_eq!(other.ids, ids, "{pod} lost its range"),
                _ => assert!(!other.ids.overlaps(ids), "{pod} got {ids} of {other:?}"),
            }
        }
        self.in_flight
            .push((HeldIds { ids, pod, source }, Some(hold)));
        true
    }

    fn answer(&mut self, index: usize, made: bool) {
        let (held, hold) = self.in_flight.swap_remove(index);
        self.sandboxes.extend(made.then_some(held));
        hold.into_iter()
            .for_each(|hold| hold.release(Outcome::Known));
    }

    fn crash(&mut self) {
        self.in_flight.iter_mut().for_each(|(_, hold)| *hold = None);
        self.allocations = start(self.dir.path(), &self.sandboxes);
    }

    /// Returns whether a pod was let in.
    fn step(&mut self, rng: &mut fastrand::Rng, serial: usize) -> bool {
        let files = range_files(self.dir.path());
        // No trace of such a call is left anywhere if the files and the process both go.
        let may_lose_files = self.in_flight.is_empty();
        match rng.u8(..16) {
            0..3 => return self.run_pod(format!("new-{serial}"), None),
            3 => {
                let ids = format!("{}:65536", rng.u64(..(Self::RANGES + 2) * 65_536));
                return self.run_pod(format!("kubelet-{serial}"), ids.parse().ok());
            }
            4 => {
                let assigned = self.sandboxes.iter().filter(|s| s.source == Source::Shim);
                if let Some(pod) = rng.choice(assigned.map(|s| s.pod.clone()).collect::<Vec<_>>()) {
                    assert!(self.run_pod(pod, None), "a re-created sandbox was refused");
                    self.answer(self.in_flight.len() - 1, true);
                }
            }
            5..9 if !may_lose_files => {
                self.answer(rng.usize(..self.in_flight.len()), rng.u8(..4) > 0)
            }
            9..12 if !self.sandboxes.is_empty() => {
                self.sandboxes
                    .swap_remove(rng.usize(..self.sandboxes.len()));
            }
            12 => self.crash(),
            13 if may_lose_files && !files.is_empty() => {
                if rng.bool() {
                    fs::write(&files[rng.usize(..files.len())], "{").unwrap()
                } else {
                    fs::remove_dir_all(self.dir.path().join("ranges")).unwrap()
                }
                if rng.bool() {
                    self.crash();
                }
            }
            _ => self.allocations.agree_with(listing(&self.sandboxes)),
        }
        false
    }
}

#[test]
fn no_order_of_pods_crashes_and_damage_gives_an_overlap_or_a_leak() {
    let mut admitted = 0;
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // In memory where possible: each step may flush a file.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
        let dir = dir.unwrap();
        let mut world = World {
            allocations: start(dir.path(), &[]),
            dir,
            sandboxes: Vec::new(),
            in_flight: Vec::new(),
        };
        admitted += (0..150).filter(|n| world.step(&mut rng, *n)).count();

        world.in_flight.clear();
        world.allocations.agree_with(listing(&[]));
        world.allocations.agree_with(after_the_grace(&[]));
        assert_eq!(
            range_files(world.dir.path()),
            [""; 0].map(PathBuf::from),
            "seed {seed}"
        );
        for index in 0..World::RANGES {
            let ids = assign(&world.allocations, &index.to_string(), World::RANGES);
            assert_eq!(ids, Some(slot(index)), "seed {seed}");
        }
    }
    assert!(admitted > 1000, "only {admitted} pods were let in");
}

#[test]
fn a_draining_shim_and_its_successor_see_each_others_ranges() {
    let dir = tempfile::tempdir().unwrap();
    let shims = [start(dir.path(), &[]), start(dir.path(), &[])];
    for (index, shim) in (0..4).zip(shims.iter().cycle()) {
        assert_eq!(assign(shim, &index.to_string(), 4), Some(slot(index)));
    }
}

#[test]
fn another_users_ids_are_passed_over_from_the_moment_they_are_given() {
    let dir = tempfile::tempdir().unwrap();
    let allocations = start(dir.path(), &[]);
    fs::write(dir.path().join("subuid"), "alice:100000:65536\n").unwrap();
    assert_eq!(assign(&allocations, "a", 3), Some(slot(2)));
}

#[test]
fn a_damaged_file_reserves_for_a_while_and_a_newer_one_for_good() {
    let dir = tempfile::tempdir().unwrap();
    let newer = dir.path().join("ranges/65536+65536.json");
    fs::create_dir(dir.path().join("ranges")).unwrap();
    fs::write(&newer, r#"{"version": 2}"#).unwrap();
    fs::write(dir.path().join("ranges/131072+65536.json"), "").unwrap();
    let allocations = start(dir.path(), &[]);
    assert_eq!(assign(&allocations, "a", 2), None);

    allocations.agree_with(after_the_grace(&[]));
    assert_eq!(assign(&allocations, "a", 2), Some(slot(1)));
    assert_eq!(fs::read_to_string(newer).unwrap(), r#"{"version": 2}"#);
}

#[test]
fn without_a_usable_directory_only_new_ranges_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("ranges"), "").unwrap();
    let running = HeldIds {
        ids: slot(0),
        pod: "a".into(),
        source: Source::Shim,
    };
    let allocations = start(dir.path(), &[running]);
    assert_eq!(assign(&allocations, "b", 3), None);
    assert_eq!(
        admit(&allocations, "c", slot(1), 3),
        Some((slot(1), Source::Kubelet))
    );
    assert_eq!(admit(&allocations, "d", slot(0), 3), None);

    fs::remove_file(dir.path().join("ranges")).unwrap();
    assert_eq!(assign(&allocations, "b", 3), Some(slot(2)));
    assert_eq!(range_files(dir.path()).len(), 3);
}

#[test]
fn a_preview_counts_the_earlier_ones_and_writes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let allocations = Allocations::new(dir.path().join("ranges"), Vec::new());
    allocations.take_in(listing(&[HeldIds {
        ids: slot(0),
        pod: "running".into(),
        source: Source::Kubelet,
    }]));
    let preview = |pod: &str| {
        let request = HostIdsRequest::of_pool(pod.into(), pool(3), 65_536);
        allocations.preview(&request).ok()?.map(HostIds::from)
    };
    assert_eq!(
        ["a", "b", "c"].map(preview),
        [Some(slot(1)), Some(slot(2)), None]
    );
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

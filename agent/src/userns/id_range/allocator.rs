//! Which pod holds which host ids, and which ids the next pod gets.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{HostIds, IDS_PER_POD, IdRange};
use crate::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Shim,
    #[serde(rename = "agent")]
    Kubelet,
    /// The ids are known to be taken, and no more than that.
    Unknown,
}

/// Ordered by first id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeldIds {
    pub ids: HostIds,
    pub pod: String,
    pub source: Source,
}

/// What one pod needs of a pool.
#[derive(Clone, Copy)]
pub struct RangeRequest<'a> {
    pub pod: &'a str,
    pub pool: IdRange,
    pub count: u32,
    /// How many pods hold no ids and are to be served first, as under audit.
    pub pods_ahead: usize,
}

impl<'a> RangeRequest<'a> {
    pub fn new(pod: &'a str, pool: IdRange) -> Self {
        Self {
            pod,
            pool,
            count: IDS_PER_POD,
            pods_ahead: 0,
        }
    }
}

/// Held ids may overlap: the kubelet may give one range to several pods.
#[derive(Clone, Default)]
pub struct RangeAllocator(BTreeSet<HeldIds>);

/// `ranges` is how many of those in use the shim did not assign.
fn foreign_share(ranges: usize) -> String {
    match ranges {
        0 => String::new(),
        _ => format!(", {ranges} of them by /etc/subuid, /etc/subgid or the kubelet's pods"),
    }
}

impl RangeAllocator {
    pub fn held_ids(&self) -> impl Iterator<Item = &HeldIds> {
        self.0.iter()
    }

    /// Returns whether they are new.
    pub fn insert(&mut self, held: HeldIds) -> bool {
        self.0.insert(held)
    }

    /// Takes out those that `unwanted` picks.
    pub fn remove(&mut self, unwanted: impl Fn(&HeldIds) -> bool) -> Vec<HeldIds> {
        self.0.extract_if(.., |held| unwanted(held)).collect()
    }

    /// What pods other than `pod` hold of `ids`.
    pub fn held_by_others(&self, pod: &str, ids: HostIds) -> impl Iterator<Item = &HeldIds> {
        self.held_ids()
            .filter(move |held| held.ids.overlaps(ids) && held.pod != pod)
    }

    /// The range that the shim gave to `pod`, if no other has come to share it.
    pub fn range_of(&self, pod: &str) -> Option<IdRange> {
        self.held_ids()
            .filter(|held| held.source == Source::Shim && held.pod == pod)
            .filter(|held| self.held_by_others(pod, held.ids).next().is_none())
            .find_map(|HeldIds { ids, .. }| IdRange::new(ids.first(), ids.end() - ids.first()).ok())
    }

    /// The pod's own range, else the pool's lowest that is neither held nor `reserved`. The
    /// lowest, because containerd 1.7 keeps a copy of each image for each range.
    pub fn choose(
        &self,
        request: RangeRequest<'_>,
        reserved: &[HostIds],
    ) -> Result<IdRange, Refusal> {
        let RangeRequest {
            pod,
            pool,
            count,
            pods_ahead,
        } = request;
        let free = || self.free(pool, reserved, count).nth(pods_ahead);
        self.range_of(pod).or_else(free).ok_or_else(|| {
            let ours = self
                .held_ids()
                .filter(|held| held.source != Source::Kubelet);
            let shares = ours.map(|held| held.ids.share_of(pool, count));
            let ours = shares.sum::<usize>() + pods_ahead;
            let capacity = pool.capacity(count);
            Refusal::resource_exhausted(format!(
                "it needs {count} ids; {capacity} of {capacity} ranges are in use{}",
                foreign_share((capacity as usize).saturating_sub(ours))
            ))
            .way_out("remove a pod, or enlarge [userns] pool")
        })
    }

    fn free(
        &self,
        pool: IdRange,
        reserved: &[HostIds],
        count: u32,
    ) -> impl Iterator<Item = IdRange> {
        let pool = HostIds::from(pool);
        let size = u64::from(count);
        let claimed = self.held_ids().map(|held| held.ids);
        let mut taken: Vec<HostIds> = claimed.chain(reserved.iter().copied()).collect();
        // The stable sort merges runs that are in order already.
        taken.sort();
        let mut taken = taken.into_iter().peekable();
        let mut first = pool.first();
        std::iter::from_fn(move || {
            while let Some(ids) = taken.next_if(|ids| ids.first() < first + size) {
                if ids.first().max(first) < ids.end() {
                    first += (ids.end() - first).next_multiple_of(IDS_PER_POD.into());
                }
            }
            let range = IdRange::new(first, size).ok();
            first += size;
            range.filter(|_| first <= pool.end())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(ids: impl Into<HostIds>, pod: &str, source: Source) -> HeldIds {
        let ids = ids.into();
        let pod = pod.into();
        HeldIds { ids, pod, source }
    }

    #[test]
    fn every_free_range_of_a_pool_is_handed_out_once() {
        let mut rng = fastrand::Rng::with_seed(3);
        for round in 0..300 {
            // Every other pool ends at the highest id.
            let count = rng.u64(65_536..2_000_000);
            let first = [rng.u64(65_536..900_000), u64::from(u32::MAX) - count][round % 2];
            let pool = IdRange::new(first, count).unwrap();
            let foreign = [(); 4].map(|()| -> HostIds {
                let start = rng.u64(first - 65_536..first + count);
                format!("{start}:{}", rng.u32(..200_000)).parse().unwrap()
            });
            let mut allocator = RangeAllocator::default();
            allocator.insert(held(foreign[0], "kubelet's", Source::Kubelet));
            allocator.insert(held(foreign[1], "", Source::Unknown));

            let mut given = Vec::new();
            while let Ok(range) = allocator.choose(
                RangeRequest::new(&given.len().to_string(), pool),
                &foreign[2..],
            ) {
                allocator.insert(held(range, &given.len().to_string(), Source::Shim));
                given.push(range);
            }
            let free: Vec<IdRange> = (0..count / 65_536)
                .map(|slot| IdRange::new(first + slot * 65_536, 65_536).unwrap())
                .filter(|range| !foreign.iter().any(|ids| ids.overlaps((*range).into())))
                .collect();
            assert_eq!(given, free, "{pool} without {foreign:?}");
        }
    }

    #[test]
    fn a_pod_keeps_its_range_unless_another_has_come_to_share_it() {
        let pool = "65536:131072".parse().unwrap();
        let [low, high] = ["65536:65536", "131072:65536"].map(|r| r.parse::<IdRange>().unwrap());
        let mut allocator = RangeAllocator::default();
        allocator.insert(held(high, "a", Source::Shim));
        assert_eq!(
            allocator.choose(RangeRequest::new("a", pool), &[]),
            Ok(high)
        );
        allocator.insert(held(high, "b", Source::Kubelet));
        assert_eq!(allocator.choose(RangeRequest::new("a", pool), &[]), Ok(low));

        let full = allocator
            .choose(RangeRequest::new("c", pool), &[low.into()])
            .unwrap_err();
        let text = "needs 65536 ids; 2 of 2 ranges are in use, 1 of them by /etc/subuid";
        assert!(full.to_string().contains(text), "{full}");
    }
}

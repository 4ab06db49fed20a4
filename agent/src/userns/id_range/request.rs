//! The host ids that a new sandbox asks for.

use super::{HostIds, IDS_PER_POD, IdRange, RangeAllocator, RangeRequest, Source};
use crate::Refusal;
use crate::userns::IdMapping;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostIdsRequest {
    /// See [`crate::pod::pod_key`].
    pub pod: String,
    /// Those that the kubelet has chosen, if it has.
    pub kubelets: Option<Vec<HostIds>>,
    pub pool: Option<IdRange>,
    /// The size of a range from the pool.
    count: u32,
}

impl IdMapping {
    /// Users and groups alike, since an assigned range serves as both.
    pub fn host_ids(&self) -> Vec<HostIds> {
        let spans = self.uids.iter().chain(&self.gids);
        spans.map(|span| (*span).into()).collect()
    }
}

impl HostIdsRequest {
    pub fn of_pool(pod: String, pool: IdRange, count: u32) -> Self {
        Self {
            pod,
            kubelets: None,
            pool: Some(pool),
            count,
        }
    }

    pub fn of_kubelet(pod: String, mapping: &IdMapping, pool: Option<IdRange>) -> Self {
        let spans = mapping.uids.iter().chain(&mapping.gids);
        let ends = spans.map(|span| span.container.saturating_add(span.count));
        Self {
            pod,
            kubelets: Some(mapping.host_ids()),
            pool,
            count: ends.fold(IDS_PER_POD, u32::max),
        }
    }

    /// What the pod needs of the pool; `None` if the kubelet's ids stand. They do unless the shim
    /// has given some of them to another pod, or has moved this pod off them before.
    pub fn needs_of_pool(
        &self,
        allocator: &RangeAllocator,
    ) -> Result<Option<RangeRequest<'_>>, Refusal> {
        let from_pool = self.pool.map(|pool| RangeRequest {
            count: self.count,
            ..RangeRequest::new(&self.pod, pool)
        });
        let Some(kubelets) = &self.kubelets else {
            return Ok(from_pool);
        };
        let overlap = kubelets.iter().find_map(|&ids| {
            let mut others = allocator.held_by_others(&self.pod, ids);
            Some((ids, others.find(|held| held.source == Source::Shim)?))
        });
        match overlap {
            Some((ids, other)) if from_pool.is_none() => {
                Err(Refusal::failed_precondition(format!(
                    "its host ids {ids} overlap {}, which cri-shim gave to pod {}",
                    other.ids, other.pod
                ))
                .way_out("delete this pod to draw other ids, or set [userns] pool"))
            }
            Some(_) => Ok(from_pool),
            None => Ok(from_pool.filter(|_| allocator.range_of(&self.pod).is_some())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{POOL, range};
    use crate::userns::id_range::HeldIds;

    #[test]
    fn the_kubelets_ids_stand_unless_the_shim_has_given_them_away() {
        let mut allocator = RangeAllocator::default();
        allocator.insert(HeldIds {
            ids: range("1048576:65536").into(),
            pod: "moved".into(),
            source: Source::Shim,
        });
        let count = |pod: &str, sent: &str, pool: Option<&str>| {
            let mapping = range(sent).mapping();
            let request = HostIdsRequest::of_kubelet(pod.into(), &mapping, pool.map(range));
            let needed = request.needs_of_pool(&allocator);
            needed.map(|needed| needed.map(|needed| needed.count))
        };
        assert_eq!(count("new", "65536:65536", Some(POOL)), Ok(None));
        assert_eq!(count("moved", "65536:65536", Some(POOL)), Ok(Some(65_536)));
        assert_eq!(count("new", "983040:131072", Some(POOL)), Ok(Some(131_072)));
        let refusal = count("new", "1048576:65536", None).unwrap_err();
        assert!(refusal.reason.ends_with("gave to pod moved"), "{refusal}");
    }
}

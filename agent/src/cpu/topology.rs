//! How a machine's online CPUs nest: sockets and NUMA nodes, cores, threads.

use std::collections::{BTreeMap, BTreeSet};

use super::CpuSet;

/// Where one CPU is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub cpu: u16,
    /// The lowest CPU of its core.
    pub core: u16,
    /// On arm64 it is the firmware's own id, which may use all of its bits.
    pub socket: u32,
    pub numa_node: u16,
}

#[derive(Clone, Debug, Default)]
pub struct Topology {
    cpus: CpuSet,
    /// The outer units, the inner ones and the cores, each level in the order of its ids.
    levels: [Vec<Unit>; 3],
}

#[derive(Clone, Debug)]
struct Unit {
    /// Its index in the level above.
    parent: usize,
    cpus: Vec<u16>,
}

impl Topology {
    pub(super) const CORE: usize = 2;

    pub fn new(places: &[Place]) -> Self {
        let count = |id: fn(&Place) -> u32| places.iter().map(id).collect::<BTreeSet<_>>().len();
        let numa_is_outer = count(|place| place.socket) >= count(|place| place.numa_node.into());
        let path = |place: &Place| {
            if numa_is_outer {
                [place.numa_node.into(), place.socket, place.core.into()]
            } else {
                [place.socket, place.numa_node.into(), place.core.into()]
            }
        };
        let mut parents: Vec<Vec<u32>> = vec![Vec::new()];
        let levels = [0, 1, Self::CORE].map(|depth| {
            let mut units: BTreeMap<Vec<u32>, BTreeSet<u16>> = BTreeMap::new();
            for place in places {
                let unit = units.entry(path(place)[..=depth].to_vec());
                unit.or_default().insert(place.cpu);
            }
            let unit = |(path, cpus): (&Vec<u32>, &BTreeSet<u16>)| Unit {
                parent: parents.partition_point(|parent| parent[..] < path[..depth]),
                cpus: cpus.iter().copied().collect(),
            };
            let level = units.iter().map(unit).collect();
            parents = units.into_keys().collect();
            level
        });
        Self {
            cpus: places.iter().map(|place| place.cpu).collect(),
            levels,
        }
    }

    pub fn cpus(&self) -> &CpuSet {
        &self.cpus
    }

    pub(super) fn cores(&self) -> impl Iterator<Item = &[u16]> {
        self.levels[Self::CORE].iter().map(|core| &core.cpus[..])
    }

    /// Of the largest core, so that one thread taken offline does not turn the rule off.
    pub(super) fn threads_per_core(&self) -> usize {
        self.cores().map(<[u16]>::len).max().unwrap_or(1)
    }

    /// The units of one level, by their parents' order, then fewest free CPUs, then lowest id.
    pub(super) fn fullest_first(&self, depth: usize, free: &CpuSet) -> Vec<&[u16]> {
        let mut order = Vec::new();
        let mut parent_ranks = vec![0];
        for level in &self.levels[..=depth] {
            let key = |(index, unit): (usize, &Unit)| {
                let free = unit.cpus.iter().filter(|&&cpu| free.contains(cpu)).count();
                (parent_ranks[unit.parent], free, index)
            };
            order = level.iter().enumerate().map(key).collect();
            order.sort_unstable();
            parent_ranks = vec![0; level.len()];
            for (rank, &(.., index)) in order.iter().enumerate() {
                parent_ranks[index] = rank;
            }
        }
        let cpus = |(.., index): (usize, usize, usize)| &self.levels[depth][index].cpus[..];
        order.into_iter().map(cpus).collect()
    }
}

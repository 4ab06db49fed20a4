//! Exclusive CPUs, chosen as the kubelet's static policy chooses them.

mod assignments;
pub mod conflicts;
pub(crate) mod container;
mod cpus;
mod set;
mod topology;

pub use self::assignments::{Assignments, CpuRequest};
pub use self::container::{check_present, is_kubelets};
pub use self::cpus::{CpuRole, Cpus, whole_cpus};
pub use self::set::{CpuListError, CpuSet};
pub use self::topology::{Place, Topology};

#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Never exclusive.
    pub reserved: CpuSet,
    /// Reserved CPUs are not shared either.
    pub strict: bool,
    /// A container gets all threads of a core, or none.
    pub full_pcpus_only: bool,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum Shortage {
    #[error("it asks for {requested} exclusive CPUs, and {}", are_free(.free))]
    Cpus { requested: usize, free: CpuSet },
    #[error(
        "it asks for {requested} exclusive CPUs, which is not a multiple of the {per_core} threads \
         of a core; with full_pcpus_only it can have {} or {}, and {available} are free",
        requested / per_core * per_core, requested.next_multiple_of(*per_core)
    )]
    PartOfACore {
        requested: usize,
        per_core: usize,
        available: usize,
    },
    #[error(
        "it asks for {requested} exclusive CPUs, and too few physical CPUs are free for \
         full_pcpus_only: {available}, on whole cores of {per_core} threads"
    )]
    WholeCores {
        requested: usize,
        per_core: usize,
        available: usize,
    },
}

fn are_free(free: &CpuSet) -> String {
    match free.len() {
        0 => "0 are free".to_owned(),
        1 => format!("1 is free ({free})"),
        count => format!("{count} are free ({free})"),
    }
}

impl Rules {
    /// The CPUs of all containers that have none of their own.
    pub fn shared(&self, topology: &Topology, taken: &CpuSet) -> CpuSet {
        let rest = topology.cpus().without(taken);
        if self.strict {
            rest.without(&self.reserved)
        } else {
            rest
        }
    }

    /// Chooses `requested` CPUs. Those of the same pod's init containers do not count as `taken`.
    pub fn allocate(
        &self,
        topology: &Topology,
        requested: usize,
        taken: &CpuSet,
    ) -> Result<CpuSet, Shortage> {
        let free = topology.cpus().without(taken).without(&self.reserved);
        if self.full_pcpus_only {
            return whole_cores(topology, requested, &free);
        }
        pack(topology, requested, free.clone()).ok_or(Shortage::Cpus { requested, free })
    }
}

fn whole_cores(topology: &Topology, requested: usize, free: &CpuSet) -> Result<CpuSet, Shortage> {
    // Where cores differ in size, those of the usual size are the ones on offer.
    let per_core = topology.threads_per_core();
    let mut whole = CpuSet::default();
    for core in topology.cores() {
        if core.len() == per_core && core.iter().all(|&cpu| free.contains(cpu)) {
            whole.extend(core.iter().copied());
        }
    }
    let available = whole.len();
    if !requested.is_multiple_of(per_core) {
        return Err(Shortage::PartOfACore {
            requested,
            per_core,
            available,
        });
    }
    pack(topology, requested, whole).ok_or(Shortage::WholeCores {
        requested,
        per_core,
        available,
    })
}

/// Takes the largest units that are wholly free and fit, and then single threads.
pub fn pack(topology: &Topology, count: usize, mut free: CpuSet) -> Option<CpuSet> {
    if free.len() < count {
        return None;
    }
    let mut chosen = CpuSet::default();
    let mut needed = count;
    for depth in 0..=Topology::CORE {
        for unit in topology.fullest_first(depth, &free) {
            if unit.len() <= needed && unit.iter().all(|&cpu| free.contains(cpu)) {
                chosen.extend(unit.iter().copied());
                needed -= unit.len();
            }
        }
        free = free.without(&chosen);
    }
    let cores = topology.fullest_first(Topology::CORE, &free);
    let threads = cores.into_iter().flatten().copied();
    chosen.extend(threads.filter(|&cpu| free.contains(cpu)).take(needed));
    Some(chosen)
}

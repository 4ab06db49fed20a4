//! The parts of a plan that are values in the container's cgroup.

use cri_shim_proto::cri::LinuxContainerResources;

use super::{Part, Plan};
use crate::cpu::Cpus;
use crate::policy::Feature;
use crate::swap::{SWAP_MAX, Swap, SwapControl};

impl Plan {
    /// Fills in what an update must hold to give a running container this feature's limit.
    pub fn add_limit(&self, feature: Feature, update: &mut LinuxContainerResources) {
        match (feature, self.held_swap(), &self.cpus) {
            (Feature::Swap, Some(swap), _) if swap.control == SwapControl::V2 => {
                update.unified.insert(SWAP_MAX.into(), swap.text());
            }
            (Feature::Swap, Some(swap), _) => {
                let limit = swap.facts.memory_limit.unwrap_or_default();
                let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(-1);
                update.memory_limit_in_bytes = signed(limit);
                update.memory_swap_limit_in_bytes = signed(limit.saturating_add(swap.bytes));
            }
            (Feature::Cpu, _, Some(cpus)) => update.cpuset_cpus = cpus.allowed.to_string(),
            _ => {}
        }
    }
}

impl Part for Swap {
    fn name(&self) -> &'static str {
        "swap"
    }

    fn is_limit(&self) -> bool {
        true
    }

    fn is_edit(&self) -> bool {
        self.is_imposed()
    }
}

impl Part for Cpus {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn is_limit(&self) -> bool {
        true
    }

    fn is_edit(&self) -> bool {
        self.is_imposed()
    }
}

//! The parts of a plan that are values in the container's cgroup.

use super::Part;
use crate::cpu::Cpus;
use crate::swap::Swap;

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

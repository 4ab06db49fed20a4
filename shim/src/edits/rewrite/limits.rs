//! Writes a container's swap limit and CPUs into the resources of a create or an update.

use cri_shim_agent::cpu::{CpuRole, CpuSet, Cpus};
use cri_shim_agent::plan::Plan;
use cri_shim_agent::swap::{SWAP_MAX, Swap, SwapControl};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::LinuxContainerResources as Resources;

use super::Edited;
use crate::machine::Machine;

pub(super) fn create(resources: &mut Editor<Resources>, sent: &Resources, plan: &Plan) -> Edited {
    if let Some(swap) = &plan.swap {
        limit_swap(resources, sent, swap, swap.is_imposed())?;
    }
    if let Some(cpus) = &plan.cpus {
        set_cpuset(resources, sent, cpus);
        lift_quota(resources, sent, cpus);
    }
    Ok(())
}

/// What an update leaves empty stays as it was.
pub(crate) fn update(
    resources: &mut Editor<Resources>,
    sent: &Resources,
    plan: &Plan,
    machine: &Machine,
) -> Edited {
    if let Some(swap) = &plan.swap {
        // With a new memory limit and no word on swap, runtimes take away what the kubelet granted.
        let changes_memory =
            sent.memory_limit_in_bytes != 0 || sent.memory_swap_limit_in_bytes != 0;
        let would_be_lost =
            changes_memory && swap.is_held() && !sent.unified.contains_key(SWAP_MAX);
        limit_swap(resources, sent, swap, swap.is_imposed() || would_be_lost)?;
    }
    // A cpuset that cannot be read, or that names a CPU which this node lacks, is the runtime's to
    // refuse.
    if let Some(cpus) = &plan.cpus
        && let Ok(asked) = sent.cpuset_cpus.parse::<CpuSet>()
        && machine.check_cpus(&asked).is_ok()
    {
        if !sent.cpuset_cpus.is_empty() {
            set_cpuset(resources, sent, cpus);
        }
        lift_quota(resources, sent, cpus);
    }
    Ok(())
}

fn limit_swap(
    resources: &mut Editor<Resources>,
    sent: &Resources,
    swap: &Swap,
    sets_swap_max: bool,
) -> Edited {
    let memory_and_swap = Resources::MEMORY_SWAP_LIMIT_IN_BYTES;
    if swap.control != SwapControl::V2 {
        if swap.is_imposed() && sent.memory_limit().is_some() {
            resources.set_int(memory_and_swap, sent.memory_limit_in_bytes);
        }
        resources.remove_keys(Resources::UNIFIED, |key| key == SWAP_MAX.as_bytes())?;
    } else if sets_swap_max {
        resources.clear(memory_and_swap);
        resources.insert(Resources::UNIFIED, SWAP_MAX, &swap.text())?;
    }
    Ok(())
}

fn set_cpuset(resources: &mut Editor<Resources>, sent: &Resources, cpus: &Cpus) {
    let list = &sent.cpuset_cpus;
    // Not every OCI runtime reads spaces.
    let is_as_planned = !list.contains(char::is_whitespace)
        && list
            .parse()
            .is_ok_and(|asked: CpuSet| asked == cpus.allowed);
    if !is_as_planned {
        resources.set_text(Resources::CPUSET_CPUS, &cpus.allowed.to_string());
    }
}

/// As under the kubelet's static policy, since a quota would only throttle a container on its own
/// CPUs. One that is resized to fewer than it keeps is held to that by its quota.
fn lift_quota(resources: &mut Editor<Resources>, sent: &Resources, cpus: &Cpus) {
    let quota = usize::try_from(sent.cpu_quota / sent.cpu_period()).unwrap_or_default();
    if cpus.role == CpuRole::Exclusive && quota >= cpus.allowed.len() {
        resources.set_int(Resources::CPU_QUOTA, -1);
    }
}

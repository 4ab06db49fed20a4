//! Which containers are in the way of another's exclusive CPUs.

use super::{CpuRole, CpuSet, Cpus};

/// Whether the static policy of the shim, or that of the kubelet, keeps a container with this plan
/// off others' CPUs. A kubelet sends a cpuset exactly when its own static policy is on.
pub fn is_managed(planned: &Cpus, is_from_kubelet: bool) -> bool {
    planned.role != CpuRole::Kubelet || (is_from_kubelet && !planned.asked.is_empty())
}

/// The plan of an unmanaged container that runs on `current`. If some of those are `exclusive` to
/// others, it becomes a shared container that asks for no more than it had. Else it is left alone.
pub fn adopt(current: CpuSet, exclusive: &CpuSet, reserved: &CpuSet) -> Option<Cpus> {
    if current.shared_with(exclusive).is_empty() {
        return None;
    }
    Some(Cpus {
        allowed: current.clone(),
        reserved: reserved.clone(),
        role: CpuRole::Shared,
        asked: current,
        exclusive: 0,
    })
}

/// Whether a shared container that is being started may land on `exclusive`. One whose CPUs are not
/// `chosen` yet may land anywhere.
pub fn start_may_overlap(chosen: Option<&CpuSet>, exclusive: &CpuSet) -> bool {
    chosen.is_none_or(|chosen| !chosen.shared_with(exclusive).is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(list: &str) -> CpuSet {
        list.parse().unwrap()
    }

    #[test]
    fn only_the_kubelets_own_cpuset_counts_as_its_static_policy() {
        let planned = |role, asked| Cpus {
            role,
            asked: set(asked),
            ..Cpus::default()
        };
        assert!(is_managed(&planned(CpuRole::Shared, ""), false));
        assert!(is_managed(&planned(CpuRole::Exclusive, ""), false));
        assert!(is_managed(&planned(CpuRole::Kubelet, "2"), true));
        assert!(!is_managed(&planned(CpuRole::Kubelet, "2"), false));
        assert!(!is_managed(&planned(CpuRole::Kubelet, ""), true));
    }

    #[test]
    fn a_container_is_adopted_only_on_anothers_cpus() {
        assert_eq!(adopt(set("0-1"), &set("2"), &set("0")), None);
        let adopted = adopt(set("1-2"), &set("2"), &set("0")).unwrap();
        assert_eq!(adopted.role, CpuRole::Shared);
        assert_eq!(adopted.asked, set("1-2"));
        assert_eq!(adopted.reserved, set("0"));
    }

    #[test]
    fn a_start_is_in_the_way_until_it_has_chosen_other_cpus() {
        assert!(start_may_overlap(None, &set("2")));
        assert!(start_may_overlap(Some(&set("1-2")), &set("2")));
        assert!(!start_may_overlap(Some(&set("0-1")), &set("2")));
    }
}

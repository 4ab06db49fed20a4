//! Keeps containers off reserved CPUs and, under the static policy, off each other's.

use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};

use super::{CpuRequest, CpuRole, CpuSet, Cpus, Rules};
use crate::decide::{ContainerDecision, Update, Warning};
use crate::facts::{Decided, Facts};
use crate::plan::Plan;
use crate::pod::Pod;
use crate::policy::CpuPolicy;
use crate::qos::Qos;
use crate::{Labels, Refusal};

/// By a container's labels. A kubelet sends a cpuset exactly when its own static policy is on.
pub fn is_kubelets(labels: &Labels) -> bool {
    labels.contains_key("io.kubernetes.pod.uid")
}

pub(crate) fn decide(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    decision: &mut ContainerDecision,
) -> Decided<()> {
    let sent = container.resources().map_or("", |r| &r.cpuset_cpus);
    let asked = parse(sent, facts)?;
    let reserved = &pod.policy.cpu.reserved;
    let count = entitlement(pod, container);

    let mut shim_assigns = pod.policy.cpu.policy == CpuPolicy::Static;
    if shim_assigns && is_kubelets(&container.labels) && !asked.is_empty() {
        decision.warnings.push(Warning::KubeletAssignsCpus);
        shim_assigns = false;
    }
    if shim_assigns && count > 0 {
        decision.exclusive_cpus = Some(exclusive_request(pod, container, asked, count));
    } else if shim_assigns {
        let shared = Cpus::shared(
            asked,
            facts.usable_cpus()?,
            reserved,
            facts.exclusive_cpus()?,
        )?;
        shared.check_asked()?;
        decision.plan.cpus = Some(shared);
    } else if !asked.is_empty() {
        decision.plan.cpus = Some(Cpus::kept(asked, &CpuSet::default(), reserved, count)?);
    } else if !reserved.is_empty() {
        // Without a set of its own it has no exclusive CPUs to lose.
        decision.plan.cpus = Some(Cpus::kept(asked, facts.usable_cpus()?, reserved, 0)?);
    }
    Ok(())
}

pub(crate) fn update(
    plan: &Plan,
    update: Update<'_>,
    facts: &Facts,
) -> Decided<(Plan, Vec<Warning>)> {
    let mut plan = plan.clone();
    let mut warnings = Vec::new();
    let Some(cpus) = &mut plan.cpus else {
        return Ok((plan, warnings));
    };
    let sent = parse(&update.resources.cpuset_cpus, facts)?;
    if cpus.role != CpuRole::Kubelet && is_kubelets(update.labels) && !sent.is_empty() {
        warnings.push(Warning::KubeletAssignsCpus);
        cpus.role = CpuRole::Kubelet;
    }
    match cpus.role {
        CpuRole::Exclusive => {}
        CpuRole::Shared => {
            let asked = if sent.is_empty() { &cpus.asked } else { &sent };
            let usable = facts.usable_cpus()?;
            let exclusive = facts.exclusive_cpus()?;
            *cpus = Cpus::shared(asked.clone(), usable, &cpus.reserved, exclusive)?;
        }
        CpuRole::Kubelet if sent.is_empty() => {}
        CpuRole::Kubelet => match Cpus::kept(sent.clone(), &sent, &cpus.reserved, cpus.exclusive) {
            Ok(kept) => *cpus = kept,
            Err(refusal) => {
                warnings.push(Warning::UpdateOnReservedCpus(refusal));
                cpus.allowed = sent.clone();
                cpus.asked = sent;
            }
        },
    }
    Ok((plan, warnings))
}

/// Refuses CPUs that the machine lacks. Offline ones are `present`, and the kernel accepts them.
pub fn check_present(cpus: &CpuSet, present: &CpuSet) -> Result<(), Refusal> {
    let absent = cpus.without(present);
    if absent.is_empty() {
        return Ok(());
    }
    let refusal = Refusal::invalid_argument(format!("this node has no CPU {absent}"));
    Err(refusal.way_out(format!("its CPUs are {present}")))
}

fn parse(list: &str, facts: &Facts) -> Decided<CpuSet> {
    let about = |refusal: Refusal| refusal.about("cpuset_cpus");
    let cpus = list.parse::<CpuSet>().map_err(Refusal::invalid_argument);
    let cpus = cpus.map_err(about)?;
    if !cpus.is_empty() {
        check_present(&cpus, facts.present_cpus()?).map_err(about)?;
    }
    Ok(cpus)
}

/// How many CPUs the container's request entitles it to have for itself.
fn entitlement(pod: &Pod, container: &ContainerConfig) -> usize {
    if let (Some(of_pod), Some(own)) = (&pod.manifest, pod.manifest_of(container)) {
        return of_pod.exclusive_cpus(own);
    }
    match container.resources() {
        Some(resources) if pod.qos() == Some(Qos::Guaranteed) => whole_cpus(resources),
        _ => 0,
    }
}

fn whole_cpus(resources: &LinuxContainerResources) -> usize {
    super::whole_cpus(
        resources.cpu_shares,
        resources.cpu_quota,
        resources.cpu_period(),
    )
}

fn exclusive_request(
    pod: &Pod,
    container: &ContainerConfig,
    within: CpuSet,
    count: usize,
) -> CpuRequest {
    let pods_count = pod.config.resources().map(whole_cpus);
    let manifest = pod.manifest_of(container);
    CpuRequest {
        count,
        pods_count: pods_count.filter(|&count| count > 0),
        within,
        ends_first: manifest.is_some_and(|own| own.role.ends_first()),
        rules: Rules {
            reserved: pod.policy.cpu.reserved.clone(),
            strict: true,
            full_pcpus_only: pod.policy.cpu.full_pcpus_only,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Case;

    /// On CPUs 0-3, of which 0 is reserved and 1 is another container's own.
    fn node(policy: CpuPolicy, asked: &str) -> Case {
        let mut case = Case::plain();
        case.pod.policy.cpu.policy = policy;
        case.pod.policy.cpu.reserved = "0".parse().unwrap();
        case.node.exclusive_cpus = "1".parse().unwrap();
        case.resources().cpuset_cpus = asked.into();
        case
    }

    #[test]
    fn a_container_is_kept_off_reserved_and_exclusive_cpus() {
        for (policy, asked, planned) in [
            (CpuPolicy::None, "", "CPUs 1-3 (0 reserved)"),
            (CpuPolicy::None, "0-1", "CPUs 1 (0 reserved)"),
            (CpuPolicy::Static, "", "shared CPUs 2-3 (0 reserved)"),
        ] {
            assert_eq!(node(policy, asked).plan().to_string(), planned);
        }
        node(CpuPolicy::Static, "1").refused_for("are reserved or exclusive");
        node(CpuPolicy::None, "3-5").refused_for("cpuset_cpus: this node has no CPU 4-5");
    }

    #[test]
    fn whole_cpus_of_a_guaranteed_pod_are_exclusive_unless_the_kubelet_assigns_them() {
        let mut case = node(CpuPolicy::Static, "2-3");
        case.pod.config.linux.get_or_insert_default().cgroup_parent = "/kubepods/pod1".into();
        case.resources().cpu_quota = 200_000;
        assert_eq!(case.decide().unwrap().exclusive_cpus.unwrap().count, 2);

        let labels = &mut case.container.labels;
        labels.insert("io.kubernetes.pod.uid".into(), "1".into());
        let decision = case.decide().unwrap();
        assert!(decision.exclusive_cpus.is_none());
        assert_eq!(decision.warnings, [Warning::KubeletAssignsCpus]);
    }

    #[test]
    fn an_update_follows_the_pool_and_is_never_refused_for_reserved_cpus() {
        let mut case = node(CpuPolicy::Static, "");
        let plan = case.plan();
        case.node.exclusive_cpus = CpuSet::default();
        let (widened, _) = case.update(update, &plan).unwrap();
        assert_eq!(widened.cpus.unwrap().allowed.to_string(), "1-3");

        let plan = node(CpuPolicy::None, "2").plan();
        let (moved, warnings) = node(CpuPolicy::None, "0").update(update, &plan).unwrap();
        assert_eq!(moved.cpus.unwrap().allowed.to_string(), "0");
        assert!(matches!(warnings[..], [Warning::UpdateOnReservedCpus(_)]));
    }
}

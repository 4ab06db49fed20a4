//! What a sandbox, a container or an update gets. Each feature's rules are called from here.

use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};

use crate::cpu::CpuRequest;
use crate::devices::{CLAIMS_ANNOTATION, DEVICES_ANNOTATION};
use crate::facts::{Decided, Facts, Undecided};
use crate::plan::{PLAN_LABEL, Plan};
use crate::pod::Pod;
use crate::pods::PodFacts;
use crate::policy::Feature;
use crate::sandbox::RANGE_LABEL;
use crate::swap::{MEMORY_REQUEST_ANNOTATION, SWAP_MAX_ANNOTATION};
use crate::userns::id_range::HostIdsRequest;
use crate::userns::layers::FuseVolume;
use crate::{Labels, Refusal, annotations, cpu, devices, swap, userns};

/// The labels and annotations that only the shim may set. It takes them out of every request.
pub const OWN_KEYS: [&str; 2] = [PLAN_LABEL, RANGE_LABEL];

/// The annotations that a pod's author may set, each with the feature that reads it.
const ANNOTATIONS: [(&str, Feature); 5] = [
    (userns::ANNOTATION, Feature::Userns),
    (SWAP_MAX_ANNOTATION, Feature::Swap),
    (MEMORY_REQUEST_ANNOTATION, Feature::Swap),
    (DEVICES_ANNOTATION, Feature::Cdi),
    (CLAIMS_ANNOTATION, Feature::Cdi),
];

#[derive(Debug, Default, PartialEq)]
pub struct SandboxDecision {
    /// The ids of its user namespace, which are yet to be reserved.
    pub host_ids: Option<HostIdsRequest>,
    pub drops_privileged: bool,
    pub ping_group_range: Option<String>,
}

/// A plan, and what must be reserved or started to complete it.
#[derive(Debug, Default)]
pub struct ContainerDecision {
    pub plan: Plan,
    pub fuse_volumes: Vec<FuseVolume>,
    pub exclusive_cpus: Option<CpuRequest>,
    pub warnings: Vec<Warning>,
}

/// What the operator should hear of a container that runs all the same.
#[derive(Debug, PartialEq)]
pub enum Warning {
    /// Its sandbox was made before the policy covered it, and so has no user namespace.
    PredatesPolicy,
    VolumeMayNotWork(Refusal),
    CdiDeviceMayNotWork(Refusal),
    /// The kubelet's own static CPU policy is on.
    KubeletAssignsCpus,
    KeepsMemoryRequest(Refusal),
    /// An update names reserved CPUs, and the kubelet has already given the old ones away.
    UpdateOnReservedCpus(Refusal),
}

/// A reason to look at a container's plan again: a resize, or only the passing of time.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    /// What the kubelet sends. Fields that it leaves empty stay as they are.
    pub resources: &'a LinuxContainerResources,
    pub annotations: &'a Labels,
    /// The container's.
    pub labels: &'a Labels,
    pub manifest: Option<&'a PodFacts>,
}

pub fn sandbox(pod: &Pod, facts: &Facts) -> Decided<SandboxDecision> {
    check_annotations(pod, &pod.config.annotations)?;
    if !pod.policy.enforces(Feature::Userns) {
        return Ok(SandboxDecision::default());
    }
    userns::sandbox::decide(pod, facts)
}

pub fn container(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
) -> Decided<ContainerDecision> {
    check_annotations(pod, &container.annotations)?;
    let mut decision = ContainerDecision::default();
    decision.plan.pod = pod.name();
    decision.plan.pod_uid = pod.config.uid().to_owned();
    decision.plan.container = container.name().to_owned();
    decision.plan.verifiable = pod.is_verifiable();

    // This runs in every mode, since containerd would start a container that arrives without its
    // sandbox's mapping as host root. It comes first, since devices must fit the user namespace.
    userns::container::decide(pod, container, facts, &mut decision)?;
    if pod.policy.enforces(Feature::Cdi) {
        devices::cdi::decide(pod, container, facts, &mut decision)?;
    }
    userns::layers::admit_container(&decision.fuse_volumes)?;
    // The limits of a virtual machine are not in this kernel's cgroups.
    if pod.policy.enforces(Feature::Swap) && pod.is_verifiable() {
        swap::container::decide(pod, container, facts, &mut decision.plan)?;
    }
    if pod.policy.enforces(Feature::Cpu) && pod.is_verifiable() {
        cpu::container::decide(pod, container, facts, &mut decision)?;
    }
    Ok(decision)
}

/// The rules that bring one part of a plan up to date. They hold in every mode, since a container
/// keeps the policy that it was created under. Each is run by itself, so that a failure leaves its
/// own part as it was and holds up no other.
pub const UPDATES: [UpdateRule; 2] = [swap::container::update, cpu::container::update];

pub type UpdateRule = fn(&Plan, Update<'_>, &Facts) -> Decided<(Plan, Vec<Warning>)>;

fn check_annotations(pod: &Pod, sent: &Labels) -> Result<(), Undecided> {
    let known = ANNOTATIONS.map(|(name, feature)| (name, pod.policy.enforces(feature)));
    let keys = sent.keys().map(String::as_str);
    Ok(annotations::check(
        keys.filter(|key| !OWN_KEYS.contains(key)),
        &known,
    )?)
}

#[cfg(test)]
mod tests {
    use crate::facts::Question;
    use crate::policy::Mode;
    use crate::testing::{Case, OWN_VOLUME};

    #[test]
    fn a_plain_container_costs_no_look_at_its_volumes() {
        let mut case = Case::plain();
        case.mount(OWN_VOLUME, "/data");
        assert_eq!(case.plan().user_namespace, None);
        assert_eq!(case.questions(), [Question::Memory]);
    }

    #[test]
    fn many_volumes_take_no_more_questions_than_one() {
        let mut case = Case::isolated();
        for number in 0..50 {
            case.mount(&format!("{OWN_VOLUME}{number}"), &format!("/{number}"));
        }
        assert_eq!(case.namespace().mounts.len(), 50);
        assert_eq!(case.questions().len(), 2);
    }

    #[test]
    fn a_path_that_is_mounted_twice_is_asked_for_once() {
        let mut case = Case::isolated();
        case.mount(OWN_VOLUME, "/a");
        case.mount(&format!("{OWN_VOLUME}/"), "/b");
        assert_eq!(case.namespace().mounts.len(), 2);
        assert_eq!(
            case.questions()[0],
            Question::Mounts(vec![OWN_VOLUME.into()])
        );
    }

    #[test]
    fn a_misspelt_annotation_is_refused_where_its_feature_is_enforced() {
        let mut case = Case::plain();
        let annotations = &mut case.container.annotations;
        annotations.insert("cri-shim/swapmax".into(), "0".into());
        case.refused_for("did you mean cri-shim/swap-max?");
        case.pod.policy.swap.mode = Some(Mode::Audit);
        assert!(case.plan().is_empty());
    }

    #[test]
    fn an_audit_changes_nothing_and_forecasts_what_enforcing_would() {
        let mut case = Case::isolated();
        case.pod.sandbox.range = None;
        case.pod.policy.mode = Mode::Audit;
        case.mount("/etc", "/host");
        assert!(case.plan().is_empty());
        case.pod = case.pod.as_enforced();
        case.refused_for("would let it write to the node's /etc");
    }
}

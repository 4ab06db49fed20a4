//! A container's share of its pod's user namespace: its mapping, and its volumes'.

use cri_shim_proto::cri::{ContainerConfig, Mount};

use super::admission::{Abilities, Security};
use super::volumes::Volumes;
use super::{IdMapping, adjustments, image_volumes, privileged};
use crate::Refusal;
use crate::decide::{ContainerDecision, Warning};
use crate::facts::{Decided, Facts};
use crate::plan::UserNamespace;
use crate::pod::Pod;
use crate::policy::Feature;
use crate::runtime::Family;
use crate::sandbox::{mapping, sent_mapping};
use crate::text::joined;

/// Who has chosen a container's mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ChosenBy {
    /// The request has it, and is only checked.
    Kubelet,
    /// The shim writes it into the request, for every mount too.
    Shim,
    /// The pod was moved off the kubelet's range, of which the kubelet knows nothing.
    ShimInPlaceOfKubelet,
}

pub(crate) fn decide(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    decision: &mut ContainerDecision,
) -> Decided<()> {
    let Some((mapping, chosen_by)) = choose_mapping(pod, container)? else {
        if pod.policy.enforces(Feature::Userns) && matches!(pod.reason_to_isolate(), Ok(Some(_))) {
            decision.warnings.push(Warning::PredatesPolicy);
        }
        return Ok(());
    };
    if !privileged::is_granted(pod, container) {
        let plan = plan_ordinary(pod, container, facts, mapping, chosen_by, decision)?;
        decision.plan.user_namespace = Some(plan);
        return Ok(());
    }
    let ordinary = privileged::as_ordinary(container);
    Abilities::of(pod).admit_container(&Security::of_container(&ordinary))?;
    privileged::admit(pod, &ordinary, facts)?;
    let mut plan = plan_ordinary(pod, &ordinary, facts, mapping, chosen_by, decision)?;
    privileged::grant(pod, container, facts, &mut plan)?;
    decision.plan.user_namespace = Some(plan);
    Ok(())
}

/// It adds the container's FUSE volumes and warnings to `decision`.
fn plan_ordinary(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    mapping: IdMapping,
    chosen_by: ChosenBy,
    decision: &mut ContainerDecision,
) -> Decided<UserNamespace> {
    let abilities = Abilities::of(pod);
    let security = Security::of_container(container);
    if chosen_by == ChosenBy::Shim {
        abilities.admit_container(&security)?;
    }
    if chosen_by == ChosenBy::Shim || pod.is_under_policy() {
        security.refuse_privileged()?;
    }
    abilities.require_user_namespaces()?;
    security.check_ids(&mapping, pod.allocator())?;

    let mapping_of = |mount: &Mount| chosen_by.mapping_of(mount, &mapping);
    let mut volumes = Volumes::examine(pod, container, facts, mapping_of)?;
    let mut plan = UserNamespace {
        mapping,
        assigned: chosen_by != ChosenBy::Kubelet,
        ..UserNamespace::default()
    };
    if pod.is_under_policy() {
        abilities.admit_to_mounting(&security)?;
    }
    volumes.route(&mut plan)?;
    // A pod that has asked the kubelet for its namespace gets what the runtime gives such pods.
    if pod.is_isolated_by_shim() {
        plan.adjustments = adjustments::decide(pod, container, facts, volumes.with_submounts())?;
        plan.adjustments
            .losses
            .extend(volumes.losses(&plan.mapping)?);
    }
    volumes.guard_syncfs(&mut plan.adjustments);
    decision.fuse_volumes.extend(volumes.behind_fuse()?);
    if Security::of_sandbox(&pod.config).has_nodes_network() {
        let loss =
            "hostNetwork: ports below 1024, raw sockets, and reading its own cgroup's limits";
        plan.adjustments.losses.push(loss.into());
    }
    let warning = image_volumes::decide(pod, container, facts, &mut plan)?;
    decision.warnings.extend(warning);
    Ok(plan)
}

/// A container follows its sandbox, whatever the mode, the policy or the state is by now. `None`
/// if the shim has nothing to write and nothing to check.
fn choose_mapping(
    pod: &Pod,
    container: &ContainerConfig,
) -> Result<Option<(IdMapping, ChosenBy)>, Refusal> {
    let has_range = pod.sandbox.range.is_some();
    let is_honoured = has_range || pod.runtime.user_namespaces;
    let sandboxes = pod.sandbox.mapping().filter(|_| is_honoured);
    let Some(sent) = sent_mapping(container.namespace_options()) else {
        return Ok(sandboxes.map(|mapping| (mapping, ChosenBy::Shim)));
    };
    match sandboxes {
        Some(own) if own != sent => {
            let pod_sent = sent_mapping(pod.config.namespace_options());
            if has_range && pod_sent.as_ref() == Some(&sent) {
                return Ok(Some((own, ChosenBy::ShimInPlaceOfKubelet)));
            }
            let sent = describe(&sent);
            let own = describe(&own);
            let reason = format!("it asks for {sent}, and its pod has {own}");
            Err(Refusal::invalid_argument(reason).way_out("send the pod's mapping, or none"))
        }
        Some(own) if has_range => Ok(Some((own, ChosenBy::Shim))),
        own => {
            let runtime = &pod.runtime;
            let is_enforced =
                pod.policy.enforces(Feature::Userns) && runtime.family != Family::Other;
            // CRI-O forgets the namespace when it restarts, and containerd 1.7 maps no volume.
            let needs_help =
                runtime.family == Family::CriO || pod.has_wrapper && !runtime.id_mapped_mounts;
            let is_planned = is_enforced || own.is_some() && needs_help;
            Ok(is_planned.then_some((sent, ChosenBy::Kubelet)))
        }
    }
}

impl ChosenBy {
    /// The mapping that `mount` is to have, in a container that has `own`.
    fn mapping_of(self, mount: &Mount, own: &IdMapping) -> Option<IdMapping> {
        match self {
            Self::Shim => Some(own.clone()),
            _ if mount.uid_mappings.is_empty() => None,
            Self::ShimInPlaceOfKubelet => Some(own.clone()),
            Self::Kubelet => Some(mapping(&mount.uid_mappings, &mount.gid_mappings)),
        }
    }
}

fn describe(mapping: &IdMapping) -> String {
    let [uids, gids] =
        [&mapping.uids, &mapping.gids].map(|spans| joined(spans.iter().take(5), ", "));
    format!("host uids {uids} and gids {gids}")
}

#[cfg(test)]
mod tests {
    use cri_shim_proto::cri::{Capability, NamespaceMode};

    use super::*;
    use crate::policy::Mode;
    use crate::testing::{Case, KUBELETS_RANGE, OWN_VOLUME, RANGE, range, with_ids};

    #[test]
    fn a_container_follows_its_sandbox_in_every_mode() {
        for mode in [Mode::Enforce, Mode::Audit, Mode::Off] {
            let mut case = Case::isolated();
            case.pod.policy.mode = mode;
            case.pod.policy.userns.auto_namespaces.clear();
            case.mount(OWN_VOLUME, "/data");
            let planned = case.namespace();
            assert!(planned.assigned, "{mode:?}");
            assert_eq!(planned.mapping, range(RANGE).mapping());
            assert_eq!(planned.mounts[0].mapping, planned.mapping);
        }
    }

    #[test]
    fn one_that_omits_the_kubelets_mapping_gets_it() {
        let mut case = Case::plain().with_kubelets_ids();
        case.context().namespace_options = None;
        let planned = case.namespace();
        assert!(planned.assigned);
        assert_eq!(planned.mapping, range(KUBELETS_RANGE).mapping());
    }

    #[test]
    fn a_pod_that_was_moved_has_the_shims_range_wherever_the_kubelet_named_its_own() {
        let mut case = Case::plain().with_kubelets_ids();
        case.pod.sandbox.assign(Some(range(RANGE)));
        case.mapped_mount(OWN_VOLUME, "/data");
        case.mount("/etc", "/plain");
        let planned = case.namespace();
        assert_eq!(planned.mapping, range(RANGE).mapping());
        assert_eq!(planned.mounts.len(), 1);
        assert_eq!(planned.mounts[0].mapping, planned.mapping);
    }

    #[test]
    fn any_other_mapping_is_refused() {
        for mut case in [Case::isolated(), Case::plain().with_kubelets_ids()] {
            case.context().namespace_options = Some(with_ids("9000000:65536"));
            case.refused_for("it asks for host uids 9000000:65536");
        }
    }

    #[test]
    fn the_kubelets_mapping_is_checked_under_enforcement_or_where_the_runtime_needs_help() {
        for (mode, runtime, version, is_planned) in [
            (Mode::Enforce, "containerd", "2.4.0", true),
            (Mode::Enforce, "docker", "27.0.0", false),
            (Mode::Off, "containerd", "2.4.0", false),
            (Mode::Off, "containerd", "1.7.24", true),
            (Mode::Off, "cri-o", "1.36.3", true),
        ] {
            let case = Case::plain().on(runtime, version);
            let mut case = case.with_kubelets_ids().with_wrapper();
            case.pod.policy.mode = mode;
            let assigned = case.plan().user_namespace.map(|planned| planned.assigned);
            assert_eq!(assigned, is_planned.then_some(false), "{mode:?} {version}");
        }
    }

    #[test]
    fn a_pod_that_predates_the_policy_runs_with_a_warning() {
        let mut case = Case::isolated();
        case.pod.sandbox.range = None;
        let decision = case.decide().unwrap();
        assert_eq!(decision.plan.user_namespace, None);
        assert_eq!(decision.warnings, [Warning::PredatesPolicy]);
    }

    #[test]
    fn privilege_and_mounting_are_refused() {
        let mut case = Case::isolated();
        case.context().capabilities = Some(Capability {
            add_capabilities: vec!["SYS_ADMIN".into()],
            ..Capability::default()
        });
        case.refused_for("with SYS_ADMIN it could make");
        let mut case = case.with_wrapper();
        assert!(case.namespace().host_mounts.locks_read_only);
        case.context().privileged = true;
        case.refused_for("because it is privileged");
    }

    #[test]
    fn a_running_pod_keeps_the_nodes_network_and_hears_what_it_loses() {
        let mut case = Case::isolated();
        let options = case.context().namespace_options.get_or_insert_default();
        options.set_network(NamespaceMode::Node);
        case.sandbox_context().namespace_options = case.context().namespace_options.clone();
        assert!(case.namespace().adjustments.losses[0].starts_with("hostNetwork"));
        case.pod.sandbox.id.clear();
        case.refused_for("it shares the node's network namespace");
    }
}

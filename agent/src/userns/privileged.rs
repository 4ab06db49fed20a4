//! `privileged: true` under the policy: every right within the pod, and none over the node.
//!
//! Such a container is built up from an ordinary one. Whatever a runtime adds to its own privileged
//! containers, today or in a later release, is then never there to be taken away.

use std::path::Path;

use cri_shim_proto::cri::{ContainerConfig, Mount};

use super::admission::Security;
use super::needs_wrapper;
use crate::Refusal;
use crate::facts::{Decided, Facts, Verdict};
use crate::plan::{CGROUP_MOUNT, FUSE, Privileged, TUN, UserNamespace};
use crate::pod::Pod;
use crate::runtime::OciRuntime;

/// Cgroups take kernel memory that no limit of the pod counts. systemd needs about 30, and an
/// engine one or two for each container.
const MAX_CGROUPS: u32 = 1000;

/// The node's paths whose devices its device cgroup allows without a grant.
const OPEN_DEVICES: [&str; 10] = [
    FUSE,
    TUN,
    "/dev/net",
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
];

/// Whether a mount asks for the node's cgroups where the container has its own, as the pods that run
/// kind or systemd do.
pub fn is_cgroup_mount(mount: &Mount) -> bool {
    [&mount.host_path, &mount.container_path]
        .iter()
        .all(|path| Path::new(path) == Path::new(CGROUP_MOUNT))
}

/// Whether it asks to be privileged, and the operator allows that in its namespace.
pub(super) fn is_granted(pod: &Pod, container: &ContainerConfig) -> bool {
    container.is_privileged()
        && pod.is_under_policy()
        && pod.policy.userns.allows_privileged(pod.config.namespace())
}

/// The container that the other rules judge. Its capabilities go, since it gets all of them.
pub(super) fn as_ordinary(container: &ContainerConfig) -> ContainerConfig {
    let mut ordinary = container.clone();
    ordinary.mounts.retain(|mount| !is_cgroup_mount(mount));
    let linux = ordinary.linux.get_or_insert_default();
    let context = linux.security_context.get_or_insert_default();
    context.privileged = false;
    context.capabilities = None;
    ordinary
}

/// Refuses what would give it something of the node's. `ordinary` is from [`as_ordinary`].
pub(super) fn admit(pod: &Pod, ordinary: &ContainerConfig, facts: &Facts) -> Decided<()> {
    if !pod.has_wrapper {
        return Err(needs_wrapper("it can be privileged in its pod only").into());
    }
    // The operator may allow that to other isolated pods. It brings the node's own /sys.
    if Security::of_sandbox(&pod.config).has_nodes_network()
        || Security::of_container(ordinary).has_nodes_network()
    {
        let reason =
            "it cannot be privileged in its pod only, because it shares the node's network";
        let refusal = Refusal::failed_precondition(reason).way_out("remove hostNetwork");
        return Err(refusal.or_exempt_it().into());
    }
    let volumes = Vec::from_iter(ordinary.mounts.iter().filter(|m| !m.host_path.is_empty()));
    let findings = facts.mounts(volumes.iter().map(|mount| &mount.host_path))?;
    for (mount, found) in volumes.iter().zip(findings) {
        let path = &mount.container_path;
        // The rules for host paths refuse one that cannot be resolved, and `/` too.
        let sources = found.source.iter().flat_map(|source| source.origins());
        let reason = if sources.into_iter().any(holds_cgroups) {
            format!("its volume {path} holds the node's cgroups")
        } else if holds_cgroups(&Path::new("/").join(path)) {
            format!("its volume {path} would hide its own cgroups")
        } else {
            continue;
        };
        let reason = format!("it cannot be privileged in its pod only, because {reason}");
        let way_out =
            format!("remove that mount, since it has cgroups of its own at {CGROUP_MOUNT}");
        return Err(Refusal::failed_precondition(reason).way_out(way_out).into());
    }
    Ok(())
}

fn holds_cgroups(path: &Path) -> bool {
    path.starts_with("/sys")
        && (path.starts_with(CGROUP_MOUNT) || Path::new(CGROUP_MOUNT).starts_with(path))
}

/// Adds to the plan of the ordinary container. `container` is as it was sent.
pub(super) fn grant(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    plan: &mut UserNamespace,
) -> Decided<()> {
    let mounts = container.mounts.iter().map(|mount| &mount.container_path);
    let devices = container.devices.iter().map(|d| &d.container_path);
    let taken = mounts.chain(devices);
    let is_free = |device: &&str| {
        !taken
            .clone()
            .any(|path| Path::new(device).starts_with(path))
    };
    let devices = Vec::from_iter([FUSE, TUN].into_iter().filter(is_free).map(String::from));
    // crun makes nodes that belong to the pod by itself.
    if pod.oci_runtime() != Some(OciRuntime::Crun) {
        plan.adjustments.devices.extend(devices.iter().cloned());
    }
    let losses = closed_devices(container, facts)?;
    plan.adjustments.losses.extend(losses);
    plan.privileged = Some(Privileged {
        max_cgroups: facts.has_cgroup_v2()?.then_some(MAX_CGROUPS),
        devices,
        replaces_cgroup_mount: container.mounts.iter().any(is_cgroup_mount),
    });
    Ok(())
}

/// Privilege on the node opens a device that comes as a hostPath. Here the mount alone does not,
/// and the container would learn that only from a failed `open`.
fn closed_devices(container: &ContainerConfig, facts: &Facts) -> Decided<Vec<String>> {
    let is_volume = |mount: &&Mount| !mount.host_path.is_empty() && !is_cgroup_mount(mount);
    let volumes = Vec::from_iter(container.mounts.iter().filter(is_volume));
    let findings = facts.mounts(volumes.iter().map(|mount| &mount.host_path))?;
    let mut losses = Vec::new();
    for (mount, found) in volumes.iter().zip(findings) {
        let Ok(source) = &found.source else { continue };
        let is_in_dev = matches!(&found.verdict, Verdict::Unsupported(kind) if kind == "devtmpfs");
        let mut granted = container.devices.iter().map(|device| &device.host_path);
        let is_open = OPEN_DEVICES
            .iter()
            .any(|path| source.real == Path::new(path))
            || granted.any(|path| source.real.starts_with(path));
        if (is_in_dev || source.permissions.is_device()) && !is_open {
            losses.push(format!(
                "opening a device through its volume {}, unless a device plugin grants that device",
                mount.container_path
            ));
        }
    }
    Ok(losses)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use cri_shim_proto::cri::{Device, Int64Value, MountPropagation, NamespaceMode};

    use super::*;
    use crate::policy::Mode;
    use crate::testing::{Case, OWN_VOLUME, POOL, range};
    use crate::userns::ANNOTATION;
    use crate::userns::id_range::HostIdsRequest;
    use crate::userns::labels::Coverage;

    /// Only `privileged_namespaces` covers it.
    fn listed() -> Case {
        let mut case = Case::isolated().with_wrapper();
        let userns = &mut case.pod.policy.userns;
        userns.privileged_namespaces = std::mem::take(&mut userns.auto_namespaces);
        case.context().privileged = true;
        case
    }

    #[test]
    fn a_listed_namespace_gets_it_whoever_chose_the_ids() {
        for case in [listed(), listed().with_kubelets_ids()] {
            let plan = case.plan();
            let text = "privileged in the pod only, with up to 1000 cgroups of its own";
            assert!(plan.to_string().contains(text), "{plan}");
            assert!(plan.needs_wrapper());
            let planned = case.namespace();
            assert!(planned.host_mounts.locks_read_only && planned.changes_request());
            assert_eq!(planned.adjustments.devices, [FUSE, TUN]);
        }
        let planned = listed().with_crun().namespace();
        assert!(planned.adjustments.devices.is_empty());
        assert_eq!(planned.privileged.unwrap().devices, [FUSE, TUN]);
    }

    #[test]
    fn the_pods_other_containers_gain_nothing() {
        let mut case = listed();
        case.context().privileged = false;
        assert_eq!(case.plan(), Case::isolated().with_wrapper().plan());
        case.mount(CGROUP_MOUNT, CGROUP_MOUNT);
        case.refused_for("the node's /sys/fs/cgroup");
    }

    #[test]
    fn no_pattern_label_or_annotation_grants_it_but_the_key() {
        let unlisted = || {
            let mut case = listed();
            case.pod.policy.userns.privileged_namespaces = vec!["other".into()];
            case
        };
        let mut by_pattern = unlisted();
        by_pattern
            .pod
            .policy
            .userns
            .auto_namespaces
            .push("*".into());
        by_pattern.refused_for("[userns] privileged_namespaces");
        by_pattern
            .with_kubelets_ids()
            .refused_for("privileged_namespaces");
        let mut by_label = unlisted();
        by_label.pod.policy.labelled = Arc::new([("tenant".into(), Coverage::Enforce)].into());
        by_label.refused_for("privileged_namespaces");
        let mut by_annotation = unlisted();
        let annotations = &mut by_annotation.pod.config.annotations;
        annotations.insert(ANNOTATION.into(), "auto".into());
        by_annotation.refused_for("privileged_namespaces");
    }

    #[test]
    fn a_running_pod_loses_it_with_the_policy_that_guards_its_host_paths() {
        let mut exempt = listed();
        exempt
            .pod
            .policy
            .userns
            .exempt_namespaces
            .push("ten*".into());
        exempt.refused_for("because it is privileged");
        let mut audited = listed();
        audited.pod.policy.mode = Mode::Audit;
        audited.refused_for("because it is privileged");
    }

    #[test]
    fn an_audit_forecasts_it() {
        let mut case = listed();
        case.pod.sandbox.range = None;
        case.pod.policy.mode = Mode::Audit;
        assert!(case.plan().is_empty());
        case.pod = case.pod.as_enforced();
        assert_eq!(case.namespace().mapping.uids[0].count, 262_144);
        assert!(case.plan().privileged().is_some());
    }

    #[test]
    fn only_a_listed_namespace_has_the_larger_range() {
        let asks_for = |case: &Case, count| {
            let request = HostIdsRequest::of_pool(case.pod.key(), range(POOL), count);
            assert_eq!(case.decide_sandbox().unwrap().host_ids, Some(request));
        };
        let mut case = listed();
        asks_for(&case, 262_144);
        case.pod.policy.userns.ids_per_pod = 524_288;
        asks_for(&case, 524_288);
        let mut other = Case::isolated();
        other
            .pod
            .policy
            .userns
            .privileged_namespaces
            .push("ci".into());
        asks_for(&other, 65_536);

        let mut case = listed();
        case.sandbox_context().run_as_user = Some(Int64Value { value: 262_144 });
        let refusal = case.decide_sandbox().unwrap_err().to_string();
        assert!(
            refusal.contains("privileged_ids_per_pod = 327680"),
            "{refusal}"
        );
    }

    #[test]
    fn what_would_reach_the_node_is_refused() {
        let mut case = listed();
        case.pod.has_wrapper = false;
        case.refused_for("which takes cri-shim-oci");

        let mut case = listed();
        case.pod.policy.allows_host_network = true;
        let options = case
            .sandbox_context()
            .namespace_options
            .get_or_insert_default();
        options.set_network(NamespaceMode::Node);
        case.refused_for("it shares the node's network");

        for mut case in [listed(), listed().with_kubelets_ids()] {
            let mount = case.mount(OWN_VOLUME, "/data");
            mount.set_propagation(MountPropagation::PropagationBidirectional);
            case.refused_for("/data is bidirectional");
        }
        for (source, path, words) in [
            ("/etc", "/host", "would let it write to the node's /etc"),
            ("/sys", "/host", "holds the node's cgroups"),
            ("/sys/fs/cgroup", "/host", "holds the node's cgroups"),
            (
                "/sys/fs/cgroup/cpu",
                "/sys/fs/cgroup/cpu",
                "holds the node's",
            ),
            (OWN_VOLUME, "/sys/fs/cgroup", "would hide its own cgroups"),
        ] {
            let mut case = listed();
            case.mount(source, path);
            case.refused_for(words);
        }
    }

    #[test]
    fn the_nodes_cgroup_mount_becomes_its_own() {
        let mut case = listed();
        case.mount("/sys/fs/cgroup/", CGROUP_MOUNT);
        let planned = case.namespace();
        assert!(planned.mounts.is_empty() && planned.unmapped.is_empty());
        assert!(planned.privileged.unwrap().replaces_cgroup_mount);
    }

    #[test]
    fn a_device_that_the_request_brings_is_left_to_it() {
        let mut case = listed();
        case.mount(OWN_VOLUME, "/dev/net");
        assert_eq!(case.namespace().adjustments.devices, [FUSE]);
    }

    #[test]
    fn a_device_that_only_a_host_path_brings_is_named_as_lost() {
        let mounting = |path: &str, mode| {
            let mut case = listed();
            case.pod.policy.userns.host_paths = vec![path.to_owned()].try_into().unwrap();
            case.mount(path, "/mounted");
            case.node.finding(path).verdict = Verdict::Unsupported("devtmpfs".into());
            case.node.source(path).permissions.mode = Some(mode);
            case
        };
        let losses = |case: &Case| case.namespace().adjustments.losses;
        let mut kvm = mounting("/dev/kvm", 0o020_660);
        for case in [&kvm, &mounting("/dev/dri", 0o040_755)] {
            assert!(losses(case)[0].starts_with("opening a device through its volume /mounted"));
        }
        assert!(losses(&mounting(FUSE, 0o020_666)).is_empty());
        kvm.container.devices.push(Device {
            host_path: "/dev/kvm".into(),
            container_path: "/dev/kvm".into(),
            permissions: "rw".into(),
        });
        assert!(losses(&kvm).is_empty());
    }

    #[test]
    fn under_cgroup_v1_the_plan_says_that_there_is_no_cap() {
        let mut case = listed();
        case.node.has_cgroup_v1 = true;
        assert!(case.plan().to_string().contains("cgroup v1 cannot cap"));
    }
}

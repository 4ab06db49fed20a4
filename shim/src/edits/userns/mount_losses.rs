//! Gathers what bears on the things that a container loses of its volumes.

use cri_shim_agent::userns::mount_losses::Volume;
use cri_shim_oci::OciRuntime;
use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::{Mount, MountPropagation};

use crate::edits::Pod;
use crate::node::mount_probe::Finding;

pub(super) fn of(
    pod: &Pod,
    mounts: &[&Mount],
    findings: &[Finding],
    plan: &UserNamespace,
) -> Vec<String> {
    let is_runc = pod.oci_runtime() == Some(OciRuntime::Runc);
    let losses = |(mount, found): (&&Mount, &Finding)| {
        let path = &mount.container_path;
        let volume = Volume {
            path,
            is_mapped_and_propagates: mount.propagation() != MountPropagation::PropagationPrivate
                && plan.mounts.iter().any(|mapped| mapped.path == *path),
            forbids_programs: found.forbids_programs,
        };
        volume.losses(is_runc)
    };
    mounts.iter().zip(findings).flat_map(losses).collect()
}

//! A hostPath that names a device, or a directory of them. The kernel cannot id-map it, so it is
//! bound as it is, and the wrapper covers each closed device with a node of the pod's own.

use std::path::Path;

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::host_paths::{Source, is_pod_volume};
use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::Mount;

use crate::edits::Pod;
use crate::error::CallError;
use crate::node::mount_probe::{Finding, Verdict};

const DEVTMPFS: &str = "devtmpfs";
/// Where every node has the filesystems that cannot be id-mapped.
const USUAL_MOUNTS: [(&str, &str); 3] = [("/dev", DEVTMPFS), ("/proc", "proc"), ("/sys", "sysfs")];

/// Takes them out of the plan's id-mapped mounts.
pub(super) fn plan(
    pod: &Pod,
    mounts: &[&Mount],
    findings: &[Finding],
    plan: &mut UserNamespace,
) -> Result<(), CallError> {
    for (mount, found) in mounts.iter().zip(findings) {
        let path = &mount.container_path;
        let is_mapped = plan.mounts.iter().any(|mapped| mapped.path == *path);
        let Some(source) = devices_at(pod, found).filter(|_| is_mapped) else {
            continue;
        };
        if !source.permissions.is_open_device() {
            if !pod.has_wrapper {
                return Err(Refusal::failed_precondition(format!(
                    "in a user namespace its volume {path} ({}) needs device nodes of its own, \
                 which takes cri-shim-oci",
                    mount.host_path
                ))
                .way_out("install that and re-create the pod")
                .into());
            }
            plan.host_mounts.device_mounts.push(path.clone());
        }
        plan.mounts.retain(|mapped| mapped.path != *path);
        plan.unmapped.push(path.clone());
    }
    Ok(())
}

/// The filesystem of a mount that the pod could not be root on, even if the operator allowed it.
pub(super) fn kernel_filesystem<'a>(pod: &Pod, found: &'a Finding) -> Option<&'a str> {
    // A newer kernel can map tmpfs, and that refusal says so.
    let is_lasting = |filesystem: &&str| *filesystem != "tmpfs" && !found.verdict.takes_a_layer();
    unmappable_filesystem(pod, found)
        .filter(|filesystem| is_lasting(filesystem) && devices_at(pod, found).is_none())
}

/// The source, if it is a device that cannot be id-mapped, or a directory of them.
fn devices_at<'a>(pod: &Pod, found: &'a Finding) -> Option<&'a Source> {
    let source = found.source.as_ref().ok()?;
    let filesystem = unmappable_filesystem(pod, found)?;
    // A device that a tenant has put into its own volume is not the node's.
    let is_in_volume = source.bound_from.is_some() || is_pod_volume(&source.real);
    (filesystem == DEVTMPFS || source.permissions.is_device() && !is_in_volume).then_some(source)
}

fn unmappable_filesystem<'a>(pod: &Pod, found: &'a Finding) -> Option<&'a str> {
    if let Verdict::Unsupported(filesystem) = &found.verdict {
        return Some(filesystem);
    }
    pod.imagined_binds.as_ref()?;
    let path = found.source.as_ref().ok()?.origins().next()?;
    let usual = USUAL_MOUNTS.iter().find(|(dir, _)| path.starts_with(dir));
    let (_, filesystem) = usual.filter(|_| !path.starts_with(Path::new("/dev/shm")))?;
    Some(filesystem)
}

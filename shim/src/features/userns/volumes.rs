//! Whether a container's volumes can be id-mapped, and by whom.

use cri_shim_proto::cri::Mount;
use tracing::{debug, info};

use crate::features::Pod;
use crate::refusal::Refusal;
use crate::runtime::mount_probe::{self, PATIENCE, Verdict};

/// Whether the wrapper is to do the mapping. Refuses `volumes` that nobody would map.
pub(super) async fn wrapper_maps(pod: Pod<'_>, volumes: &[&Mount]) -> Result<bool, Refusal> {
    if pod.runtime.id_mapped_mounts {
        return Ok(false);
    }
    let missing = if pod.has_wrapper {
        match pod.runtime.wrapped_runtime_maps(pod.handler).await {
            Some((binary, false)) => format!(
                "{} cannot do; that takes runc 1.2 or crun 1.9",
                binary.display()
            ),
            _ => return Ok(true),
        }
    } else {
        format!(
            "{} cannot do; install cri-shim-oci and re-create the pod, or upgrade to \
             containerd 2.0 or CRI-O 1.27",
            pod.runtime.name
        )
    };
    match volumes.first() {
        Some(volume) => Err(Refusal::Unmet(format!(
            "its volume {} must be id-mapped, which {missing}",
            volume.container_path
        ))),
        None => Ok(false),
    }
}

/// Refuses a volume that the kernel will not map. One that it could not be asked about is left
/// to the runtime and the read-back.
pub(super) async fn check_filesystems(volumes: &[&Mount]) -> Result<(), Refusal> {
    let paths = |mount: &&Mount| (mount.container_path.clone(), mount.host_path.clone());
    let volumes = Vec::from_iter(volumes.iter().map(paths));
    let verdicts = mount_probe::ask(volumes.iter().map(|(_, source)| source.into()).collect());
    judge(&volumes, verdicts.await)
}

fn judge(volumes: &[(String, String)], verdicts: Vec<Verdict>) -> Result<(), Refusal> {
    let mut unasked = None;
    for ((path, source), verdict) in volumes.iter().zip(verdicts) {
        let fault = match verdict {
            Verdict::Mappable => {
                debug!(source, "can be id-mapped");
                continue;
            }
            Verdict::Unknown(reason) => {
                unasked = unasked.or(Some((source, reason)));
                continue;
            }
            Verdict::Unsupported(filesystem) if filesystem == "tmpfs" => {
                "is on tmpfs, which this kernel cannot id-map; that takes Linux 6.3".into()
            }
            Verdict::Unsupported(filesystem) => format!(
                "is on {filesystem}, which this kernel cannot id-map; move it to a filesystem \
                 such as ext4, xfs or btrfs, or run the pod without a user namespace"
            ),
            Verdict::AlreadyMapped => {
                "is an id-mapped mount already; name the folder that it was made from".into()
            }
            Verdict::KernelTooOld => "must be id-mapped, which this kernel cannot do; that \
                                      takes Linux 5.12, and 6.3 for secrets"
                .into(),
            Verdict::Hung => format!(
                "has not answered for {} seconds; mend or unmount its filesystem",
                PATIENCE.as_secs()
            ),
        };
        return Err(Refusal::Unmet(format!(
            "its volume {path} ({source}) {fault}"
        )));
    }
    if let Some((source, reason)) = unasked {
        info!(source, reason, "cannot tell whether it can be id-mapped");
    }
    Ok(())
}

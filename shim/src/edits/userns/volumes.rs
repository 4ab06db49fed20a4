//! Whether a container's volumes can be id-mapped, and by whom.

use std::path::Path;
use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::high_ids::{IdCheck, Use};
use cri_shim_agent::userns::host_paths::Source;
use cri_shim_agent::userns::layers::{MOUNTPOINT_S3, S3_DRIVER};
use cri_shim_fuse::DEVICE;
use cri_shim_oci::plan::{MappedMount, UserNamespace};
use cri_shim_proto::cri::{ContainerConfig, Mount};
use tracing::{debug, info};

use super::layers;
use crate::edits::{IMAGINED_REMOTE, Pod};
use crate::error::CallError;
use crate::node::mount_probe::{self, Finding, TIMEOUT, Verdict};
use crate::state::fuse_mounts::FuseMounts;

/// Whether the wrapper is to do the mapping. Refuses `volumes` that nobody would map.
pub(super) async fn wrapper_maps(pod: &Pod, volumes: &[MappedMount]) -> Result<bool, CallError> {
    if pod.runtime.id_mapped_mounts {
        return Ok(false);
    }
    let missing = if pod.has_wrapper {
        match match pod.runtime.wrapper(&pod.sandbox.handler) {
            Some(w) => crate::node::runtime::maps_mounts(&w.link)
                .await
                .map(|maps| (&w.oci_runtime, maps)),
            None => None,
        } {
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
        Some(volume) => Err(Refusal::failed_precondition(format!(
            "its volume {} must be id-mapped, which {missing}",
            volume.path
        ))
        .into()),
        None => Ok(false),
    }
}

/// What the kernel says of each mount's host path. One that hangs is refused.
pub(in crate::edits) async fn examine(
    pod: &Pod,
    mounts: &[&Mount],
) -> Result<Vec<Finding>, CallError> {
    if let Some(binds) = &pod.imagined_binds {
        let imagine = |mount: &&Mount| Finding {
            forbids_programs: false,
            verdict: match mount.host_path.split_once(IMAGINED_REMOTE) {
                Some((_, kind)) if kind.starts_with(S3_DRIVER) => {
                    Verdict::UploadsByProcess(MOUNTPOINT_S3.into())
                }
                Some(_) => Verdict::Unsupported("nfs".into()),
                None => Verdict::Mappable,
            },
            origin: Err(String::new()),
            ownership: None,
            submounts: Vec::new(),
            source: Ok(Source {
                bound_from: binds
                    .get(&mount.host_path)
                    .map(|from| vec![Source::as_written(Path::new(from)).real]),
                ..Source::as_written(Path::new(&mount.host_path))
            }),
        };
        return Ok(mounts.iter().map(imagine).collect());
    }
    let findings = mount_probe::ask(
        mounts
            .iter()
            .map(|mount| (&mount.host_path).into())
            .collect(),
    )
    .await;
    let found = mounts.iter().copied().zip(&findings);
    check_filesystems(found.filter(|(_, found)| found.verdict == Verdict::Hung))?;
    Ok(findings)
}

/// Refuses a volume that the kernel will not map. One that it could not be asked about is left
/// to the runtime and verification.
pub(super) fn check_filesystems<'a>(
    volumes: impl Iterator<Item = (&'a Mount, &'a Finding)>,
) -> Result<(), CallError> {
    let mut unasked = None;
    let filesystems = volumes.flat_map(|(mount, found)| {
        let below = found
            .submounts
            .iter()
            .map(|(point, verdict)| (point.as_path(), verdict));
        let all = [(Path::new(&mount.host_path), &found.verdict)]
            .into_iter()
            .chain(below);
        all.map(|(source, verdict)| (&mount.container_path, source.display().to_string(), verdict))
    });
    // What a layer could serve is to blame only if nothing else stood in the layer's way.
    let mut filesystems = Vec::from_iter(filesystems);
    filesystems.sort_by_key(|(_, _, verdict)| verdict.takes_a_layer());
    for (path, source, verdict) in filesystems {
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
            verdict if verdict.takes_a_layer() && !Path::new(DEVICE).exists() => format!(
                "{}, so it takes a FUSE layer, and this node has no {DEVICE}; run `modprobe fuse`, or move it to a filesystem such as ext4, xfs or btrfs",
                match verdict {
                    Verdict::Unsupported(filesystem) =>
                        format!("is on {filesystem}, which this kernel cannot id-map"),
                    _ => "is an id-mapped mount already".into(),
                }
            ),
            Verdict::Unsupported(filesystem) => format!(
                "is on {filesystem}, which this kernel cannot id-map; move it to a filesystem \
                 such as ext4, xfs or btrfs, or run the pod without a user namespace"
            ),
            Verdict::UploadsByProcess(filesystem) => format!(
                "is on {filesystem}, which cannot be id-mapped and would lose uploads behind a \
                 FUSE layer; make the volume itself read-only, or run the pod without a user \
                 namespace"
            ),
            Verdict::AlreadyMapped => {
                "is an id-mapped mount already; name the directory that it was made from".into()
            }
            Verdict::KernelTooOld => "must be id-mapped, which this kernel cannot do; that \
                                      takes Linux 5.12, and 6.3 for secrets"
                .into(),
            Verdict::Hung => format!(
                "has not answered for {} seconds; repair or unmount its filesystem",
                TIMEOUT.as_secs()
            ),
        };
        return Err(
            Refusal::failed_precondition(format!("its volume {path} ({source}) {fault}")).into(),
        );
    }
    if let Some((source, reason)) = unasked {
        info!(source, reason, "cannot tell whether it can be id-mapped");
    }
    Ok(())
}

/// Refuses a volume that is closed to the pod because its owner is above the pod's range.
pub(super) fn check_owners(
    pod: &Pod,
    mounts: &[&Mount],
    findings: &[Finding],
    plan: &mut UserNamespace,
) -> Result<(), CallError> {
    let mut check = IdCheck::new(&plan.mapping, pod.allocator());
    for (mount, found) in mounts.iter().zip(findings) {
        let path = &mount.container_path;
        let is_layered = plan.layered.contains(path);
        let is_shifted = is_layered || plan.mounts.iter().any(|mapped| mapped.path == *path);
        let used = if mount.readonly {
            Use::ReadOnly
        } else if is_layered {
            Use::WritableByMode
        } else {
            Use::Writable
        };
        if let Some(owner) = found.ownership.filter(|_| is_shifted) {
            check.directory(&format!("volume {path}"), owner, used);
        }
    }
    plan.adjustments.losses.extend(check.finish()?);
    Ok(())
}

/// Gives a layer to a `mount` that is not in the request, and returns the path to mount instead.
pub(in crate::edits) async fn layer_for(
    all: &Arc<FuseMounts>,
    pod: &Pod,
    container: &ContainerConfig,
    mount: &Mount,
    found: &Finding,
    namespace: &UserNamespace,
) -> Result<String, CallError> {
    let mut alone = namespace.clone();
    alone.real_paths.clear();
    alone.mounts = vec![MappedMount {
        path: mount.container_path.clone(),
        mapping: namespace.mapping.clone(),
    }];
    let chosen = layers::choose(pod, &[mount], std::slice::from_ref(found), &mut alone);
    layers::provide(all, pod, container, chosen, &mut alone).await?;
    // A dry run starts no layer.
    let layer = alone.real_paths.remove(&mount.host_path);
    Ok(layer.unwrap_or_else(|| mount.host_path.clone()))
}

//! A pod under the policy is root on its own volumes, and on nothing else.

use std::path::Path;

use cri_shim_agent::userns::host_paths::{Access, HostMount, HostPaths};
use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::Mount;
use tokio::sync::OnceCell;

use crate::edits::Pod;
use crate::node::mount_probe::{self, Finding};
use crate::refusal::Refusal;

/// Takes the node's own files out of the plan's id-mapped mounts, and refuses them if writable.
pub(super) async fn restrict(
    pod: &Pod,
    mounts: &[&Mount],
    findings: &[Finding],
    plan: &mut UserNamespace,
) -> Result<(), Refusal> {
    let (globs, real_globs, mut own) = (&pod.policy.userns.host_paths, OnceCell::new(), Vec::new());
    for (mount, found) in mounts.iter().zip(findings) {
        let (path, sent) = (&mount.container_path, Path::new(&mount.host_path));
        let source = found.source.as_ref().map_err(|reason| {
            Refusal::FailedPrecondition(format!(
                "cannot tell where its volume {path} ({}) leads: {reason}",
                sent.display()
            ))
        })?;
        let judged = HostMount {
            container_path: path,
            host_path: sent,
            is_read_only: mount.readonly,
        };
        let mut access = judged.access(source, pod.config.uid(), globs);
        if access != Ok(Access::IdMapped) && pod.imagined_binds.is_none() {
            let real_globs = real_globs.get_or_init(|| follow_links(globs)).await;
            access = judged.access(source, pod.config.uid(), real_globs);
        }
        if access? == Access::IdMapped {
            own.push(Path::new(path));
            // The runtime gets the path that was judged, so a link cannot be turned meanwhile.
            if source.real != sent {
                let real = source.real.display().to_string();
                plan.real_paths.insert(mount.host_path.clone(), real);
            }
        } else {
            plan.unmapped.push(path.clone());
        }
    }
    // Mappings go by the path in the container.
    if let Some(path) = plan
        .unmapped
        .iter()
        .find(|path| own.contains(&Path::new(path)))
    {
        return Err(Refusal::InvalidArgument(format!(
            "it mounts both a volume of its own and a path of the node at {path}; remove one"
        )));
    }
    plan.mounts
        .retain(|mount| !plan.unmapped.contains(&mount.path));
    Ok(())
}

/// A provisioner's directory may be a link to another disk.
async fn follow_links(globs: &HostPaths) -> HostPaths {
    let findings = mount_probe::ask(globs.bases().map(Into::into).collect()).await;
    globs.with_real_bases(
        findings
            .into_iter()
            .map(|found| Some(found.source.ok()?.real)),
    )
}

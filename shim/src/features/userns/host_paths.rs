//! A pod under the policy is root on its own volumes, and on nothing else.

use std::path::Path;

use cri_shim_agent::host_paths::{HostPaths, Source};
use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::Mount;

use crate::features::Pod;
use crate::refusal::Refusal;
use crate::runtime::mount_probe::{self, Finding};

/// Takes the node's own files out of the plan's id-mapped mounts, and refuses them if writable.
pub(super) async fn restrict(
    pod: Pod<'_>,
    mounts: &[&Mount],
    findings: &[Finding],
    plan: &mut UserNamespace,
) -> Result<(), Refusal> {
    let (globs, mut real_globs, mut own) = (&pod.policy.userns.host_paths, None, Vec::new());
    for (mount, found) in mounts.iter().zip(findings) {
        let (path, sent) = (&mount.container_path, Path::new(&mount.host_path));
        let source = found.source.as_ref().map_err(|reason| {
            Refusal::Unmet(format!(
                "cannot tell where its volume {path} ({}) leads: {reason}",
                sent.display()
            ))
        })?;
        let mut is_own = source.is_own(sent, pod.config.uid()) || globs.allow(source);
        if !is_own && pod.imagined_binds.is_none() {
            if real_globs.is_none() {
                real_globs = Some(follow_links(globs).await);
            }
            is_own = real_globs.as_ref().is_some_and(|globs| globs.allow(source));
        }
        if is_own {
            own.push(Path::new(path));
            // The runtime gets the path that was judged, so a link cannot be turned meanwhile.
            if source.real != sent {
                let real = source.real.display().to_string();
                plan.real_paths.insert(mount.host_path.clone(), real);
            }
        } else if mount.readonly {
            plan.unmapped.push(path.clone());
        } else {
            return Err(Refusal::Unmet(format!(
                "its volume {path} would let it write to the node's {}; mount it read-only, or \
                 add that path to [userns] host_paths",
                describe(sent, source)
            )));
        }
    }
    // Mappings go by the path in the container.
    if let Some(path) = plan
        .unmapped
        .iter()
        .find(|path| own.contains(&Path::new(path)))
    {
        return Err(Refusal::Invalid(format!(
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
    globs.rebased(
        findings
            .into_iter()
            .map(|found| Some(found.source.ok()?.real)),
    )
}

fn describe(sent: &Path, source: &Source) -> String {
    let origin = source.bound_from.iter().flatten().next();
    match origin.unwrap_or(&source.real) {
        real if real == sent => real.display().to_string(),
        real => format!("{} (through {})", real.display(), sent.display()),
    }
}

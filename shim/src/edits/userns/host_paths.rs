//! A pod under the policy is root on its own volumes and on nothing else, and what it may only read
//! stays read-only.

use std::collections::BTreeMap;
use std::path::Path;

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::host_paths::{Access, HostMount, HostPaths, Origin, Source, Tenant};
use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::{ContainerConfig, Mount, MountPropagation};
use tokio::sync::OnceCell;

use super::device_mounts;
use crate::edits::Pod;
use crate::error::CallError;
use crate::node::mount_probe::{self, Finding};
use crate::node::runtime::Runtime;
use crate::state::fuse_mounts::FuseMountDirectory;

/// Takes the node's own files out of the plan's id-mapped mounts, and refuses those that the pod may
/// not have.
pub(super) async fn restrict(
    runtime: &Runtime,
    pod: &Pod,
    container: &ContainerConfig,
    mounts: &[&Mount],
    findings: &[Finding],
    plan: &mut UserNamespace,
) -> Result<(), CallError> {
    let judge = Judge {
        runtime,
        pod,
        container,
        real_globs: OnceCell::new(),
    };
    let mut own = Vec::new();
    for (mount, found) in mounts.iter().zip(findings) {
        let (path, sent) = (&mount.container_path, Path::new(&mount.host_path));
        let source = found.source.as_ref().map_err(|reason| {
            Refusal::failed_precondition(format!(
                "cannot tell where its volume {path} ({}) leads: {reason}",
                sent.display()
            ))
        })?;
        if judge.access(mount, found, source).await? == Access::IdMapped {
            own.push(Path::new("/").join(path));
        } else {
            keep_read_only(pod, mount, found, plan)?;
            plan.unmapped.push(path.clone());
        }
        // The runtime gets the path that was judged, so a link cannot be turned meanwhile.
        if source.real != sent {
            let real = source.real.display().to_string();
            plan.real_paths.insert(mount.host_path.clone(), real);
        }
    }
    // Mappings go by the path in the container.
    let is_own = |path: &&String| own.contains(&Path::new("/").join(path));
    if let Some(path) = plan.unmapped.iter().find(is_own) {
        return Err(Refusal::invalid_argument(format!(
            "it mounts both a volume of its own and a path of the node at {path}"
        ))
        .way_out("remove one")
        .into());
    }
    plan.mounts
        .retain(|mount| !plan.unmapped.contains(&mount.path));
    // All of the pod's containers need the lock, since one with SYS_ADMIN can enter the others.
    plan.host_mounts.locks_read_only = pod.has_wrapper;
    Ok(())
}

/// A read-only bind mount alone leaves the filesystems below it writable.
fn keep_read_only(
    pod: &Pod,
    mount: &Mount,
    found: &Finding,
    plan: &mut UserNamespace,
) -> Result<(), CallError> {
    let path = &mount.container_path;
    if pod.has_wrapper {
        return Ok(());
    }
    if pod.runtime.recursive_read_only {
        plan.host_mounts.recursive_read_only.push(path.clone());
    } else if let Some((below, _)) = found.submounts.first() {
        return Err(Refusal::failed_precondition(format!(
            "its read-only volume {path} would let it write to the node's {}, which {} \
                 cannot prevent",
            below.display(),
            pod.runtime.name
        ))
        .way_out("install cri-shim-oci and re-create the pod")
        .into());
    }
    Ok(())
}

/// Gathers the costlier facts only for a mount that needs them.
struct Judge<'a> {
    runtime: &'a Runtime,
    pod: &'a Pod,
    container: &'a ContainerConfig,
    real_globs: OnceCell<HostPaths>,
}

impl Judge<'_> {
    async fn access(
        &self,
        mount: &Mount,
        found: &Finding,
        source: &Source,
    ) -> Result<Access, CallError> {
        let pod = self.pod;
        let tenant = Tenant {
            namespace: pod.config.namespace(),
            pod_uid: pod.config.uid(),
        };
        let mut asked = HostMount {
            container_path: &mount.container_path,
            host_path: Path::new(&mount.host_path),
            is_read_only: mount.readonly,
            propagates: mount.propagation() != MountPropagation::PropagationPrivate,
            origin: self.origin_by_manifest(mount),
            kernel_filesystem: device_mounts::kernel_filesystem(pod, found),
        };
        let globs = &pod.policy.userns.host_paths;
        let access = asked.access(source, tenant, globs);
        if access == Ok(Access::IdMapped) || pod.imagined_binds.is_some() {
            return Ok(access?);
        }
        let real_globs = self.real_globs.get_or_try_init(|| follow_links(globs));
        let real_globs = real_globs.await?;
        let access = asked.access(source, tenant, real_globs);
        if access.is_err() && asked.origin == Origin::Unknown && self.had(source).await? {
            asked.origin = Origin::EarlierContainer;
            return Ok(asked.access(source, tenant, real_globs)?);
        }
        Ok(access?)
    }

    fn origin_by_manifest(&self, mount: &Mount) -> Origin {
        match self.pod.container_facts(self.container) {
            Some(facts) if facts.has_claim_at(&mount.container_path) => Origin::Claim,
            Some(_) => Origin::Manifest,
            None => Origin::Unknown,
        }
    }

    /// Whether an earlier container of the sandbox had this path. A running pod then keeps its volume
    /// through an upgrade, and while the API server is away.
    async fn had(&self, source: &Source) -> Result<bool, CallError> {
        // A dry run asks about the pod's next sandbox. A subPath's bind mount can be made anew from
        // another volume, so its path proves nothing.
        if self.pod.policy.enforces_audited || source.bound_from.is_some() {
            return Ok(false);
        }
        let mut containers = self.runtime.containers().await?;
        containers.retain(|container| container.pod_sandbox_id == self.pod.sandbox.id);
        let layers = FuseMountDirectory::new(&self.pod.policy);
        for container in containers {
            let status = self.runtime.container(&container.id).await?;
            let mut mounts = status.iter().flat_map(|status| &status.mounts);
            if mounts.any(|mount| {
                layers.as_sent(mount.host_path.as_ref()).as_ref() == Some(&source.real)
            }) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A provisioner's directory may be a link to another disk, or a bind mount from there.
async fn follow_links(globs: &HostPaths) -> Result<HostPaths, CallError> {
    let bases = globs.bases();
    let findings = mount_probe::ask(bases.iter().map(Into::into).collect()).await;
    let mut sources = BTreeMap::new();
    for (base, found) in bases.into_iter().zip(findings) {
        let source = found.source.map_err(|reason| {
            Refusal::failed_precondition(format!(
                "cannot tell whether its volumes reach into the node's {}: {reason}",
                base.display()
            ))
            .way_out("repair that path")
        })?;
        sources.insert(base, source);
    }
    Ok(globs.with_real_bases(|base| sources.get(base)))
}

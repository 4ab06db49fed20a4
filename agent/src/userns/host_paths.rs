//! Which of the node's paths a pod under the policy may mount, and on which of them it is root.
//!
//! It is root on its own volumes and on the paths that the operator allows. Of the rest it may read
//! what any user of the node may read, unless that belongs to another pod or namespace.

mod kubelet;
mod patterns;
mod provisioners;
mod source;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use self::kubelet::{is_pod_volume, is_sub_path};
use self::patterns::Grant;
pub use self::patterns::{BadGlob, HostPaths};
pub use self::source::{Permissions, Source};
use crate::Refusal;

/// How a pod under the policy gets one of its mounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    IdMapped,
    /// It reads what all users may read. The filesystems below the path must be read-only too.
    Unmapped,
}

/// The pod that asks for a mount.
#[derive(Clone, Copy)]
pub struct Tenant<'a> {
    pub namespace: &'a str,
    pub pod_uid: &'a str,
}

/// Where a mount comes from. In a CRI request, a claim's directory looks like any hostPath.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The manifest names a claim, which Kubernetes binds only within the pod's namespace.
    Claim,
    /// The manifest names the path itself.
    Manifest,
    /// The manifest is not known, and an earlier container of this sandbox had the same mount.
    EarlierContainer,
    Unknown,
}

/// A mount as it is requested.
#[derive(Clone, Copy)]
pub struct HostMount<'a> {
    pub container_path: &'a str,
    pub host_path: &'a Path,
    pub is_read_only: bool,
    /// It is to show the filesystems that the node mounts below it later.
    pub propagates: bool,
    pub origin: Origin,
    /// Its filesystem, if that is one such as sysfs, on which no pod can be root.
    pub kernel_filesystem: Option<&'a str>,
}

impl HostMount<'_> {
    /// `source` is where its host path leads.
    pub fn access(
        self,
        source: &Source,
        tenant: Tenant<'_>,
        paths: &HostPaths,
    ) -> Result<Access, Refusal> {
        if kubelet::is_own(source, self.host_path, tenant.pod_uid) {
            return Ok(Access::IdMapped);
        }
        let shown = source.describe(self.host_path);
        let fault = match paths.grant(source, tenant.namespace, self.origin) {
            Grant::Allowed if self.kernel_filesystem.is_none() => return Ok(Access::IdMapped),
            Grant::Unproven if self.origin == Origin::Unknown => Some(
                self.refusal(format!(
                    "is the node's {shown}, whose name does not prove that it belongs to the \
                 namespace {}",
                    tenant.namespace
                ))
                .way_out(
                    "mount it through its claim, and let cri-shim read the pod's manifest with \
                 [pods] kubeconfig, or add that very path to [userns] host_paths",
                ),
            ),
            _ => self
                .reach_into_volumes(source, &shown, tenant, paths)
                .or_else(|| self.fault_if_unmapped(source, &shown)),
        };
        fault.map_or(Ok(Access::Unmapped), Err)
    }

    fn refusal(self, fault: String) -> Refusal {
        Refusal::failed_precondition(format!("its volume {} {fault}", self.container_path))
    }

    /// A volume's files are often open to all, so even a read-only mount would give them away.
    fn reach_into_volumes(
        self,
        source: &Source,
        shown: &str,
        tenant: Tenant<'_>,
        paths: &HostPaths,
    ) -> Option<Refusal> {
        if kubelet::is_some_pods(source) {
            return Some(
                self.refusal(format!(
                    "would give it the node's {shown}, and so another pod's files"
                ))
                .way_out("use a claim or a narrower path, or add that path to [userns] host_paths"),
            );
        }
        // A tenant could swap a directory there for a link between this check and the start.
        if let Some(volume) = paths.volume_around(source, tenant.namespace, self.origin) {
            return Some(
                self.refusal(format!(
                    "is the node's {shown}, which lies within the volume {}",
                    volume.display()
                ))
                .way_out(
                    "mount that volume with a subPath, or add this path to [userns] host_paths",
                ),
            );
        }
        let dir = paths.tenants_dir_reached_by(source)?;
        Some(
            self.refusal(format!(
                "would give it the node's {shown}, and so volumes below {} that are not known \
                 to be those of the namespace {}",
                dir.display(),
                tenant.namespace
            ))
            .way_out(
                "use a claim or a narrower path, or add that very path to [userns] host_paths",
            ),
        )
    }

    fn fault_if_unmapped(self, source: &Source, shown: &str) -> Option<Refusal> {
        let or_else = match self.kernel_filesystem {
            Some(filesystem) => format!(
                "add its namespace to [userns] exempt_namespaces, since {filesystem} cannot be \
                 id-mapped"
            ),
            None => "add that path to [userns] host_paths".to_owned(),
        };
        if let Some(obstacle) = source.permissions.obstacle() {
            return Some(
                self.refusal(format!(
                    "is the node's {shown}, which an isolated pod may not use, because {obstacle}"
                ))
                .way_out(format!("remove the mount, or {or_else}")),
            );
        }
        if !self.is_read_only {
            return Some(
                self.refusal(format!("would let it write to the node's {shown}"))
                    .way_out(format!("mount it read-only, or {or_else}")),
            );
        }
        self.propagates.then(|| {
            self.refusal(format!(
                "would let it write to filesystems that are mounted below the node's {shown} \
                 later"
            ))
            .way_out(format!("remove its mountPropagation, or {or_else}"))
        })
    }
}

//! The part of a plan that puts a container into its pod's user namespace, volumes included.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Adjustments, HostMounts, Part, Privileged};
use crate::text::joined;
use crate::userns::IdMapping;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserNamespace {
    #[serde(flatten)]
    pub mapping: IdMapping,
    /// The shim supplies the range, so the request must be rewritten to carry it.
    pub assigned: bool,
    /// The id-mapped mounts, by their path in the container.
    pub mounts: Vec<MappedMount>,
    /// The runtime cannot map mounts, so the wrapper does.
    pub mounts_by_wrapper: bool,
    /// The mounts of the node's own files, which the pod may read and must not be root on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmapped: Vec<String>,
    /// The mounts that the kernel cannot id-map, and that a FUSE layer serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layered: Vec<String>,
    /// The runtime would shift the owners of the image's volumes twice, so the wrapper steps in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unmaps_image_volumes: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub privileged: Option<Privileged>,
    #[serde(flatten)]
    pub adjustments: Adjustments,
    #[serde(flatten)]
    pub host_mounts: HostMounts,
    /// What takes the place of the request's host paths: where a link leads, or a layer's mount.
    /// Only the request needs it.
    #[serde(skip)]
    pub real_paths: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedMount {
    pub path: String,
    #[serde(flatten)]
    pub mapping: IdMapping,
}

impl UserNamespace {
    /// Whether the wrapper repairs what the runtime gets wrong in a user namespace. A pod outside the
    /// policy that has asked the kubelet for one gets what the runtime gives such pods.
    pub fn is_repaired(&self) -> bool {
        self.assigned || self.host_mounts.locks_read_only
    }

    pub fn changes_request(&self) -> bool {
        self.assigned
            || self.mounts_by_wrapper
            || !self.unmapped.is_empty()
            || !self.layered.is_empty()
            || !self.real_paths.is_empty()
            || !self.adjustments.image_volumes.is_empty()
            || self.adjustments.tun.is_some()
            || self.privileged.is_some()
    }
}

impl fmt::Display for UserNamespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chooser = if self.assigned { "shim" } else { "kubelet" };
        let ids = joined(&self.mapping.uids, ", ");
        write!(f, "host ids {ids} (from the {chooser})")?;
        if let Some(privileged) = &self.privileged {
            write!(f, ", {privileged}")?;
        }
        if !self.unmapped.is_empty() {
            write!(f, ", unmapped {}", joined(&self.unmapped, ", "))?;
        }
        if !self.host_mounts.device_mounts.is_empty() {
            let paths = joined(&self.host_mounts.device_mounts, ", ");
            write!(f, ", own device nodes at {paths}")?;
        }
        if !self.layered.is_empty() {
            write!(f, ", through a FUSE layer {}", joined(&self.layered, ", "))?;
        }
        if self.mounts.is_empty() {
            return self.adjustments.fmt(f);
        }
        let mapper = if self.mounts_by_wrapper {
            "wrapper"
        } else {
            "runtime"
        };
        let paths = joined(self.mounts.iter().map(|mount| &mount.path), ", ");
        write!(
            f,
            ", id-mapped {paths} (by the {mapper}){}",
            self.adjustments
        )
    }
}

impl Part for UserNamespace {
    fn name(&self) -> &'static str {
        "userns"
    }

    fn is_edit(&self) -> bool {
        self.changes_request() || self.needs_wrapper()
    }

    fn is_counted(&self) -> bool {
        true
    }

    fn needs_wrapper(&self) -> bool {
        self.mounts_by_wrapper
            || self.unmaps_image_volumes
            || self.privileged.is_some()
            || self.adjustments.needs_wrapper()
            || self.host_mounts.needs_wrapper()
    }
}

//! What keeps an isolated container's mounts as they were granted.

use serde::{Deserialize, Serialize};

/// Each list holds paths in the container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostMounts {
    /// The wrapper has the kernel lock the flag of each read-only mount, so that no capability in
    /// the pod can clear it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub locks_read_only: bool,
    /// The mounts of a device, or of a directory of devices, for which the wrapper makes nodes that
    /// belong to the pod.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_mounts: Vec<String>,
    /// Where there is no wrapper, the mounts that the runtime is to make read-only at every depth.
    /// Only the request needs it.
    #[serde(skip)]
    pub recursive_read_only: Vec<String>,
}

impl HostMounts {
    pub(super) fn needs_wrapper(&self) -> bool {
        self.locks_read_only || !self.device_mounts.is_empty()
    }
}

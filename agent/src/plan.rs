//! The plan: what one container is meant to get, and who provides each part.
//!
//! The log, audit mode, the CRI edit, the wrapper and verification all work from this one value.
//! Its JSON form is stored, so a change to these types is a change of format.

mod adjustments;
mod devices;
mod host_mounts;
mod limits;
mod privileged;
mod user_namespace;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::adjustments::{Adjustments, TUN, Tun};
pub use self::devices::{Devices, MountMapping};
pub use self::host_mounts::HostMounts;
pub use self::privileged::{CGROUP_MOUNT, FUSE, Privileged};
pub use self::user_namespace::{MappedMount, UserNamespace};
use crate::cpu::{CpuRole, Cpus};
use crate::swap::Swap;
use crate::text::joined;

/// The container label whose value names the plan.
pub const PLAN_LABEL: &str = "cri-shim/plan";

/// Where the shim asks for a mount that no OCI runtime accepts, when a plan needs the wrapper.
/// The wrapper removes it, so a container that bypasses the wrapper fails before it runs any code.
pub const TRIPWIRE: &str = "/proc/cri-shim-oci-did-not-run";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// `namespace/name` of the pod.
    pub pod: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod_uid: String,
    pub container: String,
    /// False under a handler whose containers the host's kernel may not show, such as a VM.
    pub verifiable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub devices: Option<Devices>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_namespace: Option<UserNamespace>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swap: Option<Swap>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Cpus>,
    /// What policy would decide but the shim leaves alone, and why. These alone make no plan.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unenforced: Vec<String>,
}

/// What one feature gives a container. Its text is one line for the log, `status` and `explain`.
pub trait Part: fmt::Display {
    /// The label `feature` of the metrics.
    fn name(&self) -> &'static str;

    /// Whether the container would be another without it. If not, it only verifies.
    fn is_edit(&self) -> bool;

    /// Whether `cri_shim_edits_total` counts it.
    fn is_counted(&self) -> bool {
        self.is_edit()
    }

    fn needs_wrapper(&self) -> bool {
        false
    }

    /// Whether it is a value in the container's cgroup, which is kept as planned while it runs.
    fn is_limit(&self) -> bool {
        false
    }
}

impl Plan {
    /// In the order in which they are shown.
    pub fn parts(&self) -> impl Iterator<Item = &dyn Part> {
        let parts = [
            self.devices.as_ref().map(|part| part as &dyn Part),
            self.user_namespace.as_ref().map(|part| part as _),
            self.swap.as_ref().map(|part| part as _),
            self.cpus.as_ref().map(|part| part as _),
        ];
        parts.into_iter().flatten()
    }

    /// Whether there is nothing to edit and nothing to verify.
    pub fn is_empty(&self) -> bool {
        self.parts().next().is_none()
    }

    /// Whether the container would lack something if the wrapper did not run.
    pub fn needs_wrapper(&self) -> bool {
        self.parts().any(Part::needs_wrapper)
    }

    /// Whether the container is the same with and without it.
    pub fn only_verifies(&self) -> bool {
        !self.parts().any(Part::is_edit)
    }

    pub fn privileged(&self) -> Option<&Privileged> {
        self.user_namespace.as_ref()?.privileged.as_ref()
    }

    pub fn cpu_role(&self) -> Option<CpuRole> {
        self.cpus.as_ref().map(|cpus| cpus.role)
    }

    /// The swap limit that the kernel is to hold, whoever chose it.
    pub fn held_swap(&self) -> Option<&Swap> {
        self.swap.as_ref().filter(|swap| swap.is_held())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.parts(), "; "))
    }
}

//! The plan: what one container is meant to get, and who provides each part.
//!
//! The log, audit mode, the CRI edit, the wrapper and verification all work from this one value.
//! Its JSON form is stored, so a change to these types is a change of format.

mod cpus;
mod devices;
mod file;
mod host_mounts;
mod parity;
mod part;
mod runtime_files;
mod swap;
mod user_namespace;

use std::fmt;

use cri_shim_agent::cpu::{CpuRole, Cpus};
use cri_shim_agent::swap::Swap;
use cri_shim_agent::text::joined;
use serde::{Deserialize, Serialize};

pub use self::devices::{Devices, MountMapping};
pub use self::host_mounts::HostMounts;
pub use self::parity::{Parity, TUN, Tun};
pub use self::part::Part;
pub(crate) use self::part::{Applied, Target};
pub use self::user_namespace::{LOST_USER_NAMESPACE, MappedMount, UserNamespace};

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

impl Plan {
    pub fn parts(&self) -> impl DoubleEndedIterator<Item = &dyn Part> {
        self.applied().map(|part| part as _)
    }

    /// In the order in which they are shown. They are applied in the reverse order.
    pub(crate) fn applied(&self) -> impl DoubleEndedIterator<Item = &dyn Applied> {
        fn part(part: &Option<impl Applied>) -> Option<&dyn Applied> {
            part.as_ref().map(|part| part as _)
        }
        let parts = [
            part(&self.devices),
            part(&self.user_namespace),
            part(&self.swap),
            part(&self.cpus),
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

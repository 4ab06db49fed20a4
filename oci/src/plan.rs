//! The plan: what one container is meant to get, and who provides each part.
//!
//! The log, audit mode, the CRI edit, the wrapper and the read-back all work from this one value.
//! Its JSON form is stored, so a change to these types is a change of format.

mod file;
mod limits;

use std::collections::BTreeMap;
use std::fmt;

use cri_shim_cdi::{ContainerEdits, DeviceName};
use serde::{Deserialize, Serialize};

pub use self::limits::{CpuRole, Cpus, SWAP_MAX, Swap, SwapControl, SwapFacts, SwapSource};

/// The container label whose value names the plan.
pub const PLAN_LABEL: &str = "cri-shim/plan";

/// Where the shim asks for a mount that no OCI runtime accepts, when a plan needs the wrapper.
/// The wrapper removes it, so a container that bypasses the wrapper fails before it runs any code.
pub const TRIPWIRE: &str = "/proc/cri-shim-oci-did-not-run";

/// In the error for a container that the runtime would put outside its pod's user namespace.
pub const LOST_USER_NAMESPACE: &str = "the runtime has lost its pod's user namespace";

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Devices {
    pub names: Vec<DeviceName>,
    pub injected_by: Injector,
    pub edits: ContainerEdits,
    /// Why the runtime may fail to inject them; added to its error if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Injector {
    Runtime,
    Wrapper,
    /// CRI's own device, mount and environment fields.
    CriFields,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The runtime would shift the owners of the image's volumes twice, so the wrapper steps in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unmaps_image_volumes: bool,
    /// Where the request's host paths lead, for those that are links. Only the request needs it.
    #[serde(skip)]
    pub real_paths: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MappedMount {
    pub path: String,
    #[serde(flatten)]
    pub mapping: IdMapping,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMapping {
    pub uids: Vec<IdSpan>,
    pub gids: Vec<IdSpan>,
}

/// One line of a `uid_map` or `gid_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdSpan {
    pub container: u32,
    pub host: u32,
    pub count: u32,
}

impl Plan {
    /// Whether there is nothing to edit and nothing to verify.
    pub fn is_empty(&self) -> bool {
        self.parts().is_empty()
    }

    /// Whether the container would lack something if the wrapper did not run.
    pub fn needs_wrapper(&self) -> bool {
        self.wrapper_devices().is_some()
            || self.wrapper_mounts().is_some()
            || self
                .user_namespace
                .as_ref()
                .is_some_and(|n| n.unmaps_image_volumes)
    }

    /// Whether the container is the same with and without it.
    pub fn only_verifies(&self) -> bool {
        let injects = |devices: &Devices| devices.injected_by != Injector::Runtime;
        !(self.devices.as_ref().is_some_and(injects)
            || self
                .user_namespace
                .as_ref()
                .is_some_and(UserNamespace::changes_request)
            || self.needs_wrapper()
            || self.imposed_swap().is_some()
            || self.imposed_cpus().is_some())
    }

    /// The swap limit that the kernel is to hold, whoever chose it.
    pub fn held_swap(&self) -> Option<&Swap> {
        self.swap
            .as_ref()
            .filter(|swap| swap.not_enforced.is_none())
    }

    /// The swap limit that the shim itself chose, as opposed to one that it verifies or reports.
    pub fn imposed_swap(&self) -> Option<&Swap> {
        self.held_swap()
            .filter(|swap| swap.source != SwapSource::Agent)
    }

    /// The CPUs, if the shim chooses them or keeps the container off some.
    pub fn imposed_cpus(&self) -> Option<&Cpus> {
        let is_ours = |cpus: &&Cpus| cpus.role != CpuRole::Agent || !cpus.barred().is_empty();
        self.cpus.as_ref().filter(is_ours)
    }

    pub(crate) fn wrapper_devices(&self) -> Option<&ContainerEdits> {
        let devices = self.devices.as_ref()?;
        (devices.injected_by == Injector::Wrapper).then_some(&devices.edits)
    }

    pub(crate) fn wrapper_mounts(&self) -> Option<&UserNamespace> {
        self.user_namespace.as_ref().filter(|n| n.mounts_by_wrapper)
    }

    fn parts(&self) -> Vec<&dyn fmt::Display> {
        fn part(part: &Option<impl fmt::Display>) -> Option<&dyn fmt::Display> {
            part.as_ref().map(|part| part as _)
        }
        let parts = [
            part(&self.devices),
            part(&self.user_namespace),
            part(&self.swap),
            part(&self.cpus),
        ];
        parts.into_iter().flatten().collect()
    }
}

impl UserNamespace {
    pub fn changes_request(&self) -> bool {
        self.assigned
            || self.mounts_by_wrapper
            || !self.unmapped.is_empty()
            || !self.real_paths.is_empty()
    }
}

impl IdSpan {
    /// The host id after the last one; wide, so that it cannot wrap.
    pub fn host_end(self) -> u64 {
        u64::from(self.host) + u64::from(self.count)
    }
}

/// The items as text, with `glue` between them.
pub fn joined(items: impl IntoIterator<Item = impl fmt::Display>, glue: &str) -> String {
    let texts: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    texts.join(glue)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.parts(), "; "))
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let injector = match self.injected_by {
            Injector::Runtime => "the runtime",
            Injector::Wrapper => "the wrapper",
            Injector::CriFields => "CRI fields",
        };
        write!(f, "devices {} (by {injector})", joined(&self.names, ", "))
    }
}

impl fmt::Display for UserNamespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chooser = if self.assigned { "shim" } else { "agent" };
        let ids = joined(&self.mapping.uids, ", ");
        write!(f, "host ids {ids} (from the {chooser})")?;
        if !self.unmapped.is_empty() {
            write!(f, ", unmapped {}", joined(&self.unmapped, ", "))?;
        }
        if self.mounts.is_empty() {
            return Ok(());
        }
        let mapper = if self.mounts_by_wrapper {
            "wrapper"
        } else {
            "runtime"
        };
        let paths = joined(self.mounts.iter().map(|mount| &mount.path), ", ");
        write!(f, ", id-mapped {paths} (by the {mapper})")
    }
}

impl fmt::Display for IdSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.count)
    }
}

//! What a container needs so that it works in a user namespace as it does without one.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::joined;

/// The device through which a VPN makes its interface.
pub const TUN: &str = "/dev/net/tun";

/// Who puts [`TUN`] into a container that could make it by itself without a user namespace. Neither
/// adds a device rule, so it opens where the container's own would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tun {
    ByWrapper,
    /// The request gets a mount of the node's file.
    Mounted,
}

/// Each list holds paths in the container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adjustments {
    /// runc could only bind the node's own files, so the wrapper makes these anew.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    /// The same for all devices that the runtime lists below these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_directories: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tun: Option<Tun>,
    /// The volumes that have filesystems mounted below them, which the wrapper has id-mapped too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub with_submounts: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub image_volumes: Vec<String>,
    /// The pod's sysctl `kernel.domainname`, which CRI-O skips for every pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain_name: Option<String>,
    /// They stand in for capabilities.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rlimits: BTreeMap<String, u64>,
    /// The kernel would report success without telling a FUSE layer, so seccomp fails the call.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fails_syncfs: bool,
    /// What it cannot do in a user namespace, though it has asked to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<String>,
}

impl Adjustments {
    pub(super) fn needs_wrapper(&self) -> bool {
        !(self.devices.is_empty()
            && self.device_directories.is_empty()
            && self.tun != Some(Tun::ByWrapper)
            && self.with_submounts.is_empty()
            && self.rlimits.is_empty()
            && self.domain_name.is_none()
            && !self.fails_syncfs)
    }
}

/// Each part begins with a comma, since it follows those of the user namespace.
impl fmt::Display for Adjustments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, list) in [
            ("own device nodes", joined(&self.devices, ", ")),
            (
                "own device nodes below",
                joined(&self.device_directories, ", "),
            ),
            ("ready-made", joined(self.tun.map(|_| TUN), "")),
            ("id-mapped mounts below", joined(&self.with_submounts, ", ")),
            ("id-mapped image volumes", joined(&self.image_volumes, ", ")),
            ("raised", joined(self.rlimits.keys(), ", ")),
            (
                "ENOSYS from",
                joined(self.fails_syncfs.then_some("syncfs"), ""),
            ),
            (
                "loses",
                joined(self.losses.iter().map(|loss| format!("[{loss}]")), " "),
            ),
        ] {
            if !list.is_empty() {
                write!(f, ", {what} {list}")?;
            }
        }
        Ok(())
    }
}

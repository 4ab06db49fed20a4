//! What a container gets for `privileged: true` in a user namespace.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where a container has its cgroups, and the node too.
pub const CGROUP_MOUNT: &str = "/sys/fs/cgroup";
/// The device through which a FUSE server mounts.
pub const FUSE: &str = "/dev/fuse";

/// The runtime makes an ordinary container with every capability, and the wrapper adds the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Privileged {
    /// How many cgroups it may make. It is `None` under cgroup v1, which has no such limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_cgroups: Option<u32>,
    /// The paths of the devices that the wrapper adds. The request may bring others.
    pub devices: Vec<String>,
    /// It has asked for the node's [`CGROUP_MOUNT`], and gets its own there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replaces_cgroup_mount: bool,
}

impl fmt::Display for Privileged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("privileged in the pod only, with ")?;
        match self.max_cgroups {
            Some(most) => write!(f, "up to {most} cgroups of its own")?,
            None => f.write_str("cgroups of its own, whose number cgroup v1 cannot cap")?,
        }
        if self.replaces_cgroup_mount {
            write!(f, ", in place of the hostPath {CGROUP_MOUNT}")?;
        }
        Ok(())
    }
}

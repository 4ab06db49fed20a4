//! What a node is made of, and where its files are.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;

use crate::tools::{self, Containerd};

/// The node's registry. The port is free, as the network namespace is the node's own.
pub const REGISTRY: &str = "127.0.0.1:5000";
/// A registry that refuses connections: nothing in the node listens there.
pub const CLOSED_REGISTRY: &str = "127.0.0.1:5001";
/// A registry that is reached over TLS, and whose certificate is not trusted.
pub const UNTRUSTED_REGISTRY: &str = "127.0.0.1:5443";
/// The image of every test container.
pub const BUSYBOX: &str = "127.0.0.1:5000/busybox:1";
pub(super) const PAUSE: &str = "127.0.0.1:5000/pause:1";

/// A handler whose runtime the shim cannot know. Underneath it is runc.
pub const UNKNOWN_HANDLER: &str = "other";

/// The CRI runtime of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Containerd(Containerd),
    Crio,
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Containerd(line) => line.fmt(f),
            Self::Crio => f.write_str("CRI-O"),
        }
    }
}

/// The choices for a [`Node`](super::Node).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    pub runtime: Runtime,
    /// Whether the default handler calls `cri-shim-oci`.
    pub wrapper: bool,
    /// Whether crun takes the place of runc.
    pub crun: bool,
}

impl Setup {
    pub const CONTAINERD_1_6: Self = Self::new(Runtime::Containerd(Containerd::V1_6));
    pub const CONTAINERD_1_7: Self = Self::new(Runtime::Containerd(Containerd::V1_7));
    pub const CONTAINERD_2_1: Self = Self::new(Runtime::Containerd(Containerd::V2_1));
    pub const CONTAINERD_2: Self = Self::new(Runtime::Containerd(Containerd::V2));
    pub const CRIO: Self = Self::new(Runtime::Crio);

    /// CRI-O, if the machine has it.
    pub fn crio_if_given() -> Option<Self> {
        tools::crio().map(|_| Self::CRIO)
    }

    const fn new(runtime: Runtime) -> Self {
        Self {
            runtime,
            wrapper: false,
            crun: false,
        }
    }

    pub const fn with_wrapper(mut self) -> Self {
        self.wrapper = true;
        self
    }

    pub const fn with_crun(mut self) -> Self {
        self.crun = true;
        self
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wrapper = if self.wrapper { " + wrapper" } else { "" };
        let crun = if self.crun { " + crun" } else { "" };
        write!(f, "{}{wrapper}{crun}", self.runtime)
    }
}

/// Gets the programs that every node needs, whatever its runtime.
pub fn provision() -> Result<()> {
    let parts = [
        tools::busybox,
        tools::cni_plugins,
        tools::oci_runtime,
        tools::crictl,
    ];
    parts.into_iter().try_for_each(|part| part().map(drop))
}

/// Whether crun accepts this machine. It refuses one with controllers on both cgroup versions.
pub fn crun_can_run() -> bool {
    let hybrid = std::fs::read_to_string("/sys/fs/cgroup/unified/cgroup.controllers");
    hybrid.unwrap_or_default().trim().is_empty()
}

/// The paths that a runtime's configuration names.
pub(super) struct RuntimePaths {
    /// For the runtime's configuration and data.
    pub(super) home: PathBuf,
    pub(super) socket: PathBuf,
    /// What the default handler calls: runc, crun or the wrapper's link.
    pub(super) handler: PathBuf,
    /// First on the runtime's PATH.
    pub(super) bin: PathBuf,
    pub(super) cdi_specs: PathBuf,
    pub(super) cni_config: PathBuf,
    pub(super) cni_plugins: PathBuf,
}

/// A path as a TOML string.
pub(super) fn quoted(path: &std::path::Path) -> String {
    // JSON's string escapes are all valid in TOML.
    serde_json::Value::from(path.to_string_lossy()).to_string()
}

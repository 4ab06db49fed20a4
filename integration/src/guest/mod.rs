//! The guest node: a virtual machine with systemd, cgroup v2, swap and SMT. See `docs/dev/guest.md`.

mod agent;
mod cluster;
mod container;
mod debian;
pub mod demo;
mod machine;
pub mod nfs;
mod node;
mod payload;

use std::time::Duration;

use anyhow::{Result, ensure};

pub use agent::Job;
pub use cluster::Cluster;
pub use container::{Handler, Limits, Qos, Workload};
pub use debian::Kernel;
pub use node::{Guest, SHIM_SOCKET, Via, tired_of_waiting};

use crate::tools::old_releases::OldRelease;
use crate::tools::{engines, kubernetes};

/// The limit of every wait. An emulated guest on a busy machine is slow, and speed is not tested.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Where the guest has [`engines::usr`].
pub const ENGINES: &str = "/usr/local/engines";

/// Fetches all that a [`Guest`] needs and that takes no root. The first boot adds the root image
/// and QEMU.
pub fn provision() -> Result<()> {
    supported()?;
    payload::programs()?;
    debian::mmdebstrap_script().map(drop)
}

/// The same, and what a [`Cluster`] needs.
pub fn provision_cluster() -> Result<()> {
    provision()?;
    kubernetes::kubelet()?;
    kubernetes::helm()?;
    engines::buildkit()?;
    OldRelease::Format2.bin_dir()?;
    OldRelease::Format2.chart()?;
    kubernetes::provision_control_plane()
}

/// The guest runs the programs that were built for this machine.
fn supported() -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the guest node runs only on x86-64"
    );
    Ok(())
}

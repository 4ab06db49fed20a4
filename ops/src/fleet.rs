//! `cri-shim manage-node`: what the Helm chart's DaemonSet runs on each node.
//!
//! The pod only copies files to the node, asks systemd to do the work, and reports to the cluster.
//! So its restart or eviction, or that of the runtime under it, neither cuts the work short nor
//! undoes it.

mod cluster;
mod host;
mod manager;
mod rollout;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

/// The hidden subcommand.
pub const COMMAND: &str = "manage-node";
/// In the pod, while the node is as the chart wants it.
const READY_FILE: &str = "/run/manage-node/ready";

#[derive(clap::Subcommand)]
pub enum Args {
    /// In the pod: bring the node to the wanted state, and keep its label true
    Run(manager::Args),
    /// In the pod: the readiness probe
    Ready,
    /// On the node: carry out the order in this directory
    Apply { dir: PathBuf },
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args {
        Args::Run(args) => manager::run(args),
        Args::Ready => Ok(ExitCode::from(u8::from(!Path::new(READY_FILE).exists()))),
        Args::Apply { dir } => rollout::carry_out(&dir).map(|()| ExitCode::SUCCESS),
    }
}

//! `cri-shim manage-node`: what the chart's DaemonSet runs on each node.
//!
//! The pod only copies files to the node, asks systemd to do the work, and reports to the cluster.
//! So its restart or eviction, or that of the runtime under it, neither cuts the work short nor
//! undoes it.

mod cluster;
mod fitness;
mod health;
mod host;
mod keys;
mod node;
mod owner;
mod programs;
mod reload;
mod rollout;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use cri_shim_oci::state_file;

use self::cluster::Cluster;
use self::host::Host;
use self::node::{Finding, ManagedNode, Step};
use self::programs::Programs;
use super::marks::{Marks, State};

/// The hidden subcommand.
pub const COMMAND: &str = "manage-node";
/// It is in the pod while the node is as the chart wants it.
const READY_FILE: &str = "/run/manage-node/ready";
/// The node itself is looked at this often. That asks nothing of the API server.
const INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_AT_WORK: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Args {
    /// In the pod: bring the node to the wanted state, and keep its marks true
    Run(RunArgs),
    /// In the pod: the readiness probe
    Ready,
    /// On the node: carry out the order in this directory
    Apply { dir: PathBuf },
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// The name of the release, and of its ConfigMap
    #[arg(long)]
    release: String,
    /// This pod's image
    #[arg(long)]
    image: String,
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    #[arg(long, env = "POD_UID")]
    pod_uid: String,
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// Where the node's root directory is mounted
    #[arg(long, default_value = "/host")]
    host: PathBuf,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args {
        Args::Run(args) => manage(&args),
        Args::Ready => Ok(ExitCode::from(u8::from(!Path::new(READY_FILE).exists()))),
        Args::Apply { dir } => rollout::carry_out(&dir).map(|()| ExitCode::SUCCESS),
    }
}

/// SIGTERM ends it at once, and nothing is undone.
fn manage(args: &RunArgs) -> Result<ExitCode> {
    let host = Host(args.host.clone());
    let mut cluster = Cluster::connect(&args.namespace, &args.release, &args.node_name)?;
    let mut node = ManagedNode::new(&args.pod_uid, &args.image, Programs::own()?);
    let mut said = String::new();
    loop {
        let outcome = step(&host, &mut cluster, &mut node);
        let text = match &outcome {
            Ok(text) => {
                fs::write(READY_FILE, "")?;
                text.clone()
            }
            Err(error) => {
                state_file::remove(READY_FILE.as_ref())?;
                format!("not ready: {error:#}")
            }
        };
        if text != said {
            println!("{text}");
            said = text;
        }
        cluster.wait_for_change(if node.may_be_at_work() {
            INTERVAL_AT_WORK
        } else {
            INTERVAL
        });
    }
}

/// It succeeds while the node needs nothing of this release.
fn step(host: &Host, cluster: &mut Cluster, node: &mut ManagedNode) -> Result<String> {
    if cluster.take_failure() {
        node.monitor.api_server_has_failed();
    }
    let (release, marked) = cluster.state()?;
    match host.enter(|| node.examine(&release, &marked))? {
        Step::Foreign(Some(owner)) => Ok(format!(
            "the release {owner} owns this node, and so it is left alone; to take it, name that \
             release in takeOverFrom"
        )),
        Step::Foreign(None) => Ok("the shim is not on this node".into()),
        Step::MissesRemoval => anyhow::bail!("the removal waits until the node is Ready"),
        Step::Removed => {
            cluster.mark(&Marks::none())?;
            cluster.lift_start_up_taints()?;
            host.enter(owner::give_up)?;
            Ok("the shim is not on this node".into())
        }
        Step::Report(finding) => {
            let Finding {
                report,
                vouching,
                has_policy,
                order,
            } = *finding;
            cluster.mark(&Marks {
                owner: Some(release.name),
                report: Some(report.clone()),
                vouching,
            })?;
            // A removal must not begin before the door is closed to the node.
            if let Some(order) = order {
                host.enter(|| node.start(&order))?;
            }
            if has_policy {
                // It is a patch of its own, since AKS refuses any that removes a pool's taint.
                (cluster.lift_start_up_taints()).context("cannot lift the start-up taint")?;
            }
            anyhow::ensure!(report.state == State::Ready, report.reason);
            Ok(format!(
                "the kubelet calls through the shim; isolation policy: {}",
                report.policy.unwrap_or_default()
            ))
        }
    }
}

//! The pod's loop: have the node brought to the wanted state, then keep its label true.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use cri_shim_daemon::config::{DEFAULT_SOCKET, Endpoint};
use cri_shim_oci::state_file;

use super::cluster::{Cluster, Marks};
use super::host::Host;
use super::rollout::{self, Order, Outcome, PROGRAMS, UNIT};
use super::{COMMAND, READY_FILE};
use crate::install::live;

const WHILE_WORKING: Duration = Duration::from_secs(3);
const ONCE_SETTLED: Duration = Duration::from_secs(15);
/// The Node may have been made anew, without the label.
const MARK_AGAIN: Duration = Duration::from_secs(300);
/// A restart of the shim or the kubelet does not take the label away.
const MISSES_ALLOWED: u32 = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file's keys, as JSON
    #[arg(
        long,
        env = "CRI_SHIM_WANTED_CONFIG",
        required_unless_present = "uninstall"
    )]
    config: Option<String>,
    #[arg(long)]
    uninstall: bool,
    /// Uninstall although pods depend on the shim
    #[arg(long)]
    force: bool,
    #[arg(long)]
    no_wrapper: bool,
    /// Do not give the shim the kubelet's kubeconfig
    #[arg(long)]
    no_api_access: bool,
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    #[arg(long, env = "POD_UID")]
    pod_uid: String,
    /// The DaemonSet's revision
    #[arg(long, env = "REVISION")]
    revision: String,
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// The lease that lets one node at a time change
    #[arg(long)]
    lease: String,
    /// Where the node's root directory is mounted
    #[arg(long, default_value = "/host")]
    host: PathBuf,
}

struct Manager {
    host: Host,
    cluster: Cluster,
    order: Order,
    misses: u32,
    /// What was last told to the cluster and when, so that a settled node makes few calls.
    marked: Option<(Marks, Instant)>,
    has_released: bool,
}

enum Progress {
    Working,
    Done,
    Failed(String),
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let as_toml = |json: String| {
        Ok::<_, anyhow::Error>(serde_json::from_str::<toml::Table>(&json)?.to_string())
    };
    let config = args
        .config
        .filter(|_| !args.uninstall)
        .map(as_toml)
        .transpose()
        .context("cannot use the chart's `config`")?;
    let mut manager = Manager {
        host: Host(args.host),
        cluster: Cluster {
            node: args.node_name.clone(),
            namespace: args.namespace,
            lease: args.lease,
            revision: args.revision,
        },
        order: Order {
            attempt: args.pod_uid,
            config,
            node_name: args.node_name,
            with_wrapper: !args.no_wrapper,
            with_api_access: !args.no_api_access,
            force: args.force,
        },
        misses: 0,
        marked: None,
        has_released: false,
    };
    // SIGTERM ends it at once, and nothing is undone.
    let mut said = String::new();
    loop {
        let state = manager.step();
        if state.is_ok() {
            fs::write(READY_FILE, "")?;
        } else {
            state_file::remove(READY_FILE.as_ref())?;
        }
        let (pause, text) = match state {
            Ok(text) => (ONCE_SETTLED, text),
            Err(error) => (WHILE_WORKING, format!("not ready: {error:#}")),
        };
        if text != said {
            println!("{text}");
            said = text;
        }
        thread::sleep(pause);
    }
}

impl Manager {
    /// Succeeds while the node is as wanted.
    fn step(&mut self) -> Result<String> {
        let progress = self.advance();
        let verified = self
            .host
            .enter(|| live::require_kubelet(&Endpoint::at(DEFAULT_SOCKET)));
        let is_done = matches!(progress, Ok(Progress::Done));
        self.misses = if verified.is_ok() {
            0
        } else {
            self.misses.saturating_add(1)
        };
        let is_removed = is_done && self.order.config.is_none();
        if verified.is_ok() || is_removed || self.misses > MISSES_ALLOWED {
            let mode = verified
                .as_ref()
                .ok()
                .map(|state| state.isolation_policy.mode.clone())
                .filter(|_| !is_removed);
            let lifts_taint = is_removed || (is_done && mode.is_some());
            self.mark(Marks { mode, lifts_taint })?;
        }
        match progress? {
            Progress::Working => bail!("{UNIT} is at work on the node"),
            Progress::Failed(error) => bail!("{error}\nDelete this pod to try again."),
            Progress::Done if is_removed => Ok("the shim is not on this node".into()),
            Progress::Done => Ok(format!(
                "the kubelet calls through the shim; isolation policy: {}",
                verified?.isolation_policy
            )),
        }
    }

    fn mark(&mut self, wanted: Marks) -> Result<()> {
        if self
            .marked
            .as_ref()
            .is_none_or(|(marked, at)| *marked != wanted || at.elapsed() > MARK_AGAIN)
        {
            self.cluster.mark(&wanted)?;
            self.marked = Some((wanted, Instant::now()));
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<Progress> {
        // The unit is asked for first, since it writes the outcome before it ends.
        let is_working = self.host.enter(|| live::is_active(UNIT))?;
        let outcome: Option<Outcome> = self
            .host
            .enter(|| Ok(state_file::read(&rollout::path("outcome.json"))?))?;
        match outcome.filter(|outcome| outcome.attempt == self.order.attempt) {
            _ if is_working => Ok(Progress::Working),
            Some(Outcome {
                error: Some(error), ..
            }) => {
                if self.order.config.is_some() {
                    // If another node has it, that one's fate decides.
                    let _ = self.cluster.take_lease(true);
                }
                Ok(Progress::Failed(error))
            }
            Some(_) => {
                if !self.has_released {
                    self.cluster.release_lease()?;
                    self.has_released = true;
                }
                Ok(Progress::Done)
            }
            None => self.begin(),
        }
    }

    fn begin(&mut self) -> Result<Progress> {
        let own = env::current_exe()?;
        let programs = PROGRAMS
            .iter()
            .map(|name| fs::read(own.with_file_name(name)))
            .collect::<Result<Vec<_>, _>>()?;
        let is_in_place = self.host.enter(|| Ok(self.order.is_in_place(&programs)))?;
        if self.order.config.is_none() && is_in_place {
            return Ok(Progress::Done);
        }
        // A removal must reach every node, whatever becomes of the others.
        if self.order.config.is_some() && !is_in_place && !self.cluster.is_new()? {
            self.cluster.take_lease(false)?;
        }
        self.host.enter(|| start(&self.order, &programs))?;
        Ok(Progress::Working)
    }
}

/// It runs in the node's root directory.
fn start(order: &Order, programs: &[Vec<u8>]) -> Result<()> {
    let dir = rollout::path("next");
    fs::create_dir_all(&dir)?;
    for (name, program) in PROGRAMS.iter().zip(programs) {
        fs::write(dir.join(name), program)?;
        fs::set_permissions(dir.join(name), PermissionsExt::from_mode(0o755))?;
    }
    state_file::write(&dir.join("order.json"), order)?;
    let program = dir.join(PROGRAMS[0]);
    rollout::run(
        Command::new("systemd-run")
            .args(["--quiet", "--collect", "--unit", UNIT])
            .arg(program)
            .args([COMMAND, "apply"])
            .arg(&dir),
    )
}

//! `cri-shim status`: the state files, the kernel, the runtime and the daemon, side by side.
//!
//! It shows what it can when the daemon or the runtime is down.

mod containers;
mod text;
mod watch;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cri_shim_agent::pull::History;
use cri_shim_daemon::config::{Config, ConfigFile, LiveConfig, SocketFlags};
use cri_shim_daemon::daemon::state::DaemonState;
use cri_shim_daemon::edits::Edits;
use cri_shim_daemon::machine::Machine;
use cri_shim_daemon::node::pulls_in_progress::PullInProgress;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::proxy::Upstream;
use cri_shim_daemon::state::namespace_labels;
use cri_shim_daemon::state::plans::Plans;
use cri_shim_daemon::state::pool::Pool;
use cri_shim_daemon::state::pull_history;
use cri_shim_oci::RunDir;
use serde::Serialize;

use self::containers::{Container, Found, Inspector};
use super::output::Output;
use super::running_pods::Stale;
use crate::install::live::{ask_daemon, block_on, within};

/// For all that the runtime is asked.
const RUNTIME_LIMIT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo cri-shim status
  sudo cri-shim status -o json
  sudo cri-shim status --watch

Exits with 1 only if the state files cannot be read.")]
pub struct Args {
    /// Show only the pulls in progress, anew each second; on a terminal, as bars
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    sockets: SocketFlags,
    #[command(flatten)]
    output: Output,
}

/// One key for each section.
#[derive(Serialize)]
struct Status {
    daemon: Peer<DaemonState>,
    runtime: Peer<RuntimeName>,
    config_error: Option<String>,
    containers: Vec<Container>,
    pods_to_recreate: Vec<Stale>,
    pods_that_would_be_refused: Vec<Stale>,
    pools: Vec<Pool>,
    pulls: Pulls,
}

#[derive(Serialize)]
struct Pulls {
    in_progress: Vec<PullInProgress>,
    #[serde(flatten)]
    failed: History,
}

#[derive(Serialize)]
struct Peer<T> {
    /// Why it did not answer.
    error: Option<String>,
    #[serde(flatten)]
    answer: Option<T>,
}

#[derive(Serialize)]
struct RuntimeName {
    name: String,
}

impl<T> From<Result<T>> for Peer<T> {
    fn from(result: Result<T>) -> Self {
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        let answer = result.ok();
        Self { error, answer }
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut loaded = args.config.load_or_last_good()?;
    if args.watch {
        return watch::run(&args.sockets.over(&loaded.config).listen, args.output);
    }
    namespace_labels::add_stored(&mut loaded.config)?;
    let status = gather(&args.sockets.over(&loaded.config), loaded.error)?;
    args.output.print(&status, text::describe)?;
    Ok(ExitCode::SUCCESS)
}

fn gather(config: &Config, config_error: Option<String>) -> Result<Status> {
    let node = Machine::detect();
    let run_dir = RunDir::new(&config.run_dir);
    let inspector = Inspector {
        config,
        node: &node,
        run_dir: &run_dir,
        plans: &Plans::new(config),
    };
    let bound = run_dir
        .bound_ids()
        .context("cannot read the state files, which belong to root")?;

    let mut daemon = Peer::from(ask_daemon(&config.listen));
    let answer = within(RUNTIME_LIMIT, "the runtime", async {
        let own_socket = vec![config.listen.path().to_owned()];
        let upstream = Upstream::new(config.runtime_endpoint.clone(), own_socket)?;
        let runtime = Arc::new(Runtime::new(upstream, config.runtime));
        let name = runtime.profile().await?.name.clone();
        Ok((RuntimeName { name }, inspector.of_runtime(&runtime).await?))
    });
    let (runtime, found) = match answer {
        Ok((name, found)) => (Ok(name), found),
        Err(error) => (
            Err(error),
            Found {
                containers: inspector.of_files(&bound),
                ..Found::default()
            },
        ),
    };
    let in_progress = daemon
        .answer
        .as_mut()
        .map(|state| std::mem::take(&mut state.pulls_in_progress))
        .unwrap_or_default();
    Ok(Status {
        pools: match &mut daemon.answer {
            Some(state) => std::mem::take(&mut state.pools),
            None => stored_pools(config)?,
        },
        daemon,
        runtime: runtime.into(),
        config_error,
        containers: found.containers,
        pods_to_recreate: found.to_recreate,
        pods_that_would_be_refused: found.would_be_refused,
        pulls: Pulls {
            in_progress,
            failed: pull_history::read(&config.run_dir)?,
        },
    })
}

/// From the state files alone.
fn stored_pools(config: &Config) -> Result<Vec<Pool>> {
    let upstream = Upstream::unchecked(config.runtime_endpoint.clone(), Vec::new());
    let runtime = Arc::new(Runtime::new(upstream, config.runtime));
    let edits = Edits::new(
        &LiveConfig::new(config.clone()),
        &runtime,
        &Arc::new(Machine::detect()),
        &Arc::new(Plans::new(config)),
    );
    block_on(async {
        let mut pools = edits.pools(config).await;
        pools.extend(cri_shim_hosting::stored_pools(config, &runtime).await);
        Ok(pools)
    })
}

//! `cri-shim status`: the state files, the kernel, the runtime and the daemon, side by side.
//!
//! It shows what it can when the daemon or the runtime is down.

mod containers;
mod text;

use std::collections::{BTreeMap, HashSet};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cri_shim_agent::pull::History;
use cri_shim_oci::{RunDir, state_file};
use http_body_util::BodyExt;
use serde::Serialize;
use tokio::net::UnixStream;

use self::containers::{Container, Found, Survey};
use super::output::Output;
use super::running_pods::Stale;
use crate::calls::history_file;
use crate::config::{Config, ConfigFile, Endpoint, SocketFlags};
use crate::daemon_state::{self, DaemonState};
use crate::features::{Pool, pools};
use crate::node::Node;
use crate::plans::Plans;
use crate::proxy::{Request, Upstream};
use crate::runtime::Runtime;
use crate::setup::live::within;

/// For the daemon's answer, which waits for nobody.
const DAEMON_LIMIT: Duration = Duration::from_secs(2);
/// For all that the runtime is asked.
const RUNTIME_LIMIT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo cri-shim status
  sudo cri-shim status -o json

Exits with 1 only if the state files cannot be read.")]
pub(crate) struct Args {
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
    pulls: History,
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

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let loaded = args.config.load_or_last_good()?;
    let status = gather(&args.sockets.over(&loaded.config), loaded.error)?;
    args.output.print(&status, text::describe)?;
    Ok(ExitCode::SUCCESS)
}

fn gather(config: &Config, config_error: Option<String>) -> Result<Status> {
    let (node, run_dir) = (Node::detect(), RunDir::new(&config.run_dir));
    let survey = Survey {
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
        Ok((RuntimeName { name }, survey.of_runtime(&runtime).await?))
    });
    let (runtime, found) = match answer {
        Ok((name, found)) => (Ok(name), found),
        Err(error) => (
            Err(error),
            Found {
                containers: survey.of_files(&bound),
                ..Found::default()
            },
        ),
    };
    Ok(Status {
        pools: match &mut daemon.answer {
            Some(state) => std::mem::take(&mut state.pools),
            None => pools(config, &node, BTreeMap::new(), &HashSet::new()),
        },
        daemon,
        runtime: runtime.into(),
        config_error,
        containers: found.containers,
        pods_to_recreate: found.to_recreate,
        pods_that_would_be_refused: found.would_be_refused,
        pulls: state_file::read(&history_file(&config.run_dir))?.unwrap_or_default(),
    })
}

pub(super) fn ask_daemon(socket: &Endpoint) -> Result<DaemonState> {
    let mut request = Request::default();
    *request.uri_mut() = format!("http://localhost{}", daemon_state::PATH).parse()?;
    let body = within(DAEMON_LIMIT, socket, async {
        // Dialled first for its plain error; the proxy's own speaks of the runtime.
        let dialled = UnixStream::connect(socket.path()).await;
        dialled.map_err(|error| tonic::Status::unavailable(format!("{socket}: {error}")))?;
        let daemon = Upstream::new(Some(socket.clone()), Vec::new())?;
        daemon.send(request).await?.into_body().collect().await
    })?;
    serde_json::from_slice(&body.to_bytes()).with_context(|| format!("{socket} is not cri-shim's"))
}

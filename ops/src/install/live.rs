//! Questions to the running node: its runtime, its services and its processes.

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cri_shim_agent::runtime::{Family, Profile};
use cri_shim_daemon::config::{Config, Endpoint};
use cri_shim_daemon::daemon::state::{self, DaemonState};
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::proxy::{Request, Upstream};
use http_body_util::BodyExt;
use tokio::net::UnixStream;
use tonic::Status;

use super::kinds;
use super::tree::Tree;

/// It covers a few calls that a healthy runtime answers in milliseconds.
const CALL_LIMIT: Duration = Duration::from_secs(30);
/// The daemon's answer waits for nobody.
const DAEMON_LIMIT: Duration = Duration::from_secs(2);
/// A service may take this long to come back on a full node.
const START_LIMIT: Duration = Duration::from_secs(180);

/// Runs `work` for a command, which has no executor of its own.
pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut executor = tokio::runtime::Builder::new_current_thread();
    executor.enable_all().build()?.block_on(work)
}

/// Waits for `calls` to `peer`. Their connections are closed afterwards.
pub(crate) fn within<T>(
    limit: Duration,
    peer: impl Display,
    calls: impl Future<Output = Result<T, Status>>,
) -> Result<T> {
    block_on(async {
        let answer = tokio::time::timeout(limit, calls).await.ok();
        let answer = answer.with_context(|| format!("{peer} gave no answer in {limit:?}"))?;
        answer.map_err(|status| anyhow!("{}", status.message().trim_start_matches("cri-shim: ")))
    })
}

/// Puts `question` to the runtime, or the shim, at `socket`.
pub(crate) fn ask<T>(
    socket: &Path,
    config: &Config,
    question: impl AsyncFnOnce(&Runtime) -> Result<T, Status>,
) -> Result<T> {
    let upstream = Upstream::new(Some(Endpoint::at(socket)), Vec::new())?;
    let runtime = Runtime::new(upstream, config.runtime);
    within(CALL_LIMIT, socket.display(), question(&runtime))
}

pub(crate) fn profile(socket: &Path, config: &Config) -> Result<Arc<Profile>> {
    ask(socket, config, Runtime::profile)
}

pub(crate) fn ask_daemon(socket: &Endpoint) -> Result<DaemonState> {
    let mut request = Request::default();
    *request.uri_mut() = format!("http://localhost{}", state::PATH).parse()?;
    let body = within(DAEMON_LIMIT, socket, async {
        // Dialled first for its plain error; the proxy's own speaks of the runtime.
        let dialled = UnixStream::connect(socket.path()).await;
        dialled.map_err(|error| tonic::Status::unavailable(format!("{socket}: {error}")))?;
        let daemon = Upstream::new(Some(socket.clone()), Vec::new())?;
        daemon.send(request).await?.into_body().collect().await
    })?;
    serde_json::from_slice(&body.to_bytes()).with_context(|| format!("{socket} is not cri-shim's"))
}

/// Whether a kubelet's own process is connected to the shim, and has been answered.
pub(crate) fn require_kubelet(socket: &Endpoint) -> Result<DaemonState> {
    let state = ask_daemon(socket)?;
    ensure!(
        state.kubelet_connections > 0,
        "no kubelet is connected to the shim; see the kubelet's journal"
    );
    Ok(state)
}

/// A needless reload is avoided, since it makes systemd apply its own idea of every container's
/// cgroup.
pub(super) fn reload_if_needed(unit: &str) -> Result<()> {
    if property(unit, "NeedDaemonReload")? == "yes" || property(unit, "LoadState")? != "loaded" {
        systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

/// The one of these units that runs.
pub(super) fn active(units: &[&'static str]) -> Result<Option<&'static str>> {
    let runs = |unit| is_active(unit).map(|runs| runs.then_some(unit)).transpose();
    units.iter().copied().find_map(runs).transpose()
}

pub(crate) fn kubelet_is_active(tree: &Tree) -> bool {
    has_systemd()
        && kinds::kubelet_units(tree)
            .and_then(|units| active(&units))
            .is_ok_and(|unit| unit.is_some())
}

/// Has the running runtime's own program read its files, and returns what it makes of them.
pub(super) fn dump_config(unit: &str, family: Family, flags: &[String]) -> Result<String> {
    let mut program = Command::new(format!("/proc/{}/exe", property(unit, "MainPID")?));
    program
        .args(flags)
        .arg("config")
        .args((family == Family::Containerd).then_some("dump"));
    let output = program
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run the program of {unit}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{unit} would not accept its edited files: {}",
        complaint.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub(crate) fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub(crate) fn systemctl(args: &[&str]) -> Result<String> {
    let mut command = Command::new("systemctl");
    let output = command.args(args).stdin(Stdio::null()).output();
    let output = output.context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "`systemctl {}` failed: {}",
        args.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

pub(super) fn property(unit: &str, name: &str) -> Result<String> {
    systemctl(&["show", "--value", "--property", name, unit])
}

pub(crate) fn is_active(unit: &str) -> Result<bool> {
    Ok(["active", "reloading"].contains(&property(unit, "ActiveState")?.as_str()))
}

/// Fails unless the runtime's unit can be restarted under running containers.
pub(super) fn check_restartable(unit: &str) -> Result<()> {
    let kill_mode = property(unit, "KillMode")?;
    ensure!(
        // CRI-O puts each monitor into a scope of its own; containerd's shims stay in its cgroup.
        unit.starts_with("crio") || ["process", "none"].contains(&kill_mode.as_str()),
        "{unit} has KillMode={kill_mode}, so restarting it would kill the monitor of every pod; \
         set KillMode=process in a drop-in first"
    );
    Ok(())
}

/// Retries `attempt` for as long as a service may take to start.
pub(crate) fn wait_for<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    wait_at_most(START_LIMIT, what, attempt)
}

pub(crate) fn wait_at_most<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < limit => {
                std::thread::sleep(Duration::from_millis(500));
            }
            result => return result.with_context(|| format!("waited {limit:?} for {what}")),
        }
    }
}

/// How many connections the sockets that `is_wanted` have. A running kubelet keeps two open.
pub(crate) fn connections(is_wanted: impl Fn(&Path) -> bool) -> Result<usize> {
    let table = fs::read("/proc/net/unix").context("cannot read /proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let connected = table.lines().filter(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        matches!(columns[..], [_, _, _, _, _, "03", _, path]
            if path.ends_with(".sock") && is_wanted(path.as_ref()))
    });
    Ok(connected.count())
}

/// The command line of the kubelet that runs on this node, if one does.
pub(crate) fn kubelet_args() -> Option<Vec<String>> {
    let own_network = fs::read_link("/proc/self/ns/net").ok();
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let dir = process.path();
        // One in a pod, as in a nested cluster, is not this node's.
        let is_ours = fs::read(dir.join("comm")).ok()? == b"kubelet\n"
            && fs::read_link(dir.join("ns/net")).ok() == own_network;
        let line = fs::read_to_string(dir.join("cmdline")).ok();
        let line = line.filter(|line| is_ours && !line.is_empty())?;
        Some(line.split_terminator('\0').map(str::to_owned).collect())
    })
}

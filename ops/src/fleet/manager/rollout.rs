//! Installs, upgrades or removes the shim on the node itself, in a unit of its own.
//!
//! A failed install or upgrade puts the earlier programs and configuration back.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_daemon::config::{self, DEFAULT_FILE, DEFAULT_SOCKET};
use cri_shim_oci::atomic_file;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};

use super::fitness;
use super::programs::NAMES as PROGRAMS;
use crate::install::{SERVICE_UNIT, live};

/// `/usr` is read-only on some nodes, and is the packages' place.
pub(super) const HOME: &str = "/opt/cri-shim";
pub(super) const UNIT: &str = "cri-shim-rollout.service";
const ON_PATH: &str = "/usr/local/bin/cri-shim";
const HEADER_OF_CHART_0_1: &str = "# Written from the Helm chart's values. The next rollout";
const SERVICE_LIMIT: Duration = Duration::from_secs(30);

/// What the chart's values ask of a node. The programs lie beside it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Order {
    /// It names the pod and the revision. A failed order is tried again only with others.
    pub(super) attempt: String,
    /// It is TOML, and `None` asks for an uninstall.
    pub(super) config: Option<String>,
    pub(super) with_wrapper: bool,
    pub(super) force: bool,
    /// Isolated pods can start on the node today, so the order fails unless they still can.
    #[serde(default)]
    pub(super) must_stay_fit: bool,
}

/// What the chart has given the node, as opposed to what somebody may have made of it.
#[derive(Serialize, Deserialize)]
pub(super) struct Applied {
    pub(super) config: String,
    /// It is unknown where a chart before 0.2.0 has installed the shim.
    pub(super) with_wrapper: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) attempt: String,
    pub(super) error: Option<String>,
    /// The configuration that the node has rejected before anything was changed, if that is the error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rejected: Option<String>,
}

impl StateFile for Order {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl StateFile for Outcome {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

impl StateFile for Applied {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

pub(super) fn path(name: &str) -> PathBuf {
    Path::new(HOME).join(name)
}

pub(super) fn is_installed() -> bool {
    path("bin").exists()
}

impl Applied {
    /// Without a record, the node's file stands for it. It returns `None` if the node has no shim.
    pub(super) fn read() -> Result<Option<Self>> {
        if !is_installed() {
            return Ok(None);
        }
        let file = fs::read_to_string(DEFAULT_FILE).unwrap_or_default();
        // After `helm rollback`, the record describes programs that are gone.
        let is_old_charts = file.starts_with(HEADER_OF_CHART_0_1);
        let record = state_file::read(&path("applied.json"))?.filter(|_| !is_old_charts);
        let is_usable = !file.is_empty() && config::parse(&file).is_ok();
        Ok(record.or(is_usable.then_some(Self {
            config: file,
            with_wrapper: None,
        })))
    }

    pub(super) fn write(&self) -> Result<()> {
        Ok(state_file::write(&path("applied.json"), self)?)
    }
}

impl Outcome {
    /// Returns `None` unless the last order that has ended stands for this one.
    pub(super) fn of(order: &Order) -> Result<Option<Self>> {
        let last: Option<Self> = state_file::read(&path("outcome.json"))?;
        let is_corrected = |last: &Self| last.rejected.is_some() && last.rejected != order.config;
        Ok(last.filter(|last| last.attempt == order.attempt && !is_corrected(last)))
    }

    pub(super) fn write(order: &Order, error: Option<&anyhow::Error>) -> Result<()> {
        let is_rejected = error.is_some_and(anyhow::Error::is::<Rejected>);
        let outcome = Self {
            attempt: order.attempt.clone(),
            error: error.map(|error| format!("{error:#}")),
            rejected: order.config.clone().filter(|_| is_rejected),
        };
        Ok(state_file::write(&path("outcome.json"), &outcome)?)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the node cannot take these values")]
struct Rejected;

pub(super) fn carry_out(dir: &Path) -> Result<()> {
    let order: Order = state_file::read(&dir.join("order.json"))?.context("there is no order")?;
    // It stands if this process is killed, so that the manager does not begin again and again.
    Outcome::write(&order, Some(&anyhow::anyhow!("{UNIT} was cut short")))?;
    let done = match &order.config {
        Some(config) => install(dir, &order, config),
        None => uninstall(&order),
    };
    Outcome::write(&order, done.as_ref().err())?;
    PROGRAMS
        .iter()
        .try_for_each(|name| state_file::remove(&dir.join(name)))?;
    done
}

/// Each of the node's files that a rollout replaces, with its name in a release's directory.
fn files() -> [(PathBuf, &'static str); 3] {
    let [shim, wrapper] = PROGRAMS.map(|name| (path("bin").join(name), name));
    [shim, wrapper, (DEFAULT_FILE.into(), "config.toml")]
}

fn install(dir: &Path, order: &Order, config: &str) -> Result<()> {
    let new_config = dir.join("config.toml");
    fs::write(&new_config, config)?;
    run(Command::new(dir.join(PROGRAMS[0]))
        .args(["config", "check", "--config"])
        .arg(new_config))
    .context(Rejected)?;

    // A copy that is there already is of a rollout that was cut short, and is the last that worked.
    let previous = path("previous");
    if !previous.exists() {
        let unfinished = tempfile::tempdir_in(HOME)?;
        for (file, name) in files().into_iter().filter(|(file, _)| file.exists()) {
            fs::copy(file, unfinished.path().join(name))?;
        }
        fs::rename(unfinished.keep(), &previous)?;
    }
    let was_installed = previous.join(PROGRAMS[0]).exists();
    if let Err(error) = switch_to(dir).and_then(|()| activate(order)) {
        // A first `install` that fails takes its own steps back, and one that has passed must be undone.
        let undone = if was_installed {
            switch_to(&previous).and_then(|()| restart())
        } else {
            run(shim().args(["uninstall", "--force"]))
                .and_then(|()| switch_to(&previous))
                .and_then(|()| Ok(fs::remove_dir(path("bin"))?))
        };
        undone
            .with_context(|| format!("{error:#}\nThe rollback failed too; the node needs care"))?;
        fs::remove_dir_all(previous)?;
        return Err(error.context("the node was rolled back"));
    }
    // The link is only a convenience, so its failure is none of the rollout's.
    let _ = symlink(path("bin").join(PROGRAMS[0]), ON_PATH);
    let applied = Applied {
        config: config.into(),
        with_wrapper: Some(order.with_wrapper),
    };
    applied.write()?;
    Ok(fs::remove_dir_all(previous)?)
}

/// Makes the node's files those in `release`. If any differs, a running shim is due for a restart.
fn switch_to(release: &Path) -> Result<()> {
    for (file, name) in files() {
        let source = release.join(name);
        if !source.exists() {
            state_file::remove(&file)?;
            continue;
        }
        let content = fs::read(source)?;
        if fs::read(&file).is_ok_and(|current| current == content) {
            continue;
        }
        let mode = if PROGRAMS.contains(&name) {
            0o755
        } else {
            0o644
        };
        replace(&file, &content, mode)?;
        fs::write(path("restart-due"), "")?;
    }
    Ok(())
}

pub(super) fn replace(file: &Path, content: &[u8], mode: u32) -> Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    atomic_file::replace(file, Lifetime::Permanent, |new| {
        new.write_all(content)?;
        new.set_permissions(PermissionsExt::from_mode(mode))
    })
    .with_context(|| format!("cannot replace {}", file.display()))
}

fn activate(order: &Order) -> Result<()> {
    if path("restart-due").exists() && live::is_active(SERVICE_UNIT)? {
        restart()?;
    }
    run(shim()
        .arg("install")
        .args((!order.with_wrapper).then_some("--no-wrapper")))?;
    state_file::remove(&path("restart-due"))?;
    // `install` has waited for the kubelet. Until the labels can be read, new pods are refused.
    let state = live::wait_at_most(SERVICE_LIMIT, "the shim", || {
        let state = fitness::ask_daemon()?;
        fitness::require_kubelet(&state)?;
        fitness::require_labels(&state).map(|()| state)
    })?;
    ensure!(
        state.config_error.is_none(),
        "the shim rejects its configuration: {}",
        state.config_error.unwrap_or_default()
    );
    let config = config::ConfigFile::default().load()?;
    live::profile(DEFAULT_SOCKET.as_ref(), &config)
        .context("the shim does not reach the runtime")?;
    if order.must_stay_fit {
        fitness::examine(DEFAULT_FILE.as_ref()).context("isolated pods could not start")?;
    }
    Ok(())
}

/// Its socket stays open, so calls wait.
fn restart() -> Result<()> {
    live::systemctl(&["restart", SERVICE_UNIT])
        .context("see `journalctl -u cri-shim` on the node")?;
    Ok(state_file::remove(&path("restart-due"))?)
}

fn uninstall(order: &Order) -> Result<()> {
    run(shim()
        .arg("uninstall")
        .args(order.force.then_some("--force")))?;
    if fs::read_link(ON_PATH).is_ok_and(|target| target.starts_with(HOME)) {
        fs::remove_file(ON_PATH)?;
    }
    state_file::remove(DEFAULT_FILE.as_ref())?;
    state_file::remove(&path("applied.json"))?;
    Ok(fs::remove_dir_all(path("bin"))?)
}

pub(super) fn shim() -> Command {
    Command::new(path("bin").join(PROGRAMS[0]))
}

/// What it prints goes to the journal, and into the error.
pub(super) fn run(command: &mut Command) -> Result<()> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let [printed, complaint] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    print!("{printed}");
    ensure!(
        output.status.success(),
        "{}\n{printed}",
        complaint.trim().trim_start_matches("cri-shim: ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_and_the_outcome_of_a92e97a_open() {
        let home =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../cli/tests/fixtures/format-2/rollout");
        let order: Order = state_file::read(&home.join("next/order.json"))
            .unwrap()
            .unwrap();
        assert_eq!(order.config.unwrap(), "mode = \"audit\"\n");
        assert!(order.with_wrapper && !order.force);
        let outcome: Outcome = state_file::read(&home.join("outcome.json"))
            .unwrap()
            .unwrap();
        assert_eq!(outcome.attempt, order.attempt);
        assert!(outcome.error.unwrap().contains("in another way"));
    }
}

//! Installs, upgrades or removes the shim on the node itself, in a unit of its own.
//!
//! A failed install or upgrade puts the earlier programs and configuration back.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cri_shim_daemon::config::{self, DEFAULT_FILE, DEFAULT_SOCKET, Endpoint};
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use cri_shim_oci::{atomic_file, wrapper};
use serde::{Deserialize, Serialize};

use crate::install::clients::Kubelet;
use crate::install::tree::Tree;
use crate::install::{SERVICE_UNIT, live, unit};

/// `/usr` is read-only on some nodes, and is the packages' place.
pub(super) const HOME: &str = "/opt/cri-shim";
pub(super) const PROGRAMS: [&str; 2] = ["cri-shim", wrapper::NAME];
pub(super) const UNIT: &str = "cri-shim-rollout.service";
const ON_PATH: &str = "/usr/local/bin/cri-shim";

/// What the chart's values ask of a node. The programs lie beside it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Order {
    /// The pod's UID. A failed order is tried again only by another pod.
    pub(super) attempt: String,
    /// It is TOML, and `None` asks for an uninstall.
    pub(super) config: Option<String>,
    pub(super) node_name: String,
    pub(super) with_wrapper: bool,
    pub(super) with_api_access: bool,
    pub(super) force: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) attempt: String,
    pub(super) error: Option<String>,
}

impl StateFile for Order {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl StateFile for Outcome {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

pub(super) fn path(name: &str) -> PathBuf {
    Path::new(HOME).join(name)
}

impl Order {
    /// The configuration file, with what only this node knows.
    fn config_text(&self, wanted: &str) -> Result<String> {
        let mut table: toml::Table = wanted.parse()?;
        // A key that is taken out of the chart's values is meant to go.
        config::state_every_policy_key(&mut table)?;
        // Once the kubelet names the shim, nothing else says where the runtime is.
        let current = fs::read_to_string(DEFAULT_FILE)
            .ok()
            .and_then(|text| text.parse::<toml::Table>().ok());
        let tree = Tree::at("/");
        let kubelet = Kubelet::on_disk(&tree)?;
        let pinned = current
            .and_then(|mut current| current.remove("runtime_endpoint"))
            .or_else(|| {
                let socket = crate::install::runtime_socket(
                    &tree,
                    &config::Config::default(),
                    kubelet.as_ref(),
                )
                .ok()?;
                Some(crate::install::clients::url(&socket).into())
            });
        if let Some(endpoint) = pinned {
            table.entry("runtime_endpoint").or_insert(endpoint);
        }
        if let Some(kubeconfig) = kubelet
            .as_ref()
            .and_then(Kubelet::kubeconfig)
            .filter(|_| self.with_api_access)
        {
            let pods = table
                .entry("pods")
                .or_insert(toml::Table::new().into())
                .as_table_mut()
                .context("`pods` is not a table")?;
            pods.entry("kubeconfig").or_insert(kubeconfig.into());
            pods.entry("node_name")
                .or_insert(self.node_name.clone().into());
        }
        Ok(format!(
            "# Written from the Helm chart's values. The next rollout overwrites it.\n{table}"
        ))
    }

    /// Whether the node has these programs and this configuration.
    pub(super) fn is_in_place(&self, programs: &[Vec<u8>]) -> bool {
        let Some(wanted) = &self.config else {
            return !path("bin").exists();
        };
        PROGRAMS.iter().zip(programs).all(|(name, program)| {
            fs::read(path("bin").join(name)).is_ok_and(|own| own == *program)
        }) && self.config_text(wanted).ok() == fs::read_to_string(DEFAULT_FILE).ok()
    }
}

pub(super) fn carry_out(dir: &Path) -> Result<()> {
    let order: Order = state_file::read(&dir.join("order.json"))?.context("there is no order")?;
    let done = match &order.config {
        Some(config) => install(dir, &order, config),
        None => uninstall(&order),
    };
    let error = done.as_ref().err().map(|error| format!("{error:#}"));
    state_file::write(
        &path("outcome.json"),
        &Outcome {
            attempt: order.attempt,
            error,
        },
    )?;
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
    let unit = unit::find(&Tree::at("/"), SERVICE_UNIT);
    ensure!(
        unit.is_none_or(|unit| unit.starts_with("/etc") && path("bin").exists()),
        "cri-shim was installed here in another way; remove that, or leave this node out with nodeSelector"
    );
    let new_config = dir.join("config.toml");
    fs::write(&new_config, order.config_text(config)?)?;
    run(Command::new(dir.join(PROGRAMS[0]))
        .args(["config", "check", "--config"])
        .arg(new_config))?;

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
        fs::create_dir_all(file.parent().unwrap_or(&file))?;
        atomic_file::replace(&file, Lifetime::Permanent, |new| {
            new.write_all(&content)?;
            new.set_permissions(PermissionsExt::from_mode(mode))
        })
        .with_context(|| format!("cannot replace {}", file.display()))?;
        fs::write(path("restart-due"), "")?;
    }
    Ok(())
}

fn activate(order: &Order) -> Result<()> {
    if path("restart-due").exists() && live::is_active(SERVICE_UNIT)? {
        restart()?;
    }
    run(shim()
        .arg("install")
        .args((!order.with_wrapper).then_some("--no-wrapper")))?;
    state_file::remove(&path("restart-due"))?;
    let state = live::wait_for("the kubelet", || {
        live::require_kubelet(&Endpoint::at(DEFAULT_SOCKET))
    })?;
    ensure!(
        state.config_error.is_none(),
        "the shim rejects its configuration: {}",
        state.config_error.unwrap_or_default()
    );
    let config = config::ConfigFile::default().load()?;
    live::profile(DEFAULT_SOCKET.as_ref(), &config)
        .map(drop)
        .context("the shim does not reach the runtime")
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
    Ok(fs::remove_dir_all(path("bin"))?)
}

fn shim() -> Command {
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
        assert!(order.with_wrapper && order.with_api_access && !order.force);
        let outcome: Outcome = state_file::read(&home.join("outcome.json"))
            .unwrap()
            .unwrap();
        assert_eq!(outcome.attempt, order.attempt);
        assert!(outcome.error.unwrap().contains("in another way"));
    }
}

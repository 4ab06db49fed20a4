//! The steps of `install`: the shim first, then the runtime, and the kubelet only when both work.

mod wrapper;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cri_shim_agent::runtime::{Family, Profile};
use cri_shim_daemon::config::{Config, ConfigFile, Endpoint, PACKAGED};

use super::clients::{self, KUBELET_UNIT, Kubelet, Service, url};
use super::kinds::{self, Kind};
use super::record::Record;
use super::steps::{Check, Job, Phase, Steps};
use super::tree::{Entry, Tree};
use super::{
    CONFIG_FILE, CRI_O_NAMED_SOCKET, ENABLING_LINKS, SERVICE_UNIT, SOCKET, SOCKET_UNIT, guard,
    handlers, live, text, unit,
};

const UNITS: [(&str, &str); 2] = [
    (
        SOCKET_UNIT,
        include_str!("../../../packaging/cri-shim.socket"),
    ),
    (
        SERVICE_UNIT,
        include_str!("../../../packaging/cri-shim.service"),
    ),
];
const PACKAGED_PROGRAM: &str = "/usr/bin/cri-shim";
const NEEDRESTART: &str = "/etc/needrestart";
const NEEDRESTART_RULE: &str = include_str!("../../../packaging/needrestart.conf");

pub(super) struct Planner {
    pub(super) tree: Tree,
    /// Whether services are to be restarted.
    live: bool,
    config: Arc<Config>,
    pub(super) record: Record,
    program: PathBuf,
    runtime: PathBuf,
    pub(super) family: Family,
    is_containerd_2x: Option<bool>,
    embedded_check: Option<Check>,
    pub(super) notes: Vec<String>,
}

pub(crate) fn plan(tree: Tree, kind: &Kind, live: bool, with_wrapper: bool) -> Result<Steps> {
    let config = super::service_config(&tree)?;
    if live {
        // This check keeps the defaults from replacing a file that has lost its policy by accident.
        ConfigFile::default().load_for_this_node()?;
    }
    let kubelet = Kubelet::on_disk(&tree)?;
    let runtime = super::runtime_socket(&tree, &config, kubelet.as_ref())?;
    if super::family_by_name(&runtime) == Family::Containerd {
        handlers::require_cri(&tree)?;
    }
    let profile = live.then(|| live::profile(&runtime, &config)).transpose()?;
    let mut planner = Planner {
        live,
        ..Planner::new(tree, config, runtime, profile.as_deref(), live)?
    };
    if let Some(when) = kind.rewritten.filter(|_| kind.rancher.is_none()) {
        planner.notes.push(format!(
            "{} writes its files anew {when}; the edits are put back before the kubelet starts",
            kind.name
        ));
    }
    planner.pin_runtime()?;
    let mut phases = vec![planner.shim()?];
    if with_wrapper {
        phases.push(planner.wrapper()?);
    }
    phases.push(planner.clients(kubelet)?);

    let mut during = planner.record.clone();
    for change in phases.iter().flat_map(|phase| &phase.changes) {
        during.add(change);
    }
    during.without_wrapper = !with_wrapper;
    let mut after = during.clone();
    if live {
        after.to_restart.clear();
    }
    Ok(Steps {
        tree: planner.tree,
        phases,
        records: [planner.record, during, after],
        notes: planner.notes,
    })
}

/// The `cri-shim` that the service is to run.
fn program(tree: &Tree, live: bool) -> Result<PathBuf> {
    if !live {
        let local = "/usr/local/bin/cri-shim";
        let is_local = tree.exists(local) && !tree.exists(PACKAGED_PROGRAM);
        return Ok(if is_local { local } else { PACKAGED_PROGRAM }.into());
    }
    let program = std::env::current_exe()?;
    let is_roots = |path: &Path| {
        (path.metadata()).is_ok_and(|file| only_root_writes(file.uid(), file.gid(), file.mode()))
    };
    let wrapper = program.with_file_name(cri_shim_oci::wrapper::NAME);
    if let Some(path) = (program.ancestors().chain([&*wrapper])).find(|path| !is_roots(path)) {
        bail!(
            "{} is missing or not root's alone, and the node would run what is there as root; \
             copy cri-shim and cri-shim-oci to a directory that only root can write, such as \
             /usr/local/bin, and run that one",
            path.display()
        );
    }
    Ok(program)
}

fn only_root_writes(owner: u32, group: u32, mode: u32) -> bool {
    let writers = if group == 0 { 0o002 } else { 0o022 };
    owner == 0 && mode & writers == 0
}

impl Planner {
    /// Makes a planner that stages files and restarts nothing. `is_this_node` holds unless there is a `--root`.
    pub(super) fn new(
        tree: Tree,
        config: Config,
        runtime: PathBuf,
        profile: Option<&Profile>,
        is_this_node: bool,
    ) -> Result<Self> {
        let containerd = profile.filter(|profile| profile.family == Family::Containerd);
        Ok(Self {
            record: Record::load(&tree)?,
            program: program(&tree, is_this_node)?,
            family: profile.map_or(super::family_by_name(&runtime), |profile| profile.family),
            is_containerd_2x: containerd.map(|profile| profile.release >= [2, 0, 0]),
            config: Arc::new(config),
            embedded_check: None,
            notes: Vec::new(),
            live: false,
            tree,
            runtime,
        })
    }

    fn socket(&self) -> &'static Path {
        Path::new(match self.family {
            Family::CriO => CRI_O_NAMED_SOCKET,
            _ => SOCKET,
        })
    }

    fn needs_restart(&self, unit: &str, changed: bool) -> bool {
        self.live && (changed || self.record.to_restart.contains(unit))
    }

    pub(super) fn shim(&mut self) -> Result<Phase> {
        self.write_units()?;
        let mut changes = self.tree.take_changes();
        let restart = self.needs_restart(SERVICE_UNIT, !changes.is_empty());
        for (link, name) in ENABLING_LINKS {
            if !self.tree.exists(link) {
                let unit = unit::find(&self.tree, name).context("the unit was not staged")?;
                self.tree.put(link, Entry::Link(unit))?;
            }
        }
        let rule = Path::new(NEEDRESTART).join("conf.d/cri-shim.conf");
        if self.tree.exists(NEEDRESTART) && !self.tree.exists(&rule) {
            self.tree.write(rule, NEEDRESTART_RULE.into())?;
        }
        changes.extend(self.tree.take_changes());
        let mut phase = Phase {
            changes,
            ..Phase::default()
        };
        if self.live {
            phase.job = if live::is_active(SERVICE_UNIT)? {
                restart.then_some(Job::Restart(SERVICE_UNIT))
            } else if live::is_active(SOCKET_UNIT)? {
                // The kubelet may be using the socket, which a rollback must then leave open.
                Some(Job::Restart(SERVICE_UNIT))
            } else {
                Some(Job::StartShim)
            };
            let socket = self.socket();
            let config = Arc::clone(&self.config);
            phase.check = Some(Box::new(move || {
                let answer = live::profile(socket, &config).map(drop);
                answer.context("the shim does not answer; see `journalctl -u cri-shim`")
            }));
        }
        Ok(phase)
    }

    /// Names the runtime in the configuration, since a second one that is installed later would
    /// otherwise keep the shim from starting.
    fn pin_runtime(&mut self) -> Result<()> {
        if self.config.runtime_endpoint.is_some() {
            return Ok(());
        }
        let original = self.tree.read(CONFIG_FILE)?;
        let original = original.as_deref().unwrap_or(PACKAGED);
        let value = toml_edit::Value::from(url(&self.runtime));
        let setting = format!("runtime_endpoint = {value}\n");
        let text = text::plain(original);
        let mut lines: Vec<_> = text.split_inclusive('\n').collect();
        let mut top = lines
            .iter()
            .take_while(|line| !line.trim().starts_with('['));
        match top.position(|line| line.starts_with("#runtime_endpoint =")) {
            Some(index) => lines[index] = &setting,
            None => lines.insert(0, &setting),
        }
        self.tree
            .write(CONFIG_FILE, text::saved_like(original, &lines.concat()))
    }

    /// Writes the units, unless a package has brought them or the operator has changed them.
    fn write_units(&mut self) -> Result<()> {
        let program = self.program.to_str().unwrap_or_default();
        ensure!(
            unit::can_name(&self.program),
            "a unit cannot name {program:?} as it is; move cri-shim to /usr/local/bin"
        );
        for (name, text) in UNITS {
            let own = Path::new("/etc/systemd/system").join(name);
            let is_absent = unit::find(&self.tree, name).is_none();
            ensure!(
                !self.tree.same(&own, "/dev/null"),
                "{name} is masked; run `systemctl unmask {name}`"
            );
            if is_absent || self.record.is_untouched(&self.tree, &own)? {
                self.tree
                    .write(own, text.replace(PACKAGED_PROGRAM, program))?;
            }
        }
        Ok(())
    }

    pub(super) fn clients(&mut self, kubelet: Option<Kubelet>) -> Result<Phase> {
        let socket = self.socket();
        let mut phase = Phase::default();
        let units = kinds::kubelet_units(&self.tree)?;
        let active = if self.live {
            live::active(&units)?
        } else {
            None
        };
        ensure!(
            !self.live || active.is_some() || live::kubelet_args().is_none(),
            "a kubelet runs here, but not as {KUBELET_UNIT}; see docs/install.md#by-hand"
        );
        match kubelet {
            None => self.notes.push(format!(
                "there is no kubelet; CRI clients use {}",
                url(socket)
            )),
            Some(kubelet) => {
                let current = kubelet.endpoint(&self.tree, Service::Runtime)?;
                ensure!(
                    self.tree.same(current.path(), &self.runtime)
                        || super::is_shim_socket(&self.tree, &self.config, current.path()),
                    "the kubelet uses {current}, but runtime_endpoint in {CONFIG_FILE} is {}; \
                     it would lose all its pods, so correct that key",
                    self.runtime.display()
                );
                kubelet.redirect(&mut self.tree, &self.runtime, socket)?;
                guard::write(&mut self.tree, &self.program, &self.config.state_dir)?;
            }
        }
        phase.changes = self.tree.take_changes();
        // The drop-in alone takes no restart, only a reload.
        let is_redirected = phase
            .changes
            .iter()
            .any(|change| !guard::is_one(&change.path));
        if let Some(unit) = active {
            let embedded = self.embedded_check.take();
            let endpoint = Endpoint::at(socket);
            // Its files may have been edited since it started.
            let is_bypassed =
                live::connections(|path| path == socket)? == 0 && live::is_active(SOCKET_UNIT)?;
            if self.needs_restart(unit, is_redirected || embedded.is_some() || is_bypassed) {
                phase.job = Some(Job::Restart(unit));
            }
            phase.check = Some(Box::new(move || {
                live::reload_if_needed(unit)?;
                live::wait_for("the kubelet to call through the shim", || {
                    live::require_kubelet(&endpoint)
                })?;
                embedded.as_ref().map_or(Ok(()), |check| check())
            }));
        }
        clients::redirect_crictl(&mut self.tree, &self.runtime, socket)?;
        phase.changes.extend(self.tree.take_changes());
        Ok(phase)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_may_write_must_be_roots() {
        assert!(only_root_writes(0, 50, 0o755) && only_root_writes(0, 0, 0o775));
        for (owner, group, mode) in [(0, 50, 0o2775), (0, 0, 0o1777), (1000, 0, 0o555)] {
            assert!(!only_root_writes(owner, group, mode), "{mode:o}");
        }
    }
}

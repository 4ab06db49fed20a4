//! The steps of `install`: the shim first, then the runtime, and the kubelet only when both work.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cri_shim_oci::wrapper::{self, Settings};

use super::clients::{self, KUBELET_UNIT, Kubelet, Service, url};
use super::record::Record;
use super::steps::{Job, Phase, Steps};
use super::tree::{Entry, Tree};
use super::unit::{self, Unit};
use super::{
    CONFIG_FILE, CRI_O_NAMED_SOCKET, ENABLING_LINKS, SERVICE_UNIT, SOCKET, SOCKET_UNIT, handlers,
    links, live, text,
};
use crate::config::{Config, ConfigFile};
use crate::node::runtime::{Family, HandlerKind, kind_of, release};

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
const DEFAULT_CONFIG: &str = include_str!("../../../packaging/config.toml");
const PACKAGED_PROGRAM: &str = "/usr/bin/cri-shim";

struct Planner {
    tree: Tree,
    /// Whether the tree is the running node's, so that services are restarted.
    live: bool,
    config: Arc<Config>,
    record: Record,
    program: PathBuf,
    runtime: PathBuf,
    family: Family,
    is_containerd_2x: bool,
    notes: Vec<String>,
}

pub(crate) fn plan(tree: Tree, live: bool, with_wrapper: bool) -> Result<Steps> {
    let config = super::service_config(&tree)?;
    if live {
        // Or the defaults would be written over a file that has lost its policy by accident.
        ConfigFile::default().load_for_this_node()?;
    }
    let kubelet = Kubelet::on_disk(&tree)?;
    let runtime = super::runtime_socket(&tree, &config, kubelet.as_ref())?;
    let profile = live.then(|| live::profile(&runtime, &config)).transpose()?;
    let version = (profile.as_ref()).and_then(|profile| profile.name.strip_prefix("containerd "));
    let mut planner = Planner {
        record: Record::load(&tree)?,
        program: program(&tree, live)?,
        family: (profile.as_ref()).map_or(super::family_by_name(&runtime), |p| p.family),
        is_containerd_2x: version.is_some_and(|version| release(version) >= [2, 0, 0]),
        config: Arc::new(config),
        notes: Vec::new(),
        tree,
        live,
        runtime,
    };
    let mut phases = vec![planner.shim()?];
    if with_wrapper {
        phases.push(planner.wrapper()?);
    }
    phases.push(planner.clients(kubelet)?);

    let mut during = planner.record.clone();
    (phases.iter().flat_map(|phase| &phase.changes)).for_each(|change| during.add(change));
    let mut after = during.clone();
    after.to_restart.retain(|_| !live);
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
    let wrapper = program.with_file_name(wrapper::NAME);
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
    fn socket(&self) -> &'static Path {
        Path::new(match self.family {
            Family::CriO => CRI_O_NAMED_SOCKET,
            _ => SOCKET,
        })
    }

    fn needs_restart(&self, unit: &str, changed: bool) -> bool {
        self.live && (changed || self.record.to_restart.contains(unit))
    }

    fn shim(&mut self) -> Result<Phase> {
        self.pin_runtime()?;
        self.write_units()?;
        let mut changes = self.tree.take_changes();
        let restart = self.needs_restart(SERVICE_UNIT, !changes.is_empty());
        for (link, name) in ENABLING_LINKS {
            if !self.tree.exists(link) {
                let unit = unit::find(&self.tree, name).context("the unit was not staged")?;
                self.tree.put(link, Entry::Link(unit))?;
            }
        }
        changes.extend(self.tree.take_changes());
        let mut phase = Phase {
            changes,
            ..Phase::default()
        };
        if self.live {
            phase.job = match live::is_active(SERVICE_UNIT)? {
                true => restart.then_some(Job::Restart(SERVICE_UNIT)),
                // The kubelet may be using the socket, which a rollback must then leave open.
                false if live::is_active(SOCKET_UNIT)? => Some(Job::Restart(SERVICE_UNIT)),
                false => Some(Job::StartShim),
            };
            let (socket, config) = (self.socket(), Arc::clone(&self.config));
            phase.check = Some(Box::new(move || {
                let answer = live::profile(socket, &config).map(drop);
                answer.context("the shim does not answer; see `journalctl -u cri-shim`")
            }));
        }
        Ok(phase)
    }

    /// Or a second runtime, installed later, would keep the shim from starting.
    fn pin_runtime(&mut self) -> Result<()> {
        if self.config.runtime_endpoint.is_some() {
            return Ok(());
        }
        let original = self.tree.read(CONFIG_FILE)?;
        let original = original.as_deref().unwrap_or(DEFAULT_CONFIG);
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
        (self.tree).write(CONFIG_FILE, text::saved_like(original, &lines.concat()))
    }

    /// Only where no package has brought them, and the operator has not changed them.
    fn write_units(&mut self) -> Result<()> {
        let program = self.program.to_str().unwrap_or_default();
        ensure!(
            (program.chars()).all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c)),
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
                (self.tree).write(own, text.replace(PACKAGED_PROGRAM, program))?;
            }
        }
        Ok(())
    }

    fn wrapper(&mut self) -> Result<Phase> {
        let unit_name = super::runtime_unit(self.family);
        let unit = Unit::read(&self.tree, unit_name)?;
        let handlers = handlers::read(&self.tree, self.family, self.is_containerd_2x)?;
        if handlers.is_empty() {
            let why = "no file of containerd's or CRI-O's defines a handler";
            (self.notes).push(format!("{why}, so none has the wrapper"));
        }
        let wrapper = self.program.with_file_name(wrapper::NAME);
        let (mut phase, mut wrapped, mut changed) = (Phase::default(), Vec::new(), false);
        for handler in handlers {
            let name = &handler.name;
            let found = (handler.binary.as_ref()).and_then(|b| unit.which(&self.tree, b));
            let binary = found.clone().or(handler.binary.clone());
            let is_wrapped = (binary.as_ref()).is_some_and(|b| links::is_wrapper(&self.tree, b));
            let runtime = match binary {
                Some(link) if is_wrapped => {
                    self.refresh_link(&link, &wrapper)?;
                    continue;
                }
                Some(binary) if kind_of(&self.tree.on_disk(&binary)) == HandlerKind::Plain => {
                    binary
                }
                _ => {
                    (self.notes).push(format!("handler {name} is not runc or crun, and stays"));
                    continue;
                }
            };
            if self.live && found.is_none() {
                (self.notes).push(format!("handler {name} lacks its binary, and stays"));
                continue;
            }
            let link = links::path(name, &runtime)?;
            // A released link of ours, which somebody has copied back into the runtime's file.
            let runtime =
                match self.tree.is_link(&runtime) && runtime.starts_with(super::CONFIG_DIR) {
                    true => self.tree.resolve(runtime)?,
                    false => runtime,
                };
            (phase.lasting).insert(link.clone(), Entry::Link(runtime.clone()));
            let run_dir = self.config.run_dir.clone();
            let settings = Settings { runtime, run_dir };
            links::make(&mut self.tree, &link, &wrapper, &settings)?;
            handler.set_binary(&mut self.tree, &link)?;
            wrapped.push(handler.name);
            changed = true;
        }
        phase.changes = self.tree.take_changes();
        if self.needs_restart(unit_name, changed) {
            ensure!(
                live::is_active(unit_name)?,
                "the runtime is not {unit_name}, so install cannot restart it; use --no-wrapper"
            );
            live::check_restartable(unit_name)?;
            phase.job = Some(Job::Restart(unit_name));
            let (runtime, config) = (self.runtime.clone(), Arc::clone(&self.config));
            phase.check = Some(Box::new(move || check_wrapped(&runtime, &config, &wrapped)));
        }
        Ok(phase)
    }

    /// Follows a change of `run_dir`, or of where the programs are.
    fn refresh_link(&mut self, link: &Path, wrapper: &Path) -> Result<()> {
        let mut settings = links::settings(&self.tree, link)?;
        let is_stale = settings.run_dir != self.config.run_dir || !self.tree.same(link, wrapper);
        if is_stale && link.starts_with(super::CONFIG_DIR) {
            settings.run_dir.clone_from(&self.config.run_dir);
            links::make(&mut self.tree, link, wrapper, &settings)?;
        }
        Ok(())
    }

    fn clients(&mut self, kubelet: Option<Kubelet>) -> Result<Phase> {
        let (socket, mut phase) = (self.socket(), Phase::default());
        let is_active = self.live && live::is_active(KUBELET_UNIT)?;
        ensure!(
            !self.live || is_active || live::kubelet_args().is_none() || kubelet.is_some(),
            "a kubelet runs here, but not as {KUBELET_UNIT}; see docs/install.md#by-hand"
        );
        match kubelet {
            None => (self.notes).push(format!("there is no kubelet; agents use {}", url(socket))),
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
            }
        }
        phase.changes = self.tree.take_changes();
        if self.needs_restart(KUBELET_UNIT, !phase.changes.is_empty()) && is_active {
            phase.job = Some(Job::Restart(KUBELET_UNIT));
            phase.check = Some(Box::new(move || {
                live::wait_for("the kubelet to connect to the shim", || {
                    let connections = live::connections(|path| path == socket)?;
                    ensure!(connections > 0, "see `journalctl -u kubelet`");
                    Ok(())
                })
            }));
        }
        clients::redirect_crictl(&mut self.tree, &self.runtime, socket)?;
        phase.changes.extend(self.tree.take_changes());
        Ok(phase)
    }
}

/// By the runtime's own account, which also catches a file that it turned out not to read.
fn check_wrapped(runtime: &Path, config: &Config, handlers: &[String]) -> Result<()> {
    let profile = live::wait_for("the runtime", || live::profile(runtime, config))?;
    // CRI-O shows its handlers only from 1.33.
    for handler in handlers.iter().filter(|_| profile.family != Family::CriO) {
        ensure!(
            profile.wrapper_run_dir(handler).is_some(),
            "after its restart, {} does not call the wrapper for handler {handler}; \
             use --no-wrapper, and see docs/install.md#by-hand",
            profile.name
        );
    }
    Ok(())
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

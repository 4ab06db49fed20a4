//! The steps of `uninstall`: the runtime first, then the kubelet, and the shim when nothing uses it.
//!
//! A file that is as `install` left it gets its old bytes back. In any other, as after a kubeadm
//! upgrade or an installation by hand, only the settings that name the shim are changed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_agent::runtime::Family;
use cri_shim_daemon::config::{Config, ConfigFile};

use super::clients::{self, CRICTL_FILE, KUBELET_UNIT, Kubelet, Mention, Service};
use super::dependents::{self, Dependent};
use super::record::Record;
use super::steps::{Job, Phase, Steps};
use super::tree::{Entry, Tree};
use super::unit::Unit;
use super::{
    CONFIG_DIR, CONFIG_FILE, ENABLING_LINKS, SERVICE_UNIT, SOCKET_UNIT, guard, handlers, kinds,
    links, live,
};

/// A kubelet that cannot use its files or its endpoint exits within this time.
const SETTLING: Duration = Duration::from_secs(5);

pub(crate) struct Removal {
    pub(crate) steps: Steps,
    pub(crate) dependents: Vec<Dependent>,
    /// Why only `--force` may go on.
    pub(crate) objection: Option<String>,
}

struct Planner {
    tree: Tree,
    live: bool,
    config: Arc<Config>,
    record: Record,
    /// Unknown on a node where nothing names it; that matters only if something must.
    runtime: Result<PathBuf, String>,
    notes: Vec<String>,
}

pub(crate) fn plan(tree: Tree, live: bool, force: bool) -> Result<Removal> {
    let mut notes = Vec::new();
    // A typo in that file must not keep the shim on the node.
    let config = super::service_config(&tree).unwrap_or_else(|_| {
        let kept = live.then(|| ConfigFile::at(CONFIG_FILE.into()).load_or_last_good().ok());
        let (config, source) = match kept.flatten() {
            Some(loaded) => (loaded.config, "the last good one"),
            None => (Config::default(), "the default one"),
        };
        notes.push(format!("{CONFIG_FILE} is unusable, so {source} is assumed"));
        config
    });
    let kubelet = Kubelet::on_disk(&tree)?;
    let runtime = super::runtime_socket(&tree, &config, kubelet.as_ref());
    let mut planner = Planner {
        record: Record::load(&tree)?,
        runtime: runtime.map_err(|error| format!("{error:#}")),
        config: Arc::new(config),
        tree,
        live,
        notes,
    };
    let clients = planner.clients(kubelet.as_ref(), force)?;
    let redirects_kubelet = clients.job.is_some();
    // A running kubelet rides out a restart of the runtime; one that is still starting exits.
    let mut phases = vec![planner.runtime()?, clients];
    phases.extend(planner.shim()?);

    let is_in_use = phases.iter().any(|phase| phase.job.is_some());
    let (dependents, objection) = if is_in_use {
        planner.objection(redirects_kubelet)?
    } else {
        (Vec::new(), None)
    };
    let steps = Steps {
        tree: planner.tree,
        phases,
        records: [planner.record.clone(), planner.record, Record::default()],
        notes: planner.notes,
    };
    Ok(Removal {
        steps,
        dependents,
        objection,
    })
}

impl Planner {
    fn is_ours(&self, socket: &Path) -> bool {
        super::is_shim_socket(&self.tree, &self.config, socket)
    }

    fn runtime_socket(&self) -> Result<PathBuf> {
        self.runtime.clone().map_err(anyhow::Error::msg)
    }

    fn restart(&self, unit: &'static str, changed: bool) -> Result<Option<Job>> {
        let is_due = changed || self.record.to_restart.contains(unit);
        Ok((self.live && is_due && live::is_active(unit)?).then_some(Job::Restart(unit)))
    }

    fn restore(&mut self, files: impl IntoIterator<Item = PathBuf>) -> Result<()> {
        let files = files.into_iter().map(|file| self.tree.resolve(file));
        let files = files.collect::<Result<BTreeSet<_>>>()?;
        self.record
            .restore(&mut self.tree, |file| files.contains(file))
    }

    fn take_out(&mut self, mentions: Vec<Mention>) -> Result<()> {
        for mention in mentions {
            if self.is_ours(mention.socket.path()) {
                let socket = match (mention.service, &self.config.image_endpoint) {
                    (Service::Image, Some(images)) => images.path().into(),
                    _ => self.runtime_socket()?,
                };
                mention.set(&mut self.tree, &socket)?;
            }
        }
        Ok(())
    }

    fn clients(&mut self, kubelet: Option<&Kubelet>, force: bool) -> Result<Phase> {
        let mut phase = Phase::default();
        if let Some(kubelet) = kubelet {
            let mentions = kubelet.mentions(&self.tree)?;
            self.restore(mentions.into_iter().map(|mention| mention.file))?;
            self.take_out(kubelet.mentions(&self.tree)?)?;
            kubelet
                .own_files()
                .into_iter()
                .try_for_each(|file| self.tree.put(file, Entry::Absent))?;
        }
        if let Some(kubelet) = Kubelet::on_disk(&self.tree)? {
            let endpoint = kubelet.endpoint(&self.tree, Service::Runtime)?;
            ensure!(
                !self.is_ours(endpoint.path()),
                "cannot see where {KUBELET_UNIT} names {endpoint}; point it at the runtime by hand"
            );
        }
        guard::remove(&mut self.tree)?;
        phase.changes = self.tree.take_changes();
        let is_redirected = phase
            .changes
            .iter()
            .any(|change| !guard::is_one(&change.path));
        let units = kinds::kubelet_units(&self.tree)?;
        let active = if self.live {
            live::active(&units)?
        } else {
            None
        };
        phase.job = active.map_or(Ok(None), |unit| self.restart(unit, is_redirected))?;
        if let Some(Job::Restart(unit)) = phase.job {
            let runtime = self.runtime_socket()?;
            let config = Arc::clone(&self.config);
            phase.check = Some(Box::new(move || {
                if force {
                    Ok(())
                } else {
                    check_kubelet_left(unit, &runtime, &config)
                }
            }));
        }
        self.restore([CRICTL_FILE.into()])?;
        self.take_out(clients::crictl_mentions(&self.tree)?)?;
        phase.changes.extend(self.tree.take_changes());
        Ok(phase)
    }

    fn runtime(&mut self) -> Result<Phase> {
        let socket = self.runtime.as_deref().ok();
        let profile = (socket.filter(|_| self.live)).map(|s| live::profile(s, &self.config));
        let family = match (profile, socket) {
            (Some(Ok(profile)), _) => profile.family,
            (_, socket) => socket.map_or(Family::Other, super::family_by_name),
        };
        let unit_name = super::runtime_unit(family);
        let unit = super::runtime_environment(&self.tree, family)?;
        let is_embedded = handlers::embedded_file(&self.tree)?.is_some();
        let mut used = BTreeSet::from_iter(links::to_wrapper(&self.tree)?);

        // The clients' files are done, and the shim's own come last.
        let is_runtimes = |file: &Path| !file.starts_with(CONFIG_DIR) && !is_own_unit(file);
        self.record.restore(&mut self.tree, is_runtimes)?;
        for handler in handlers::every_definition(&self.tree, family)? {
            let link = (handler.binary.as_ref()).and_then(|binary| unit.which(&self.tree, binary));
            let link = link.or(handler.binary.clone());
            if let Some(link) = link.filter(|link| links::is_wrapper(&self.tree, link)) {
                let runtime = links::settings(&self.tree, &link)?.runtime;
                handler.set_binary(&mut self.tree, &runtime)?;
                used.insert(link);
            }
        }
        let mut phase = Phase {
            changes: self.tree.take_changes(),
            ..Phase::default()
        };
        // The kubelet's step restarts an embedded one.
        phase.job = self.restart(unit_name, !is_embedded && !phase.changes.is_empty())?;
        if phase.job.is_some() {
            live::check_restartable(unit_name)?;
            let runtime = self.runtime_socket()?;
            let config = Arc::clone(&self.config);
            phase.check = Some(Box::new(move || {
                live::wait_for("the runtime", || live::profile(&runtime, &config)).map(drop)
            }));
        }
        for link in used {
            self.release(&link, &unit)?;
        }
        Ok(phase)
    }

    fn release(&mut self, link: &Path, unit: &Unit) -> Result<()> {
        let name = link.display();
        if !self.tree.is_link(link) {
            self.notes
                .push(format!("running pods call {name}; keep it until they end"));
            return Ok(());
        }
        let runtime = links::settings(&self.tree, link)?.runtime;
        let found = unit.which(&self.tree, &runtime);
        let runtime = found.unwrap_or_else(|| Path::new("/usr/bin").join(runtime));
        self.notes.push(format!(
            "{name} stays, for containers and files that name it"
        ));
        links::release(&mut self.tree, link, &runtime)
    }

    /// The released links, which the runtime's phase has staged; then the units' files, which
    /// must be there for the stop.
    fn shim(&mut self) -> Result<[Phase; 2]> {
        let runs = self.live && (live::is_active(SOCKET_UNIT)? || live::is_active(SERVICE_UNIT)?);
        let stop = Phase {
            changes: self.tree.take_changes(),
            job: runs.then_some(Job::StopShim),
            ..Phase::default()
        };
        for (link, _) in ENABLING_LINKS {
            self.tree.put(link, Entry::Absent)?;
        }
        self.record.restore(&mut self.tree, |_| true)?;
        let files = Phase {
            changes: self.tree.take_changes(),
            ..Phase::default()
        };
        Ok([stop, files])
    }

    fn objection(&self, redirects_kubelet: bool) -> Result<(Vec<Dependent>, Option<String>)> {
        let found = (self.runtime_socket()).and_then(|s| dependents::find(&s, &self.config));
        let objection = match &found {
            Err(error) => Some(format!("cannot tell which pods need the shim: {error:#}")),
            Ok(pods) if !pods.is_empty() => {
                Some("the pods listed depend on the shim; delete them or drain the node".into())
            }
            Ok(_) if !redirects_kubelet && live::connections(|path| self.is_ours(path))? > 0 => {
                Some("a CRI client is connected to the shim; point it at the runtime first".into())
            }
            Ok(_) => None,
        };
        Ok((found.unwrap_or_default(), objection))
    }
}

fn is_own_unit(file: &Path) -> bool {
    file.ends_with(SOCKET_UNIT) || file.ends_with(SERVICE_UNIT)
}

fn check_kubelet_left(unit: &str, runtime: &Path, config: &Config) -> Result<()> {
    let process = live::property(unit, "MainPID")?;
    std::thread::sleep(SETTLING);
    ensure!(
        process != "0" && live::property(unit, "MainPID")? == process,
        "the kubelet has exited; see `journalctl -u {unit}`"
    );
    let latecomers = live::wait_for("the list of pods", || dependents::find(runtime, config))?;
    match latecomers.first() {
        Some(Dependent { pod, loss }) => anyhow::bail!("pod {pod:?} has just started, and {loss}"),
        None => Ok(()),
    }
}

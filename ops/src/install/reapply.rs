//! `install --reapply`: puts the edits back before the kubelet starts.
//!
//! Nothing is rolled back here. Each step does what it can, and the kubelet is held back only if it
//! would go round a shim that enforces isolation.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cri_shim_daemon::config::{Config, ConfigFile};

use super::clients::{Kubelet, Service};
use super::planner::Planner;
use super::record::Record;
use super::steps::{self, Action, Job, Phase};
use super::tree::Tree;
use super::{CONFIG_FILE, SOCKET_UNIT, guard, handlers, kinds, live};

pub(crate) struct Reapply<'a> {
    pub(crate) root: &'a Path,
    pub(crate) live: bool,
    pub(crate) dry_run: bool,
    pub(crate) report: &'a mut dyn FnMut(Action),
    pub(crate) notes: Vec<String>,
}

impl Reapply<'_> {
    /// Fails only if the kubelet must not start.
    pub(crate) fn run(&mut self) -> Result<()> {
        let tree = Tree::at(self.root);
        let config = if self.live {
            ConfigFile::default()
                .load_or_last_good()
                .map(|loaded| loaded.config)
        } else {
            super::service_config(&tree)
        };
        let is_enforced = match &config {
            Ok(config) => config.enforces_isolation(),
            // Unknown is not fine, unless the file does not even name a policy.
            Err(_) => tree
                .read(CONFIG_FILE)
                .ok()
                .flatten()
                .is_none_or(|text| text.lines().any(names_a_policy)),
        };
        let kept = config.and_then(|config| {
            // An `install` that restarts the kubelet holds the lock, and has made the edits.
            let put_back = steps::lock(self.root).map_or(Ok(()), |_lock| self.put_back(&config));
            match (put_back, self.dry_run) {
                (put_back, true) => put_back,
                (Ok(()), _) => self.require_shim(&config),
                (Err(error), _) => {
                    self.notes.push(format!("{error:#}"));
                    self.require_shim(&config).map_err(|_| error)
                }
            }
        });
        match kept {
            Err(error) if is_enforced => Err(error.context(format!(
                "the kubelet must not start, since the isolation policy in {CONFIG_FILE} cannot be kept; repair this, or run `cri-shim uninstall`"
            ))),
            Err(error) => {
                self.notes.push(format!("the kubelet may start without the shim, since no isolation policy is enforced: {error:#}"));
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    fn put_back(&mut self, config: &Config) -> Result<()> {
        let tree = Tree::at(self.root);
        let is_installed = guard::is_in_place(&tree)? || Record::load(&tree)? != Record::default();
        ensure!(
            is_installed,
            "there is nothing to put back; run `cri-shim install` first"
        );
        let kubelet = Kubelet::on_disk(&tree)?;
        let runtime = super::runtime_socket(&tree, config, kubelet.as_ref())?;
        // k3s starts its containerd only after this.
        let is_embedded = handlers::embedded_file(&tree)?.is_some();
        let profile = (self.live && !is_embedded)
            .then(|| live::profile(&runtime, config).ok())
            .flatten();
        let mut planner = Planner::new(
            tree,
            config.clone(),
            runtime.clone(),
            profile.as_deref(),
            self.live,
        )?;
        let mut record = planner.record.clone();

        let shim = planner.shim()?;
        self.apply(&planner.tree, &shim, &mut record)?;
        let clients = planner.clients(kubelet)?;
        self.apply(&planner.tree, &clients, &mut record)?;
        if self.live && !self.dry_run {
            for unit in [SOCKET_UNIT]
                .into_iter()
                .chain(kinds::kubelet_units(&planner.tree)?)
            {
                live::reload_if_needed(unit)?;
            }
            live::systemctl(&["start", SOCKET_UNIT])?;
        }
        if record.without_wrapper {
            return Ok(());
        }
        let wrapper = planner.wrapper()?;
        self.apply(&planner.tree, &wrapper, &mut record)?;
        let unit = super::runtime_unit(planner.family);
        if self.live
            && !self.dry_run
            && !is_embedded
            && !wrapper.changes.is_empty()
            && live::is_active(unit)?
        {
            live::check_restartable(unit)?;
            (self.report)(Action::of_job(Job::Restart(unit)));
            // Without the job mode, a kubelet that `Requires` the runtime would stop, and this command too.
            live::systemctl(&["restart", "--job-mode=ignore-dependencies", unit])?;
            live::wait_for("the runtime", || live::profile(&runtime, config))?;
        }
        Ok(())
    }

    fn apply(&mut self, tree: &Tree, phase: &Phase, record: &mut Record) -> Result<()> {
        for change in &phase.changes {
            (self.report)(Action::of_change(change));
            if !self.dry_run {
                record.add(change);
                record.save(tree)?;
                tree.apply(change)?;
            }
        }
        Ok(())
    }

    fn require_shim(&self, config: &Config) -> Result<()> {
        let tree = Tree::at(self.root);
        let kubelet = Kubelet::on_disk(&tree)?.context("the kubelet's files are gone")?;
        let endpoint = kubelet.endpoint(&tree, Service::Runtime)?;
        ensure!(
            super::is_shim_socket(&tree, config, endpoint.path()),
            "the kubelet would use {endpoint}"
        );
        Ok(())
    }
}

fn names_a_policy(line: &str) -> bool {
    let line = line.split('#').next().unwrap_or_default();
    let line = line.replace(' ', "");
    (line.contains("auto_namespaces") || line.contains("privileged_namespaces"))
        && !line.ends_with("=[]")
        || line.contains("namespace_labels") && !line.ends_with("=false")
}

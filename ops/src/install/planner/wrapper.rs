//! The step of `install` that puts the wrapper before each runc and crun handler.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use cri_shim_agent::runtime::{Family, HandlerKind};
use cri_shim_daemon::config::Config;
use cri_shim_daemon::node::runtime::kind_of;
use cri_shim_oci::wrapper::{self, Settings};

use super::Planner;
use crate::install::steps::{Check, Job, Phase};
use crate::install::tree::Entry;
use crate::install::{self, handlers, links, live};

impl Planner {
    pub(in crate::install) fn wrapper(&mut self) -> Result<Phase> {
        let unit = install::runtime_environment(&self.tree, self.family)?;
        let mut handlers = handlers::read(&self.tree, self.family, self.is_containerd_2x)?;
        let embedded = handlers::embedded_file(&self.tree)?;
        if let Some(main) = &embedded {
            let Some(file) = handlers::drop_in(&self.tree, main)? else {
                self.notes.push(format!("{} imports no directory, so no handler has the wrapper; see docs/install.md#k3s", main.display()));
                return Ok(Phase::default());
            };
            handlers = handlers
                .into_iter()
                .map(|handler| handler.in_file(&file))
                .collect();
        }
        if handlers.is_empty() {
            let why = "no file of containerd's or CRI-O's defines a handler";
            self.notes.push(format!("{why}, so none has the wrapper"));
        }
        let wrapper = self.program.with_file_name(wrapper::NAME);
        let mut phase = Phase::default();
        let mut wrapped = Vec::new();
        let mut changed = false;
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
                    self.notes
                        .push(format!("handler {name} is not runc or crun, and stays"));
                    continue;
                }
            };
            if self.live && found.is_none() {
                self.notes
                    .push(format!("handler {name} lacks its binary, and stays"));
                continue;
            }
            let link = links::path(name, &runtime)?;
            // Somebody may have copied a released link of ours back into the runtime's file.
            let runtime = if self.tree.is_link(&runtime) && runtime.starts_with(install::CONFIG_DIR)
            {
                self.tree.resolve(runtime)?
            } else {
                runtime
            };
            phase
                .lasting
                .insert(link.clone(), Entry::Link(runtime.clone()));
            let run_dir = self.config.run_dir.clone();
            let settings = Settings { runtime, run_dir };
            links::make(&mut self.tree, &link, &wrapper, &settings)?;
            handler.set_binary(&mut self.tree, &link)?;
            wrapped.push((handler.name, link));
            changed = true;
        }
        phase.changes = self.tree.take_changes();
        if embedded.is_some() {
            // The kubelet's step restarts the one unit, and makes this check.
            self.embedded_check = (self.live && changed).then(|| self.check(wrapped));
        } else {
            self.restart_runtime(&mut phase, changed, wrapped)?;
        }
        Ok(phase)
    }

    fn restart_runtime(
        &self,
        phase: &mut Phase,
        changed: bool,
        wrapped: Vec<(String, PathBuf)>,
    ) -> Result<()> {
        let unit = install::runtime_unit(self.family);
        let family = self.family;
        if !self.needs_restart(unit, changed) {
            return Ok(());
        }
        ensure!(
            live::is_active(unit)?,
            "the runtime is not {unit}, so install cannot restart it; use --no-wrapper"
        );
        live::check_restartable(unit)?;
        let flags = handlers::file_flags(&self.tree, family)?;
        let links = wrapped.clone();
        phase.precheck = Some(Box::new(move || {
            let dumped = live::dump_config(unit, family, &flags)?;
            match links
                .iter()
                .find(|(_, link)| !dumped.contains(&*link.to_string_lossy()))
            {
                Some((name, _)) => bail!(
                    "{unit} does not see the edit of handler {name}; use --no-wrapper, and see docs/install.md#by-hand"
                ),
                None => Ok(()),
            }
        }));
        (phase.job, phase.check) = (Some(Job::Restart(unit)), Some(self.check(wrapped)));
        Ok(())
    }

    fn check(&self, wrapped: Vec<(String, PathBuf)>) -> Check {
        let runtime = self.runtime.clone();
        let config = Arc::clone(&self.config);
        let names = Vec::from_iter(wrapped.into_iter().map(|(name, _)| name));
        Box::new(move || check_wrapped(&runtime, &config, &names))
    }

    /// Follows a change of `run_dir`, or of where the programs are.
    fn refresh_link(&mut self, link: &Path, wrapper: &Path) -> Result<()> {
        let mut settings = links::settings(&self.tree, link)?;
        let is_stale = settings.run_dir != self.config.run_dir || !self.tree.same(link, wrapper);
        if is_stale && link.starts_with(install::CONFIG_DIR) {
            settings.run_dir.clone_from(&self.config.run_dir);
            links::make(&mut self.tree, link, wrapper, &settings)?;
        }
        Ok(())
    }
}

/// Asks the runtime itself, which also catches a file that it turned out not to read.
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

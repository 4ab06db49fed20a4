//! Carries out staged changes, one service at a time, and takes them back if one fails.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use similar::TextDiff;

use super::live::{self, systemctl};
use super::record::Record;
use super::tree::{Change, Entry, Tree};
use super::{SERVICE_UNIT, SOCKET_UNIT};

pub(super) type Check = Box<dyn Fn() -> Result<()>>;

pub(crate) struct Steps {
    pub(super) tree: Tree,
    pub(super) phases: Vec<Phase>,
    /// The record as it is, as it must be while the phases run, and as it is to be.
    pub(super) records: [Record; 3],
    pub(crate) notes: Vec<String>,
}

/// The files of one service, and what makes them take effect.
#[derive(Default)]
pub(super) struct Phase {
    pub(super) changes: Vec<Change>,
    /// Shows that the service will accept its files, before it is restarted.
    pub(super) precheck: Option<Check>,
    pub(super) job: Option<Job>,
    /// Shows that the job did what it was meant to.
    pub(super) check: Option<Check>,
    /// What a rollback leaves in place of these paths, once a container may have seen them.
    pub(super) lasting: BTreeMap<PathBuf, Entry>,
}

#[derive(Clone, Copy)]
pub(super) enum Job {
    StartShim,
    StopShim,
    Restart(&'static str),
}

/// One line of the report.
#[derive(Serialize)]
pub(crate) struct Action {
    action: &'static str,
    target: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    link_to: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) diff: Option<String>,
}

impl Action {
    pub(super) fn of_change(change: &Change) -> Self {
        let (action, link_to) = match (&change.before, &change.after) {
            (_, Entry::Link(target)) => ("link", Some(target.display().to_string())),
            (_, Entry::Absent) => ("remove", None),
            (Entry::Absent, _) => ("create", None),
            _ => ("edit", None),
        };
        Self {
            action,
            target: change.path.display().to_string(),
            link_to,
            diff: None,
        }
    }

    fn with_diff(change: &Change) -> Self {
        let mut action = Self::of_change(change);
        let [before, after] = [&change.before, &change.after].map(|entry| match entry {
            Entry::File(text) => (action.target.as_str(), text.as_str()),
            _ => ("/dev/null", ""),
        });
        let diff = TextDiff::from_lines(before.1, after.1);
        let mut diff = diff.unified_diff();
        let diff = diff.context_radius(2).header(before.0, after.0).to_string();
        action.diff = (!diff.is_empty()).then_some(diff);
        action
    }

    pub(super) fn of_job(job: Job) -> Self {
        let (action, unit) = match job {
            Job::StartShim => ("start", SERVICE_UNIT),
            Job::StopShim => ("stop", SERVICE_UNIT),
            Job::Restart(unit) => ("restart", unit),
        };
        Self {
            action,
            target: unit.into(),
            link_to: None,
            diff: None,
        }
    }

    pub(crate) fn line(&self) -> String {
        match &self.link_to {
            Some(to) => format!("{} {} -> {to}", self.action, self.target),
            None => format!("{} {}", self.action, self.target),
        }
    }
}

impl Job {
    fn run(self) -> Result<()> {
        let (verb, units) = match &self {
            Self::StartShim => ("start", &[SOCKET_UNIT, SERVICE_UNIT][..]),
            Self::StopShim => ("stop", &[SOCKET_UNIT, SERVICE_UNIT][..]),
            Self::Restart(unit) => ("restart", std::slice::from_ref(unit)),
        };
        if verb != "stop" {
            units
                .iter()
                .try_for_each(|unit| live::reload_if_needed(unit))?;
        }
        // A rollback may come after the unit has used up its attempts.
        let _ = systemctl(&[&["reset-failed"], units].concat());
        systemctl(&[&[verb], units].concat()).map(drop)
    }

    fn opposite(self) -> Self {
        match self {
            Self::StartShim => Self::StopShim,
            Self::StopShim => Self::StartShim,
            restart => restart,
        }
    }
}

/// Keeps a second `install` or `uninstall` out until the result is dropped.
pub(crate) fn lock(root: &Path) -> Result<File> {
    let dir = File::open(root.join("etc")).or_else(|_| File::open(root));
    let dir = dir.with_context(|| format!("cannot open {}", root.display()))?;
    match dir.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another install or uninstall is under way"),
        locked => Ok(locked.map(|()| dir)?),
    }
}

impl Steps {
    /// What [`Steps::run`] would do, with diffs.
    pub(crate) fn preview(&self) -> Vec<Action> {
        let actions = self.phases.iter().flat_map(|phase| {
            let changes = phase.changes.iter().map(Action::with_diff);
            changes.chain(phase.job.map(Action::of_job))
        });
        actions.collect()
    }

    /// Calls `report` before each action.
    pub(crate) fn run(&self, report: &mut dyn FnMut(Action)) -> Result<()> {
        let [before, during, after] = &self.records;
        let mut during = during.clone();
        during.to_restart.extend(self.restarts());
        if during != *before {
            during.save(&self.tree)?;
        }
        for (index, phase) in self.phases.iter().enumerate() {
            let mut progress = 0;
            if let Err(error) = self.run_phase(phase, &mut progress, report) {
                let earlier = self.phases[..index].iter().map(|phase| (phase, usize::MAX));
                let begun = earlier.chain([(phase, progress)]).rev();
                let faults = begun.flat_map(|(phase, progress)| self.undo(phase, progress));
                let faults: Vec<_> = faults.map(|fault| format!("{fault:#}")).collect();
                if !faults.is_empty() {
                    let faults = faults.join("\n  ");
                    bail!("{error:#}\nThe rollback failed too; the node needs care:\n  {faults}");
                }
                before.save(&self.tree)?;
                return Err(anyhow!("{error:#}\nEverything was rolled back."));
            }
        }
        if during == *after {
            Ok(())
        } else {
            after.save(&self.tree)
        }
    }

    fn restarts(&self) -> BTreeSet<String> {
        let units = self.phases.iter().filter_map(|phase| match phase.job? {
            Job::Restart(unit) => Some(unit.to_owned()),
            _ => None,
        });
        units.collect()
    }

    /// `progress` counts the changes that were made, and one more once the job has begun.
    fn run_phase(
        &self,
        phase: &Phase,
        progress: &mut usize,
        report: &mut dyn FnMut(Action),
    ) -> Result<()> {
        for change in &phase.changes {
            report(Action::of_change(change));
            self.tree.apply(change)?;
            *progress += 1;
        }
        phase.precheck.as_ref().map_or(Ok(()), |check| check())?;
        if let Some(job) = phase.job {
            report(Action::of_job(job));
            *progress += 1;
            job.run()?;
        }
        phase.check.as_ref().map_or(Ok(()), |check| check())
    }

    /// Goes on after a fault, so that as much as possible is put back.
    fn undo(&self, phase: &Phase, progress: usize) -> Vec<anyhow::Error> {
        let job = phase.job.filter(|_| progress > phase.changes.len());
        let job = job.map(Job::opposite);
        // A unit cannot be stopped once its file is gone.
        let stop = job.filter(|job| matches!(job, Job::StopShim));
        let mut results = Vec::from_iter(stop.map(Job::run));
        for change in phase.changes.iter().take(progress).rev() {
            let lasting = phase.lasting.get(&change.path).filter(|_| job.is_some());
            results.push(self.tree.apply(&Change {
                path: change.path.clone(),
                before: change.after.clone(),
                after: lasting.unwrap_or(&change.before).clone(),
            }));
        }
        results.extend(job.filter(|_| stop.is_none()).map(Job::run));
        results.into_iter().filter_map(Result::err).collect()
    }
}

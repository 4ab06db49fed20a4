//! `cri-shim install` and `cri-shim uninstall`: their flags and their report.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::output::{Output, inert, print, table};
use crate::install::dependents::Dependent;
use crate::install::kinds::{self, Found};
use crate::install::reapply::Reapply;
use crate::install::steps::{self, Action, Steps};
use crate::install::tree::Tree;
use crate::install::{self, live};

/// Apart from failure, so that a roll-out can tell "not this node, or not yet" from a fault.
const REFUSED: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo cri-shim install --dry-run
  sudo cri-shim install
  cri-shim install --root ./image --no-wrapper

Exit codes: 0 done; 1 failed, and rolled back; 3 the node is of a kind on which an edit would not last.")]
pub struct InstallArgs {
    #[command(flatten)]
    options: Options,
    /// Leave the runtime's configuration alone, and do not restart it
    #[arg(long)]
    no_wrapper: bool,
    /// Only put back the edits that were overwritten. It runs before each start of the kubelet, and
    /// fails only if an enforced isolation policy cannot be kept
    #[arg(long, conflicts_with = "no_wrapper")]
    reapply: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo cri-shim uninstall --dry-run
  sudo cri-shim uninstall

Exit codes: 0 done; 1 failed, and rolled back; 3 pods or a CRI client still depend on the shim.")]
pub struct UninstallArgs {
    #[command(flatten)]
    options: Options,
    /// Go on although containers would restart as host root or without their devices
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
struct Options {
    /// Print each action and its diff, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Read and write the files under this directory, and touch no service
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
struct Report {
    dry_run: bool,
    actions: Vec<Action>,
    notes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    dependents: Vec<Dependent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<String>,
}

pub fn install(args: &InstallArgs) -> Result<ExitCode> {
    let options = &args.options;
    if args.reapply {
        return options.reapply();
    }
    let _lock = steps::lock(options.root())?;
    let tree = Tree::at(options.root());
    let kind = match kinds::detect(&tree)? {
        Found::Supported(kind) => kind,
        Found::Refused(why) => return options.refuse(Vec::new(), why),
    };
    let live = options.root.is_none();
    ensure!(
        !live || live::has_systemd(),
        "systemd does not run here; use --root to write the files alone"
    );
    options.check_user()?;
    let steps = install::planner::plan(tree, &kind, live, !args.no_wrapper)?;
    options.carry_out(&steps, Vec::new())
}

pub fn uninstall(args: &UninstallArgs) -> Result<ExitCode> {
    let options = &args.options;
    let _lock = steps::lock(options.root())?;
    options.check_user()?;
    // Without systemd, as when a package is removed from an image, there are only files.
    let live = options.root.is_none() && live::has_systemd();
    let removal = install::uninstall::plan(Tree::at(options.root()), live, args.force)?;
    match removal.objection.filter(|_| !args.force) {
        Some(why) => options.refuse(removal.dependents, format!("{why}, or use --force")),
        None => options.carry_out(&removal.steps, removal.dependents),
    }
}

impl Options {
    fn root(&self) -> &Path {
        self.root.as_deref().unwrap_or(Path::new("/"))
    }

    /// Even a dry run asks the runtime, whose socket is root's.
    fn check_user(&self) -> Result<()> {
        let allowed = self.root.is_some() || nix::unistd::geteuid().is_root();
        ensure!(allowed, "this needs root; run it with sudo");
        Ok(())
    }

    fn refuse(&self, dependents: Vec<Dependent>, why: String) -> Result<ExitCode> {
        let report = Report {
            dry_run: self.dry_run,
            dependents,
            refusal: Some(why.clone()),
            ..Report::default()
        };
        self.output.print(&report, |report| {
            describe(&report.dependents) + "Nothing was changed."
        })?;
        eprintln!("cri-shim: {}", inert(&why));
        Ok(ExitCode::from(REFUSED))
    }

    fn reapply(&self) -> Result<ExitCode> {
        self.check_user()?;
        let mut actions = Vec::new();
        let report = &mut |action| actions.push(self.announce(action));
        let mut reapply = Reapply {
            root: self.root(),
            live: self.root.is_none(),
            dry_run: self.dry_run,
            report,
            notes: Vec::new(),
        };
        reapply.run()?;
        let notes = reapply.notes;
        self.conclude(actions, notes, Vec::new())
    }

    fn carry_out(&self, steps: &Steps, dependents: Vec<Dependent>) -> Result<ExitCode> {
        let mut actions = Vec::new();
        let mut announce = |action| actions.push(self.announce(action));
        if self.dry_run {
            steps.preview().into_iter().for_each(announce);
        } else {
            steps.run(&mut announce)?;
        }
        self.conclude(actions, steps.notes.clone(), dependents)
    }

    fn announce(&self, action: Action) -> Action {
        if self.output.is_text() {
            let mark = if self.dry_run { " (dry run)" } else { "" };
            let line = action.line().replace(char::is_control, " ");
            let diff = inert(action.diff.as_deref().unwrap_or_default());
            // A terminal that has gone must not stop the work halfway.
            let _ = print(&format!("{line}{mark}\n{diff}"));
        }
        action
    }

    fn conclude(
        &self,
        actions: Vec<Action>,
        notes: Vec<String>,
        dependents: Vec<Dependent>,
    ) -> Result<ExitCode> {
        let report = Report {
            dry_run: self.dry_run,
            actions,
            notes,
            dependents,
            refusal: None,
        };
        self.output.print(&report, |report| {
            let notes = report.notes.iter().map(|note| format!("note: {note}\n"));
            let verdict = match (report.actions.is_empty(), self.dry_run) {
                (true, _) => "Nothing to change.",
                (false, true) => "Nothing was changed (dry run)",
                (false, false) => "Done.",
            };
            inert(&notes.collect::<String>()) + &describe(&report.dependents) + verdict
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(dependents: &[Dependent]) -> String {
    let rows = dependents.iter().map(|d| [d.pod.clone(), d.loss.clone()]);
    match dependents {
        [] => String::new(),
        _ => table(["POD", "WITHOUT THE SHIM"], rows),
    }
}

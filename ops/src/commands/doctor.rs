//! `cri-shim doctor`: who provides each feature on this node, and what is wrong with the node.

mod endpoints;
mod features;
mod layers;
mod machine;
mod mesh;
mod node;
mod privileged;
mod runtime;
#[cfg(test)]
mod tests;

use std::io::IsTerminal;
use std::process::ExitCode;

use cri_shim_daemon::config::ConfigFile;
use serde::Serialize;

use self::features::Feature;
use self::node::Node;
use super::output::{Output, inert, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo cri-shim doctor
  sudo cri-shim doctor -o json | jq '.checks[] | select(.status != \"ok\")'

Exit codes: 0 no check failed, though some may warn; 1 a check failed.")]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// The node works, with less than it could have.
    Warn,
    /// Containers fail, or lack what the configuration asks for.
    Fail,
    /// An earlier failure keeps it from being checked.
    Skipped,
}

#[derive(Serialize)]
struct Finding {
    status: Status,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Report {
    features: Vec<Feature>,
    checks: Vec<Check>,
    untested: Vec<String>,
}

/// What a check has found. It returns the faults; its summary is shown if there are none.
struct Findings {
    summary: String,
    faults: Vec<Finding>,
}

impl Findings {
    fn new(summary: impl Into<String>) -> Self {
        Self {
            summary: summary.into(),
            faults: Vec::new(),
        }
    }

    fn skipped() -> Self {
        let mut findings = Self::new("");
        findings.add(Status::Skipped, "the runtime does not answer", None);
        findings
    }

    fn add(&mut self, status: Status, detail: impl Into<String>, fix: Option<String>) {
        self.faults.push(Finding {
            status,
            detail: detail.into(),
            fix,
        });
    }

    fn fail(&mut self, detail: impl Into<String>, fix: impl Into<String>) {
        self.add(Status::Fail, detail, Some(fix.into()));
    }

    fn warn(&mut self, detail: impl Into<String>, fix: impl Into<String>) {
        self.add(Status::Warn, detail, Some(fix.into()));
    }

    /// A failure where the configuration `asks` for the thing, else a warning.
    fn lack(&mut self, asks: bool, detail: impl Into<String>, fix: impl Into<String>) {
        let status = if asks { Status::Fail } else { Status::Warn };
        self.add(status, detail, Some(fix.into()));
    }
}

type Examine = fn(&Node) -> anyhow::Result<Findings>;

const CHECKS: [(&str, Examine); 18] = [
    ("config", node::config),
    ("runtime", runtime::answers),
    ("shim", endpoints::shim_answers),
    ("units", endpoints::units),
    ("endpoint", endpoints::agreement),
    ("wrapper", runtime::wrapper),
    ("oci_runtime", runtime::oci_runtime),
    ("kernel", machine::kernel),
    ("cgroups", machine::cgroups),
    ("swap", machine::swap),
    ("cpus", machine::cpus),
    ("cdi", runtime::cdi),
    ("id_pools", machine::id_pools),
    ("privileged", privileged::needs),
    ("mesh", mesh::plugins),
    ("api_server", node::api_server),
    ("isolation", runtime::isolation),
    ("layers", layers::releases),
];

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let node = Node::inspect(&args.config);
    let mut checks = Vec::new();
    for (name, examine) in CHECKS {
        let mut findings = examine(&node).unwrap_or_else(|error| {
            let mut findings = Findings::new("");
            findings.add(Status::Fail, format!("{error:#}"), None);
            findings
        });
        if findings.faults.is_empty() {
            findings.add(Status::Ok, findings.summary.clone(), None);
        }
        let faults = findings.faults.into_iter();
        checks.extend(faults.map(|finding| Check { name, finding }));
    }
    let report = Report {
        features: features::of(&node),
        checks,
        untested: features::untested(&node),
    };
    args.output.print(&report, describe)?;
    Ok(ExitCode::from(u8::from(report.count(Status::Fail) > 0)))
}

impl Report {
    fn count(&self, status: Status) -> usize {
        let checks = self.checks.iter();
        checks.filter(|c| c.finding.status == status).count()
    }
}

fn describe(report: &Report) -> String {
    let mut text = String::new();
    if !report.features.is_empty() {
        let rows = report.features.iter().map(Feature::row);
        text += &(table(["FEATURE", "MODE", "BY", "NOTE"], rows) + "\n");
    }
    let in_colour = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    for Check { name, finding } in &report.checks {
        let (word, colour) = match finding.status {
            Status::Ok => ("ok  ", 32),
            Status::Warn => ("warn", 33),
            Status::Fail => ("FAIL", 31),
            Status::Skipped => ("skip", 2),
        };
        let word = if in_colour {
            format!("\x1b[{colour}m{word}\x1b[0m")
        } else {
            word.to_owned()
        };
        let fix = finding.fix.as_ref().map(|fix| format!("\nfix: {fix}"));
        let words = inert(&(finding.detail.clone() + &fix.unwrap_or_default()));
        let words = words.replace('\n', &format!("\n{:19}", ""));
        text += &format!("{word}  {name:11}  {words}\n");
    }
    for line in &report.untested {
        text += &format!("\nUntested: {}", inert(line));
    }
    let [failed, warned] = [Status::Fail, Status::Warn].map(|status| report.count(status));
    format!("{}\n\n{failed} failed, {warned} warned.", text.trim_end())
}

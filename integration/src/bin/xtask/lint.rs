//! The lint tier: formatting and static checks for Rust, Go, shell, the Helm chart and the alerts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::{self, go, kubernetes};
use cri_shim_integration::workspace::{self, cargo};

use crate::report::Report;

pub(crate) fn run(report: &mut Report) {
    report.step("rustfmt", || {
        cargo().args(["fmt", "--all", "--check"]).run()
    });
    report.step("clippy", || {
        // `--all-targets` leaves out the tests that plain `cargo test` does not run.
        for targets in ["--all-targets", "--test=*"] {
            let clippy = ["clippy", "--locked", "--workspace", targets];
            cargo().args(clippy).args(["--", "-D", "warnings"]).run()?;
        }
        Ok(())
    });
    if let Some(deny) = report.require("cargo deny", tools::cargo_deny()) {
        // The advisories would need their database from the internet.
        let check = [
            "--locked",
            "check",
            "--hide-inclusion-graph",
            "licenses",
            "bans",
            "sources",
        ];
        report.step("cargo deny", || {
            Command::new(deny)
                .current_dir(workspace::root())
                .args(check)
                .run()
        });
    }
    if report.require("gofmt, go vet", go::command()).is_some() {
        report.step("gofmt, go vet", || {
            let goroot = go::command()?.args(["env", "GOROOT"]).read()?;
            let mut gofmt = Command::new(Path::new(&goroot).join("bin/gofmt"));
            let unformatted = gofmt.arg("-l").arg(go::module_dir()).read()?;
            ensure!(unformatted.is_empty(), "not formatted: {unformatted}");
            go::command()?.args(["vet", "./..."]).run()
        });
    }
    if let Some(helm) = report.require("helm lint", kubernetes::helm()) {
        report.step("helm lint", || {
            for values in [
                "mode=audit",
                "metrics.podMonitor=true,apiServer.host=a,wrapper=false",
                "uninstall.enabled=true",
                "mode=enforce,config.userns.auto_namespaces={a-*},apiAccess=false",
            ] {
                let lint = [
                    "lint",
                    "--strict",
                    "--kube-version=1.34.0",
                    "packaging/helm/cri-shim",
                    "--set",
                    values,
                ];
                Command::new(&helm)
                    .current_dir(workspace::root())
                    .args(lint)
                    .read()?;
            }
            Ok(())
        });
    }
    if let Some(promtool) = report.require("promtool", tools::promtool()) {
        report.step("promtool", || test_alerts(&promtool));
    }
    if let Some(shellcheck) = report.require("shellcheck", tools::shellcheck()) {
        report.step("shellcheck", || {
            Command::new(shellcheck).args(shell_scripts()?).run()
        });
    }
}

/// Each example alert must have a case in which it fires.
fn test_alerts(promtool: &Path) -> Result<()> {
    let cases = workspace::root().join("integration/tests/alerts.yaml");
    let tested = fs::read_to_string(&cases)?;
    let rules = fs::read_to_string(workspace::root().join("packaging/alerts.yaml"))?;
    for (_, name) in rules
        .lines()
        .filter_map(|line| line.split_once("- alert: "))
    {
        let fires = format!("{{alertname=\"{name}\"}}");
        ensure!(tested.contains(&fires), "no case makes {name} fire");
    }
    Command::new(promtool)
        .args(["test", "rules"])
        .arg(cases)
        .run()
}

fn shell_scripts() -> Result<Vec<PathBuf>> {
    let mut git = Command::new("git");
    let tracked = git.args(["ls-files", "-z"]).current_dir(workspace::root());
    let tracked = tracked.read()?;
    let files = tracked.split('\0').map(|name| workspace::root().join(name));
    Ok(files.filter(|file| is_shell(file)).collect())
}

fn is_shell(file: &Path) -> bool {
    let text = fs::read_to_string(file).unwrap_or_default();
    let interpreter = text.lines().next().and_then(|line| line.strip_prefix("#!"));
    let mut words = interpreter.unwrap_or_default().split(['/', ' ']);
    file.extension().is_some_and(|extension| extension == "sh")
        || words.any(|word| ["sh", "bash"].contains(&word))
}

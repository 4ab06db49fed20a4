//! `cargo xtask test`: the tiers, quickest first. A failed step does not stop the later ones.

use std::process::Stdio;
use std::{env, thread};

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::{self, Containerd, Version, go, kubernetes, plugins};
use cri_shim_integration::workspace::{self, cargo};
use cri_shim_integration::{cluster, guest, host};
use serde_json::Value;

use crate::report::Report;
use crate::soak::{self, ShortRun};
use crate::{lint, package, root};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Tier {
    /// rustfmt, clippy, gofmt, cargo-deny, go vet and shellcheck
    Lint,
    /// `cargo test`, and the checks of our .proto files and CDI against upstream's Go code
    Unit,
    /// The release build, which `cargo install` and the packages use
    Release,
    /// Real containers on this machine, upgrades under them, and a short soak; needs root
    Host,
    /// The Helm chart on a real control plane with stand-in nodes; needs root
    Cluster,
    /// A real kubelet, cgroup v2 and swap in a virtual machine; needs root. It is long, and so
    /// runs only when it is named
    Guest,
}

#[derive(Args)]
pub(crate) struct Options {
    /// The tiers to run [default: all but guest]
    tiers: Vec<Tier>,
    /// For the host, cluster and guest test programs, such as part of a test's name
    #[arg(last = true)]
    test_args: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut report = Report::new(env::var("CI").is_ok_and(|ci| ci == "true"));
    let wanted =
        |tier| options.tiers.is_empty() && tier != Tier::Guest || options.tiers.contains(&tier);
    // Beside the others, since its link-time optimization keeps only one CPU busy.
    let release = wanted(Tier::Release).then(|| thread::spawn(package::build_shipped));
    if wanted(Tier::Lint) {
        lint::run(&mut report);
    }
    if wanted(Tier::Unit) {
        unit_tier(&mut report);
    }
    if options.tiers.is_empty() {
        report.skip("guest tests", "a long run: cargo xtask test guest");
    }
    let runs_the_product = [Tier::Host, Tier::Cluster, Tier::Guest]
        .into_iter()
        .any(wanted);
    if runs_the_product && report.step("build", workspace::build_product) {
        if wanted(Tier::Host) {
            host_tier(&mut report, &options.test_args);
        }
        if wanted(Tier::Cluster) {
            cluster_tier(&mut report, &options.test_args);
        }
        if wanted(Tier::Guest) {
            guest_tier(&mut report, &options.test_args);
        }
    }
    if let Some(release) = release {
        report.step("release build", || {
            let built = release.join().map_err(|_| anyhow!("the build panicked"));
            built?.map(drop)
        });
    }
    report.finish()
}

fn unit_tier(report: &mut Report) {
    let test = ["test", "--locked", "--workspace", "--no-fail-fast"];
    report.step("cargo test", || cargo().args(test).run());
    if let Some(mut go) = report.require("go test", go::command()) {
        // Go's test cache does not watch the .proto files, which lie outside the module.
        report.step("go test", || go.args(["test", "-count=1", "./..."]).run());
    }
}

fn host_tier(report: &mut Report, test_args: &[String]) {
    if tools::crio().is_none() {
        report.skip("CRI-O", "not run live: crio is not on PATH");
        if test_args.is_empty() {
            let replay = ["test", "--locked", "--workspace", "--test=wrapper"];
            report.step("CRI-O recordings", || cargo().args(replay).run());
        }
    }
    let ready = root::prefix().and_then(|sudo| host::provision().map(|()| sudo));
    let Some(sudo) = report.require("host tests", ready) else {
        return;
    };

    // A test's name includes those of its node's parts.
    let mut args = test_args.to_vec();
    let mut versions = Vec::new();
    let containerds = Containerd::ALL.map(|line| {
        let daemon = line.bin_dir().map(|dir| dir.join("containerd"));
        (line.to_string(), daemon)
    });
    let mut parts = Vec::from(containerds);
    parts.push(("runc".into(), tools::oci_runtime()));
    if host::crun_can_run() {
        parts.push(("crun".into(), tools::crun()));
    } else {
        report.skip(
            "host tests with crun",
            "crun refuses this machine's hybrid cgroups",
        );
    }
    for (part, program) in parts {
        let described = program.and_then(|program| {
            let name = program.file_name().unwrap_or_default().display();
            Ok(format!("{name} {}", Version::of(&program)?))
        });
        match report.require(&part, described) {
            Some(version) => versions.push(version),
            None => args.push(format!("--skip={part}")),
        }
    }
    let dra = kubernetes::provision_control_plane().and_then(|()| plugins::dra_driver());
    for (tests, parts) in [("plugins::", plugins::device_plugin()), ("dra::", dra)] {
        if report.require(tests, parts).is_none() {
            args.push(format!("--skip={tests}"));
        }
    }
    let control_plane = kubernetes::provision_control_plane();
    if report
        .require("namespace_labels::", control_plane)
        .is_none()
    {
        args.push("--skip=namespace_labels::".into());
    }
    let sharing = tools::shared_volume::provision();
    if report.require("shared_volume::", sharing).is_none() {
        args.push("--skip=shared_volume::".into());
    }
    if report
        .require("privileged::docker", tools::engines::usr())
        .is_none()
    {
        args.push("--skip=privileged::docker".into());
    }
    let old_releases = tools::old_releases::provision();
    if report.require("upgrade::", old_releases).is_none() {
        args.push("--skip=upgrade::".into());
    }
    let soaks = test_args.is_empty() && report.require("soak", soak::provision()).is_some();
    let soak = soaks.then(ShortRun::start);
    eprintln!("\nThe host tests use {}", versions.join(", "));
    run_as_root(report, &sudo, "host", &args);
    if let Some(soak) = soak {
        report.step("soak", || soak?.finish());
    }
}

fn cluster_tier(report: &mut Report, test_args: &[String]) {
    let ready = root::prefix().and_then(|sudo| cluster::provision().map(|()| sudo));
    if let Some(sudo) = report.require("cluster tests", ready) {
        run_as_root(report, &sudo, "cluster", test_args);
    }
}

fn guest_tier(report: &mut Report, test_args: &[String]) {
    let ready = root::prefix().and_then(|sudo| guest::provision_cluster().map(|()| sudo));
    if let Some(sudo) = report.require("guest tests", ready) {
        run_as_root(report, &sudo, "guest", test_args);
    }
}

/// Cargo compiles the test program as the user, and starts it behind `sudo`.
fn run_as_root(report: &mut Report, sudo: &[String], target: &str, args: &[String]) {
    let tests = || {
        let mut cargo = cargo();
        if !sudo.is_empty() {
            let runner = Value::from(sudo);
            cargo.arg(format!("--config=target.'cfg(unix)'.runner={runner}"));
        }
        cargo.args(["test", "--locked", "--workspace"]);
        cargo.args(["--test", target, "--"]).args(args);
        cargo
    };
    let name = format!("{target} tests");
    // The test program counts a run of no tests as a success.
    let list = || tests().arg("--list").stderr(Stdio::inherit()).read();
    if !args.is_empty() && list().is_ok_and(|names| names.is_empty()) {
        report.skip(&name, &format!("none matches {args:?}"));
    } else {
        report.step(&name, || tests().run());
    }
}

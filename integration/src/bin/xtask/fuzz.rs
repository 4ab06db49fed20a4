//! `cargo xtask fuzz`: libFuzzer on the targets in `integration/fuzz`, with stable Rust.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use cri_shim_integration::process::Run;
use cri_shim_integration::workspace::{self, cargo};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::{TimeVal, TimeValLike};

/// Coverage counters, and no sanitizer: the parsers have no unsafe code.
const RUSTFLAGS: &str = "-Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

/// The crates that the time is spent in. The others are only linked, and build faster as they are.
const OPTIMISED: &str = "cri-shim-agent cri-shim-cdi cri-shim-fuzz cri-shim-oci cri-shim-proto \
    bytes http libfuzzer-sys loona-hpack memchr prost";

/// libFuzzer counts time by the clock, so targets take turns until each has had its CPU time.
const TURN_SECONDS: i64 = 60;

#[derive(Args)]
pub(crate) struct Options {
    /// Names of files in integration/fuzz/src/targets [default: all]
    targets: Vec<String>,
    /// The CPU time that each target gets
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Count that time by the clock, so that a run on a busy machine ends when expected
    #[arg(long)]
    by_clock: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut known = Vec::new();
    for file in fs::read_dir(workspace::root().join("integration/fuzz/src/targets"))? {
        let stem = file?.path().with_extension("");
        known.push(stem.file_name().unwrap_or_default().display().to_string());
    }
    known.sort();
    for name in &options.targets {
        ensure!(known.contains(name), "{name} is not one of {known:?}");
    }
    known.retain(|name| options.targets.is_empty() || options.targets.contains(name));

    let program = build().context("cannot build the fuzzer, which needs a C++ compiler")?;
    let mut campaigns = Vec::from_iter(known.into_iter().map(Campaign::new));
    let seconds = i64::from(options.seconds);
    let spent = |campaign: &Campaign| {
        if options.by_clock {
            campaign.clock
        } else {
            campaign.cpu.num_seconds()
        }
    };
    while let Some(next) = campaigns.iter_mut().min_by_key(|campaign| spent(campaign))
        && spent(next) < seconds
    {
        next.take_turn(&program, TURN_SECONDS.min(seconds - spent(next)))?;
        eprintln!("  so far: {next}");
    }
    for campaign in campaigns {
        println!("{campaign}, no fault");
    }
    Ok(())
}

fn build() -> Result<PathBuf> {
    // With a named target, the flags do not reach build scripts.
    let host = Command::new("rustc").arg("--print=host-tuple").read()?;
    let mut build = cargo();
    build.args(["build", "--locked", "--package=cri-shim-fuzz"]);
    build.args(["--features=libfuzzer-sys", "--target", &host]);
    for name in OPTIMISED.split_whitespace() {
        build.arg(format!("--config=profile.dev.package.{name}.opt-level=2"));
    }
    build.env("RUSTFLAGS", RUSTFLAGS).run()?;
    Ok(workspace::target_dir().join(host).join("debug/fuzz"))
}

/// One target's totals. Its corpus, its log and any input that fails stay in `target/fuzz/<name>`.
struct Campaign {
    name: String,
    cpu: TimeVal,
    /// In seconds.
    clock: i64,
    inputs: u64,
    edges: u64,
}

impl Campaign {
    fn new(name: String) -> Self {
        Self {
            name,
            cpu: TimeVal::zero(),
            clock: 0,
            inputs: 0,
            edges: 0,
        }
    }

    fn take_turn(&mut self, program: &Path, seconds: i64) -> Result<()> {
        let dir = workspace::target_dir().join("fuzz").join(&self.name);
        fs::create_dir_all(&dir)?;
        let (log, cpu_before, start) = (dir.join("log"), children_cpu()?, Instant::now());
        Command::new(program)
            .args(["corpus", "-print_final_stats=1"])
            .args(["-max_len=4096", "-rss_limit_mb=1024"])
            .arg(format!("-max_total_time={seconds}"))
            .env("CRI_SHIM_FUZZ_TARGET", &self.name)
            .current_dir(&dir)
            .stderr(File::create(&log)?)
            .run()
            .with_context(|| format!("a fault in {}; see {}", self.name, log.display()))?;

        let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
        let last = |label: &str| {
            let figure = log.rsplit_once(label).map(|(_, rest)| rest);
            let figure =
                figure.and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
            figure.with_context(|| format!("libFuzzer printed no {label:?}"))
        };
        self.inputs += last("number_of_executed_units:")?;
        self.edges = last(" cov:")?;
        self.cpu = self.cpu + children_cpu()? - cpu_before;
        self.clock += i64::try_from(start.elapsed().as_secs())?;
        Ok(())
    }
}

impl fmt::Display for Campaign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, inputs, edges) = (&self.name, self.inputs, self.edges);
        let (clock, cpu) = (self.clock, self.cpu.num_seconds());
        write!(
            f,
            "{name:<14}{inputs:>10} inputs in {clock:>4} s ({cpu:>3} s of CPU), {edges:>5} edges"
        )
    }
}

fn children_cpu() -> Result<TimeVal> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok(usage.user_time() + usage.system_time())
}

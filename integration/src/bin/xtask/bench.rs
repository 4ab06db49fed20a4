//! `cargo xtask bench`: measures the packaged binaries, and fails if they miss a requirement.

mod chart;
mod measure;
mod programs;
mod requirements;
mod samples;
mod tables;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use cri_shim_integration::host;
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::Containerd;
use cri_shim_integration::workspace::{self, BIN_DIR_VARIABLE};

use self::measure::Part;
use self::samples::Samples;
use crate::{package, root};

#[derive(Args)]
pub(crate) struct Options {
    /// The parts to run; all by default, which takes about ten minutes
    parts: Vec<Part>,
    /// Measure nothing, and report the samples.json of an earlier run
    #[arg(long, value_name = "FILE", conflicts_with = "parts")]
    from: Option<PathBuf>,
    /// Only see that the parts work: run them at a twentieth of their size, and judge nothing
    #[arg(long, conflicts_with = "from")]
    smoke: bool,
    /// Only measure this part, and print its samples: this is the run as root
    #[arg(long, hide = true)]
    prepared: Option<Part>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if let Some(part) = options.prepared {
        println!("{}", part.measure(options.smoke)?);
        return Ok(());
    }
    let dir = programs::output_dir();
    fs::create_dir_all(&dir)?;
    let (samples, failed) = match &options.from {
        Some(file) => (load(file)?, Vec::new()),
        None => measure_all(options)?,
    };
    let rows = requirements::rows(&samples);
    tables::print(&rows, &samples);
    if options.smoke {
        eprintln!("These figures mean nothing: the parts ran at a twentieth of their size.");
    } else {
        if options.from.is_none() {
            fs::write(dir.join("samples.json"), serde_json::to_vec(&samples.0)?)?;
        }
        if let Some(svg) = chart::proxies(&samples) {
            fs::write(dir.join("proxies.svg"), svg)?;
        }
        eprintln!("The samples and the chart are in {}.", dir.display());
    }
    ensure!(failed.is_empty(), "failed to run: {}", failed.join(", "));
    let missed = rows.iter().filter(|row| !row.holds()).count();
    ensure!(
        options.smoke || missed == 0,
        "{missed} of the rows miss their \"Must\""
    );
    Ok(())
}

fn load(file: &Path) -> Result<Samples> {
    let json = fs::read(file).with_context(|| format!("cannot read {file:?}"))?;
    let samples = serde_json::from_slice(&json);
    Ok(Samples(
        samples.with_context(|| format!("{file:?} holds no samples"))?,
    ))
}

/// Also returns the names of the parts that failed. The others' figures are still worth having.
fn measure_all(options: &Options) -> Result<(Samples, Vec<String>)> {
    let parts = Part::schedule(&options.parts);
    let sudo = root::prefix()?;
    let product = match env::var_os(BIN_DIR_VARIABLE) {
        Some(dir) => dir.into(),
        None => package::build_shipped()?,
    };
    programs::build()?;
    if parts.contains(&Part::Proxies) {
        programs::other_proxies()?;
    }
    if parts.contains(&Part::Removal) {
        programs::strace()?;
    }
    if parts.iter().any(|part| part.needs_containerd()) {
        host::provision()?;
        Containerd::V2.bin_dir()?;
    }
    let mut samples = Samples::default();
    let mut failed = Vec::new();
    for part in parts.iter().map(|part| part.name()) {
        let began = Instant::now();
        let mut again = Command::new("env");
        again.args(&sudo).arg("env");
        again.arg(format!("{BIN_DIR_VARIABLE}={}", product.display()));
        again
            .arg(workspace::this_program())
            .args(["bench", "--prepared", &part]);
        again.args(options.smoke.then_some("--smoke"));
        match again.stderr(Stdio::inherit()).read() {
            Ok(json) => {
                samples.0.append(&mut serde_json::from_str(&json)?);
                eprintln!("    Measured {part} in {} s", began.elapsed().as_secs());
            }
            Err(error) => {
                eprintln!("{error:#}");
                failed.push(part);
            }
        }
    }
    Ok((samples, failed))
}

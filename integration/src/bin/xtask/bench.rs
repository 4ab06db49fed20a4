//! `cargo xtask bench`: measures the packaged binaries against general proxies and against its targets.

mod chart;
mod measure;
mod programs;
mod samples;
mod tables;
mod tour;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use cri_shim_integration::host;
use cri_shim_integration::process::Run;
use cri_shim_integration::tools::Containerd;
use cri_shim_integration::workspace::BIN_DIR_VARIABLE;

pub(crate) use self::measure::Part;
use self::samples::Samples;
use crate::{package, root};

#[derive(Args)]
pub(crate) struct Options {
    /// The parts to run; all by default, which takes about a quarter of an hour
    parts: Vec<Part>,
    /// Measure nothing, and report the samples.json of an earlier run
    #[arg(long, value_name = "FILE", conflicts_with = "parts")]
    from: Option<PathBuf>,
    /// Only measure, and print the samples: this is the run as root
    #[arg(long, hide = true)]
    prepared: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let parts = match &options.parts[..] {
        [] => &Part::MEASURED,
        some => some,
    };
    if options.prepared {
        println!("{}", serde_json::to_string(&measure::run(parts)?.0)?);
        return Ok(());
    }
    let dir = programs::output_dir();
    fs::create_dir_all(&dir)?;
    let json = match &options.from {
        Some(file) => fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))?,
        None => {
            let product = match env::var_os(BIN_DIR_VARIABLE) {
                Some(dir) => dir.into(),
                None => package::build_shipped()?,
            };
            let json = measure_as_root(&product, parts)?;
            fs::write(dir.join("samples.json"), &json)?;
            json
        }
    };
    let samples = Samples(serde_json::from_str(&json).context("these are not samples")?);
    if let Some(svg) = chart::proxies(&samples) {
        fs::write(dir.join("proxies.svg"), svg)?;
    }
    let missed = tables::print(&samples);
    eprintln!("\nThe samples and the chart are in {}.", dir.display());
    ensure!(missed == 0, "{missed} of the figures miss their limit");
    Ok(())
}

/// Returns the samples of the binaries in the folder `product`.
pub(crate) fn measure_as_root(product: &Path, parts: &[Part]) -> Result<String> {
    let sudo = root::prefix()?;
    programs::build()?;
    if parts.contains(&Part::Proxies) {
        programs::rivals()?;
    }
    if parts
        .iter()
        .any(|part| matches!(part, Part::Pods | Part::Wrapper | Part::Tour))
    {
        host::provision()?;
        Containerd::V1_7.bin_dir()?;
        Containerd::V2.bin_dir()?;
    }
    let mut again = Command::new("env");
    again.args(sudo).arg("env");
    again.arg(format!("{BIN_DIR_VARIABLE}={}", product.display()));
    again.arg(env::current_exe()?).arg("bench");
    again.args(parts.iter().map(|part| part.name()));
    again.arg("--prepared").stderr(Stdio::inherit()).read()
}

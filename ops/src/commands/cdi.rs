//! `cri-shim cdi`: the devices that the spec files define, and what is wrong with a file.

use std::path::PathBuf;
use std::process::ExitCode;

use cri_shim_cdi::{FileReport, Inventory, Registry};
use cri_shim_daemon::config::ConfigFile;
use serde::Serialize;

use super::output::{Output, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cri-shim cdi list
  cri-shim cdi validate -o json gpu.yaml")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the devices that a container can ask for
    List(Options),
    /// Check spec files; exits with 1 if one is at fault
    Validate {
        #[command(flatten)]
        options: Options,
        /// The files to check [default: those in the configured spec_dirs]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Devices<T> {
    devices: T,
}

#[derive(Serialize)]
struct Files {
    files: Vec<FileReport>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::List(options) => list(&options),
        Command::Validate { options, files } => validate(&options, &files),
    }
}

fn inventory(options: &Options) -> anyhow::Result<Inventory> {
    let dirs = options.config.load()?.cdi.spec_dirs;
    let inventory = Registry::new(dirs.clone()).inventory();
    if inventory.files.is_empty() {
        eprintln!("cri-shim: there is no spec file in {dirs:?}");
    }
    Ok(inventory)
}

fn list(options: &Options) -> anyhow::Result<ExitCode> {
    let Inventory { devices, files } = inventory(options)?;
    for file in &files {
        if let Some(error) = &file.error {
            eprintln!("cri-shim: {:?}: {error}", file.path);
        }
    }
    options.output.print(&Devices { devices }, |found| {
        let rows = (found.devices.iter())
            .map(|device| [&device.name, &device.cdi_version, &device.path].map(String::clone));
        table(["DEVICE", "VERSION", "FILE"], rows)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn validate(options: &Options, files: &[PathBuf]) -> anyhow::Result<ExitCode> {
    let files = if files.is_empty() {
        inventory(options)?.files
    } else {
        files.iter().map(|path| FileReport::read(path)).collect()
    };
    let code = ExitCode::from(u8::from(files.iter().any(|file| file.error.is_some())));
    let row = |file: &FileReport| {
        let verdict = file.error.clone().unwrap_or("valid".into());
        [file.path.clone(), file.devices.to_string(), verdict]
    };
    options.output.print(&Files { files }, |found| {
        table(["FILE", "DEVICES", "VERDICT"], found.files.iter().map(row))
    })?;
    Ok(code)
}

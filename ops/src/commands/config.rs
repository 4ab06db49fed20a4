//! `cri-shim config check`: whether the daemon would accept a configuration file.

use std::path::PathBuf;
use std::process::ExitCode;

use cri_shim_daemon::config::ConfigFile;
use serde::Serialize;

use super::output::{Output, inert};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cri-shim config check
  cri-shim config check --any-node -o json config.toml")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check a configuration file; exits with 1 if the daemon would not accept it
    #[command(after_help = "Examples:
  cri-shim config check
  cri-shim config check --any-node new.toml")]
    Check {
        /// The file to check [default: the one that `serve` would read]
        #[arg(value_name = "FILE")]
        file: Option<PathBuf>,
        /// The file is for another machine: do not compare it with this one's CPUs and policy
        #[arg(long)]
        any_node: bool,
        #[command(flatten)]
        config: ConfigFile,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Serialize)]
struct Verdict {
    file: String,
    valid: bool,
    error: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Command::Check {
        file,
        any_node,
        config,
        output,
    } = args.command;
    let file = file.map_or(config.clone(), ConfigFile::at);
    let checked = if any_node {
        file.load().map(drop)
    } else {
        file.load_as_successor_of(&config).map(drop)
    };
    let checked = match checked {
        Err(error) if output.is_text() => return Err(error),
        other => other,
    };
    let verdict = Verdict {
        file: file.path().display().to_string(),
        valid: checked.is_ok(),
        error: checked.err().map(|error| format!("{error:#}")),
    };
    output.print(&verdict, |verdict| {
        if file.path().exists() {
            inert(&format!("{} is valid", verdict.file))
        } else {
            format!("{} does not exist, so the defaults apply", verdict.file)
        }
    })?;
    Ok(if verdict.valid {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

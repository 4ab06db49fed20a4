//! Gains root for the steps that start nodes. Building and fetching stay with the user.

use std::env;
use std::process::Command;

use anyhow::{Context, Result};
use cri_shim_integration::process::Run;
use cri_shim_integration::{tools, workspace};

/// Set for the run that sudo starts.
const PREPARED: &str = "CRI_SHIM_XTASK_PREPARED";

/// Does `prepare` as the user and `work` as root, if need be in a second run of this task.
pub(crate) fn after(prepare: impl Fn() -> Result<()>, work: impl Fn() -> Result<()>) -> Result<()> {
    if env::var_os(PREPARED).is_some() {
        return work();
    }
    let sudo = prefix()?;
    prepare()?;
    let Some((sudo, sudo_args)) = sudo.split_first() else {
        return work();
    };
    eprintln!("Running containers takes root.");
    let mut again = Command::new(sudo);
    again.args(sudo_args).arg(format!("{PREPARED}=1"));
    again.arg(workspace::this_program());
    again.args(env::args_os().skip(1)).run()
}

/// The words to put before a command so that it runs as root; none if this process is root.
pub(crate) fn prefix() -> Result<Vec<String>> {
    if nix::unistd::geteuid().is_root() {
        return Ok(Vec::new());
    }
    let sudo = tools::on_path("sudo").context("a node needs root: install sudo, or run as root")?;
    // sudo drops these, and the command must find the programs that were found for it.
    let needed = |name: &str| {
        ["PATH", "CI", "CARGO_TARGET_DIR", "RUST_BACKTRACE"].contains(&name)
            || name.starts_with("CRI_SHIM_")
    };
    let variables = env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(|name| needed(name))?;
        Some(format!("{name}={}", value.to_str()?))
    });
    let sudo_env = [sudo.display().to_string(), "env".into()];
    Ok(sudo_env.into_iter().chain(variables).collect())
}

//! `cargo xtask emulate`: runs the packed programs of the other architecture under QEMU.

mod commands;
mod node;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::Args;
use cri_shim_integration::architecture::Architecture;
use cri_shim_integration::package::{PROGRAMS, Programs, unpack};
use cri_shim_integration::process::Run;
use cri_shim_integration::{tools, workspace};

use crate::{package, root};

#[derive(Args)]
pub(crate) struct Options {
    /// Leave out the checks on a node, which need root
    #[arg(long)]
    no_node: bool,
    /// Be the second run of this task, which is root and has the launchers as its binaries
    #[arg(long, hide = true)]
    as_node: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.as_node {
        return node::check();
    }
    fs::create_dir_all(workspace::target_dir())?;
    let scratch = tempfile::tempdir_in(workspace::target_dir())?;
    let unpack = |architecture: Architecture| -> Result<Programs> {
        let into = scratch.path().join(architecture.to_string());
        let programs = unpack::programs(&package::out_dir(), architecture, &into)?;
        passed(&format!(
            "the .deb, the rpm, the tarball and the image hold the same {architecture} programs"
        ));
        Ok(programs)
    };
    let native = unpack(Architecture::native()?)?;
    for architecture in Architecture::ALL.into_iter().filter(|one| !one.is_native()) {
        let launchers = scratch.path().join(format!("{architecture}-launchers"));
        write_launchers(&unpack(architecture)?, &launchers)?;
        commands::compare(&native.dir, &launchers, scratch.path())?;
        if !options.no_node {
            check_on_a_node(&launchers)?;
        }
    }
    Ok(())
}

fn passed(check: &str) {
    println!("ok  {check}");
}

/// Fills `dir` with scripts that stand in for the programs, so that no binfmt handler is needed.
fn write_launchers(programs: &Programs, dir: &Path) -> Result<()> {
    let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    let qemu = quoted(&tools::qemu_user(programs.architecture)?);
    fs::create_dir(dir)?;
    for name in PROGRAMS {
        let (launcher, program) = (dir.join(name), quoted(&programs.dir.join(name)));
        // The wrapper finds its settings by the name that it was called under.
        let script = format!("#!/bin/sh\nexec {qemu} -0 \"$0\" {program} \"$@\"\n");
        fs::write(&launcher, script)?;
        fs::set_permissions(launcher, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// A node learns of its binaries from the environment, so this takes a second run even as root.
fn check_on_a_node(launchers: &Path) -> Result<()> {
    let sudo = root::prefix()?;
    node::provision()?;
    let bin_dir = format!("{}={}", workspace::BIN_DIR_VARIABLE, launchers.display());
    let mut again = Command::new("env");
    again.args(sudo).arg(bin_dir).arg(workspace::this_program());
    again.args(["emulate", "--as-node"]).run()
}

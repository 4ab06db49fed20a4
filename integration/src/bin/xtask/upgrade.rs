//! `cargo xtask upgrade`: builds the first release from the git history, and upgrades from it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use cri_shim_integration::process::Run;
use cri_shim_integration::tools;
use cri_shim_integration::workspace::{self, OLD_RELEASE_VARIABLE, cargo};

/// The first that wrote format version 1.
const COMMIT: &str = "8f02676";

pub(crate) fn run() -> Result<()> {
    let mut tests = Command::new(workspace::this_program());
    tests.env(OLD_RELEASE_VARIABLE, old_release()?);
    tests.args(["test", "host", "--", "upgrade::"]).run()
}

fn old_release() -> Result<PathBuf> {
    tools::cached(&format!("cri-shim-{COMMIT}"), |dir| {
        let (archive, source) = (dir.join("source.tar"), dir.join("source"));
        let mut git = Command::new("git");
        git.current_dir(workspace::root())
            .args(["archive", COMMIT, "--output"])
            .arg(&archive);
        git.run()
            .context("this takes the whole history: git fetch --unshallow")?;
        fs::create_dir(&source)?;
        Command::new("tar")
            .arg("-xf")
            .arg(&archive)
            .current_dir(&source)
            .run()?;
        let mut build = cargo();
        build.current_dir(&source).env_remove("CARGO_TARGET_DIR");
        build
            .args(["build", "--locked", "--package=cri-shim"])
            .run()?;
        for name in ["cri-shim", "cri-shim-oci"] {
            fs::rename(source.join("target/debug").join(name), dir.join(name))?;
        }
        fs::remove_file(archive)?;
        Ok(fs::remove_dir_all(source)?)
    })
}

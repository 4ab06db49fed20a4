//! Earlier releases of cri-shim, built from the git history, for the tests of an upgrade.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{cached, on_path};
use crate::process::Run;
use crate::workspace::{self, cargo};

const PROGRAMS: [&str; 2] = ["cri-shim", "cri-shim-oci"];

#[derive(Clone, Copy)]
pub enum OldRelease {
    /// It was the first to write format version 1.
    Format1,
    /// It writes plans of version 2, and starts FUSE layers that can lose data.
    Format2,
}

impl OldRelease {
    pub const ALL: [Self; 2] = [Self::Format1, Self::Format2];

    pub fn commit(self) -> &'static str {
        match self {
            Self::Format1 => "8f02676",
            Self::Format2 => "a92e97a",
        }
    }

    /// Returns a directory with debug builds of its `cri-shim` and `cri-shim-oci`.
    pub fn bin_dir(self) -> Result<PathBuf> {
        cached(&format!("cri-shim-{}", self.commit()), |dir| {
            let source = dir.join("source");
            unpack(self.commit(), &source)?;
            build(&source)?;
            for name in PROGRAMS {
                fs::rename(source.join("target/debug").join(name), dir.join(name))?;
            }
            Ok(fs::remove_dir_all(source)?)
        })
    }

    /// Returns the directory of its Helm chart.
    pub fn chart(self) -> Result<PathBuf> {
        let source = cached(&format!("cri-shim-{}-source", self.commit()), |dir| {
            unpack(self.commit(), &dir.join("source"))
        });
        Ok(source?.join("source/packaging/helm/cri-shim"))
    }
}

pub fn provision() -> Result<()> {
    for release in OldRelease::ALL {
        release.bin_dir()?;
    }
    Ok(())
}

fn unpack(commit: &str, source: &Path) -> Result<()> {
    fs::create_dir(source)?;
    let archive = source.join("source.tar");
    Command::new("git")
        .current_dir(workspace::root())
        .args(["archive", commit, "--output"])
        .arg(&archive)
        .read()
        .with_context(|| {
            format!(
                "commit {commit} is not in the git history; run `git fetch --unshallow` in a clone"
            )
        })?;
    Command::new("tar")
        .current_dir(source)
        .arg("-xf")
        .arg(archive)
        .run()
}

/// Builds in this workspace's build directory, so that the dependencies there are used again.
/// Only the finished programs go to `source/target`.
fn build(source: &Path) -> Result<()> {
    // Cargo would take the old crates for the current ones of the same names, and overwrite them.
    // It keeps a workspace's own crates apart by the path of their compiler's wrapper.
    let wrapper = source.join("env");
    symlink(on_path("env").context("env is not on PATH")?, &wrapper)?;
    cargo()
        .current_dir(source)
        .env("RUSTC_WORKSPACE_WRAPPER", wrapper)
        .env("CARGO_BUILD_BUILD_DIR", build_dir()?)
        .env("CARGO_TARGET_DIR", source.join("target"))
        .env("CARGO_INCREMENTAL", "0")
        // With the whole workspace, the dependencies get the features that they have in ours.
        .args(["build", "--locked", "--workspace"])
        .args(PROGRAMS.map(|name| format!("--bin={name}")))
        .run()
}

fn build_dir() -> Result<PathBuf> {
    let args = ["metadata", "--no-deps", "--format-version=1"];
    let metadata: Value = cargo().args(args).read()?.parse()?;
    let dir = metadata["build_directory"].as_str();
    Ok(dir.context("cargo names no build directory")?.into())
}

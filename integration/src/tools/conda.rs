//! Installs conda-forge packages, for programs that Debian lacks in a fitting version.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::on_path;
use crate::process::Run;

/// Installs `packages` (`name` or `name=version`) and returns with their programs in `into/env/bin`.
pub(super) fn install(packages: &[&str], into: &Path) -> Result<()> {
    let micromamba = on_path("micromamba").context("micromamba is not on PATH")?;
    Command::new(micromamba)
        .args(["create", "--yes", "--quiet", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(into.join("env"))
        .args(packages)
        .read()?;
    Ok(())
}

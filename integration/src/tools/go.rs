//! The Go toolchain, and the module in `integration/go` that pins Kubernetes' programs.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::on_path;
use crate::workspace;

/// The directory of the Go module.
pub fn module_dir() -> PathBuf {
    workspace::root().join("integration/go")
}

/// `go`, set to run in that module.
pub fn command() -> Result<Command> {
    let go = on_path("go").context("go is not on PATH: install Go 1.26 or later")?;
    let mut command = Command::new(go);
    // Without cgo, tests and builds share compiled packages, and programs run in any root.
    command.current_dir(module_dir()).env("CGO_ENABLED", "0");
    Ok(command)
}

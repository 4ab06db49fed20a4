//! Where the source tree, the build output and the binaries under test are.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;

/// Names a directory with `cri-shim` and `cri-shim-oci` to test instead of the debug build.
pub const BIN_DIR_VARIABLE: &str = "CRI_SHIM_BIN_DIR";

/// The top of the source tree.
pub fn root() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().unwrap_or(package)
}

/// Cargo's output directory.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The cargo that started this program, set to run at the top of the tree.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root());
    // `cargo run` sets these. ring's build script watches them, so it would be built again each time.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// A path that starts this program again, even after a build has replaced its file.
pub fn this_program() -> PathBuf {
    format!("/proc/{}/exe", std::process::id()).into()
}

/// Builds the binaries under test, unless others were named.
pub fn build_product() -> Result<()> {
    if env::var_os(BIN_DIR_VARIABLE).is_some() {
        return Ok(());
    }
    cargo()
        // The whole workspace and its tests, or the dependencies would be built again with other features.
        .args(["build", "--locked", "--workspace", "--all-targets"])
        .run()
}

/// The path of `cri-shim` or `cri-shim-oci`.
pub fn product(name: &str) -> Result<PathBuf> {
    let dir = env::var_os(BIN_DIR_VARIABLE).map(|dir| root().join(dir));
    let path = dir.unwrap_or_else(|| target_dir().join("debug")).join(name);
    ensure!(
        path.is_file(),
        "{} does not exist: run `cargo build -p cri-shim`, or set {BIN_DIR_VARIABLE}",
        path.display()
    );
    Ok(path)
}

//! Builds the binaries that go into the packages, for this machine or for another architecture.
//!
//! This is the release build, but linked statically, since a node may have an older glibc.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::architecture::Architecture;
use cri_shim_integration::package::PROGRAMS;
use cri_shim_integration::process::Run;
use cri_shim_integration::tools;
use cri_shim_integration::workspace::{self, cargo};

/// Builds for this machine, and returns the binaries' directory.
pub(crate) fn build_shipped() -> Result<PathBuf> {
    Build::Native.run()
}

pub(super) enum Build {
    Native,
    Cross {
        target: String,
        /// There is none if the user has named one to cargo.
        linker: Option<String>,
    },
}

impl Build {
    /// Fails with the commands that install whatever the toolchain lacks.
    pub(super) fn prepare(architecture: Architecture) -> Result<Self> {
        if architecture.is_native() {
            return Ok(Self::Native);
        }
        let machine = architecture.machine();
        let target = format!("{machine}-unknown-linux-gnu");
        let gcc = format!("{machine}-linux-gnu-gcc");
        let linker = (env::var_os(linker_variable(&target)).is_none()).then_some(gcc);
        let mut commands = Vec::new();
        if !has_standard_library(&target)? {
            commands.push(format!("rustup target add {target}"));
        }
        if linker.as_deref().is_some_and(|gcc| !links_statically(gcc)) {
            let gcc = format!("gcc-{}-linux-gnu", machine.replace('_', "-"));
            commands.push(format!(
                "sudo apt install {gcc} libc6-dev-{architecture}-cross"
            ));
        }
        ensure!(
            commands.is_empty(),
            "the toolchain for {architecture} is incomplete: run `{}`",
            commands.join("` and `")
        );
        Ok(Self::Cross { target, linker })
    }

    /// Returns the binaries' directory.
    pub(super) fn run(&self) -> Result<PathBuf> {
        for program in PROGRAMS {
            let mut cargo = cargo();
            cargo.args(["rustc", "--locked", "--release", "--package=cri-shim"]);
            if let Self::Cross { target, linker } = self {
                cargo.args(["--target", target]);
                cargo.envs(linker.iter().map(|gcc| (linker_variable(target), gcc)));
            }
            // `cargo rustc` gives the flag to this binary alone. In RUSTFLAGS it would also reach the
            // procedural macros, which cannot be static.
            cargo.args(["--bin", program, "--", "-Ctarget-feature=+crt-static"]);
            cargo.run().with_context(|| match self {
                Self::Native => "cannot build static binaries; they need libc6-dev".to_owned(),
                Self::Cross { target, .. } => format!("cannot build static binaries for {target}"),
            })?;
        }
        Ok(match self {
            Self::Native => workspace::target_dir().join("release"),
            Self::Cross { target, .. } => workspace::target_dir().join(target).join("release"),
        })
    }
}

fn linker_variable(target: &str) -> String {
    let target = target.to_uppercase().replace('-', "_");
    format!("CARGO_TARGET_{target}_LINKER")
}

/// It asks the compiler that cargo will call, which need not be rustup's.
fn has_standard_library(target: &str) -> Result<bool> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--print=target-libdir", "--target", target]);
    Ok(Path::new(&rustc.current_dir(workspace::root()).read()?).is_dir())
}

/// Debian's cross compiler only recommends its C library.
fn links_statically(gcc: &str) -> bool {
    // For a file that it does not find, gcc prints the bare name.
    let libc = |gcc| Command::new(gcc).arg("-print-file-name=libc.a").read();
    tools::on_path(gcc).is_some_and(|gcc| libc(gcc).is_ok_and(|path| path.starts_with('/')))
}

//! `cargo xtask package`: static binaries, as a .deb and a tarball.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use cri_shim_integration::package::{self, Contents};
use cri_shim_integration::process::Run;
use cri_shim_integration::workspace::{self, cargo};

const RUSTFLAGS: [&str; 4] = [
    "-Ctarget-feature=+crt-static",
    // Half a megabyte less to read at each start. The C library must be glibc 2.36 or later.
    "-Clink-arg=-Wl,-z,pack-relative-relocs",
    // The layout goes by names, and only these tell the instances of a generic function apart.
    "-Csymbol-mangling-version=v0",
    "-Clink-arg=-Tpackaging/code-layout.ld",
];

#[derive(Args)]
pub(crate) struct Options {
    /// Pack the cri-shim and cri-shim-oci in this folder, and build nothing
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let bin_dir = options.bin_dir.clone().map_or_else(build_shipped, Ok)?;
    let contents = Contents::of(&bin_dir, &workspace::target_dir())?;
    ensure!(
        contents.is_static() || options.bin_dir.is_some(),
        "the binaries in {} are not static",
        bin_dir.display()
    );
    let out = workspace::target_dir().join("packages");
    fs::create_dir_all(&out)?;
    let files = [contents.deb(&out, "xz")?, contents.tarball(&out)?];
    for file in files.iter().chain([&package::checksums(&out, &files)?]) {
        println!("{}", file.display());
    }
    Ok(())
}

/// Builds the binaries that go into the packages, and returns their folder.
pub(crate) fn build_shipped() -> Result<PathBuf> {
    build_guided(&[])
}

/// The same, with their functions' names.
pub(crate) fn build_unstripped() -> Result<PathBuf> {
    // Not by cargo's `strip`, which changes the names, so that the profile would not match them.
    build_guided(&["-Cstrip=none"])
}

/// Binaries that leave in the folder `counts` how often they took each branch.
pub(crate) fn build_counting(counts: &Path) -> Result<PathBuf> {
    build_static(&[&format!("-Cprofile-generate={}", counts.display())])
}

pub(crate) fn profile() -> PathBuf {
    workspace::root().join("packaging/cri-shim.profdata")
}

fn build_guided(more_flags: &[&str]) -> Result<PathBuf> {
    let guided = format!("-Cprofile-use={}", profile().display());
    // At LLVM's own 3,000 one function grows to half a megabyte, and the build takes longer.
    let inlining = "-Cllvm-args=-hot-callsite-threshold=500";
    build_static(&[&[&guided, inlining], more_flags].concat())
}

fn build_static(more_flags: &[&str]) -> Result<PathBuf> {
    let rustflags = [&RUSTFLAGS, more_flags].concat();
    let mut rustc = Command::new("rustc");
    let target = rustc.args(["--print", "host-tuple"]).read()?;
    // With a named target the flags spare build scripts and macros, which cannot be static.
    cargo()
        .args(["build", "--locked", "--release", "--package=cri-shim"])
        .args(["--target", &target])
        .env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"))
        .run()
        .context("cannot build static binaries; they need libc6-dev")?;
    Ok(workspace::target_dir().join(target).join("release"))
}

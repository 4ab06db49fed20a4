//! `cargo xtask package`: static binaries, as a .deb, an rpm, a tarball and an image.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use cri_shim_integration::package::{self, Contents};
use cri_shim_integration::process::Run;
use cri_shim_integration::workspace::{self, cargo};

#[derive(Args)]
pub(crate) struct Options {
    /// Pack the cri-shim and cri-shim-oci in this directory, and build nothing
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
    let files = [
        contents.deb(&out, "xz")?,
        contents.rpm(&out)?,
        contents.tarball(&out)?,
        contents.image_archive(&out)?,
    ];
    for file in files.iter().chain([&package::checksums(&out, &files)?]) {
        println!("{}", file.display());
    }
    Ok(())
}

/// Builds the binaries that go into the packages, and returns their directory.
///
/// This is the release build, but linked statically, since a node may have an older glibc.
pub(crate) fn build_shipped() -> Result<PathBuf> {
    for program in ["cri-shim", "cri-shim-oci"] {
        // `cargo rustc` gives the flag to this binary alone. In RUSTFLAGS it would also reach the
        // procedural macros, which cannot be static.
        cargo()
            .args(["rustc", "--locked", "--release", "--package=cri-shim"])
            .args(["--bin", program, "--", "-Ctarget-feature=+crt-static"])
            .run()
            .context("cannot build static binaries; they need libc6-dev")?;
    }
    Ok(workspace::target_dir().join("release"))
}

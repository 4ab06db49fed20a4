//! `cargo xtask package`: static binaries, as a .deb, an rpm, a tarball and an image.

mod build;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use cri_shim_integration::architecture::Architecture;
use cri_shim_integration::package::{self, Contents, Programs};
use cri_shim_integration::workspace;

use self::build::Build;
pub(crate) use self::build::build_shipped;

#[derive(Args)]
pub(crate) struct Options {
    /// What to pack for, as in amd64,arm64 [default: what --bin-dir holds, or else this machine's]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Architecture>,
    /// Take the cri-shim and cri-shim-oci in this directory instead of building them; give it once
    /// for each architecture
    #[arg(long, value_name = "DIR")]
    bin_dir: Vec<PathBuf>,
}

pub(crate) fn out_dir() -> PathBuf {
    workspace::target_dir().join("packages")
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let native = Architecture::native()?;
    let mut programs = given(&options.bin_dir)?;
    let mut wanted = BTreeSet::from_iter(options.arch.iter().copied());
    if wanted.is_empty() {
        wanted.extend(programs.keys());
    }
    if wanted.is_empty() {
        wanted.insert(native);
    }
    // This machine's programs write the manuals, whether or not they are packed.
    let needed = &wanted | &BTreeSet::from([native]);
    if let Some(unused) = programs.keys().find(|given| !needed.contains(given)) {
        bail!("a --bin-dir has programs for {unused}, which --arch leaves out");
    }
    // A missing toolchain is reported before the first build, which takes minutes.
    let missing = needed.iter().filter(|one| !programs.contains_key(one));
    let builds: Result<Vec<_>> = missing.copied().map(Build::prepare).collect();
    for build in builds? {
        let built = Programs::in_dir(&build.run()?)?;
        ensure!(
            built.is_static,
            "the binaries in {} are not static",
            built.dir.display()
        );
        programs.insert(built.architecture, built);
    }
    let packed = Vec::from_iter(wanted.iter().map(|one| &programs[one]));
    pack(&packed, &programs[&native])
}

fn given(bin_dirs: &[PathBuf]) -> Result<BTreeMap<Architecture, Programs>> {
    let mut given = BTreeMap::new();
    for dir in bin_dirs {
        let programs = Programs::in_dir(dir)?;
        if let Some(earlier) = given.insert(programs.architecture, programs) {
            let (first, second) = (earlier.dir.display(), dir.display());
            bail!("{first} and {second} are both for {}", earlier.architecture);
        }
    }
    Ok(given)
}

fn pack(packed: &[&Programs], native: &Programs) -> Result<()> {
    let out = out_dir();
    fs::create_dir_all(&out)?;
    let mut files = Vec::new();
    for programs in packed {
        let contents = Contents::with_manuals_of(programs, native, &workspace::target_dir())?;
        files.extend([
            contents.deb(&out, "xz")?,
            contents.rpm(&out)?,
            contents.tarball(&out)?,
        ]);
    }
    files.push(package::image_archive(packed, &out)?);
    for file in files.iter().chain([&package::checksums(&out, &files)?]) {
        println!("{}", file.display());
    }
    Ok(())
}

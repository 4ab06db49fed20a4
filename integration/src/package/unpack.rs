//! Takes the programs out of finished packages again, as a node would.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{PROGRAMS, Programs, names};
use crate::architecture::Architecture;
use crate::process::Run;

/// Unpacks all four forms from `packages` into the new directory `into`, and returns the image's
/// programs. Each form must declare `architecture`, and hold the same programs for it.
pub fn programs(packages: &Path, architecture: Architecture, into: &Path) -> Result<Programs> {
    type Unpack = fn(&Path, Architecture, &Path) -> Result<PathBuf>;
    fs::create_dir(into)?;
    let sums = fs::read_to_string(packages.join(names::CHECKSUMS)).unwrap_or_default();
    let open = |name: &str, unpack: Unpack| {
        // The directory keeps the files of earlier runs, which the checksums do not list.
        ensure!(
            sums.split_whitespace().any(|listed| listed == name),
            "the last packaging made no {name}: run `cargo xtask package --arch amd64,arm64`"
        );
        unpack(&packages.join(name), architecture, &into.join(name))
            .with_context(|| format!("cannot take {architecture} programs from {name}"))
    };
    let archive = names::image_archive(&Architecture::ALL);
    let programs = Programs::in_dir(&open(&archive, image)?)?;
    ensure!(
        programs.architecture == architecture,
        "the image for {architecture} has programs for {}",
        programs.architecture
    );
    for (name, unpack) in [
        (names::deb(architecture), deb as Unpack),
        (names::rpm(architecture), rpm),
        (names::tarball(architecture), tarball),
    ] {
        let bin_dir = open(&name, unpack)?;
        for program in PROGRAMS {
            ensure!(
                fs::read(bin_dir.join(program))? == fs::read(programs.dir.join(program))?,
                "{name} has another {program} than the image"
            );
        }
    }
    Ok(programs)
}

fn deb(file: &Path, architecture: Architecture, into: &Path) -> Result<PathBuf> {
    let mut field = Command::new("dpkg-deb");
    let declared = field.arg("--field").arg(file).arg("Architecture").read()?;
    ensure!(declared == architecture.to_string(), "it is for {declared}");
    let mut extract = Command::new("dpkg-deb");
    extract.arg("--extract").args([file, into]).read()?;
    Ok(into.join("usr/bin"))
}

fn rpm(file: &Path, architecture: Architecture, into: &Path) -> Result<PathBuf> {
    let package = rpm::Package::open(file)?;
    let declared = package.metadata.get_arch()?;
    ensure!(declared == architecture.machine(), "it is for {declared}");
    package.extract(into)?;
    Ok(into.join("usr/bin"))
}

fn tarball(file: &Path, architecture: Architecture, into: &Path) -> Result<PathBuf> {
    fs::create_dir(into)?;
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(file).arg("-C").arg(into).read()?;
    Ok(into.join(names::tarball_top(architecture)).join("bin"))
}

/// Follows the archive's one tag to its index, and that to the architecture's layer.
fn image(file: &Path, architecture: Architecture, into: &Path) -> Result<PathBuf> {
    tar::Archive::new(File::open(file)?).unpack(into)?;
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap_or_default();
        into.join("blobs").join(digest.replace(':', "/"))
    };
    let json = |path: PathBuf| -> Result<Value> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
    let wanted = architecture.to_string();
    let index = json(blob(&json(into.join("index.json"))?["manifests"][0]))?;
    let entry = (index["manifests"].as_array().into_iter().flatten())
        .find(|entry| entry["platform"]["architecture"] == wanted);
    let manifest = json(blob(entry.context("its index has no such platform")?))?;
    let declared = &json(blob(&manifest["config"]))?["architecture"];
    ensure!(*declared == wanted, "its config is for {declared}");
    let root = into.join("rootfs");
    tar::Archive::new(File::open(blob(&manifest["layers"][0]))?).unpack(&root)?;
    Ok(root.join("usr/bin"))
}

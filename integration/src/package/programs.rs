//! A directory with `cri-shim` and `cri-shim-oci`, and what their ELF headers say.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::PROGRAMS;
use crate::architecture::Architecture;
use crate::process::Run;

#[derive(Clone)]
pub struct Programs {
    pub dir: PathBuf,
    pub architecture: Architecture,
    pub is_static: bool,
}

impl Programs {
    /// Refuses programs that would not start on every node of one architecture.
    pub fn in_dir(dir: &Path) -> Result<Self> {
        let [shim, wrapper] = PROGRAMS.map(|name| {
            let program = dir.join(name);
            inspect(&program).with_context(|| format!("cannot pack {}", program.display()))
        });
        let ((architecture, shim_is_static), (other, wrapper_is_static)) = (shim?, wrapper?);
        ensure!(
            architecture == other,
            "{} has one program for {architecture} and one for {other}",
            dir.display()
        );
        Ok(Self {
            dir: dir.to_owned(),
            architecture,
            is_static: shim_is_static && wrapper_is_static,
        })
    }
}

/// Returns the program's architecture, and whether it is static.
fn inspect(program: &Path) -> Result<(Architecture, bool)> {
    let mut start = Vec::new();
    File::open(program)?.take(20).read_to_end(&mut start)?;
    let architecture = architecture_of(&start).context("it is no program for amd64 or arm64")?;
    let mut readelf = Command::new("readelf");
    readelf.args(["--program-headers", "--wide"]).arg(program);
    let headers = readelf.read()?;
    let page = architecture.largest_page();
    ensure!(
        fits_pages_of(page, &headers),
        "it would not start with pages of {} KiB: link it with `-z max-page-size={page}`",
        page >> 10
    );
    let is_static = !headers.contains("INTERP");
    ensure!(
        is_static || architecture.is_native(),
        "it is not static, and its image cannot take {architecture} libraries from this machine"
    );
    Ok((architecture, is_static))
}

fn architecture_of(header: &[u8]) -> Option<Architecture> {
    let machine = header.strip_prefix(b"\x7fELF")?.get(14..16)?;
    (Architecture::ALL.into_iter()).find(|one| one.elf_machine().to_le_bytes() == machine)
}

/// Whether each segment in readelf's table is aligned to `page`. The last column says.
fn fits_pages_of(page: u64, headers: &str) -> bool {
    let mut segments = (headers.lines().map(str::trim)).filter(|line| line.starts_with("LOAD"));
    segments.all(|line| {
        let alignment = line.rsplit("0x").next().unwrap_or_default();
        u64::from_str_radix(alignment, 16).is_ok_and(|alignment| alignment >= page)
    })
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;

    #[test]
    fn the_architecture_is_read_from_the_programs() {
        let dir = tempfile::tempdir().unwrap();
        let [shim, wrapper] = PROGRAMS.map(|name| dir.path().join(name));
        for link in [&shim, &wrapper] {
            std::os::unix::fs::symlink(env::current_exe().unwrap(), link).unwrap();
        }
        let programs = Programs::in_dir(dir.path()).unwrap();
        assert!(programs.architecture.is_native());

        fs::remove_file(&wrapper).unwrap();
        fs::write(&wrapper, "#!/bin/sh\n").unwrap();
        let error = format!("{:#}", Programs::in_dir(dir.path()).err().unwrap());
        assert!(error.contains("cri-shim-oci: it is no program"), "{error}");
    }

    #[test]
    fn one_segment_for_small_pages_is_too_many() {
        let large = "  LOAD   0x000000 0x400000 0x400000 0x0de268 0x0de268 R E 0x10000\n\
                     \x20 NOTE   0x0001c8 0x4001c8 0x4001c8 0x000044 0x000044 R   0x4\n";
        let small = "  LOAD   0x0eac40 0x4eac40 0x4eac40 0x007e40 0x00df98 RW  0x1000\n";
        let page = Architecture::Arm64.largest_page();
        assert!(fits_pages_of(page, large));
        assert!(!fits_pages_of(page, &format!("{large}{small}")));
    }
}

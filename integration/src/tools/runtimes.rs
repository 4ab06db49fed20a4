//! containerd, CRI-O, runc and crun.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{Version, apt, cached, conda, fitting, go, on_path};
use crate::process::Run;

/// The newest release, which Debian does not have.
const CONTAINERD_RELEASE: &str = "v2.4.3";
const RUNC_RELEASE: &str = "v1.4.1";
/// The first releases with id-mapped mounts.
const OLDEST_RUNC: Version = Version(1, 2, 0);
const OLDEST_CRUN: Version = Version(1, 9, 0);

/// A line of containerd releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Containerd {
    V1_6,
    V1_7,
    V2_1,
    /// The newest.
    V2,
}

impl Containerd {
    pub const ALL: [Self; 4] = [Self::V1_6, Self::V1_7, Self::V2_1, Self::V2];

    /// The directory that holds `containerd`, `containerd-shim-runc-v2` and `ctr` of this line.
    pub fn bin_dir(self) -> Result<PathBuf> {
        if let Some(dir) = self.installed() {
            return Ok(dir);
        }
        let fetched = match self {
            Self::V1_6 => self.unpack("bookworm"),
            Self::V1_7 => self.unpack("trixie"),
            Self::V2_1 => self.unpack("forky"),
            Self::V2 => cached(
                &format!("containerd-{CONTAINERD_RELEASE}"),
                build_containerd,
            ),
        };
        fetched.with_context(|| {
            format!("cannot get {self}: put it on PATH, with its runc shim and ctr")
        })
    }

    fn unpack(self, suite: &str) -> Result<PathBuf> {
        let unpacked = cached(&format!("containerd-{suite}"), |dir| {
            apt::unpack(suite, &["containerd"], dir)?;
            let version = Version::of(&dir.join("usr/bin/containerd"))?;
            anyhow::ensure!(self.includes(version), "Debian {suite} has {version}");
            Ok(())
        });
        Ok(unpacked?.join("usr/bin"))
    }

    fn installed(self) -> Option<PathBuf> {
        let daemon = fitting("containerd", |version| self.includes(version))?;
        let dir = daemon.parent()?;
        let companions = ["containerd-shim-runc-v2", "ctr"];
        let complete = companions.iter().all(|name| dir.join(name).exists());
        complete.then(|| dir.to_owned())
    }

    fn includes(self, version: Version) -> bool {
        matches!(
            (self, version),
            (Self::V1_6, Version(1, 6, _))
                | (Self::V1_7, Version(1, 7, 2..)) // 1.7.2 added the CRI field for CDI devices
                | (Self::V2_1, Version(2, 1, _))
                | (Self::V2, Version(2, 4.., _))
        )
    }
}

impl fmt::Display for Containerd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V1_6 => "containerd 1.6",
            Self::V1_7 => "containerd 1.7",
            Self::V2_1 => "containerd 2.1",
            Self::V2 => "containerd 2.4",
        })
    }
}

fn build_containerd(dir: &Path) -> Result<()> {
    eprintln!("   Compiling containerd, which takes a few minutes");
    let module = "github.com/containerd/containerd/v2";
    let programs = ["containerd", "containerd-shim-runc-v2", "ctr"];
    go::command()?
        .args(["install", "-tags", "no_btrfs,no_devmapper,no_zfs"])
        .args(["-ldflags", "-s -w"])
        .args(programs.map(|program| format!("{module}/cmd/{program}@{CONTAINERD_RELEASE}")))
        .env("GOBIN", dir)
        .read()?;
    Ok(())
}

/// `crio`, if the machine has it. It is never fetched: Debian and conda-forge do not package it.
pub fn crio() -> Option<PathBuf> {
    on_path("crio")
}

/// runc, or else a crun that is already on PATH.
pub fn oci_runtime() -> Result<PathBuf> {
    runc().or_else(|error| installed_crun().ok_or(error))
}

/// runc 1.2 or later. The fetched one is static and has seccomp.
pub fn runc() -> Result<PathBuf> {
    if let Some(runc) = fitting("runc", |version| version >= OLDEST_RUNC) {
        return Ok(runc);
    }
    let built = cached(&format!("runc-{RUNC_RELEASE}"), build_runc).with_context(|| {
        format!("cannot build runc: install Go and gcc, or put runc {OLDEST_RUNC} or later on PATH")
    })?;
    Ok(built.join("runc"))
}

fn build_runc(dir: &Path) -> Result<()> {
    let seccomp = dir.join("libseccomp");
    apt::unpack(apt::BASE_SUITE, &["libseccomp-dev"], &seccomp)?;
    let triplet = Command::new("gcc").arg("-print-multiarch").read()?;
    let include = seccomp.join("usr/include");
    let lib = seccomp.join("usr/lib").join(triplet);
    go::command()?
        .args(["install", "-tags", "seccomp,netgo,osusergo"])
        .args(["-ldflags", "-s -w -linkmode external -extldflags -static"])
        .arg(format!("github.com/opencontainers/runc@{RUNC_RELEASE}"))
        .env("GOBIN", dir)
        .env("CGO_ENABLED", "1")
        // The flags below say all that pkg-config would, so it need not be installed.
        .env("PKG_CONFIG", "true")
        .env("CGO_CFLAGS", format!("-O2 '-I{}'", include.display()))
        .env("CGO_LDFLAGS", format!("'-L{}' -lseccomp", lib.display()))
        .read()?;
    Ok(())
}

/// crun 1.9 or later.
pub fn crun() -> Result<PathBuf> {
    if let Some(crun) = installed_crun() {
        return Ok(crun);
    }
    let installed = cached("crun", |dir| conda::install(&["crun"], dir)).with_context(|| {
        format!("cannot get crun: install micromamba, or put crun {OLDEST_CRUN} or later on PATH")
    })?;
    Ok(installed.join("env/bin/crun"))
}

fn installed_crun() -> Option<PathBuf> {
    fitting("crun", |version| version >= OLDEST_CRUN)
}

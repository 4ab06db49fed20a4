//! `cargo xtask volumes`: the FUSE layer beside the NFS mount below it, in the guest.

mod speed;
mod suites;

use std::path::Path;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use cri_shim_integration::guest::{self, Guest, PATIENCE, nfs};
use cri_shim_integration::tools::filesystem_suites;
use cri_shim_integration::{layer, wait, workspace};

use crate::root;

const FIRST_HOST_ID: u32 = 1 << 20;

#[derive(Args)]
pub(crate) struct Options {
    part: Part,
    /// How often each speed is measured, but for those that take minutes
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// The NFS versions that the suites run on
    #[arg(long, default_values = ["4.2", "3"])]
    nfs: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// pjdfstest and fsx must give the same results on both
    Suites,
    /// Beside bindfs too; set CRI_SHIM_BIN_DIR to a release build
    Speed,
}

/// A way to the files of one export.
struct Route {
    name: &'static str,
    dir: String,
    /// Whether it is for a pod's host ids.
    is_shifted: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let programs = || {
        Ok(if options.part == Part::Suites {
            filesystem_suites::programs()?.into()
        } else {
            Vec::new()
        })
    };
    let prepare = || {
        workspace::build_product()
            .and_then(|()| guest::provision())
            .and_then(|()| programs().map(drop))
    };
    root::after(prepare, || {
        let guest = Guest::boot(&programs()?)?;
        match options.part {
            Part::Suites => suites::compare(&guest, &options.nfs),
            Part::Speed => speed::compare(&guest, options.rounds),
        }
    })
}

impl Route {
    /// With the export's directory on the server.
    fn plain(guest: &Guest, version: &str) -> Result<(Self, String)> {
        let (export, dir) = (
            nfs::export(guest, version, false)?,
            format!("/mnt/nfs-{version}"),
        );
        guest.run(&[
            "mount",
            "--mkdir",
            "-t",
            "nfs",
            "-o",
            &format!("vers={version}"),
            &format!("127.0.0.1:{export}"),
            &dir,
        ])?;
        Ok((
            Self {
                name: "plain",
                dir,
                is_shifted: false,
            },
            export,
        ))
    }

    fn layer(&self, guest: &Guest) -> Result<Self> {
        let dir = format!("{}-layer", self.dir);
        guest.write(
            &format!("{dir}/layer.json"),
            &layer::spec(Path::new(&self.dir), FIRST_HOST_ID),
        )?;
        guest.run(&["systemd-run", "cri-shim", "serve-volume", &dir])?;
        let outcome = wait::until("the layer", PATIENCE, || {
            guest.read(&format!("{dir}/outcome"))
        })?;
        ensure!(outcome.is_empty(), "{outcome}");
        Ok(Self {
            name: "layer",
            dir: format!("{dir}/mount"),
            is_shifted: true,
        })
    }

    fn bindfs(&self, guest: &Guest) -> Result<Self> {
        let (dir, offsets) = (
            format!("{}-bindfs", self.dir),
            ["uid", "gid"].map(|id| format!("--{id}-offset={FIRST_HOST_ID}")),
        );
        guest.run(&["mkdir", &dir])?;
        guest.run(&[
            "systemd-run",
            "--service-type=forking",
            "bindfs",
            "--multithreaded",
            &offsets[0],
            &offsets[1],
            &self.dir,
            &dir,
        ])?;
        Ok(Self {
            name: "bindfs",
            dir,
            is_shifted: true,
        })
    }

    /// Runs a script in the directory, as the root of a pod that would use this route.
    fn run(&self, guest: &Guest, script: &str) -> Result<String> {
        let maps = ["users", "groups"].map(|kind| format!("--map-{kind}=0:{FIRST_HOST_ID}:65536"));
        let namespace = [
            "unshare",
            "--mount",
            &maps[0],
            &maps[1],
            "--setuid=0",
            "--setgid=0",
        ];
        let shell = ["sh", "-c", &format!("cd {} && {script}", self.dir)];
        guest.run_long(&[if self.is_shifted { &namespace[..] } else { &[] }, &shell].concat())
    }
}

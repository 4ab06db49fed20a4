//! Sets the stage for each part of `integration/go/cmd/bench`.

use std::env;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cri_shim_integration::host::fixtures;
use cri_shim_integration::host::{BUSYBOX, Node, Setup};
use cri_shim_integration::process::Run;
use cri_shim_integration::workspace;
use tempfile::TempDir;

use super::programs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Part {
    /// Small calls and lists, through each proxy
    Proxies,
    /// 110 pods started at once on containerd, and status calls meanwhile
    Burst,
    /// CPU time on an idle node with 250 pods on containerd
    Idle,
    /// Memory at 250 pods, over a million calls
    Memory,
    /// Time and memory at 2,500 pods, against 250
    Growth,
}

impl Part {
    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(super) fn needs_containerd(self) -> bool {
        matches!(self, Self::Burst | Self::Idle)
    }

    /// Returns the samples, as JSON. Needs root.
    pub(super) fn measure(self, smoke: bool) -> Result<String> {
        let (disk, tmpfs) = (scratch("/var/tmp")?, scratch("/dev/shm")?);
        let (reserved, _) = fixtures::reserve_first_cpu()?;
        let mut bench = Command::new(programs::output_dir().join("bench"));
        bench.current_dir(&disk).arg("-tmpfs").arg(tmpfs.path());
        bench.arg("-shim").arg(workspace::product("cri-shim")?);
        let unit = workspace::root().join("packaging/cri-shim.service");
        bench.arg("-unit").arg(unit);
        bench.arg(format!("-reserved-cpu={reserved}"));
        bench.arg(format!("-shared-cpus={}", cpus_after_the_first()?));
        bench.args(smoke.then_some("-smoke")).arg(self.name());
        if self == Self::Proxies {
            let rivals = programs::rivals()?;
            bench.env("LD_LIBRARY_PATH", env::join_paths(rivals.libraries)?);
            bench.arg(workspace::root().join("integration/bench"));
            bench.args(rivals.programs);
        }
        let samples = if self.needs_containerd() {
            let node = Node::start(Setup::CONTAINERD_2)?;
            // The benchmark starts a shim of its own, which it can restart and account for.
            node.kill_shim();
            bench.arg(BUSYBOX).arg(node.path(""));
            node.enter(|| bench.read()).with_context(|| node.logs())
        } else {
            bench.read()
        };
        samples.with_context(|| format!("{self:?} failed; its logs are in {:?}", disk.keep()))
    }
}

/// Short, for socket paths. Traversable, for the mapped ids of pods.
fn scratch(parent: &str) -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("cri-bench-");
    builder.permissions(Permissions::from_mode(0o711));
    Ok(builder.tempdir_in(parent)?)
}

/// As the kernel words a list of CPUs.
fn cpus_after_the_first() -> Result<String> {
    let cpus = fixtures::online_cpus()?;
    let runs = cpus[1..].chunk_by(|low, high| low + 1 == *high);
    let runs = runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Ok(runs.collect::<Vec<_>>().join(","))
}

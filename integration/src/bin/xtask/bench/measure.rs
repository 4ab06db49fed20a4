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
    /// 110 pods started at once on containerd, and the CPU time of that
    Burst,
    /// CPU time on an idle node with 250 pods on containerd
    Idle,
    /// CPU time on that node while a pod is replaced each second
    Churn,
    /// Both of those, on one node
    IdleAndChurn,
    /// File operations for one removal, at 25 and at 250 containers
    Removal,
    /// Memory at 250 pods, over a million calls
    Memory,
    /// Time and memory at 2,500 pods, against 250
    Growth,
}

impl Part {
    /// The parts to run for those that were asked for, or for all. Two of them can share a node.
    pub(super) fn schedule(asked: &[Self]) -> Vec<Self> {
        let mut parts = match asked {
            [] => Self::value_variants().to_vec(),
            some => some.to_vec(),
        };
        if parts.contains(&Self::Idle) && parts.contains(&Self::Churn) {
            parts.retain(|part| ![Self::Idle, Self::Churn, Self::IdleAndChurn].contains(part));
            parts.push(Self::IdleAndChurn);
        }
        parts
    }

    pub(super) fn name(self) -> String {
        let value = self.to_possible_value().unwrap_or_default();
        value.get_name().to_owned()
    }

    pub(super) fn needs_containerd(self) -> bool {
        matches!(
            self,
            Self::Burst | Self::Idle | Self::Churn | Self::IdleAndChurn
        )
    }

    /// Returns the samples, as JSON. Needs root.
    pub(super) fn measure(self, smoke: bool) -> Result<String> {
        let disk = scratch("/var/tmp")?;
        let tmpfs = scratch("/dev/shm")?;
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
            let other_proxies = programs::other_proxies()?;
            bench.env("LD_LIBRARY_PATH", env::join_paths(other_proxies.libraries)?);
            bench.arg(workspace::root().join("integration/bench"));
            bench.args(other_proxies.programs);
        }
        if self == Self::Removal {
            bench.arg(programs::strace()?);
        }
        let samples = if self.needs_containerd() {
            let node = Node::start(match self {
                Self::Burst => Setup::CONTAINERD_2.with_wrapper(),
                _ => Setup::CONTAINERD_2,
            })?;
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

/// Its name is short, for socket paths, and the mapped ids of pods may traverse it.
fn scratch(parent: &str) -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("cri-bench-");
    builder.permissions(Permissions::from_mode(0o711));
    Ok(builder.tempdir_in(parent)?)
}

/// Returns them as the kernel words a list of CPUs.
fn cpus_after_the_first() -> Result<String> {
    let cpus = fixtures::online_cpus()?;
    let runs = cpus[1..].chunk_by(|low, high| low + 1 == *high);
    let runs = runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Ok(runs.collect::<Vec<_>>().join(","))
}

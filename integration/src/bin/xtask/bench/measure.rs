//! Sets the stage for each part of `integration/go/cmd/bench`, and gathers its samples.

use std::env;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cri_shim_integration::host::fixtures;
use cri_shim_integration::host::{BUSYBOX, Node, Setup};
use cri_shim_integration::process::Run;
use cri_shim_integration::workspace;
use tempfile::TempDir;

use super::samples::Samples;
use super::{programs, tour};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Part {
    /// Small calls and lists, through each proxy
    Proxies,
    /// The editing of a CreateContainer
    Create,
    /// Ten times the pods, devices and message size
    Growth,
    /// Resident memory, without and with the pod watch
    Memory,
    /// The callers' wait across a restart
    Restart,
    /// The wrapper's share of a runc call
    Wrapper,
    /// A pod's whole start on containerd
    Pods,
    /// No measurement, but a working day for `cargo xtask profile` and `layout`
    #[value(hide = true)]
    Tour,
}

pub(super) fn run(parts: &[Part]) -> Result<Samples> {
    let mut samples = Samples::default();
    for part in parts {
        let began = Instant::now();
        let mut found = serde_json::from_str(&part.measure()?)?;
        samples.0.append(&mut found);
        eprintln!("    Measured {part:?} in {} s", began.elapsed().as_secs());
    }
    Ok(samples)
}

impl Part {
    pub(super) const MEASURED: [Self; 7] = [
        Self::Proxies,
        Self::Create,
        Self::Growth,
        Self::Memory,
        Self::Restart,
        Self::Wrapper,
        Self::Pods,
    ];

    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn measure(self) -> Result<String> {
        let (disk, tmpfs) = (scratch("/var/tmp")?, scratch("/dev/shm")?);
        let (reserved, _) = fixtures::reserve_first_cpu()?;
        let node = |setup| -> Result<Node> {
            let mut node = Node::start(setup)?;
            node.set_policy(&fixtures::pool_and_reserved_cpu()?)?;
            Ok(node)
        };
        let mut bench = Command::new(programs::output_dir().join("bench"));
        bench.current_dir(&disk).arg("-tmpfs").arg(tmpfs.path());
        bench.arg("-shim").arg(workspace::product("cri-shim")?);
        let unit = workspace::root().join("packaging/cri-shim.service");
        bench.arg("-unit").arg(unit);
        bench.arg(format!("-reserved-cpu={reserved}"));
        bench.arg(format!("-shared-cpus={}", cpus_after_the_first()?));
        bench.arg(self.name());
        let samples = match self {
            Self::Proxies => {
                let rivals = programs::rivals()?;
                bench.env("LD_LIBRARY_PATH", env::join_paths(rivals.libraries)?);
                bench.arg(workspace::root().join("integration/bench"));
                bench.args(rivals.programs).read()
            }
            Self::Wrapper => {
                // containerd 1.7 leaves the wrapper the most to do.
                let node = node(Setup::CONTAINERD_1_7.with_wrapper())?;
                bench.arg(BUSYBOX).arg(node.path(""));
                bench.arg(workspace::product("cri-shim-oci")?);
                node.enter(|| bench.read())
            }
            Self::Pods => {
                let plain = node(Setup::CONTAINERD_2)?;
                let wrapped = node(Setup::CONTAINERD_2.with_wrapper())?;
                bench.arg(BUSYBOX);
                bench.args([plain.path(""), wrapped.path("")]).read()
            }
            Self::Tour => {
                for setup in [Setup::CONTAINERD_1_7.with_wrapper(), Setup::CONTAINERD_2] {
                    tour::run(node(setup)?)?;
                }
                bench.read()
            }
            Self::Create | Self::Growth | Self::Memory | Self::Restart => bench.read(),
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

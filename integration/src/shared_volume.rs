//! Pods and one client outside them work at once on one volume: first pods outside the policy, as
//! the control, and then isolated ones. `integration/go/cmd/shared-volume` works and checks.

use std::env;
use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::spec::{Container, Pod};

/// Gives the clients other operations than those of seed 1.
pub const SEED_VARIABLE: &str = "CRI_SHIM_SEED";

/// The parts that any POSIX filesystem can do.
pub const POSIX: &[&str] = &[
    "names",
    "handles",
    "replacements",
    "creations",
    "directories",
    "appends",
    "posix-locks",
    "ofd-locks",
    "flocks",
    "mappings",
    "shared-pages",
    "copies",
];

/// The parts that `rclone mount` can do by default, when it writes a file only once and in order.
pub const OBJECT_STORE: &[&str] = &["names", "directories", "lock-files", "copies"];

/// The parts that need `/usr/bin/sqlite3` in the pods.
pub const SQLITE: &[&str] = &["sqlite-rollback", "sqlite-wal"];

/// A node that can run the clients.
pub trait Stage {
    /// A running pod.
    type Pod;

    /// Runs a script as the node's root.
    fn shell(&self, script: &str) -> Result<String>;

    /// Starts a pod through the shim, and returns it with its container's pid.
    fn launch(&self, pod: &Pod, container: Container) -> Result<(Self::Pod, u64)>;
}

/// What to run, and where. The paths are the node's, and need no quoting.
pub struct Comparison<'a> {
    pub program: &'a Path,
    /// A directory that the kernel can id-map, for the clients' own bookkeeping.
    pub scratch: &'a Path,
    /// The same pods work on one after the other.
    pub volumes: &'a [Volume],
    pub pods: usize,
    pub rounds: usize,
    /// Whether clients also wait in the kernel for a contended lock, or only try again and again.
    pub waits_for_locks: bool,
    /// How long all clients may stand still before that counts as a hang.
    pub patience: Duration,
}

/// A mount that isolated pods get through a layer.
pub struct Volume {
    pub name: &'static str,
    pub mount: PathBuf,
    /// Where its server keeps its files.
    pub store: PathBuf,
    pub parts: Vec<&'static str>,
    /// Without it, a layer may turn a shared mapping down, if it does so loudly.
    pub has_passthrough: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Control,
    Isolated,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Control => "control",
            Self::Isolated => "isolated",
        })
    }
}

impl Comparison<'_> {
    /// Fails if any client of either side has a finding.
    pub fn run(&self, stage: &impl Stage) -> Result<()> {
        let seed = env::var(SEED_VARIABLE).map_or(Ok(1), |seed| seed.parse());
        let seed: u64 = seed.with_context(|| format!("{SEED_VARIABLE} is not a number"))?;
        let mut failures = String::new();
        for side in [Side::Control, Side::Isolated] {
            let pods = self.start_pods(stage, side, seed);
            let _pods = pods.with_context(|| format!("{failures}cannot start the {side} pods"))?;
            for volume in self.volumes {
                let [home, mount, store] = [&self.home(side), &volume.mount, &volume.store]
                    .map(|dir| dir.display().to_string());
                let (name, arguments) = (volume.name, self.arguments(volume, seed));
                let report = stage.shell(&format!(
                    "{home}/client -board {home}/{name} -volume {mount}/{side} -store {store}/{side} {arguments}"
                ))?;
                for finding in volume.findings(&report, side, self.pods) {
                    writeln!(failures, "{name}, {side}: {finding}")?;
                }
                // The pods are still at the volume that hangs.
                if report.lines().any(|line| line.starts_with("hang:")) {
                    break;
                }
            }
        }
        ensure!(
            failures.is_empty(),
            "with {SEED_VARIABLE}={seed}:\n{failures}"
        );
        Ok(())
    }

    /// Holds a side's copy of the program, and its board for each volume.
    fn home(&self, side: Side) -> PathBuf {
        self.scratch.join(side.to_string())
    }

    fn arguments(&self, volume: &Volume, seed: u64) -> String {
        format!(
            "-seed {seed} -clients {} -rounds {} -wait={} -patience {}s {}",
            self.pods + 1,
            self.rounds,
            self.waits_for_locks,
            self.patience.as_secs(),
            volume.parts.join(" ")
        )
    }

    /// Their clients wait for the one outside.
    fn start_pods<S: Stage>(&self, stage: &S, side: Side, seed: u64) -> Result<Vec<S::Pod>> {
        let home = self.home(side);
        let mut container = Container::new("client").mount(&home, "/boards");
        for Volume { name, mount, .. } in self.volumes {
            let (home, dir) = (home.display(), mount.display());
            stage.shell(&format!("mkdir -p {home}/{name} {dir}/{side}"))?;
            container = container.mount(mount, &format!("/data/{name}"));
        }
        stage.shell(&format!(
            "cp {} {}/client",
            self.program.display(),
            home.display()
        ))?;

        let start = |client| {
            let mut pod = Pod::new(&format!("{side}-{client}"));
            let mut layers = 0;
            if side == Side::Isolated {
                pod = pod.annotation("cri-shim/userns", "auto");
                layers = self.volumes.len();
            }
            let mut script = String::new();
            for volume in self.volumes {
                let (name, arguments) = (volume.name, self.arguments(volume, seed));
                writeln!(
                    script,
                    "/boards/client -board /boards/{name} -volume /data/{name}/{side} -client {client} {arguments} 2>>/boards/{name}/report"
                )?;
            }
            let (pod, pid) = stage.launch(&pod, container.clone().script(&script))?;
            let mounts = stage.shell(&format!("grep ' /data/' /proc/{pid}/mountinfo"))?;
            ensure!(
                mounts.matches(" - fuse.cri-shim ").count() == layers,
                "{layers} of the {side} pod's volumes should have a layer:\n{mounts}"
            );
            Ok(pod)
        };
        (1..=self.pods).map(start).collect()
    }
}

impl Volume {
    /// Each line of a report starts with its kind, and each client ends each part with `done`.
    fn findings(&self, report: &str, side: Side, pods: usize) -> Vec<String> {
        let may_refuse = side == Side::Isolated && !self.has_passthrough;
        let is_harmless =
            |line: &str| line.starts_with("done ") || may_refuse && line.starts_with("refusal ");
        let is_done = |part: &str| {
            (0..=pods).all(|client| report.contains(&format!("done {part}, client {client}:")))
        };
        let unfinished = self.parts.iter().find(|part| !is_done(part));
        let findings = report.lines().filter(|line| !is_harmless(line));
        findings
            .map(String::from)
            .chain(unfinished.map(|part| format!("the part {part} did not end")))
            .collect()
    }
}

/// Whether a kernel of this release, such as `6.12.1-cloud`, offers FUSE passthrough.
pub fn offers_passthrough(release: &str) -> Result<bool> {
    let numbers = release.split(|c: char| !c.is_ascii_digit()).take(2);
    let numbers = numbers.map(str::parse).collect::<Result<Vec<u32>, _>>();
    Ok(numbers.with_context(|| format!("the kernel's release is {release:?}"))? >= vec![6, 9])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_by_a_layer_without_passthrough_is_excused() {
        let passes = |extra: &str, side, has_passthrough| {
            let volume = Volume {
                name: "",
                mount: PathBuf::new(),
                store: PathBuf::new(),
                parts: vec!["mappings"],
                has_passthrough,
            };
            let report = format!("done mappings, client 0: 1\n{extra}");
            volume.findings(&report, side, 1).is_empty()
        };
        let done = "done mappings, client 1: 1\n";
        assert!(passes(done, Side::Isolated, true));
        assert!(!passes("", Side::Isolated, false));
        let refused = format!("refusal mappings, client 1: no such device\n{done}");
        assert!(passes(&refused, Side::Isolated, false));
        assert!(!passes(&refused, Side::Isolated, true));
        assert!(!passes(&refused, Side::Control, false));
        for line in ["wrong mappings", "error mappings", "panic: fault"] {
            assert!(!passes(&format!("{line}\n{done}"), Side::Isolated, false));
        }
    }
}

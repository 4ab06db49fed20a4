//! Kills and restarts the two daemons, at an even pace over the pods' lives.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cri_shim_integration::host::Node;
use fastrand::Rng;

use super::Options;
use super::progress::Progress;

/// Of a SIGKILL.
#[derive(Clone, Copy)]
enum Target {
    /// When a create or start has just written to `run_dir`.
    ShimAimed,
    ShimBlind,
    Runtime,
}

pub(super) fn strike(node: &Node, options: &Options, progress: &Progress) -> Result<()> {
    let mut rng = Rng::with_seed(options.seed);
    // Some aimed kills come too late, so more than half are aimed.
    let kills = (0..options.kills).map(|index| match index % 3 {
        2 => Target::ShimBlind,
        _ => Target::ShimAimed,
    });
    let mut faults = Vec::from_iter(kills.chain((0..options.restarts).map(|_| Target::Runtime)));
    rng.shuffle(&mut faults);

    for (index, &fault) in faults.iter().enumerate() {
        let due = (index + 1) * options.pods as usize / (faults.len() + 1);
        await_pod(progress, due.try_into()?)?;
        inflict(node, fault, &mut rng, progress)?;
    }
    loop {
        // By then the agents have told what the last kill did.
        let next = progress.state().pods_begun + 1;
        await_pod(progress, next)?;
        if progress.state().hits.len() * 2 >= options.kills as usize {
            progress.state().faults_over = true;
            return Ok(());
        }
        inflict(node, Target::ShimAimed, &mut rng, progress)?;
    }
}

/// containerd 1.7 crashes on the status of a half-made sandbox with a user namespace, for which
/// `crictl rmp` asks. A node's systemd would restart it. Any other crash fails the run.
pub(super) fn recover_from_known_crash(node: &Node, progress: &Progress) -> Result<()> {
    require_shim(node)?;
    if !node.reap_runtime() {
        return Ok(());
    }
    let log = fs::read_to_string(node.path("runtime.log"))?;
    let last_life = log.rsplit("starting containerd").next().unwrap_or_default();
    ensure!(
        last_life.contains("netns.(*NetNS).Closed(0x0)"),
        "the runtime has crashed"
    );
    progress.count("crashes of the runtime on a half-made sandbox's status");
    node.start_runtime()
}

fn require_shim(node: &Node) -> Result<()> {
    ensure!(
        !node.reap_shim(),
        "the shim has crashed: {}",
        node.shim_log().lines().last().unwrap_or_default()
    );
    Ok(())
}

fn await_pod(progress: &Progress, number: u32) -> Result<()> {
    while progress.state().pods_begun < number {
        progress.go_on()?;
        sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn inflict(node: &Node, fault: Target, rng: &mut Rng, progress: &Progress) -> Result<()> {
    let delay = match fault {
        Target::ShimAimed => {
            await_write(node, ["plans", "bindings"][rng.usize(..2)]);
            // From nothing to 64 ms, evenly in the exponent.
            let scale = rng.u8(6..17);
            Duration::from_micros(rng.u64(..1 << scale))
        }
        _ => Duration::from_millis(rng.u64(..500)),
    };
    sleep(delay);
    if let Target::Runtime = fault {
        progress.count("kills of the runtime");
        return node.start_runtime();
    }
    // The restart must not hide a crash.
    require_shim(node)?;
    progress.state().kills += 1;
    node.start_shim()
}

/// The shim writes a plan just before it forwards a create, and a binding just before a start.
fn await_write(node: &Node, directory: &str) {
    let directory = node.run_dir().join(directory);
    let changed_at = || directory.metadata().and_then(|dir| dir.modified()).ok();
    let (before, start) = (changed_at(), Instant::now());
    while changed_at() == before && start.elapsed() < Duration::from_secs(30) {
        sleep(Duration::from_millis(1));
    }
}

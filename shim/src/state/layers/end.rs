//! Ends layers, all at once, and whatever hangs below them.

use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Signal, pidfd_send_signal};
use tokio::time::timeout;

use super::layer::{Layer, process_holding};
use super::{launch, parts};

/// A process that waits for a hung server cannot die. Its mounts go all the same.
const DEATH_TIMEOUT: Duration = Duration::from_secs(5);

/// Every call that waits for one of them then fails, and no container can start on them. Their
/// directories stay.
pub async fn kill(layers: &[Layer]) -> io::Result<()> {
    kill_within(layers, |_| DEATH_TIMEOUT).await
}

/// The directory of a process that cannot die yet stays, so that it counts and is not doubled.
pub async fn end(layers: &[Layer]) -> io::Result<()> {
    let patience = |layer: &Layer| DEATH_TIMEOUT.saturating_sub(layer.mark_ending());
    let mut result = kill_within(layers, patience).await;
    for layer in layers {
        if layer.mount_points()?.is_empty() && !layer.is_alive()? {
            result = result.and(layer.remove());
        }
    }
    result
}

async fn kill_within(layers: &[Layer], patience: impl Fn(&Layer) -> Duration) -> io::Result<()> {
    let kill = |layer: &Layer| {
        let patience = patience(layer);
        let layer = layer.clone();
        async move {
            kill_binder(&layer)?;
            if let Some(process) = layer.process()? {
                // It fails only if the process has just ended.
                let _ = pidfd_send_signal(&process, Signal::KILL);
                let _ = timeout(patience, process.readable()).await;
            }
            Ok(())
        }
    };
    let killed = join_all(Vec::from_iter(layers.iter().map(kill))).await;
    let mut result: io::Result<()> = killed.into_iter().collect();
    let has_mounts = |layer: &&Layer| !layer.mount_points().is_ok_and(|all| all.is_empty());
    let mounted = Vec::from_iter(layers.iter().filter(has_mounts));
    if !mounted.is_empty() {
        result = result.and(launch::unmount(&mounted).await);
    }
    for layer in mounted {
        result = result.and(layer.remove_mount_points());
    }
    result
}

pub(super) fn kill_binder(layer: &Layer) -> io::Result<()> {
    if let Some(process) = process_holding(&layer.dir.join(parts::LOCK))? {
        let _ = pidfd_send_signal(&process, Signal::KILL);
    }
    Ok(())
}

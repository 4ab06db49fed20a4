//! Ends layers, all at once, and whatever hangs below them.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use cri_shim_fuse::{FuseMount, Process};
use futures_util::future::join_all;
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::unix::AsyncFd;
use tokio::time::timeout;

use super::launch;

/// A process that waits for a hung server cannot die. Its mounts go all the same.
const DEATH_TIMEOUT: Duration = Duration::from_secs(5);

/// Every call that waits for one of them then fails, and no container can start on them. Their
/// directories stay.
pub(crate) async fn kill(fuse_mounts: &[FuseMount]) -> io::Result<()> {
    kill_within(fuse_mounts, |_| DEATH_TIMEOUT).await
}

/// The directory of a process that cannot die yet stays, so that it counts and is not doubled.
pub(crate) async fn end(fuse_mounts: &[FuseMount]) -> io::Result<()> {
    let patience = |fuse_mount: &FuseMount| DEATH_TIMEOUT.saturating_sub(fuse_mount.mark_ending());
    let mut result = kill_within(fuse_mounts, patience).await;
    for fuse_mount in fuse_mounts {
        if fuse_mount.mount_points()?.is_empty() && !fuse_mount.is_alive()? {
            result = result.and(fuse_mount.remove());
        }
    }
    result
}

async fn kill_within(
    fuse_mounts: &[FuseMount],
    patience: impl Fn(&FuseMount) -> Duration,
) -> io::Result<()> {
    let kill = |fuse_mount: &FuseMount| {
        let patience = patience(fuse_mount);
        let fuse_mount = fuse_mount.clone();
        async move {
            kill_binder(&fuse_mount)?;
            if let Some(process) = pidfd(&fuse_mount)? {
                // It fails only if the process has just ended.
                let _ = pidfd_send_signal(&process, Signal::KILL);
                let _ = timeout(patience, process.readable()).await;
            }
            Ok(())
        }
    };
    let killed = join_all(Vec::from_iter(fuse_mounts.iter().map(kill))).await;
    let mut result: io::Result<()> = killed.into_iter().collect();
    let has_mounts =
        |fuse_mount: &&FuseMount| !fuse_mount.mount_points().is_ok_and(|all| all.is_empty());
    let mounted = Vec::from_iter(fuse_mounts.iter().filter(has_mounts));
    if !mounted.is_empty() {
        result = result.and(launch::unmount(&mounted).await);
    }
    for fuse_mount in mounted {
        result = result.and(fuse_mount.remove_mount_points());
    }
    result
}

/// Returns a pidfd of the layer's server, if that lives. It becomes readable when the server ends.
#[expect(
    deprecated,
    reason = "it is sound for an OwnedFd, and its successor is unsafe"
)]
pub(crate) fn pidfd(fuse_mount: &FuseMount) -> io::Result<Option<AsyncFd<OwnedFd>>> {
    let pidfd = fuse_mount.pidfd(Process::Server)?;
    pidfd.map(AsyncFd::new).transpose()
}

pub(super) fn kill_binder(fuse_mount: &FuseMount) -> io::Result<()> {
    if let Some(process) = fuse_mount.pidfd(Process::Binder)? {
        let _ = pidfd_send_signal(&process, Signal::KILL);
    }
    Ok(())
}

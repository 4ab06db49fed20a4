//! Notices at once when a layer dies, and when the node's mounts change.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::sleep;
use tracing::warn;

use super::FuseMountKeeper;
use crate::node::mount_probe::MOUNTINFO;
use crate::state::fuse_mounts::{FuseMount, pidfd};

/// Each container's start changes the mounts, and a driver may take two steps to mount anew.
const SETTLING: Duration = Duration::from_secs(1);

impl FuseMountKeeper {
    pub(crate) async fn watch(self: Arc<Self>) {
        self.check_all();
        // A node without layers never gets past this.
        let first = self.fuse_mounts.next_to_watch().await;
        // A layer takes up to three of the shim's descriptors, and the usual soft limit is 1,024.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
        let mounts = async {
            if let Err(error) = self.watch_mounts().await {
                warn!(%error, "cannot watch the mounts, so they are checked once a minute");
            }
        };
        tokio::join!(self.watch_processes(first), mounts);
    }

    async fn watch_processes(self: &Arc<Self>, mut new: HashSet<FuseMount>) {
        let mut watched = HashSet::new();
        let mut deaths = FuturesUnordered::new();
        loop {
            for fuse_mount in new.drain() {
                if watched.insert(fuse_mount.clone()) {
                    deaths.push(death(fuse_mount));
                }
            }
            tokio::select! {
                more = self.fuse_mounts.next_to_watch() => new = more,
                Some(first) = deaths.next() => {
                    let mut dead = HashSet::from([first]);
                    while let Some(Some(further)) = deaths.next().now_or_never() {
                        dead.insert(further);
                    }
                    watched.retain(|fuse_mount| !dead.contains(fuse_mount));
                    let mut all = self.fuse_mounts.all().unwrap_or_default();
                    all.retain(|listed| dead.contains(&listed.fuse_mount));
                    all.iter().for_each(|listed| self.check_soon(listed.sandbox_id()));
                }
            }
        }
    }

    #[expect(
        deprecated,
        reason = "it is sound for a File, and its successor is unsafe"
    )]
    async fn watch_mounts(self: &Arc<Self>) -> io::Result<()> {
        let table = AsyncFd::with_interest(File::open(MOUNTINFO)?, Interest::PRIORITY)?;
        loop {
            sleep(SETTLING).await;
            if let Err(refusal) = self.check_unsound() {
                warn!(reason = refusal.to_string(), "cannot check the FUSE layers");
            }
            table.ready(Interest::PRIORITY).await?.clear_ready();
        }
    }
}

/// Returns at once for a layer without a process.
async fn death(fuse_mount: FuseMount) -> FuseMount {
    loop {
        match pidfd(&fuse_mount) {
            Ok(Some(process)) => drop(process.readable().await),
            Ok(None) => {}
            Err(_) => {
                sleep(SETTLING).await;
                continue;
            }
        }
        return fuse_mount;
    }
}

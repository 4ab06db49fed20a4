//! Ends a FUSE layer with its pod. Stops the containers of one that has died, or whose volume has
//! been mounted anew, so that the kubelet starts them again with a new one.

mod watch;

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::layers::below::is_replaced;
use cri_shim_proto::cri::{ContainerState, ContainerStatus, Mount, MountPropagation};
use futures_util::future::join_all;
use tracing::{info, warn};

use super::Background;
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::node::mount_probe::MountTable;
use crate::node::runtime::Runtime;
use crate::state::fuse_mounts::{self, FuseMount, FuseMounts, Listed, Part};
use crate::sync::lock;

pub(crate) struct FuseMountKeeper {
    pub runtime: Arc<Runtime>,
    pub fuse_mounts: Arc<FuseMounts>,
    pub background: Background,
    /// The sandboxes that had a layer which was not sound, when all were last checked.
    pub(crate) unsound: Mutex<HashSet<Option<String>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Sound,
    /// The node has other mounts at its source by now.
    Replaced,
    /// Its spec cannot be read, so only its containers tell whether it is needed.
    Ownerless,
    Dead,
    Ending,
}

fn internal(error: io::Error) -> CallError {
    Refusal::internal(format!("a FUSE layer: {error}")).into()
}

fn condition(listed: &Listed, table: &MountTable) -> io::Result<Condition> {
    Ok(if listed.fuse_mount.is_ending() {
        Condition::Ending
    } else if !listed.fuse_mount.is_serving()? {
        Condition::Dead
    } else if listed.spec.is_none() {
        Condition::Ownerless
    } else if has_other_mounts(listed, table, Path::new("")) {
        Condition::Replaced
    } else {
        Condition::Sound
    })
}

/// `within` is relative to the layer's source.
fn has_other_mounts(listed: &Listed, table: &MountTable, within: &Path) -> bool {
    listed.spec.as_ref().is_some_and(|spec| {
        let before = spec.mounts.as_deref().unwrap_or_default();
        let now = table.below(&spec.source);
        is_replaced(before, &now, &spec.source.join(within))
    })
}

/// Whether a plain container would see the new mounts. Any other keeps the old ones.
fn follows(mount: &Mount, listed: &Listed, table: &MountTable) -> bool {
    let part = Part::at(Path::new(&mount.host_path));
    let within = part.map(|part| part.within).unwrap_or_default();
    mount.propagation() != MountPropagation::PropagationPrivate
        && has_other_mounts(listed, table, &within)
}

impl FuseMountKeeper {
    /// Checks the pods that have stopped, and those whose layers are not sound.
    pub(super) fn check_all(self: &Arc<Self>) {
        let this = Arc::clone(self);
        let work = async move { this.check_stopped(&this.check_unsound()?).await };
        drop(self.background.job("layers".into(), work));
    }

    /// Ends the layers that a stop or a removal has left unneeded. It looks into no sound layer.
    pub(super) fn collect(self: &Arc<Self>) {
        let this = Arc::clone(self);
        let work = async move {
            for id in lock(&this.unsound).iter() {
                this.check_soon(id.as_deref());
            }
            this.check_stopped(&this.fuse_mounts.all()?).await
        };
        drop(self.background.job("unneeded layers".into(), work));
    }

    async fn check_stopped(self: &Arc<Self>, all: &[Listed]) -> Result<(), CallError> {
        if all.is_empty() {
            return Ok(());
        }
        let snapshot = self.runtime.snapshot().await?;
        let live = snapshot.live_sandboxes().await?;
        let owners: HashSet<_> = all.iter().filter_map(Listed::sandbox_id).collect();
        for &id in owners.difference(&live) {
            self.check_soon(Some(id));
        }
        Ok(())
    }

    /// Returns all layers. The runtime is asked nothing about the sound ones.
    fn check_unsound(self: &Arc<Self>) -> Result<Vec<Listed>, CallError> {
        let all = self.fuse_mounts.all()?;
        let mut unsound = HashSet::new();
        if !all.is_empty() {
            let table = MountTable::read().map_err(internal)?;
            for listed in &all {
                self.fuse_mounts.have_watched(&listed.fuse_mount);
                if condition(listed, &table).ok() != Some(Condition::Sound) {
                    unsound.insert(listed.sandbox_id().map(str::to_owned));
                }
            }
        }
        for id in &unsound {
            self.check_soon(id.as_deref());
        }
        *lock(&self.unsound) = unsound;
        Ok(all)
    }

    /// Each sandbox has a job of its own, so that trouble with one pod delays no other.
    fn check_soon(self: &Arc<Self>, sandbox_id: Option<&str>) {
        let name = format!("layers of {}", sandbox_id.unwrap_or("no known pod"));
        let id = sandbox_id.map(str::to_owned);
        let this = Arc::clone(self);
        let work = async move { this.check(id.as_deref()).await };
        drop(self.background.job(name, work));
    }

    async fn check(&self, sandbox_id: Option<&str>) -> Result<(), CallError> {
        let lock = self.fuse_mounts.lock(sandbox_id.unwrap_or_default()).await;
        let own = self.fuse_mounts.of(sandbox_id)?;
        let table = MountTable::read().map_err(internal)?;
        let conditions = own.iter().map(|listed| condition(listed, &table));
        let conditions: Vec<_> = conditions.collect::<Result<_, _>>().map_err(internal)?;
        drop(lock);
        let mut checked = Vec::from_iter(own.iter().zip(conditions));
        if checked.is_empty() {
            return Ok(());
        }
        if let Some(id) = sandbox_id {
            let snapshot = self.runtime.snapshot().await?;
            if !snapshot.live_sandboxes().await?.contains(id) {
                return end(own.into_iter().map(|listed| listed.fuse_mount).collect()).await;
            }
        }
        checked.retain(|&(_, condition)| condition != Condition::Sound);
        if checked.is_empty() {
            return Ok(());
        }

        let mut left = self.fuse_mounts.containers(sandbox_id).await?;
        let has_lost = |mount: &Mount| {
            let found = checked
                .iter()
                .find(|(listed, _)| listed.fuse_mount.serves(&mount.host_path));
            match found? {
                (_, Condition::Dead) => Some("whose FUSE layer has died"),
                (listed, Condition::Replaced) if follows(mount, listed, &table) => {
                    Some("whose volume has been mounted anew below its FUSE layer")
                }
                _ => None,
            }
        };
        let stops = left.iter().map(|status| self.stop_if(status, &has_lost));
        let dead = checked
            .iter()
            .filter(|(_, condition)| *condition == Condition::Dead);
        let dead = Vec::from_iter(dead.map(|(listed, _)| listed.fuse_mount.clone()));
        // Without its mounts no container that is yet to start can, and one that waits for it dies.
        let (stopped, killed) =
            tokio::join!(join_all(Vec::from_iter(stops)), fuse_mounts::kill(&dead));
        let mut has_stopped = stopped.iter().map(|result| matches!(result, Ok(true)));
        left.retain(|_| has_stopped.next() != Some(true));

        let mut unneeded = Vec::new();
        for &(Listed { fuse_mount, .. }, condition) in &checked {
            let mut mounts = left.iter().flat_map(|status| &status.mounts);
            if condition == Condition::Ending || !mounts.any(|m| fuse_mount.serves(&m.host_path)) {
                unneeded.push(fuse_mount.clone());
            }
        }
        let ended = end(unneeded).await;
        let stopped = stopped.into_iter().try_for_each(|result| result.map(drop));
        stopped.and(killed.map_err(internal)).and(ended)
    }

    /// Stops a container that has been started, if there is a `reason` for one of its mounts.
    async fn stop_if(
        &self,
        status: &ContainerStatus,
        reason: impl Fn(&Mount) -> Option<&'static str>,
    ) -> Result<bool, CallError> {
        let mut mounts = status.mounts.iter();
        let lost = mounts.find_map(|mount| Some((&mount.container_path, reason(mount)?)));
        let is_started = status.state() != ContainerState::ContainerCreated;
        let Some((volume, reason)) = lost.filter(|_| is_started) else {
            return Ok(false);
        };
        warn!(id = status.id, volume, "stopping a container {reason}");
        metrics::count(Event::LayerLost);
        // It gets no grace period: its locks are gone, and it may still write to files that it has mapped.
        self.runtime.stop(&status.id, 0).await?;
        Ok(true)
    }

    /// Ends the layers of a sandbox that has been stopped.
    pub(crate) async fn end_those_of(&self, id: &str) -> Result<(), CallError> {
        let Some(sandbox_id) = self.sandbox_named(id)? else {
            return Ok(());
        };
        // The first attempt takes no lock, since a create may hold it while it waits for a layer.
        let _ = end(self.fuse_mounts_of(&sandbox_id)?).await;
        let _lock = self.fuse_mounts.lock(&sandbox_id).await;
        end(self.fuse_mounts_of(&sandbox_id)?).await
    }

    /// Ends the layers of a sandbox whose stop hangs or was given up. The runtime may never get to
    /// its containers, which must not go on without their locks.
    pub(crate) async fn abort_those_of(&self, id: &str) -> Result<(), CallError> {
        let Some(sandbox_id) = self.sandbox_named(id)? else {
            return Ok(());
        };
        let own = self.fuse_mounts_of(&sandbox_id)?;
        let ended = self.end_those_of(&sandbox_id).await;
        let has_lost = |mount: &Mount| {
            let is_served = own
                .iter()
                .any(|fuse_mount| fuse_mount.serves(&mount.host_path));
            is_served.then_some("whose FUSE layer was ended to stop its pod")
        };
        let containers = self.fuse_mounts.containers(Some(&sandbox_id)).await?;
        let stops = containers.iter().map(|one| self.stop_if(one, &has_lost));
        let stopped = join_all(Vec::from_iter(stops)).await;
        ended.and(stopped.into_iter().try_for_each(|result| result.map(drop)))
    }

    /// The one sandbox with layers whose id begins so. crictl sends a prefix.
    fn sandbox_named(&self, prefix: &str) -> Result<Option<String>, CallError> {
        let all = self.fuse_mounts.all()?;
        let owners = all.iter().filter_map(Listed::sandbox_id);
        let matches = |id: &&str| !prefix.is_empty() && id.starts_with(prefix);
        let matching: HashSet<_> = owners.filter(matches).collect();
        Ok(match Vec::from_iter(matching)[..] {
            [id] => Some(id.into()),
            _ => None,
        })
    }

    fn fuse_mounts_of(&self, sandbox_id: &str) -> Result<Vec<FuseMount>, CallError> {
        let own = self.fuse_mounts.of(Some(sandbox_id))?;
        Ok(own.into_iter().map(|listed| listed.fuse_mount).collect())
    }
}

async fn end(fuse_mounts: Vec<FuseMount>) -> Result<(), CallError> {
    for fuse_mount in fuse_mounts
        .iter()
        .filter(|fuse_mount| !fuse_mount.is_ending())
    {
        info!(dir = ?fuse_mount.dir, "ending a FUSE layer");
    }
    fuse_mounts::end(&fuse_mounts).await.map_err(internal)
}

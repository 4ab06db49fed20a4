//! Gives a container its layers: those that its pod has, and new ones for the rest.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, io, slice};

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::layers::admit;
use cri_shim_agent::userns::layers::below::volume_name;
use cri_shim_fuse::Process;
use cri_shim_oci::PlanToken;
use cri_shim_proto::cri::ContainerState;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{FuseMount, FuseMounts, Listed, Part, Spec, end, launch};
use crate::activity::waiting_for;
use crate::error::CallError;
use crate::sync::lock;
use crate::threads::DISK;

/// A layer has this long to start, and as long for its parts to be bound.
const TIMEOUT: Duration = Duration::from_secs(30);

/// One mount of a container.
pub(crate) struct Wanted {
    /// How a refusal names it.
    pub name: String,
    pub spec: Spec,
    /// This is `None` for the whole volume.
    pub part: Option<Part>,
    /// The container's other mounts within this one, relative to the volume.
    pub nested: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("an earlier attempt still waits for the filesystem")]
struct StillWaits;

impl Wanted {
    fn refusal(&self, error: io::Error) -> CallError {
        let refusal = Refusal::failed_precondition(format!(
            "its volume {} cannot be id-mapped, and its FUSE layer did not start: {error}",
            self.name
        ));
        if error.downcast::<StillWaits>().is_ok() {
            refusal.way_out("repair its server").into()
        } else {
            refusal.into()
        }
    }

    /// A faulty layer has a subPath's bind mount for its source, where the new one has the volume.
    fn overlaps(&self, faulty: &Spec) -> bool {
        let original = (self.part.as_ref()).map_or(&self.spec.source, |part| &part.original);
        match (volume_name(&faulty.source), volume_name(original)) {
            (Some(old), Some(new)) => old == new,
            _ => faulty.file.0 == self.spec.file.0,
        }
    }
}

/// The first of those that want each layer.
fn distinct(wanted: &[Wanted]) -> Vec<&Wanted> {
    let mut distinct = Vec::<&Wanted>::new();
    for one in wanted {
        if !distinct.iter().any(|known| known.spec == one.spec) {
            distinct.push(one);
        }
    }
    distinct
}

impl FuseMounts {
    /// The path to give the runtime for each of `wanted`, which are of one sandbox.
    pub(crate) async fn provide(
        self: &Arc<Self>,
        wanted: Vec<Wanted>,
    ) -> Result<Vec<PathBuf>, CallError> {
        let Some(sandbox_id) = wanted.first().map(|first| first.spec.sandbox_id.clone()) else {
            return Ok(Vec::new());
        };
        let (answer, answered) = oneshot::channel();
        let this = Arc::clone(self);
        // This is a task of its own, so that a layer is started whole or not at all if the caller hangs up.
        DISK.spawn(async move {
            let _lock = this.lock(&sandbox_id).await;
            let is_awaited = || !answer.is_closed();
            let paths = this.provide_all(&sandbox_id, wanted, is_awaited).await;
            let _ = answer.send(paths);
        });
        let answered = waiting_for("a volume's FUSE layer", answered).await;
        answered.unwrap_or_else(|_| Err(Refusal::unavailable("it is shutting down").into()))
    }

    async fn provide_all(
        &self,
        sandbox_id: &str,
        mut wanted: Vec<Wanted>,
        is_awaited: impl Fn() -> bool,
    ) -> Result<Vec<PathBuf>, CallError> {
        let all = self.all()?;
        let node_count = all.len();
        let is_own = |listed: &Listed| listed.sandbox_id() == Some(sandbox_id);
        let own = Vec::from_iter(all.into_iter().filter(is_own));
        self.retire_faulty(sandbox_id, &own, &wanted).await?;
        self.share_overlapping(sandbox_id, &own, &mut wanted)
            .await?;
        let mut volumes = Vec::new();
        for first in distinct(&wanted) {
            let found = find_running(&own, &first.spec).await;
            volumes.push((first, found.map_err(|error| first.refusal(error))?));
        }
        let new = volumes.iter().filter(|(_, found)| found.is_none()).count();
        admit(new, own.len(), node_count)?;

        let mut paths = vec![PathBuf::new(); wanted.len()];
        for (first, found) in volumes {
            if !is_awaited() {
                return Err(Refusal::unavailable("the call was cancelled").into());
            }
            let fuse_mount = match found {
                Some(fuse_mount) => fuse_mount,
                None => self.start(first).await?,
            };
            self.have_watched(&fuse_mount);
            let members = wanted.iter().zip(&mut paths);
            let members = members.filter(|(member, _)| member.spec == first.spec);
            let joined = join(&fuse_mount, members.collect()).await;
            joined.map_err(|error| first.refusal(error))?;
        }
        Ok(paths)
    }

    /// No container joins a faulty layer. A second layer beside it would share no FIFO, socket or
    /// mapped page with it, so the container gets one only if no other uses the old.
    async fn retire_faulty(
        &self,
        sandbox_id: &str,
        own: &[Listed],
        wanted: &[Wanted],
    ) -> Result<(), CallError> {
        let overlapping = |listed: &Listed| {
            let spec = listed.spec.as_ref().filter(|spec| spec.is_faulty())?;
            let wanted = wanted.iter().find(|wanted| wanted.overlaps(spec))?;
            let is_alive = listed.fuse_mount.is_alive().unwrap_or(true);
            is_alive.then(|| (listed.fuse_mount.clone(), &wanted.name))
        };
        let (faulty, names): (Vec<_>, Vec<_>) = own.iter().filter_map(overlapping).unzip();
        if faulty.is_empty() {
            return Ok(());
        }
        let mut running = self.containers(Some(sandbox_id)).await?;
        running.retain(|status| status.state() != ContainerState::ContainerCreated);
        for (fuse_mount, name) in faulty.iter().zip(names) {
            let mut mounts = running.iter().flat_map(|status| &status.mounts);
            if mounts.any(|mount| fuse_mount.serves(&mount.host_path)) {
                return Err(Refusal::failed_precondition(format!(
                    "another container of its pod has its volume {name} through a FUSE layer of \
                     an earlier release, which can lose data"
                ))
                .way_out("re-create the pod")
                .into());
            }
        }
        info!(
            sandbox_id,
            "replacing the FUSE layers of an earlier release"
        );
        let killed = end::kill(&faulty).await;
        killed.map_err(|error| Refusal::internal(format!("a FUSE layer: {error}")).into())
    }

    async fn start(&self, wanted: &Wanted) -> Result<FuseMount, CallError> {
        let token = PlanToken::random().map_err(|error| wanted.refusal(error))?;
        let fuse_mount = FuseMount {
            dir: self.directory.path.join(token.to_string()),
        };
        self.may_exist.store(true, Ordering::Relaxed);
        {
            let _admission = lock(&self.admission);
            // Other pods may have started some since this one was admitted.
            admit(1, 0, self.directory.list()?.len())?;
            fuse_mount.prepare(&wanted.spec)?;
        }
        if let Err(error) = serve(&fuse_mount).await {
            if let Err(error) = end::end(slice::from_ref(&fuse_mount)).await {
                warn!(%error, dir = ?fuse_mount.dir, "cannot end a FUSE layer yet");
            }
            self.have_watched(&fuse_mount);
            return Err(wanted.refusal(error));
        }
        info!(source = ?wanted.spec.source, dir = ?fuse_mount.dir, "started a FUSE layer");
        Ok(fuse_mount)
    }
}

async fn find_running(own: &[Listed], spec: &Spec) -> io::Result<Option<FuseMount>> {
    for Listed { fuse_mount, .. } in own.iter().filter(|own| own.spec.as_deref() == Some(spec)) {
        if !fuse_mount.is_ending() && fuse_mount.outcome().is_some_and(|why| why.is_empty()) {
            if fuse_mount.is_serving()? {
                return Ok(Some(fuse_mount.clone()));
            }
            // It has died. Its directory tells which containers must be stopped.
            continue;
        }
        // It is ending, or a shim was killed while it started.
        end::end(slice::from_ref(fuse_mount)).await?;
        if fuse_mount.is_alive()? {
            return Err(io::Error::other(StillWaits));
        }
    }
    Ok(None)
}

async fn serve(fuse_mount: &FuseMount) -> io::Result<()> {
    // This is a task of its own, which also reaps a layer that is the shim's own child.
    let mut child = Some(tokio::spawn(launch::wait(launch::serve(fuse_mount)?)));
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let ended = child.take_if(|child| child.is_finished());
        match fuse_mount.outcome() {
            Some(why) if why.is_empty() => return Ok(()),
            Some(why) => return Err(io::Error::other(why)),
            None => {}
        }
        if let Some(ended) = ended {
            ended.await??;
        }
        pause(fuse_mount, deadline).await?;
    }
}

/// Sets the path of each member.
async fn join(fuse_mount: &FuseMount, members: Vec<(&Wanted, &mut PathBuf)>) -> io::Result<()> {
    let mut to_bind = Vec::new();
    for (member, path) in members {
        fuse_mount.add_nested(&member.nested)?;
        match &member.part {
            Some(part) => to_bind.push((part, path)),
            None => *path = fuse_mount.mount_point(),
        }
    }
    if to_bind.is_empty() {
        return Ok(());
    }
    if fuse_mount.pidfd(Process::Binder)?.is_some() {
        end::kill_binder(fuse_mount)?;
        return Err(io::Error::other(StillWaits));
    }
    let (parts, paths): (Vec<_>, Vec<_>) = to_bind.into_iter().unzip();
    let points = fuse_mount.prepare_parts(&parts)?;
    bind(fuse_mount, &points).await?;
    for (path, point) in paths.into_iter().zip(points) {
        *path = point;
    }
    Ok(())
}

async fn bind(fuse_mount: &FuseMount, points: &[PathBuf]) -> io::Result<()> {
    let error_file = fuse_mount.binding_error();
    let _ = fs::remove_file(&error_file);
    let child = tokio::spawn(launch::wait(launch::bind(fuse_mount, points)?));
    let deadline = Instant::now() + TIMEOUT;
    while !child.is_finished() {
        if let Err(error) = pause(fuse_mount, deadline).await {
            end::kill_binder(fuse_mount)?;
            return Err(error);
        }
    }
    let explain = |error| fs::read_to_string(error_file).map_or(error, io::Error::other);
    child.await?.map_err(explain)
}

async fn pause(fuse_mount: &FuseMount, deadline: Instant) -> io::Result<()> {
    if fuse_mount.is_ending() || !fuse_mount.dir.exists() {
        return Err(io::Error::other("its pod is being stopped"));
    }
    if Instant::now() >= deadline {
        return Err(io::Error::other(format!(
            "its filesystem has not answered for {} seconds",
            TIMEOUT.as_secs()
        )));
    }
    sleep(Duration::from_millis(5)).await;
    Ok(())
}

//! The FUSE mounts of this node, which the manual calls FUSE layers.
//!
//! A pod has one for each volume that the kernel cannot id-map, and
//! all its containers and subPaths share it.
//!
//! Each is a process of its own that outlives the shim, so all that is known of it is in its
//! directory. It is ended by SIGKILL alone, and so an end and a crash are cleaned up alike.

mod directory;
mod end;
mod launch;
mod overlap;
mod provide;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub use cri_shim_fuse::{FuseMount, Part, Spec};
use cri_shim_oci::StateError;
use cri_shim_proto::cri::{ContainerState, ContainerStatus};
use tokio::sync::Notify;
use tonic::Status;

pub(crate) use self::directory::Listed;
pub use self::directory::{FAULTY, FuseMountDirectory};
pub(crate) use self::end::{end, kill, pidfd};
pub(crate) use self::provide::Wanted;
use crate::config::Config;
use crate::node::runtime::Runtime;
use crate::sync::{Guard, KeyedLocks, lock};

pub struct FuseMounts {
    directory: FuseMountDirectory,
    runtime: Arc<Runtime>,
    by_sandbox: KeyedLocks<String>,
    /// This is held from counting the layers until a new one has its spec, and for each listing. So the
    /// limits hold, and a new layer is never taken for one that has lost its spec.
    admission: Mutex<()>,
    /// Once set it stays set, so that a node without layers never looks.
    may_exist: AtomicBool,
    to_watch: Mutex<HashSet<FuseMount>>,
    has_more_to_watch: Notify,
}

impl FuseMounts {
    pub(crate) fn new(config: &Config, runtime: &Arc<Runtime>) -> Self {
        Self {
            directory: FuseMountDirectory::new(config),
            runtime: Arc::clone(runtime),
            by_sandbox: KeyedLocks::default(),
            admission: Mutex::default(),
            may_exist: AtomicBool::new(false),
            to_watch: Mutex::default(),
            has_more_to_watch: Notify::new(),
        }
    }

    pub(crate) fn may_exist(&self) -> bool {
        self.may_exist.load(Ordering::Relaxed)
    }

    pub(crate) fn all(&self) -> Result<Vec<Listed>, StateError> {
        let _admission = lock(&self.admission);
        let all = self.directory.list()?;
        self.may_exist.fetch_or(!all.is_empty(), Ordering::Relaxed);
        Ok(all)
    }

    /// With `None`, it returns those whose spec cannot be read.
    pub(crate) fn of(&self, sandbox_id: Option<&str>) -> Result<Vec<Listed>, StateError> {
        let mut all = self.all()?;
        all.retain(|listed| listed.sandbox_id() == sandbox_id);
        Ok(all)
    }

    /// It is held while layers of this sandbox start, when they look like layers that have died.
    pub(crate) async fn lock(&self, sandbox_id: &str) -> Guard {
        self.by_sandbox.lock(&sandbox_id.to_owned()).await
    }

    /// It is no error if the layer is watched already.
    pub(crate) fn have_watched(&self, fuse_mount: &FuseMount) {
        lock(&self.to_watch).insert(fuse_mount.clone());
        self.has_more_to_watch.notify_one();
    }

    pub(crate) async fn next_to_watch(&self) -> HashSet<FuseMount> {
        self.has_more_to_watch.notified().await;
        std::mem::take(&mut lock(&self.to_watch))
    }

    /// The containers that have not exited, of one sandbox or of all.
    pub(crate) async fn containers(
        &self,
        sandbox_id: Option<&str>,
    ) -> Result<Vec<ContainerStatus>, Status> {
        let mut statuses = Vec::new();
        for container in self.runtime.containers().await? {
            if sandbox_id.is_none_or(|id| container.pod_sandbox_id == id)
                && container.state() != ContainerState::ContainerExited
            {
                statuses.extend(self.runtime.container(&container.id).await?);
            }
        }
        Ok(statuses)
    }
}

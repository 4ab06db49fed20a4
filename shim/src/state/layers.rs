//! The FUSE layers of this node. A pod has one for each volume that the kernel cannot id-map, and
//! its containers share it.
//!
//! Each is a process of its own that outlives the shim, so all that is known of it is in its
//! directory. It is ended by SIGKILL alone, and so an end and a crash are cleaned up alike.

mod launch;
mod layer;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cri_shim_oci::{PlanToken, StateError, state_file};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::info;

pub(crate) use self::launch::{Args, COMMAND, run};
pub(crate) use self::layer::{Layer, Spec};
use crate::activity::waiting_for;
use crate::config::Config;
use crate::sync::{Guard, KeyedLocks};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// A process that waits for a hung server may take longer to die. Its mount goes all the same.
const DEATH_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Layers {
    dir: PathBuf,
    by_sandbox: KeyedLocks<String>,
    /// Once set it stays set, so that a node without layers never looks.
    may_exist: AtomicBool,
    pub(crate) started: Notify,
}

impl Layers {
    pub(crate) fn new(config: &Config) -> Self {
        // Beside `run_dir`, so that wiping that leaves the mounts alone.
        let mut dir = config.run_dir.components().as_path().as_os_str().to_owned();
        dir.push("-volumes");
        Self {
            dir: dir.into(),
            by_sandbox: KeyedLocks::default(),
            may_exist: AtomicBool::new(false),
            started: Notify::new(),
        }
    }

    pub(crate) fn may_exist(&self) -> bool {
        self.may_exist.load(Ordering::Relaxed)
    }

    pub(crate) fn all(&self) -> Result<Vec<Layer>, StateError> {
        let mut dirs = state_file::list(&self.dir)?;
        dirs.retain(|dir| !dir.ends_with(layer::SHARED_DIR));
        self.may_exist.fetch_or(!dirs.is_empty(), Ordering::Relaxed);
        Ok(dirs.into_iter().map(|dir| Layer { dir }).collect())
    }

    /// The volume that a container's mount shows, if that is a layer.
    pub(crate) fn source_of(&self, host_path: &Path) -> Option<PathBuf> {
        let dir = host_path
            .parent()
            .filter(|dir| dir.parent() == Some(&self.dir))?;
        Some(Layer { dir: dir.into() }.spec().ok()??.source)
    }

    /// To be held while a layer of this sandbox is started, judged or ended.
    pub(crate) async fn lock(&self, sandbox_id: &str) -> Guard {
        self.by_sandbox.lock(&sandbox_id.to_owned()).await
    }

    /// The layer that serves `spec`, started if there is none.
    pub(crate) async fn provide(&self, spec: &Spec) -> io::Result<Layer> {
        let _lock = self.lock(&spec.sandbox_id).await;
        for layer in self.all().map_err(io::Error::other)? {
            if layer.spec().is_ok_and(|own| own.as_ref() == Some(spec))
                && layer.outcome().is_some_and(|why| why.is_empty())
                && layer.process()?.is_some()
            {
                return Ok(layer);
            }
        }
        let layer = Layer {
            dir: self.dir.join(PlanToken::random()?.to_string()),
        };
        self.may_exist.store(true, Ordering::Relaxed);
        layer.prepare(spec).map_err(io::Error::other)?;
        let started = waiting_for(
            "a volume's FUSE layer",
            timeout(START_TIMEOUT, start(&layer)),
        )
        .await;
        if let Err(error) = started.unwrap_or_else(|_| Err(io::Error::other("it has not answered")))
        {
            let _ = Self::end(&layer).await;
            return Err(error);
        }
        info!(source = ?spec.source, dir = ?layer.dir, "started a FUSE layer");
        self.started.notify_one();
        Ok(layer)
    }

    /// Every call that waits for the layer then fails with ENOTCONN.
    pub(crate) async fn kill(layer: &Layer) -> io::Result<()> {
        if let Some(process) = layer.process()? {
            // It fails only if the process has just ended.
            let _ = pidfd_send_signal(&process, Signal::KILL);
            let _ = timeout(DEATH_TIMEOUT, process.readable()).await;
        }
        launch::unmount(&layer.dir).await
    }

    pub(crate) async fn end(layer: &Layer) -> io::Result<()> {
        Self::kill(layer).await?;
        layer.remove()
    }
}

async fn start(layer: &Layer) -> io::Result<()> {
    // A task of its own, which also reaps a layer that is the shim's own child.
    let child = tokio::spawn(launch::failure(launch::serve(&layer.dir)?));
    let mut child = Some(child);
    loop {
        let ended = child.take_if(|child| child.is_finished());
        match layer.outcome() {
            Some(why) if why.is_empty() => return Ok(()),
            Some(why) => return Err(io::Error::other(why)),
            None => {}
        }
        if let Some(ended) = ended {
            ended.await?.map_or(Ok(()), Err)?;
        }
        sleep(Duration::from_millis(5)).await;
    }
}

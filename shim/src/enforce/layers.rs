//! Ends a FUSE layer with its pod, and stops the containers of one that has died, so that the
//! kubelet starts them again with a new one.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;

use cri_shim_proto::cri::ContainerState;
use futures_util::future::{join_all, select_all, try_join_all};
use tracing::{info, warn};

use super::Background;
use crate::metrics::{self, Event};
use crate::node::runtime::Runtime;
use crate::refusal::Refusal;
use crate::state::layers::{Layer, Layers};

pub(crate) struct LayerKeeper {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) layers: Arc<Layers>,
    pub(crate) background: Background,
}

fn internal(error: std::io::Error) -> Refusal {
    Refusal::Internal(format!("a FUSE layer: {error}"))
}

impl LayerKeeper {
    /// Looks at the layers at the shim's start, and whenever one starts or dies.
    pub(crate) async fn watch(self: Arc<Self>) {
        loop {
            let processes = self.layers.all().unwrap_or_default().into_iter();
            let processes = Vec::from_iter(processes.filter_map(|layer| layer.process().ok()?));
            self.check_all().await;
            let death = async {
                match processes.is_empty() {
                    true => pending().await,
                    false => drop(
                        select_all(processes.iter().map(|process| Box::pin(process.readable())))
                            .await,
                    ),
                }
            };
            tokio::select! {
                () = death => {}
                () = self.layers.started.notified() => {}
            }
        }
    }

    pub(super) async fn check_all(self: &Arc<Self>) {
        let check = |layer: Layer| {
            let this = Arc::clone(self);
            self.background
                .job(layer.dir.display().to_string(), async move {
                    this.check(&layer).await
                })
        };
        join_all(self.layers.all().unwrap_or_default().into_iter().map(check)).await;
    }

    async fn check(&self, layer: &Layer) -> Result<(), Refusal> {
        let Some(spec) = layer.spec()? else {
            return Ok(());
        };
        let _lock = self.layers.lock(&spec.sandbox_id).await;
        if !layer.dir.exists() {
            return Ok(());
        }
        if layer.process().map_err(internal)?.is_some() {
            if self
                .runtime
                .snapshot()
                .await?
                .live_sandboxes()
                .await?
                .contains(&*spec.sandbox_id)
            {
                return Ok(());
            }
        } else if !self.stop_users(layer, &spec.sandbox_id).await? {
            // Without its mount, no container that is yet to start can.
            return Layers::kill(layer).await.map_err(internal);
        }
        info!(source = ?spec.source, "ending a FUSE layer");
        Layers::end(layer).await.map_err(internal)
    }

    /// Whether none is left that could still start.
    async fn stop_users(&self, layer: &Layer, sandbox_id: &str) -> Result<bool, Refusal> {
        let mut containers = self.runtime.containers().await?;
        containers.retain(|container| {
            container.pod_sandbox_id == sandbox_id
                && container.state() != ContainerState::ContainerExited
        });
        let stop = |id: String| async move {
            let status = self.runtime.container(&id).await?.unwrap_or_default();
            let Some(mount) = status
                .mounts
                .iter()
                .find(|mount| Path::new(&mount.host_path) == layer.mount_point())
            else {
                return Ok(true);
            };
            if status.state() == ContainerState::ContainerCreated {
                return Ok(false);
            }
            warn!(
                id,
                volume = mount.container_path,
                "stopping a container whose FUSE layer has died"
            );
            metrics::count(Event::LayerLost);
            // At once: its locks are gone, and it may still write to files that are passed through.
            self.runtime.stop(&id, 0).await.map(|()| true)
        };
        let stopped =
            try_join_all(containers.into_iter().map(|container| stop(container.id))).await?;
        Ok(!stopped.contains(&false))
    }

    /// For a sandbox that is being stopped. `id` may be a prefix, as crictl sends it.
    pub(crate) async fn end_those_of(&self, id: &str) {
        for layer in self.layers.all().unwrap_or_default() {
            let Some(spec) = layer
                .spec()
                .ok()
                .flatten()
                .filter(|spec| !id.is_empty() && spec.sandbox_id.starts_with(id))
            else {
                continue;
            };
            let _lock = self.layers.lock(&spec.sandbox_id).await;
            match Layers::end(&layer).await {
                Err(error) if layer.dir.exists() => {
                    warn!(%error, dir = ?layer.dir, "cannot end a FUSE layer yet")
                }
                _ => info!(source = ?spec.source, "ended a FUSE layer"),
            }
        }
    }
}

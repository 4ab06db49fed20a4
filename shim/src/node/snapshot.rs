//! The runtime's sandboxes and containers at one moment. All who ask at about the same time share
//! one pair of lists, so 110 pods that start at once do not list the runtime 110 times.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cri_shim_agent::gc::Owner;
use cri_shim_proto::cri::{Container, ContainerState, PodSandbox, PodSandboxState};
use tokio::sync::OnceCell;
use tokio::time::sleep;
use tonic::Status;

use super::runtime::Runtime;
use crate::sync::lock;

/// How long the first who asks waits for others.
const GATHERING: Duration = Duration::from_millis(10);

type Shared = Arc<OnceCell<Result<Arc<RuntimeSnapshot>, Status>>>;

/// The snapshot that has yet to begin.
#[derive(Default)]
pub(super) struct Snapshots(Mutex<Shared>);

pub struct RuntimeSnapshot {
    pub(crate) asked_at: Instant,
    pub sandboxes: Vec<PodSandbox>,
    /// They are listed after the sandboxes, since no container starts in a sandbox that has stopped.
    containers: OnceCell<Vec<Container>>,
    runtime: Arc<Runtime>,
}

impl Snapshots {
    pub(super) async fn next(
        &self,
        runtime: &Arc<Runtime>,
    ) -> Result<Arc<RuntimeSnapshot>, Status> {
        let shared = Arc::clone(&lock(&self.0));
        let take = || async {
            sleep(GATHERING).await;
            let asked_at = self.close(&shared);
            Ok(Arc::new(RuntimeSnapshot {
                asked_at,
                sandboxes: runtime.sandboxes().await?,
                containers: OnceCell::new(),
                runtime: Arc::clone(runtime),
            }))
        };
        shared.get_or_init(take).await.clone()
    }

    /// Whoever asks from now on gets a later one.
    fn close(&self, shared: &Shared) -> Instant {
        let mut next = lock(&self.0);
        if Arc::ptr_eq(&next, shared) {
            *next = Shared::default();
        }
        Instant::now()
    }
}

impl RuntimeSnapshot {
    pub(crate) async fn containers(&self) -> Result<&[Container], Status> {
        Ok(self
            .containers
            .get_or_try_init(|| self.runtime.containers())
            .await?)
    }

    /// Returns once the containers are listed too.
    pub(crate) async fn with_containers(self: Arc<Self>) -> Result<Arc<Self>, Status> {
        self.containers().await?;
        Ok(self)
    }

    /// The running ones among the containers that have been listed. Each is cloned only in its turn.
    pub(crate) fn into_running(self: Arc<Self>) -> impl Iterator<Item = Container> {
        let all = (0..).map_while(move |index| self.containers.get()?.get(index).cloned());
        all.filter(is_running)
    }

    /// The sandboxes that are ready, or in which something may run: a container outlives the
    /// crash of its pod's pause process.
    pub(crate) async fn live_sandboxes(&self) -> Result<HashSet<&str>, Status> {
        let ready = self.sandboxes.iter().filter(|sandbox| is_ready(sandbox));
        let may_run = |container: &&Container| {
            matches!(
                container.state(),
                ContainerState::ContainerRunning | ContainerState::ContainerUnknown
            )
        };
        let inhabited = self.containers().await?.iter().filter(may_run);
        Ok(ready
            .map(|sandbox| sandbox.id.as_str())
            .chain(inhabited.map(|c| c.pod_sandbox_id.as_str()))
            .collect())
    }
}

pub(crate) fn is_ready(sandbox: &PodSandbox) -> bool {
    sandbox.state() == PodSandboxState::SandboxReady
}

pub(crate) fn is_running(container: &Container) -> bool {
    container.state() == ContainerState::ContainerRunning
}

pub(crate) fn owner_of(container: &Container) -> Owner {
    let name = container.metadata.as_ref().map_or("", |m| &m.name);
    Owner::new(&container.pod_sandbox_id, name)
}

#[cfg(test)]
mod tests {
    use futures_util::future::join;

    use super::*;
    use crate::node::runtime::fake;

    #[tokio::test]
    async fn those_who_ask_together_share_one_and_a_later_one_gets_its_own() {
        let dir = tempfile::tempdir().unwrap();
        let runtime = fake::with_sandbox(dir.path(), "ready");
        let (first, second) = join(runtime.snapshot(), runtime.snapshot()).await;
        assert!(Arc::ptr_eq(&first.unwrap(), &second.unwrap()));
        let now = Instant::now();
        assert!(runtime.snapshot().await.unwrap().asked_at >= now);
    }
}

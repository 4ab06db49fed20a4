//! What only the running daemon knows. It tells `cri-shim status` over its own socket.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tonic::body::Body;

use crate::activity::{self, InFlight};
use crate::config::{IsolationPolicy, LiveConfig};
use crate::cri::Pulls;
use crate::cri::layers::service;
use crate::edits::Edits;
use crate::node::pod_watch::PodWatch;
use crate::node::pulls_in_progress::PullInProgress;
use crate::proxy::{Response, Route};
use crate::state::collector::Collector;
use crate::state::namespace_labels::{LabelWatch, NamespaceLabels};
use crate::state::pool::Pool;
use crate::threads::DISK;

/// The state files get this long, so that `status` and a scrape get an answer while a disk hangs.
const POOLS_TIMEOUT: Duration = Duration::from_secs(1);

/// No gRPC method has such a path, so no caller loses one to it.
pub const PATH: &str = "/cri-shim/daemon/state";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DaemonState {
    pub version: String,
    /// Why the configuration in force is an earlier one than the file's.
    pub config_error: Option<String>,
    /// Why `state_dir` has no copy of the configuration in force.
    pub config_copy_error: Option<String>,
    pub isolation_policy: IsolationPolicy,
    /// The running pods that lack the user namespace which that policy would give them.
    pub(crate) unisolated_pods: usize,
    /// Those of them for which it is only audited.
    #[serde(skip)]
    pub(crate) audited_pods: usize,
    /// Keys that have changed in the file and count from the next start.
    pub awaiting_restart: Vec<String>,
    pub pod_watch_is_failing: bool,
    /// It is there if `[userns] namespace_labels` is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_watch: Option<LabelWatch>,
    pub kubelet_connections: usize,
    pub calls_in_flight: Vec<InFlight>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pulls_in_progress: Vec<PullInProgress>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Pool>,
}

pub(super) struct StateReader {
    pub(super) config: LiveConfig,
    pub(super) pods: Arc<PodWatch>,
    pub(super) labels: Option<Arc<NamespaceLabels>>,
    pub(super) edits: Arc<Edits>,
    pub(super) extension: Arc<dyn Collector>,
    pub(super) pulls: Arc<Pulls>,
    /// This is held while the state files are read, so that a disk which hangs takes one thread.
    pub(super) reading: Arc<Mutex<()>>,
}

impl StateReader {
    pub(super) async fn read(&self) -> DaemonState {
        let pools = timeout(POOLS_TIMEOUT, self.pools()).await;
        let (config_error, awaiting_restart) = self.config.caveats();
        let unisolated = self.edits.id_ranges.unisolated_pods();
        DaemonState {
            version: env!("CARGO_PKG_VERSION").into(),
            config_error,
            config_copy_error: self.config.copy_error(),
            isolation_policy: IsolationPolicy::of(&self.config.get()),
            unisolated_pods: unisolated.all,
            audited_pods: unisolated.audited,
            awaiting_restart,
            pod_watch_is_failing: self.pods.is_failing(),
            label_watch: self.labels.as_ref().map(|labels| labels.watch_state()),
            kubelet_connections: activity::kubelet_connections(),
            calls_in_flight: activity::in_flight(),
            pulls_in_progress: self.pulls.in_progress.list(),
            pools: pools.unwrap_or_default(),
        }
    }

    async fn pools(&self) -> Vec<Pool> {
        let alone = Arc::clone(&self.reading).lock_owned().await;
        let edits = Arc::clone(&self.edits);
        let extension = Arc::clone(&self.extension);
        let policy = self.config.get();
        DISK.run(async move {
            let _alone = alone;
            let mut pools = edits.pools(&policy).await;
            pools.extend(extension.pools(&policy).await);
            pools
        })
        .await
    }

    /// Answers requests for [`PATH`].
    pub(super) fn route(self: &Arc<Self>) -> Route {
        service(Arc::clone(self), |reader, _| async move {
            let state = serde_json::to_vec(&reader.read().await).unwrap_or_default();
            Ok(Response::new(Body::new(Full::<Bytes>::from(state))))
        })
    }
}

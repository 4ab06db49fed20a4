//! What only the running daemon knows. It tells `cri-shim status` over its own socket.

use serde::{Deserialize, Serialize};

use crate::activity::InFlight;
use crate::config::IsolationPolicy;
use crate::features::Pool;

/// No gRPC method has such a path, so no caller loses one to it.
pub(crate) const PATH: &str = "/cri-shim/daemon/state";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DaemonState {
    pub(crate) version: String,
    /// Why the configuration in force is an earlier one than the file's.
    pub(crate) config_error: Option<String>,
    /// Why `state_dir` has no copy of the configuration in force.
    pub(crate) config_copy_error: Option<String>,
    pub(crate) isolation_policy: IsolationPolicy,
    /// The running pods that lack the user namespace which that policy would give them.
    pub(crate) unisolated_pods: usize,
    /// Keys that have changed in the file and count from the next start.
    pub(crate) awaiting_restart: Vec<String>,
    pub(crate) pod_watch_is_failing: bool,
    pub(crate) calls_in_flight: Vec<InFlight>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) pools: Vec<Pool>,
}

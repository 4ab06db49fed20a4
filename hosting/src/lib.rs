//! Stands in for a kubelet's device and DRA managers, on a node that has none.
//!
//! It is a layer in front of a create, and adds to the request what a kubelet would have added. So
//! the daemon treats a hosted device like any other.

mod layer;

mod managers;
mod rewrite;

mod claims;
mod devices;

mod registration;

mod plugins;

use std::sync::Arc;

use cri_shim_daemon::config::Config;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::pool::Pool;

pub use self::layer::start;
use self::managers::Managers;

/// The devices that are given out, from the state files alone.
pub async fn stored_pools(config: &Config, runtime: &Arc<Runtime>) -> Vec<Pool> {
    Managers::new(config, runtime).pools().await
}

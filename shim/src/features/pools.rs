//! What is given out and what is free, read from the state files.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{cpu, hosting, userns};
use crate::config::{Config, CpuPolicy};
use crate::node::Node;
use crate::refusal::Refusal;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Pool {
    /// `id_ranges`, `exclusive_cpus`, or the name of a device plugin's resource.
    pub(crate) name: String,
    /// Only a running daemon knows how many devices there are.
    pub(crate) size: Option<usize>,
    pub(crate) used: usize,
    pub(crate) holders: Vec<Holder>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Holder {
    /// `namespace/name/uid` of a pod, or `<sandbox id>/<container name>`.
    pub(crate) name: String,
    pub(crate) has: String,
}

/// The pools that are configured or in use. `stock` is the number of devices of each resource.
pub(crate) fn pools(
    config: &Config,
    node: &Node,
    stock: BTreeMap<String, usize>,
    ended_pods: &HashSet<String>,
) -> Vec<Pool> {
    let named = |name: &str, pool: Result<Pool, Refusal>| Pool {
        name: name.to_owned(),
        ..pool.unwrap_or_else(|refusal| Pool {
            error: Some(refusal.to_string()),
            ..Pool::default()
        })
    };
    let mut cpus = named("exclusive_cpus", cpu::pool(&config.run_dir));
    if config.cpu.policy == CpuPolicy::Static {
        let all = node.cpus().ok();
        cpus.size = all.map(|all| all.without(&config.cpu.reserved).len());
    }
    let mut pools = vec![named("id_ranges", userns::pool(config, ended_pods)), cpus];
    match hosting::pools(&config.run_dir) {
        Ok(mut devices) => {
            for (resource, size) in stock {
                devices.entry(resource).or_default().size = Some(size);
            }
            pools.extend(
                devices
                    .into_iter()
                    .map(|(name, pool)| Pool { name, ..pool }),
            );
        }
        Err(refusal) => pools.push(named("devices", Err(refusal))),
    }
    pools.retain(|pool| pool.size.is_some() || !pool.holders.is_empty() || pool.error.is_some());
    pools
}

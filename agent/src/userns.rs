//! User namespaces: who must have one, who cannot, with which ids, and on which paths it is root.

mod adjustments;
mod admission;
mod capabilities;
pub mod condition;
pub(crate) mod container;
pub(crate) mod device_nodes;
pub mod high_ids;
pub mod host_paths;
pub mod id_map;
pub mod id_range;
pub mod image_ids;
mod image_volumes;
pub mod labels;
pub mod layers;
pub mod mesh;
pub mod namespaces;
pub mod privileged;
pub(crate) mod sandbox;
pub mod start_failure;
pub mod sysctls;
pub(crate) mod volumes;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Refusal;

pub const ANNOTATION: &str = "cri-shim/userns";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMapping {
    pub uids: Vec<IdSpan>,
    pub gids: Vec<IdSpan>,
}

/// One line of a `uid_map` or `gid_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdSpan {
    pub container: u32,
    pub host: u32,
    pub count: u32,
}

/// `need` is what only the wrapper can give a container in a user namespace.
fn needs_wrapper(need: &str) -> Refusal {
    Refusal::failed_precondition(format!(
        "in a user namespace {need}, which takes cri-shim-oci"
    ))
    .way_out("install that and re-create the pod")
    .or_exempt_it()
}

/// The host id of an id within a user namespace.
pub fn host_id(spans: &[IdSpan], id: u32) -> Option<u32> {
    spans.iter().find_map(|span| {
        let offset = id
            .checked_sub(span.container)
            .filter(|&offset| offset < span.count)?;
        span.host.checked_add(offset)
    })
}

/// The id within a user namespace of a host id.
pub fn container_id(spans: &[IdSpan], host_id: u32) -> Option<u32> {
    let span = spans.iter().find(|span| span.has_host_id(host_id))?;
    span.container.checked_add(host_id - span.host)
}

impl IdSpan {
    /// The host id after the last one; wide, so that it cannot wrap.
    pub fn host_end(self) -> u64 {
        u64::from(self.host) + u64::from(self.count)
    }

    pub fn has_host_id(self, id: u32) -> bool {
        self.host <= id && u64::from(id) < self.host_end()
    }
}

impl fmt::Display for IdSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.count)
    }
}

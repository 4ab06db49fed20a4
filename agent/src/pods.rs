//! What only a pod's manifest tells: requests, priority, claims and the kinds of its containers.

pub mod manifest;

use std::path::{Path, PathBuf};

use crate::qos::Qos;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodFacts {
    pub qos: Qos,
    /// It is static, mirrored, or of a system priority.
    pub critical: bool,
    /// It has requests or limits of its own, beside its containers'.
    pub has_pod_resources: bool,
    /// No resize is under way, so the requests are those that the kubelet acts on.
    pub settled: bool,
    pub containers: Vec<ContainerFacts>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerFacts {
    pub name: String,
    pub role: Role,
    pub memory_request: u64,
    /// This is its own limit. For a container without one, CRI carries the pod's.
    pub memory_limit: Option<u64>,
    pub cpu_millis: u64,
    /// The paths in the container at which it mounts a claim, and no other kind of volume.
    pub claims: Vec<PathBuf>,
}

impl ContainerFacts {
    pub fn has_claim_at(&self, path: &str) -> bool {
        self.claims.contains(&Path::new("/").join(path))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Regular,
    Init,
    /// An init container that keeps running.
    Sidecar,
    Ephemeral,
}

impl Role {
    /// Whether it has ended before the pod's later containers start.
    pub fn ends_first(self) -> bool {
        self == Self::Init
    }
}

impl PodFacts {
    pub fn container(&self, name: &str) -> Option<&ContainerFacts> {
        self.containers.iter().find(|c| c.name == name)
    }

    /// How many CPUs the static policy gives the container for itself.
    pub fn exclusive_cpus(&self, container: &ContainerFacts) -> usize {
        let is_whole = container.cpu_millis.is_multiple_of(1000);
        if self.qos != Qos::Guaranteed || !is_whole || self.has_pod_resources {
            return 0;
        }
        usize::try_from(container.cpu_millis / 1000).unwrap_or(usize::MAX)
    }
}

//! What is known of a pod's sandbox. Once it exists, that comes from the runtime's record and never
//! from a request.

use cri_shim_proto::cri::{
    self, NamespaceOption, PodSandboxConfig, PodSandboxMetadata, PodSandboxStatus,
};

use crate::Labels;
use crate::userns::id_range::IdRange;
use crate::userns::{IdMapping, IdSpan};

/// The sandbox label that records an assigned range. Its value has a colon, which Kubernetes
/// forbids in labels, so not even a pod that was made without the shim can carry a forged one.
pub const RANGE_LABEL: &str = "cri-shim/userns-range";

#[derive(Clone, Default)]
pub struct Sandbox {
    /// The whole one; empty until the runtime has made the sandbox.
    pub id: String,
    pub metadata: Option<PodSandboxMetadata>,
    pub handler: String,
    /// The range that the shim gave it.
    pub range: Option<IdRange>,
    /// Else the mapping that the kubelet gave it.
    pub kubelets_mapping: Option<IdMapping>,
}

pub fn assigned_range(sandbox_labels: &Labels) -> Option<IdRange> {
    sandbox_labels.get(RANGE_LABEL)?.parse().ok()
}

/// The mapping of the user namespace that `options` ask for.
pub fn sent_mapping(options: Option<&NamespaceOption>) -> Option<IdMapping> {
    let sent = options?.user_namespace()?;
    Some(mapping(&sent.uids, &sent.gids))
}

pub fn mapping(uids: &[cri::IdMapping], gids: &[cri::IdMapping]) -> IdMapping {
    let span = |line: &cri::IdMapping| IdSpan {
        container: line.container_id,
        host: line.host_id,
        count: line.length,
    };
    IdMapping {
        uids: uids.iter().map(span).collect(),
        gids: gids.iter().map(span).collect(),
    }
}

impl Sandbox {
    /// One that is about to be made.
    pub fn requested(handler: String, config: &PodSandboxConfig) -> Self {
        Self {
            metadata: config.metadata.clone(),
            handler,
            kubelets_mapping: sent_mapping(config.namespace_options()),
            ..Self::default()
        }
    }

    pub fn of(status: &PodSandboxStatus, handler: String) -> Self {
        let mut sandbox = Self {
            id: status.id.clone(),
            metadata: status.metadata.clone(),
            handler,
            range: None,
            kubelets_mapping: sent_mapping(status.namespace_options()),
        };
        sandbox.assign(assigned_range(&status.labels));
        sandbox
    }

    pub fn assign(&mut self, range: Option<IdRange>) {
        self.range = range;
        self.kubelets_mapping.take_if(|_| range.is_some());
    }

    /// The ids of its user namespace, whoever chose them.
    pub fn mapping(&self) -> Option<IdMapping> {
        let assigned = self.range.map(IdRange::mapping);
        assigned.or_else(|| self.kubelets_mapping.clone())
    }

    /// Whether the runtime has made it.
    pub fn exists(&self) -> bool {
        !self.id.is_empty()
    }

    pub fn has_user_namespace(&self) -> bool {
        self.range.is_some() || self.kubelets_mapping.is_some()
    }
}

//! The host ids that the runtime's sandboxes hold, by the runtime's own account.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cri_shim_agent::id_range::{Claim, HostIds, Source};
use cri_shim_proto::cri::{PodSandbox, PodSandboxMetadata, PodSandboxState};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;
use tracing::warn;

use super::{assigned_range, host_ids, sent_mapping};
use crate::holds::lock;
use crate::refusal::Refusal;
use crate::runtime::Runtime;

/// For one sandbox's status. A broken sandbox must not keep all new pods from starting.
const PATIENCE: Duration = Duration::from_secs(2);
const STATUSES_AT_ONCE: usize = 32;

/// The runtime's sandboxes at one moment.
pub(super) struct Listing {
    pub(super) pods: HashSet<String>,
    pub(super) claims: Vec<Claim>,
    pub(super) asked_at: Instant,
}

pub(super) struct Census {
    runtime: Arc<Runtime>,
    /// By sandbox id; they never change.
    agents_ids: Mutex<HashMap<String, Vec<HostIds>>>,
}

/// A range outlives sandbox re-creation. The name counts too, as hand-written pods reuse UIDs.
pub(super) fn owner(metadata: Option<&PodSandboxMetadata>) -> String {
    let PodSandboxMetadata {
        name,
        uid,
        namespace,
    } = metadata.cloned().unwrap_or_default();
    format!("{namespace}/{name}/{uid}")
}

impl Census {
    pub(super) fn new(runtime: Arc<Runtime>) -> Self {
        Self {
            runtime,
            agents_ids: Mutex::default(),
        }
    }

    /// The agent's ranges cost a call for each sandbox, and matter only next to a pool.
    pub(super) async fn take(&self, with_agents: bool) -> Result<Listing, Refusal> {
        let mut listing = Listing {
            pods: HashSet::new(),
            claims: Vec::new(),
            asked_at: Instant::now(),
        };
        let sandboxes = self.runtime.sandboxes().await?;
        let stillborn = match with_agents {
            true => self.stillborn(&sandboxes).await?,
            false => HashSet::new(),
        };
        let is_asked = |sandbox: &&PodSandbox| {
            with_agents
                && assigned_range(&sandbox.labels).is_none()
                && !stillborn.contains(&sandbox.id)
        };
        let asked = stream::iter(sandboxes.iter().filter(is_asked));
        asked
            .for_each_concurrent(STATUSES_AT_ONCE, |sandbox| self.learn(&sandbox.id))
            .await;
        for sandbox in &sandboxes {
            let pod = owner(sandbox.metadata.as_ref());
            listing.pods.insert(pod.clone());
            let (source, held) = match assigned_range(&sandbox.labels) {
                Some(range) => (Source::Shim, vec![range.into()]),
                None => (
                    Source::Agent,
                    lock(&self.agents_ids)
                        .get(&sandbox.id)
                        .cloned()
                        .unwrap_or_default(),
                ),
            };
            listing.claims.extend(held.into_iter().map(|ids| Claim {
                ids,
                pod: pod.clone(),
                source,
            }));
        }
        let listed: HashSet<&String> = sandboxes.iter().map(|sandbox| &sandbox.id).collect();
        lock(&self.agents_ids).retain(|id, _| listed.contains(id));
        Ok(listing)
    }

    /// The new sandboxes that are not ready and have no container, so that nothing uses their ids.
    /// They are not asked about: the status of one whose start was cut short can crash containerd 1.7.
    async fn stillborn(&self, sandboxes: &[PodSandbox]) -> Result<HashSet<String>, Refusal> {
        let is_suspect = |sandbox: &&PodSandbox| {
            sandbox.state() != PodSandboxState::SandboxReady
                && assigned_range(&sandbox.labels).is_none()
                && !lock(&self.agents_ids).contains_key(&sandbox.id)
        };
        let suspects = sandboxes.iter().filter(is_suspect);
        let mut suspects: HashSet<String> = suspects.map(|sandbox| sandbox.id.clone()).collect();
        if !suspects.is_empty() {
            for container in self.runtime.containers().await? {
                suspects.remove(&container.pod_sandbox_id);
            }
        }
        Ok(suspects)
    }

    async fn learn(&self, id: &str) {
        if lock(&self.agents_ids).contains_key(id) {
            return;
        }
        let Ok(Ok(status)) = timeout(PATIENCE, self.runtime.sandbox(id)).await else {
            warn!(id, "cannot learn a sandbox's host ids; going by the files");
            return;
        };
        let mapping = status.and_then(|status| sent_mapping(status.namespace_options()));
        let ids = mapping.as_ref().map(host_ids).unwrap_or_default();
        lock(&self.agents_ids).insert(id.into(), ids);
    }
}

//! The host ids that the runtime's sandboxes hold, by the runtime's own account.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cri_shim_agent::pod::pod_key;
use cri_shim_agent::policy::{Feature, Policy};
use cri_shim_agent::sandbox::{assigned_range, sent_mapping};
use cri_shim_agent::userns::id_range::{HeldIds, HostIds, Source};
use cri_shim_agent::userns::labels::Coverage;
use cri_shim_agent::userns::{ANNOTATION, IdMapping};
use cri_shim_proto::cri::PodSandbox;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;
use tracing::warn;

use crate::error::CallError;
use crate::node::runtime::Runtime;
use crate::node::snapshot::is_ready;
use crate::sync::lock;

/// For one sandbox's status. A broken sandbox must not keep all new pods from starting.
const TIMEOUT: Duration = Duration::from_secs(2);
const STATUSES_AT_ONCE: usize = 32;

/// The runtime's sandboxes at one moment. One has ended if it is not ready and runs nothing.
pub(super) struct Listing {
    pub(super) pods: HashSet<String>,
    /// Those with a sandbox that has not ended.
    pub(super) live_pods: HashSet<String>,
    /// The live pods that policy would isolate, and that have no user namespace.
    pub(super) unisolated: HashSet<String>,
    /// How many of those the policy only audits.
    pub(super) audited: usize,
    pub(super) held_ids: Vec<HeldIds>,
    pub(super) held_by_ended: Vec<HeldIds>,
    pub(super) asked_at: Instant,
}

pub(super) struct Lister {
    runtime: Arc<Runtime>,
    /// By sandbox id; they never change.
    details: Mutex<HashMap<String, Details>>,
}

/// What only a sandbox's status tells.
#[derive(Clone, Default)]
struct Details {
    kubelets_ids: Vec<HostIds>,
    has_opted_in: bool,
}

impl Listing {
    pub(super) fn new(asked_at: Instant) -> Self {
        Self {
            pods: HashSet::new(),
            live_pods: HashSet::new(),
            unisolated: HashSet::new(),
            audited: 0,
            held_ids: Vec::new(),
            held_by_ended: Vec::new(),
            asked_at,
        }
    }
}

impl Lister {
    pub(super) fn new(runtime: Arc<Runtime>) -> Self {
        Self {
            runtime,
            details: Mutex::default(),
        }
    }

    pub(super) async fn take(&self, policy: &Policy) -> Result<Listing, CallError> {
        let snapshot = self.runtime.snapshot().await?;
        let sandboxes = &snapshot.sandboxes;
        let mut listing = Listing::new(snapshot.asked_at);
        let mut live = HashSet::new();
        let mut inhabited = HashSet::new();
        if !sandboxes.iter().all(is_ready) {
            live = snapshot.live_sandboxes().await?;
            inhabited.extend(
                snapshot
                    .containers()
                    .await?
                    .iter()
                    .map(|c| &c.pod_sandbox_id),
            );
        }
        // The status of a sandbox whose start was cut short can crash containerd 1.7.
        let is_asked = |sandbox: &&PodSandbox| {
            policy.userns.is_set()
                && assigned_range(&sandbox.labels).is_none()
                && (is_ready(sandbox) || inhabited.contains(&sandbox.id))
        };
        let asked = stream::iter(sandboxes.iter().filter(is_asked));
        asked
            .for_each_concurrent(STATUSES_AT_ONCE, |sandbox| self.learn(&sandbox.id))
            .await;

        let mut known = lock(&self.details);
        for sandbox in sandboxes {
            let pod = pod_key(sandbox.metadata.as_ref());
            let details = known.get(&sandbox.id).cloned().unwrap_or_default();
            let (source, held) = match assigned_range(&sandbox.labels) {
                Some(range) => (Source::Shim, vec![range.into()]),
                None => (Source::Kubelet, details.kubelets_ids),
            };
            let held_ids = held.iter().map(|&ids| HeldIds {
                ids,
                pod: pod.clone(),
                source,
            });
            if is_ready(sandbox) || live.contains(sandbox.id.as_str()) {
                let namespace = sandbox.metadata.as_ref().map_or("", |m| &m.namespace);
                let by_wish = Coverage::of_mode(policy.mode_of(Feature::Userns))
                    .filter(|_| details.has_opted_in);
                if let Some(coverage) = policy.coverage(namespace).max(by_wish)
                    && held.is_empty()
                    && listing.unisolated.insert(pod.clone())
                {
                    listing.audited += usize::from(coverage == Coverage::Audit);
                }
                listing.held_ids.extend(held_ids);
                listing.live_pods.insert(pod.clone());
            } else {
                listing.held_by_ended.extend(held_ids);
            }
            listing.pods.insert(pod);
        }
        let listed: HashSet<&String> = sandboxes.iter().map(|sandbox| &sandbox.id).collect();
        known.retain(|id, _| listed.contains(id));
        Ok(listing)
    }

    async fn learn(&self, id: &str) {
        if lock(&self.details).contains_key(id) {
            return;
        }
        let Ok(Ok(status)) = timeout(TIMEOUT, self.runtime.sandbox(id)).await else {
            return warn!(id, "cannot learn a sandbox's host ids; going by the files");
        };
        let status = status.unwrap_or_default();
        let mapping = sent_mapping(status.namespace_options());
        let details = Details {
            kubelets_ids: mapping
                .as_ref()
                .map(IdMapping::host_ids)
                .unwrap_or_default(),
            has_opted_in: status.annotations.contains_key(ANNOTATION),
        };
        lock(&self.details).insert(id.into(), details);
    }
}

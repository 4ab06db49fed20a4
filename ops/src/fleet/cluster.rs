//! The manager's dealings with the API server: its node's label and taint, and the rollout's lease.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::install::live::block_on;

/// Its value is the mode of the isolation policy.
const LABEL: &str = "cri-shim/mode";
const TAINT: &str = "cri-shim/not-ready";
const REVISION: &str = "cri-shim/failed-revision";
/// A holder that has not renewed the lease for this long has gone.
const LEASE_TIME: Duration = Duration::from_secs(600);
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Cluster {
    pub(super) node: String,
    /// The lease is in this namespace.
    pub(super) namespace: String,
    pub(super) lease: String,
    pub(super) revision: String,
}

/// What a node shows to the cluster.
#[derive(Clone, PartialEq)]
pub(super) struct Marks {
    /// `None` takes the label off.
    pub(super) mode: Option<String>,
    pub(super) lifts_taint: bool,
}

impl Cluster {
    /// Such a node has no workload that a bad release could harm.
    pub(super) fn is_new(&self) -> Result<bool> {
        call(async |client| {
            let node = Api::<Node>::all(client).get(&self.node).await?;
            Ok(taints(&node).iter().any(|taint| taint.key == TAINT))
        })
    }

    pub(super) fn mark(&self, marks: &Marks) -> Result<()> {
        call(async |client| {
            let nodes = Api::<Node>::all(client);
            let node = nodes.get(&self.node).await?;
            match changes_to_mark(&node, marks) {
                Some(changes) => patch(&nodes, &node, changes).await,
                None => Ok(()),
            }
        })
    }

    /// Takes or renews the lease. A node that has failed keeps it, which stops its revision's rollout.
    pub(super) fn take_lease(&self, has_failed: bool) -> Result<()> {
        call(async |client| {
            let leases = Api::<Lease>::namespaced(client, &self.namespace);
            let lease = leases.get(&self.lease).await?;
            let now = Timestamp::now();
            if let Some(holder) = holder(&lease)
                && holder != self.node
                && blocks(&lease, &self.revision, now)
            {
                if lease.annotations().contains_key(REVISION) {
                    bail!(
                        "the rollout has stopped, since it failed on {holder}; see the log of that node's pod"
                    );
                }
                bail!("waiting for its turn, after {holder}");
            }
            let changes = json!({
                "metadata": {"annotations": {REVISION: has_failed.then_some(&self.revision)}},
                "spec": {"holderIdentity": self.node, "renewTime": MicroTime(now)},
            });
            patch(&leases, &lease, changes).await
        })
    }

    pub(super) fn release_lease(&self) -> Result<()> {
        call(async |client| {
            let leases = Api::<Lease>::namespaced(client, &self.namespace);
            let lease = leases.get(&self.lease).await?;
            if holder(&lease) != Some(&self.node) {
                return Ok(());
            }
            let changes = json!({
                "metadata": {"annotations": {REVISION: null}},
                "spec": {"holderIdentity": null},
            });
            patch(&leases, &lease, changes).await
        })
    }
}

fn call<T>(calls: impl AsyncFnOnce(Client) -> Result<T>) -> Result<T> {
    block_on(async {
        let client = Client::try_from(Config::incluster()?)?;
        tokio::time::timeout(TIMEOUT, calls(client)).await?
    })
}

/// It fails if somebody else has changed the object since it was read. `changes` is plain JSON,
/// since a typed object cannot hold the nulls with which a merge patch removes a key.
async fn patch<K>(api: &Api<K>, read: &K, mut changes: Value) -> Result<()>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    changes["metadata"]["resourceVersion"] = read.resource_version().into();
    let name = read.name_any();
    api.patch(&name, &PatchParams::default(), &Patch::Merge(changes))
        .await?;
    Ok(())
}

fn taints(node: &Node) -> &[Taint] {
    let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_deref());
    taints.unwrap_or_default()
}

/// Returns `None` if the node is marked so already.
fn changes_to_mark(node: &Node, marks: &Marks) -> Option<Value> {
    let mut kept = taints(node).to_vec();
    if marks.lifts_taint {
        kept.retain(|taint| taint.key != TAINT);
    }
    if node.labels().get(LABEL) == marks.mode.as_ref() && kept == taints(node) {
        return None;
    }
    Some(json!({"metadata": {"labels": {LABEL: marks.mode}}, "spec": {"taints": kept}}))
}

fn holder(lease: &Lease) -> Option<&str> {
    let holder = lease.spec.as_ref()?.holder_identity.as_deref();
    holder.filter(|holder| !holder.is_empty())
}

/// Tells whether another node's hold on the lease still counts for this revision.
fn blocks(lease: &Lease, revision: &str, now: Timestamp) -> bool {
    let renewed = lease
        .spec
        .as_ref()
        .and_then(|spec| spec.renew_time.as_ref());
    let failed = lease.annotations().get(REVISION);
    renewed.is_some_and(|renewed| now - LEASE_TIME < renewed.0)
        && failed.is_none_or(|failed| failed == revision)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_stops_its_own_revision_for_as_long_as_its_node_is_there() {
        for (failed, seconds, expected) in [
            (None, 599, true),
            (Some("b"), 599, true),
            (Some("a"), 1, false),
            (Some("b"), 600, false),
        ] {
            let lease = json!({
                "metadata": {"annotations": failed.map(|failed| json!({REVISION: failed}))},
                "spec": {"renewTime": "1970-01-01T00:00:00.000000Z"},
            });
            let lease = serde_json::from_value(lease).unwrap();
            let now = Timestamp::from_second(seconds).unwrap();
            assert_eq!(blocks(&lease, "b", now), expected, "{failed:?} {seconds}");
        }
    }

    #[test]
    fn marking_keeps_other_taints_whole_and_is_done_once() {
        let other = json!({"key": "a", "value": "b", "effect": "NoExecute", "timeAdded": "2020-01-01T00:00:00Z"});
        let node = json!({
            "metadata": {"labels": {LABEL: "audit"}},
            "spec": {"taints": [{"key": TAINT, "effect": "NoSchedule"}, other]},
        });
        let node = serde_json::from_value(node).unwrap();
        let changes = |mode: Option<&str>, lifts_taint| {
            let mode = mode.map(str::to_owned);
            changes_to_mark(&node, &Marks { mode, lifts_taint })
        };
        assert_eq!(changes(Some("audit"), false), None);
        assert_eq!(
            changes(None, true),
            Some(json!({"metadata": {"labels": {LABEL: null}}, "spec": {"taints": [other]}}))
        );
    }
}

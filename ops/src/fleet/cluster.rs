//! The manager's dealings with the API server: its node's label and taint, and the rollout's lease.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use kube::{Client, Config};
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
    /// The path of the lease.
    pub(super) lease: String,
    pub(super) revision: String,
}

fn call(method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(CONTENT_TYPE, "application/merge-patch+json");
    let request = request.body(
        body.map(ToString::to_string)
            .unwrap_or_default()
            .into_bytes(),
    )?;
    block_on(async {
        Ok(tokio::time::timeout(
            TIMEOUT,
            Client::try_from(Config::incluster()?)?.request(request),
        )
        .await??)
    })
}

/// It fails if somebody else has changed the object since it was read.
fn patch(path: &str, read: &Value, mut changes: Value) -> Result<()> {
    changes["metadata"]["resourceVersion"] = read["metadata"]["resourceVersion"].clone();
    call(Method::PATCH, path, Some(&changes)).map(drop)
}

fn taints(node: &Value) -> impl Iterator<Item = &Value> {
    node["spec"]["taints"].as_array().into_iter().flatten()
}

impl Cluster {
    fn node_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.node)
    }

    /// Such a node has no workload that a bad release could harm.
    pub(super) fn is_new(&self) -> Result<bool> {
        Ok(taints(&call(Method::GET, &self.node_path(), None)?).any(|taint| taint["key"] == TAINT))
    }

    pub(super) fn mark(&self, mode: Option<&str>, lifts_taint: bool) -> Result<()> {
        let node = call(Method::GET, &self.node_path(), None)?;
        let kept =
            Vec::from_iter(taints(&node).filter(|taint| !lifts_taint || taint["key"] != TAINT));
        if node["metadata"]["labels"][LABEL].as_str() == mode && kept.len() == taints(&node).count()
        {
            return Ok(());
        }
        patch(
            &self.node_path(),
            &node,
            json!({"metadata": {"labels": {LABEL: mode}}, "spec": {"taints": kept}}),
        )
    }

    /// Takes or renews the lease. A node that has failed keeps it, which stops its revision's rollout.
    pub(super) fn hold_lease(&self, has_failed: bool) -> Result<()> {
        let (lease, now) = (call(Method::GET, &self.lease, None)?, SystemTime::now());
        let holder = lease["spec"]["holderIdentity"]
            .as_str()
            .filter(|holder| !holder.is_empty() && *holder != self.node);
        let failed = lease["metadata"]["annotations"][REVISION].as_str();
        if let Some(holder) = holder.filter(|_| blocks(&lease, failed, &self.revision, now)) {
            bail!(match failed {
                Some(_) => format!(
                    "the rollout has stopped, since it failed on {holder}; see the log of that node's pod"
                ),
                None => format!("waiting for its turn, after {holder}"),
            });
        }
        let spec = json!({"holderIdentity": self.node, "renewTime": humantime::format_rfc3339_micros(now).to_string()});
        patch(
            &self.lease,
            &lease,
            json!({"metadata": {"annotations": {REVISION: has_failed.then_some(&self.revision)}}, "spec": spec}),
        )
    }

    pub(super) fn release_lease(&self) -> Result<()> {
        let lease = call(Method::GET, &self.lease, None)?;
        if lease["spec"]["holderIdentity"] != *self.node {
            return Ok(());
        }
        patch(
            &self.lease,
            &lease,
            json!({"metadata": {"annotations": {REVISION: null}}, "spec": {"holderIdentity": null}}),
        )
    }
}

/// Whether another node's hold on the lease still counts for this revision.
fn blocks(lease: &Value, failed: Option<&str>, revision: &str, now: SystemTime) -> bool {
    let renewed = lease["spec"]["renewTime"]
        .as_str()
        .and_then(|time| humantime::parse_rfc3339(time).ok());
    renewed.is_some_and(|renewed| now < renewed + LEASE_TIME)
        && failed.is_none_or(|failed| failed == revision)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_stops_its_own_revision_for_as_long_as_its_node_is_there() {
        let lease = json!({"spec": {"renewTime": "1970-01-01T00:00:00.000000Z"}});
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        assert!(blocks(&lease, None, "b", at(599)) && blocks(&lease, Some("b"), "b", at(599)));
        assert!(!blocks(&lease, Some("a"), "b", at(1)) && !blocks(&lease, Some("b"), "b", at(600)));
    }
}

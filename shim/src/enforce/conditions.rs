//! Keeps each pod's condition `cri-shim/Isolated` as the kernel shows it.
//!
//! A pass compares every pod with what the API server has, so a condition that was lost or changed
//! is put right. Each container is looked at only once, since it cannot leave its user namespace.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cri_shim_agent::plan::Plan;
use cri_shim_agent::sandbox::assigned_range;
use cri_shim_agent::text::joined;
use cri_shim_agent::userns::condition::{self, Condition, Evidence};
use cri_shim_oci::Report;
use cri_shim_proto::cri::{Container, ContainerState, PodSandboxMetadata};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tracing::warn;

use super::Verifier;
use crate::config::LiveConfig;
use crate::error::CallError;
use crate::node::api_server::{ApiServer, Failure, describe};
use crate::node::pod_watch::PodWatch;
use crate::node::snapshot::is_running;
use crate::sync::lock;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Conditions {
    pub(crate) server: ApiServer,
    pub(crate) config: LiveConfig,
    pub(crate) pods: Arc<PodWatch>,
    pub(crate) verifier: Arc<Verifier>,
    /// By container id.
    pub(crate) evidence: Mutex<HashMap<String, Evidence>>,
}

/// Which pods a pass gives a condition.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// A pod that is just starting would otherwise cost the API server two changes.
    Started,
    All,
}

/// What the runtime has of one pod.
#[derive(Default)]
struct Seen<'a> {
    has_range: bool,
    running: Vec<&'a Container>,
    exited: Vec<&'a Container>,
}

impl Conditions {
    pub(super) async fn update(self: Arc<Self>, scope: Scope) -> Result<(), CallError> {
        if self.pods.is_failing() {
            // This asks for another pass once the API server is back.
            self.pods.missed();
            return Ok(());
        }
        let snapshot = self.verifier.runtime.snapshot().await?;
        let containers = snapshot.containers().await?;
        let mut uid_of_sandbox = HashMap::new();
        let mut seen = HashMap::<&str, Seen<'_>>::new();
        for sandbox in &snapshot.sandboxes {
            let uid = sandbox.metadata.as_ref().map_or("", |pod| &pod.uid);
            uid_of_sandbox.insert(&sandbox.id, uid);
            seen.entry(uid).or_default().has_range |= assigned_range(&sandbox.labels).is_some();
        }
        for container in containers {
            let uid = uid_of_sandbox.get(&container.pod_sandbox_id);
            match (uid.and_then(|uid| seen.get_mut(uid)), container.state()) {
                (Some(pod), ContainerState::ContainerRunning) => pod.running.push(container),
                (Some(pod), ContainerState::ContainerExited) => pod.exited.push(container),
                _ => {}
            }
        }
        let listed: HashSet<&String> = containers.iter().map(|container| &container.id).collect();
        lock(&self.evidence).retain(|id, _| listed.contains(id));

        let policy = self.config.get().policy();
        for pod in self.pods.all().iter().filter(|pod| !pod.is_mirror) {
            let coverage = policy.coverage(&pod.metadata.namespace);
            let seen = seen.remove(pod.metadata.uid.as_str()).unwrap_or_default();
            if coverage.is_none() && !seen.has_range && pod.condition.is_none() {
                continue;
            }
            let started = if seen.running.is_empty() {
                seen.exited
            } else {
                seen.running
            };
            // A pod whose containers have been removed keeps what was found of them.
            if started.is_empty() && (scope == Scope::Started || pod.condition.is_some()) {
                continue;
            }
            let mut evidence = Vec::new();
            for container in started {
                evidence.push(self.evidence_of(container).await);
            }
            let wanted = Condition::of(coverage, &evidence);
            if wanted != pod.condition
                && let Err(error) = self.publish(&pod.metadata, wanted).await
            {
                let reason = describe(&*error);
                warn!(pod = pod.metadata.name, reason, "cannot set its condition");
            }
        }
        Ok(())
    }

    async fn evidence_of(&self, container: &Container) -> Evidence {
        if let Some(known) = lock(&self.evidence).get(&container.id) {
            return known.clone();
        }
        let evidence = match self.verified_at_start(container) {
            Some(verified) => verified,
            None => match Box::pin(self.verifier.read_isolation(container)).await {
                Ok(Some((plan, report))) => judge(&plan, &report),
                Ok(None) => Evidence::HostRoot,
                Err(error) => return Evidence::Unverified(error.to_string()),
            },
        };
        // A running container that could not be read gets another try.
        if !(is_running(container) && matches!(evidence, Evidence::Unverified(_))) {
            lock(&self.evidence).insert(container.id.clone(), evidence.clone());
        }
        evidence
    }

    /// The receipt tells also of a container that has exited since.
    fn verified_at_start(&self, container: &Container) -> Option<Evidence> {
        let plans = &self.verifier.plans;
        let planned = plans.find(&container.id, &container.labels).ok()??;
        let evidence = judge(
            &plans.read(&planned).ok()?,
            &plans.receipt(&planned.id).report?,
        );
        matches!(evidence, Evidence::Verified(_)).then_some(evidence)
    }

    /// `None` removes the condition.
    async fn publish(
        &self,
        pod: &PodSandboxMetadata,
        wanted: Option<Condition>,
    ) -> Result<(), Failure> {
        let mut entry = match wanted {
            Some(wanted) => {
                let mut entry = serde_json::to_value(wanted)?;
                entry["lastTransitionTime"] = json!(Time(Timestamp::now()));
                entry
            }
            None => json!({"$patch": "delete"}),
        };
        entry["type"] = condition::TYPE.into();
        // The UID keeps it from a later pod of the same name.
        let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [entry]}});
        let send = |client| async move {
            let pods = Api::<Pod>::namespaced(client, &pod.namespace);
            let params = PatchParams::default();
            match pods
                .patch_status(&pod.name, &params, &Patch::Strategic(patch))
                .await
            {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                patched => Ok(patched.map(drop)?),
            }
        };
        self.server.call(TIMEOUT, send).await
    }
}

fn judge(plan: &Plan, report: &Report) -> Evidence {
    let unverified = report.unverified.iter().map(ToString::to_string);
    let faults = joined(report.unisolated.iter().cloned().chain(unverified), "; ");
    match &plan.user_namespace {
        Some(namespace) if faults.is_empty() => Evidence::Verified(namespace.mapping.clone()),
        _ => Evidence::Unverified(format!("a container could not be verified: {faults}")),
    }
}

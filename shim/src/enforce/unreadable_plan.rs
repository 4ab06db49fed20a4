//! A running container whose plan is lost or damaged. It is reported, and its isolation is still
//! checked, against the runtime's record of its sandbox.

use std::collections::HashSet;
use std::sync::Mutex;

use cri_shim_agent::drift::Cause;
use cri_shim_agent::plan::{Plan, UserNamespace};
use cri_shim_agent::runtime::HandlerKind;
use cri_shim_agent::sandbox::Sandbox;
use cri_shim_oci::{ContainerLocation, PlanError, Report, RuntimeId};
use cri_shim_proto::cri::Container;
use tracing::warn;

use super::Verifier;
use crate::error::CallError;
use crate::metrics::{self, Event};
use crate::sync::lock;

/// The ids of those that have been reported, so that each counts once.
#[derive(Default)]
pub(crate) struct UnreadablePlans(Mutex<HashSet<String>>);

impl UnreadablePlans {
    pub(super) fn report(&self, container: &Container, error: &PlanError) {
        if lock(&self.0).insert(container.id.clone()) {
            metrics::count(Event::Unverified(Cause::Unreadable));
            warn!(
                id = container.id,
                container = container.metadata.as_ref().map(|metadata| &metadata.name),
                reason = error.to_string(),
                "unverified: its plan cannot be read, so its limits are not kept; restart the container"
            );
        }
    }

    pub(super) fn forget_all_but(&self, running: &[&Container]) {
        lock(&self.0).retain(|id| running.iter().any(|container| container.id == *id));
    }
}

impl Verifier {
    /// Stops the container if it is outside its sandbox's user namespace.
    pub(super) async fn verify_isolation(&self, container: &Container) -> Result<(), CallError> {
        let id: RuntimeId = container.id.parse()?;
        let Some(status) = self.runtime.sandbox(&container.pod_sandbox_id).await? else {
            return Ok(());
        };
        let profile = self.runtime.profile().await?;
        let sandbox = Sandbox::of(&status, self.runtime.handler_of(&status, &profile).await?);
        let Some(mapping) = sandbox.mapping() else {
            return Ok(());
        };
        let Some(running) = self.runtime.running(&id).await? else {
            return Ok(());
        };
        let plan = Plan {
            container: container.metadata.clone().unwrap_or_default().name,
            verifiable: profile.handler_kind(&sandbox.handler) != HandlerKind::Unknown,
            user_namespace: Some(UserNamespace {
                mapping,
                ..UserNamespace::default()
            }),
            ..Plan::default()
        };
        let location = ContainerLocation {
            id: &id,
            pid: running.pid,
            cgroups_path: &running.cgroups_path,
        };
        let faults = Report::read(&plan, &location, &self.machine.cgroups).unisolated;
        if faults.is_empty() {
            return Ok(());
        }
        Err(self.stop(&id, &plan, faults.join("; ")).await)
    }
}

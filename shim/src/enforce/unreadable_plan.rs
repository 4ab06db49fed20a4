//! A running container whose plan is lost or damaged. It is reported, and its isolation is still
//! checked, against the runtime's record of its sandbox.

use std::collections::HashSet;
use std::sync::Mutex;

use cri_shim_agent::drift::{Cause, Unverified};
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
        match self.read_isolation(container).await? {
            Some((plan, report)) if !report.unisolated.is_empty() => {
                let faults = report.unisolated.join("; ");
                Err(self.stop(&container.id.parse()?, &plan, faults).await)
            }
            _ => Ok(()),
        }
    }

    /// Compares the container's ids with its sandbox's, which the returned plan holds. It returns
    /// `None` if the sandbox has no user namespace.
    pub(super) async fn read_isolation(
        &self,
        container: &Container,
    ) -> Result<Option<(Plan, Report)>, CallError> {
        let id: RuntimeId = container.id.parse()?;
        let has_exited = || (Plan::default(), Report::unverified(Unverified::exited()));
        let Some(status) = self.runtime.sandbox(&container.pod_sandbox_id).await? else {
            return Ok(Some(has_exited()));
        };
        let profile = self.runtime.profile().await?;
        let sandbox = Sandbox::of(&status, self.runtime.handler_of(&status, &profile).await?);
        let Some(mapping) = sandbox.mapping() else {
            return Ok(None);
        };
        let Some(running) = self.runtime.running(&id).await? else {
            return Ok(Some(has_exited()));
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
        let report = Report::read(&plan, &location, &self.machine.cgroups);
        Ok(Some((plan, report)))
    }
}

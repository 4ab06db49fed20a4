//! What the shim needs to know of an edit.

use cri_shim_agent::userns::id_range::IdRange;
use cri_shim_oci::Plan;
use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};
use cri_shim_proto::{DecodeError, Editor};
use tonic::async_trait;

use super::{Pod, Update};
use crate::config::{Config, Mode};
use crate::error::CallError;
use crate::state::pending::Reservation;
use crate::state::pool::Pool;

pub(crate) type Edited = Result<(), DecodeError>;

#[derive(Default)]
pub struct SandboxPlan {
    pub range: Option<IdRange>,
    pub drops_privileged: bool,
    pub ping_group_range: Option<String>,
}

/// An edit gathers facts, has the `agent` crate decide, and writes its part of the plan into the
/// request. Audit mode, `explain`, the metrics and repair need nothing more of it.
#[async_trait]
pub trait Edit: Send + Sync {
    /// That of its part of a plan.
    fn name(&self) -> &'static str;

    /// As set in its own section of the configuration.
    fn mode(&self, _policy: &Config) -> Option<Mode> {
        None
    }

    /// Those that it reads, so that a misspelt one can be refused.
    fn annotations(&self) -> &'static [&'static str] {
        &[]
    }

    /// If not, it plans only while it is enforced.
    fn plans_in_every_mode(&self) -> bool {
        false
    }

    async fn plan_sandbox(
        &self,
        _pod: &Pod,
        _plan: &mut SandboxPlan,
        _: &mut Reservation,
    ) -> Result<(), CallError> {
        Ok(())
    }

    async fn plan_container(
        &self,
        _pod: &Pod,
        _container: &ContainerConfig,
        _plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), CallError> {
        Ok(())
    }

    /// It runs in every mode, since a container keeps the policy that it was created under.
    fn plan_update(&self, _update: Update<'_>, _plan: &mut Plan) -> Result<(), CallError> {
        Ok(())
    }

    /// `sent` is the same message as `config`, decoded.
    fn rewrite(
        &self,
        _config: &mut Editor<ContainerConfig>,
        _sent: &ContainerConfig,
        _plan: &Plan,
    ) -> Edited {
        Ok(())
    }

    /// For the resources of a create and, with `is_update`, of an update, where what is empty
    /// stays as it was.
    fn rewrite_resources(
        &self,
        _resources: &mut Editor<LinuxContainerResources>,
        _sent: &LinuxContainerResources,
        _plan: &Plan,
        _is_update: bool,
    ) -> Edited {
        Ok(())
    }

    /// Fills in what an update must hold to give a running container its part of the plan.
    fn restate(&self, _plan: &Plan, _update: &mut LinuxContainerResources) {}

    /// Whether its part is restated at any difference, and not only at a fault.
    fn restates_any_difference(&self, _plan: &Plan) -> bool {
        false
    }

    /// Frees what it gave to pods that have ended. It runs in every mode.
    async fn collect(&self, _policy: &Config) -> Result<(), CallError> {
        Ok(())
    }

    async fn pools(&self, _policy: &Config) -> Vec<Pool> {
        Vec::new()
    }
}

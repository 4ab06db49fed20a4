//! RunPodSandbox, and what later calls need to know of a sandbox.

use std::sync::Arc;

use cri_shim_agent::id_range::IdRange;
use cri_shim_agent::retention::Outcome;
use cri_shim_oci::plan::IdMapping;
use cri_shim_proto::cri::{
    PodSandboxConfig, PodSandboxMetadata, PodSandboxStatus, RunPodSandboxRequest,
    RunPodSandboxResponse,
};
use tracing::info;

use super::{Shim, forward, hints, rewrite};
use crate::activity;
use crate::config::{Config, Mode};
use crate::features::{Pod, Reservation, SandboxPlan, assigned_range, sent_mapping};
use crate::holds::lock;
use crate::metrics::{self, Event};
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;
use crate::runtime::Profile;

#[derive(Clone, Default)]
pub(super) struct Sandbox {
    /// Empty until the runtime has made it.
    pub(super) id: String,
    pub(super) metadata: Option<PodSandboxMetadata>,
    pub(super) handler: String,
    range: Option<IdRange>,
    agents_mapping: Option<IdMapping>,
}

impl Sandbox {
    /// One that is about to be made.
    pub(super) fn new(handler: &str, config: &PodSandboxConfig, runtime: &Profile) -> Self {
        Self {
            metadata: config.metadata.clone(),
            handler: runtime.handler_for(handler, &config.annotations),
            ..Self::default()
        }
    }

    fn of(status: &PodSandboxStatus, handler: String) -> Self {
        let range = assigned_range(&status.labels);
        Self {
            id: status.id.clone(),
            metadata: status.metadata.clone(),
            handler,
            range,
            agents_mapping: sent_mapping(status.namespace_options()).filter(|_| range.is_none()),
        }
    }

    fn has_user_namespace(&self) -> bool {
        self.range.is_some() || self.agents_mapping.is_some()
    }
}

impl Shim {
    pub(super) async fn run_sandbox(&self, mut call: UnaryCall) -> Result<Reply, Refusal> {
        let policy = self.policy();
        if policy.is_off() {
            call.edit(|request| {
                request.nested(RunPodSandboxRequest::CONFIG, |config| {
                    rewrite::sandbox(config, &SandboxPlan::default())
                })
            })?;
            return self.forward_unplanned(call).await;
        }
        let request: RunPodSandboxRequest = call.decode()?;
        let config = request.config.unwrap_or_default();
        let runtime = self.profile(&policy).await?;
        let sandbox = Sandbox::new(&request.runtime_handler, &config, &runtime);
        let pod = self.pod(&policy, &sandbox, &config, &runtime).await?;
        activity::is_about(&pod.name(), "");

        let mut reservation = Reservation::new();
        let plan = self.features.plan_sandbox(pod, &mut reservation).await?;
        call.edit(|request| {
            request.nested(RunPodSandboxRequest::CONFIG, |config| {
                rewrite::sandbox(config, &plan)
            })
        })?;
        if let Some(range) = plan.range {
            metrics::count(Event::Edit("userns", Mode::Enforce));
            info!(pod = pod.name(), %range, "assigned host ids");
        }
        // The wrapper never makes folders, and its receipt for the sandbox needs one.
        let _ = self.run_dir.prepare();

        reservation.outcome = Outcome::Unknown;
        let mut reply = forward(call).await?;
        reservation.outcome = reply.outcome();
        let mut sandbox = Sandbox {
            range: plan.range,
            agents_mapping: sent_mapping(config.namespace_options())
                .filter(|_| plan.range.is_none()),
            ..sandbox
        };
        if sandbox.has_user_namespace() {
            hints::half_copy(&mut reply)?;
        }
        if let Some(RunPodSandboxResponse { pod_sandbox_id: id }) = reply.message() {
            self.holds.hold(id.clone()).release(reply.outcome());
            sandbox.id.clone_from(&id);
            lock(&self.sandboxes).insert(id, sandbox);
        }
        self.redact(&mut reply)?;
        Ok(reply)
    }

    pub(super) async fn forward_unplanned(&self, call: UnaryCall) -> Result<Reply, Refusal> {
        let mut reply = forward(call).await?;
        self.redact(&mut reply)?;
        Ok(reply)
    }

    /// Where nothing is enforced, no call fails for want of the runtime's configuration.
    pub(super) async fn profile(&self, policy: &Config) -> Result<Arc<Profile>, Refusal> {
        match self.runtime.profile().await {
            Err(_) if !policy.edit_modes().contains(&Mode::Enforce) => {
                Ok(self.runtime.profile_by_version().await)
            }
            profile => Ok(profile?),
        }
    }

    /// The sandbox with this id or prefix, from the runtime's record and never from the request.
    pub(super) async fn sandbox(&self, id: &str, runtime: &Profile) -> Result<Sandbox, Refusal> {
        if let Some(sandbox) = lock(&self.sandboxes).get(id) {
            return Ok(sandbox.clone());
        }
        let Some(status) = self.runtime.sandbox(id).await? else {
            return Ok(Sandbox::default());
        };
        let sandbox = Sandbox::of(&status, self.runtime.handler_of(&status, runtime).await?);
        lock(&self.sandboxes).insert(status.id, sandbox.clone());
        Ok(sandbox)
    }

    /// Such a sandbox's containers must follow it in every mode.
    pub(super) async fn has_user_namespace(&self, id: &str) -> Result<bool, Refusal> {
        if let Some(sandbox) = lock(&self.sandboxes).get(id) {
            return Ok(sandbox.has_user_namespace());
        }
        match self.runtime.sandbox(id).await {
            Ok(status) => Ok(status
                .is_some_and(|status| Sandbox::of(&status, String::new()).has_user_namespace())),
            Err(_) if self.features.userns.has_no_ranges().await => Ok(false),
            Err(status) => Err(status.into()),
        }
    }

    pub(super) async fn pod<'a>(
        &self,
        policy: &'a Config,
        sandbox: &'a Sandbox,
        config: &'a PodSandboxConfig,
        runtime: &'a Profile,
    ) -> Result<Pod<'a>, Refusal> {
        let has_wrapper =
            self.runtime
                .has_wrapper(&sandbox.id, &sandbox.handler, runtime, &self.run_dir);
        Ok(Pod {
            policy,
            id: &sandbox.id,
            facts: None,
            config,
            runtime,
            handler: &sandbox.handler,
            range: sandbox.range,
            agents_mapping: sandbox.agents_mapping.as_ref(),
            has_wrapper: has_wrapper.await?,
            dry_run: false,
            imagined_binds: None,
        })
    }
}

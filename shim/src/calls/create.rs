//! CreateContainer: add hosted devices, plan, store the plan, rewrite the request.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cri_shim_agent::pods::PodFacts;
use cri_shim_agent::pods::manifest::is_static;
use cri_shim_agent::retention::Outcome;
use cri_shim_oci::plan::LOST_USER_NAMESPACE;
use cri_shim_oci::{Plan, PlanToken, RuntimeId};
use cri_shim_proto::DecodeError;
use cri_shim_proto::cri::{
    ContainerConfig, CreateContainerRequest, CreateContainerResponse, PodSandboxConfig,
};
use tonic::Code;
use tracing::{info, warn};

use super::{Shim, forward, hints, rewrite};
use crate::activity;
use crate::config::Mode;
use crate::features::{Pod, Reservation};
use crate::holds::Hold;
use crate::metrics::{self, Event};
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;
use crate::runtime::Family;

/// A plan in `run_dir`, whose container is yet to be made.
pub(super) struct Stored {
    pub(super) token: PlanToken,
    pub(super) hold: Hold,
}

impl Shim {
    pub(super) async fn create(self: &Arc<Self>, call: UnaryCall) -> Result<Reply, Refusal> {
        let mut reservation = Reservation::new();
        let reply = self.plan_and_create(call, &mut reservation).await;
        if reply.as_ref().is_ok_and(|reply| reply.code() == Code::Ok) {
            // The next reconciliation makes up for a failure.
            let confirmed = self.features.confirm(&reservation).await;
            if let Err(refusal) = confirmed.and(self.hosting.confirm(&reservation).await) {
                warn!(reason = refusal.to_string(), "cannot record a create");
            }
        } else if !reservation.is_empty() {
            self.reconcile_soon.notify_one();
        }
        reply
    }

    async fn plan_and_create(
        self: &Arc<Self>,
        mut call: UnaryCall,
        reservation: &mut Reservation,
    ) -> Result<Reply, Refusal> {
        let request = without_variables(&call)?;
        let policy = self.policy();
        if policy.is_off() && !self.has_user_namespace(&request.pod_sandbox_id).await? {
            call.edit(|request| {
                request.nested(CreateContainerRequest::CONFIG, rewrite::strip_container)
            })?;
            return self.forward_unplanned(call).await;
        }
        let runtime = self.profile(&policy).await?;
        let sandbox = self.sandbox(&request.pod_sandbox_id, &runtime).await?;
        let mut container = request.config.unwrap_or_default();
        let mut pod_config = request.sandbox_config.unwrap_or_default();
        // The policy goes by the sandbox that the container joins.
        pod_config.metadata = sandbox.metadata.clone().or(pod_config.metadata);
        let pod = self.pod(&policy, &sandbox, &pod_config, &runtime).await?;
        activity::is_about(&pod.name(), container.name());
        let facts = self.pod_facts(&pod_config, Some(container.name())).await;
        let pod = Pod {
            facts: facts.as_deref(),
            ..pod
        };

        let hosted = self.hosting.grant(pod, &container, reservation);
        if let Some(grant) = hosted.await? {
            call.edit(|request| {
                request.nested(CreateContainerRequest::CONFIG, |config| {
                    rewrite::grant(config, grant)
                })
            })?;
            container = without_variables(&call)?.config.unwrap_or_default();
        }

        let plan = self
            .features
            .plan_container(pod, &container, reservation)
            .await?;
        let stored = self.store_if_needed(&plan)?;
        call.edit(|request| {
            request.nested(CreateContainerRequest::CONFIG, |config| {
                rewrite::strip_container(config)?;
                rewrite::container(config, &container, &plan, stored.as_ref().map(|s| s.token))
            })?;
            // containerd compares the container's user namespace with this copy, not with its own.
            request.nested(CreateContainerRequest::SANDBOX_CONFIG, |config| {
                rewrite::sandbox_labels(config, pod.range)?;
                let supplied = plan.user_namespace.as_ref().filter(|n| n.assigned);
                supplied.map_or(Ok(()), |n| rewrite::sandbox_mapping(config, &n.mapping))
            })
        })?;

        report(&plan);
        reservation.outcome = Outcome::Unknown;
        let mut reply = forward(call).await?;
        reservation.outcome = reply.outcome();
        let created = reply
            .message::<CreateContainerResponse>()
            .map(|created| created.container_id);
        match (stored, &created) {
            (Some(stored), _) => stored.hold.release(reply.outcome()),
            (None, Some(id)) => self.keep_in_memory(id, &plan),
            (None, None) => {}
        }
        if let Some(id) = &created {
            self.require_user_namespace(id, &plan, &runtime).await?;
        } else if runtime.family == Family::CriO
            && reply
                .error_text()
                .is_some_and(|text| text.contains(LOST_USER_NAMESPACE))
        {
            return Err(self.replace_sandbox(&sandbox.id, &plan).await);
        }
        hints::bypassed_wrapper(&mut reply)?;
        hints::devices(&mut reply, &plan)?;
        if plan.user_namespace.is_some() {
            hints::half_copy(&mut reply)?;
        }
        self.redact(&mut reply)?;
        Ok(reply)
    }

    /// What the API server says of the pod, after a short wait for it and for its `container`.
    pub(super) async fn pod_facts(
        &self,
        pod: &PodSandboxConfig,
        container: Option<&str>,
    ) -> Option<Arc<PodFacts>> {
        let policy = self.policy();
        let is_used =
            [policy.swap.mode, policy.cpu.mode].map(|m| policy.mode_of(m)) != [Mode::Off; 2];
        // A static pod's mirror has another UID.
        let watch = self
            .pods
            .as_ref()
            .filter(|_| is_used && !is_static(&pod.annotations))?;
        let has_container =
            |pod: &PodFacts| container.is_none_or(|name| pod.container(name).is_some());
        let facts = watch.wait_for(&pod.metadata.as_ref()?.uid, has_container);
        let facts = activity::waiting_for("the API server", facts).await;
        if !facts.as_deref().is_some_and(has_container) {
            self.awaits_pods.store(true, Ordering::Relaxed);
        }
        facts
    }

    pub(super) fn store(&self, plan: &Plan) -> Result<Stored, Refusal> {
        let token = new_token()?;
        let hold = self.holds.hold(token.to_string());
        self.plans.store(token, plan)?;
        Ok(Stored { token, hold })
    }

    /// `None` for an empty plan, and for one that only verifies and cannot be stored.
    pub(super) fn store_if_needed(&self, plan: &Plan) -> Result<Option<Stored>, Refusal> {
        if plan.is_empty() {
            return Ok(None);
        }
        match self.store(plan) {
            Err(error) if plan.only_verifies() => {
                let (pod, container, reason) = (&plan.pod, &plan.container, error.to_string());
                warn!(
                    pod,
                    container, reason, "cannot store a plan that only verifies"
                );
                Ok(None)
            }
            stored => stored.map(Some),
        }
    }

    fn keep_in_memory(&self, id: &str, plan: &Plan) {
        if let (false, Ok(id), Ok(token)) = (plan.is_empty(), id.parse::<RuntimeId>(), new_token())
        {
            self.holds.hold(id.to_string()).release(Outcome::Known);
            self.plans.keep_in_memory(id, token, plan.clone());
        }
    }
}

/// No decision reads them, and the kubelet adds seven or more for each service in the namespace.
fn without_variables(call: &UnaryCall) -> Result<CreateContainerRequest, DecodeError> {
    call.decode_part(|request| {
        request.nested(CreateContainerRequest::CONFIG, |config| {
            config.clear(ContainerConfig::ENVS);
            Ok(())
        })
    })
}

fn new_token() -> Result<PlanToken, Refusal> {
    let broken = |error| Refusal::Broken(format!("cannot draw a name for the plan: {error}"));
    PlanToken::random().map_err(broken)
}

/// One line for each create that is edited, or that policy could not be applied to.
fn report(plan: &Plan) {
    let (pod, container) = (&plan.pod, &plan.container);
    let left = Some(plan.unenforced.join("; ")).filter(|left| !left.is_empty());
    if left.is_some() || plan.swap.is_some() && plan.held_swap().is_none() {
        metrics::count(Event::NotEnforced);
    }
    metrics::count_edits(plan, Mode::Enforce);
    if !plan.is_empty() {
        info!(pod, container, plan = plan.to_string(), left, "planned");
    } else if left.is_some() {
        info!(pod, container, left, "unchanged");
    }
}

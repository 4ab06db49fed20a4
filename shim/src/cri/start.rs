//! StartContainer: tie the plan to the container's id, start it, and see that it was verified.

use std::sync::Arc;

use cri_shim_agent::gc::Outcome;
use cri_shim_proto::cri::StartContainerRequest;
use tonic::Code;

use super::{Lookup, hints};
use crate::activity;
use crate::enforce::{CpusetConflicts, LostNamespaces, Verifier};
use crate::error::CallError;
use crate::proxy::{Reply, UnaryCall};
use crate::state::plans::{Planned, Plans};

pub(crate) struct StartContainer {
    pub lookup: Arc<Lookup>,
    pub plans: Arc<Plans>,
    pub(crate) lost_namespaces: Arc<LostNamespaces>,
    pub(crate) cpuset_conflicts: Arc<CpusetConflicts>,
    pub(crate) verifier: Arc<Verifier>,
}

/// A forwarded start. If the call ends before it is settled, the container may run all the same.
struct Forwarded<'a> {
    verifier: &'a Arc<Verifier>,
    planned: &'a Planned,
    is_settled: bool,
}

impl Drop for Forwarded<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            self.verifier.verify_once_started(self.planned.clone());
        }
    }
}

impl StartContainer {
    pub(crate) async fn call(self: Arc<Self>, call: UnaryCall) -> Result<Reply, CallError> {
        let request: StartContainerRequest = call.decode()?;
        let Some(planned) = self.lookup.planned(&request.container_id).await? else {
            let reply = call.forward().await?;
            self.cpuset_conflicts.started_without_plan();
            return Ok(reply);
        };
        // The plan is read under its lock, so that a file which hangs takes one thread however often this is retried.
        let lock = self.plans.lock(&planned.id).await;
        let mut plan = self.plans.read(&planned)?;
        drop(lock);
        activity::is_about(&plan.pod, &plan.pod_uid, &plan.container);
        if plan.user_namespace.is_some() {
            // The last shim may have died between the create and this same check.
            let profile = self.lookup.profile().await?;
            self.lost_namespaces
                .check(planned.id.as_str(), &plan, &profile)
                .await?;
        }
        let pending = self.plans.begin(planned.id.as_str());
        match self.plans.bind(&planned) {
            // Where the wrapper finds no plan, the shim verifies the container itself.
            Err(_) if plan.only_verifies() => {}
            bound => bound?,
        }
        let room = self.cpuset_conflicts.make_room(&planned, &mut plan).await;
        let _room =
            room.map_err(|refusal| refusal.about(format_args!("container {}", plan.container)))?;

        let mut forwarded = Forwarded {
            verifier: &self.verifier,
            planned: &planned,
            is_settled: false,
        };
        let mut reply = call.forward().await?;
        let verified = match reply.code() {
            Code::Ok => self.verifier.verify_start(&planned, &plan).await,
            _ => Ok(()),
        };
        forwarded.is_settled = reply.outcome() == Outcome::Known;
        verified?;
        if reply.code() == Code::Ok {
            self.plans.copy_soon(planned.token);
        }
        pending.release(reply.outcome());
        hints::explain(&mut reply, &plan)?;
        Ok(reply)
    }
}

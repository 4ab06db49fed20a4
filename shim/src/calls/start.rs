//! StartContainer: tie the plan to the container's id, start it, and see that it was verified.

use std::sync::Arc;

use cri_shim_agent::retention::Outcome;
use cri_shim_oci::plan::CpuRole;
use cri_shim_proto::cri::StartContainerRequest;
use tonic::Code;

use super::verify::Occasion;
use super::{Shim, forward, hints};
use crate::activity;
use crate::plans::Planned;
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;

/// A forwarded start. If the call ends before it is settled, the container may run all the same.
struct Forwarded<'a> {
    shim: &'a Arc<Shim>,
    planned: &'a Planned,
    is_settled: bool,
}

impl Drop for Forwarded<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            self.shim.verify_once_started(self.planned.clone());
        }
    }
}

impl Shim {
    pub(super) async fn start(self: &Arc<Self>, call: UnaryCall) -> Result<Reply, Refusal> {
        let request: StartContainerRequest = call.decode()?;
        let Some(planned) = self.planned(&request.container_id).await? else {
            let reply = forward(call).await?;
            if self.policy().assigns_cpus() {
                // It predates the policy, and may have landed on another's CPUs.
                self.reconcile_soon.notify_one();
            }
            return Ok(reply);
        };
        // Under the lock, so that a file which hangs takes one thread however often this is retried.
        let lock = self.plans.lock(&planned.id).await;
        let mut plan = self.plans.read(&planned)?;
        drop(lock);
        activity::is_about(&plan.pod, &plan.container);
        if plan.user_namespace.is_some() {
            // The last shim may have died between the create and this same check.
            let runtime = self.profile(&self.policy()).await?;
            self.require_user_namespace(planned.id.as_str(), &plan, &runtime)
                .await?;
        }
        let hold = self.holds.hold(planned.id.to_string());
        match self.plans.bind(&planned) {
            // Where the wrapper finds no plan, the shim verifies the container itself.
            Err(_) if plan.only_verifies() => {}
            bound => bound?,
        }

        let subject = format!("container {}", plan.container);
        let _under_way = match &plan.cpus {
            Some(cpus) if cpus.role == CpuRole::Exclusive => {
                let cleared = self.clear_cpus(&cpus.allowed).await;
                cleared.map(|()| None)
            }
            Some(cpus) if cpus.role == CpuRole::Shared => {
                self.begin_shared_start(&planned, &mut plan).await.map(Some)
            }
            _ => Ok(None),
        }
        .map_err(|refusal| refusal.about(subject))?;

        let mut forwarded = Forwarded {
            shim: self,
            planned: &planned,
            is_settled: false,
        };
        let mut reply = forward(call).await?;
        let verified = match reply.code() {
            Code::Ok => self.verify(&planned, &plan, Occasion::Start).await,
            _ => Ok(()),
        };
        forwarded.is_settled = reply.outcome() == Outcome::Known;
        verified?;
        if reply.code() == Code::Ok {
            self.copy_plan(planned.token);
        }
        hold.release(reply.outcome());
        hints::bypassed_wrapper(&mut reply)?;
        hints::devices(&mut reply, &plan)?;
        hints::upgrade(&mut reply, &plan)?;
        Ok(reply)
    }
}

//! StartContainer: tie the plan to the container's id, start it, and see that it was verified.

use cri_shim_oci::plan::CpuRole;
use cri_shim_proto::cri::StartContainerRequest;
use tonic::Code;

use super::{Shim, forward, hints};
use crate::activity;
use crate::proxy::{Reply, UnaryCall};
use crate::refusal::Refusal;

impl Shim {
    pub(super) async fn start(&self, call: UnaryCall) -> Result<Reply, Refusal> {
        let request: StartContainerRequest = call.decode()?;
        let Some(planned) = self.planned(&request.container_id).await? else {
            let reply = forward(call).await?;
            if self.policy().assigns_cpus() {
                // It predates the policy, and may have landed on another's CPUs.
                self.reconcile_soon.notify_one();
            }
            return Ok(reply);
        };
        let mut plan = self.run_dir.plan(planned.token)?;
        activity::is_about(&plan.pod, &plan.container);
        let hold = self.holds.hold(planned.id.to_string());
        self.run_dir.bind(&planned.id, planned.token)?;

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

        let mut reply = forward(call).await?;
        if reply.code() == Code::Ok {
            self.verify_start(&planned, &plan).await?;
        }
        hold.release(reply.outcome());
        hints::bypassed_wrapper(&mut reply)?;
        hints::devices(&mut reply, &plan)?;
        hints::upgrade(&mut reply, &plan)?;
        Ok(reply)
    }
}

//! The shim's own verification at a start, for containers that the wrapper did not verify.

use std::sync::Arc;
use std::time::Duration;

use cri_shim_agent::drift::{Cause, Phase, START_TIMEOUT, Unverified, Verdict};
use cri_shim_agent::plan::Plan;
use cri_shim_agent::refusal::{Kind, Refusal};
use cri_shim_agent::text::joined;
use cri_shim_oci::{ContainerLocation, Receipt, Report, RuntimeId};
use cri_shim_proto::cri::ContainerState;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::limits::report_differences;
use super::{Background, Limits};
use crate::error::CallError;
use crate::machine::Machine;
use crate::metrics::{self, Event};
use crate::node::runtime::Runtime;
use crate::state::plans::{Planned, Plans};

const POLL: Duration = Duration::from_millis(200);

pub(crate) struct Verifier {
    pub runtime: Arc<Runtime>,
    pub machine: Arc<Machine>,
    pub plans: Arc<Plans>,
    pub limits: Arc<Limits>,
    pub background: Background,
}

/// What the kernel shows of a container.
struct Inspection {
    report: Report,
    cgroups_path: String,
    /// How long the container has run, if it is running.
    age: Option<Duration>,
}

impl Verifier {
    /// A container that lacks any part of its plan is stopped, and so has not started.
    pub(crate) async fn verify_start(
        &self,
        planned: &Planned,
        plan: &Plan,
    ) -> Result<(), CallError> {
        // The wrapper may have compared it with its plan already.
        if let Some(mut report) = self.plans.receipt(&planned.id).report {
            return self.act(planned, plan, &mut report, Phase::Starting).await;
        }
        let inspection = self.inspect(&planned.id, plan).await;
        self.act_and_record(planned, plan, inspection, Phase::Starting)
            .await
    }

    /// Verifies a running container whose receipt has no report.
    pub(super) async fn verify_late(
        &self,
        planned: &Planned,
        plan: &Plan,
    ) -> Result<(), CallError> {
        let inspection = self.inspect(&planned.id, plan).await;
        let phase = Phase::Running {
            age: inspection.age,
        };
        self.act_and_record(planned, plan, inspection, phase).await
    }

    /// Follows a start whose outcome nobody waits for any more.
    pub(crate) fn verify_once_started(self: &Arc<Self>, planned: Planned) {
        let this = Arc::clone(self);
        let name = format!("start of {}", planned.id);
        drop(self.background.once(name, Duration::ZERO, async move {
            if let Ok(Err(refusal)) = timeout(START_TIMEOUT, this.follow_start(&planned)).await {
                warn!(id = %planned.id, reason = refusal.to_string(), "not as planned");
            }
        }));
    }

    async fn follow_start(&self, planned: &Planned) -> Result<(), CallError> {
        loop {
            let status = self.runtime.container(planned.id.as_str()).await;
            match status.map(|status| status.map(|status| status.state())) {
                Ok(Some(ContainerState::ContainerRunning)) => break,
                Ok(None | Some(ContainerState::ContainerExited)) => return Ok(()),
                _ => sleep(POLL).await,
            }
        }
        self.plans.copy_soon(planned.token);
        self.verify_start(planned, &self.plans.read(planned)?).await
    }

    async fn act_and_record(
        &self,
        planned: &Planned,
        plan: &Plan,
        inspection: Inspection,
        phase: Phase,
    ) -> Result<(), CallError> {
        let mut report = inspection.report;
        self.act(planned, plan, &mut report, phase).await?;
        // Without a receipt, the next pass tries again.
        if report.unverified.iter().any(Unverified::is_transient) {
            return Ok(());
        }
        let receipt = Receipt {
            report: Some(report),
            cgroups_path: inspection.cgroups_path,
            ..Receipt::default()
        };
        if let Err(error) = self.plans.write_receipt(&planned.id, &receipt) {
            warn!(id = %planned.id, %error, "cannot record verification");
        }
        Ok(())
    }

    /// Carries out the verdict on a report. It fails if the container is stopped.
    async fn act(
        &self,
        planned: &Planned,
        plan: &Plan,
        report: &mut Report,
        phase: Phase,
    ) -> Result<(), CallError> {
        let id = &planned.id;
        match Verdict::of(report.faults(), phase, plan.cpu_role()) {
            Verdict::Stop(faults) => return Err(self.stop(id, plan, faults.join("; ")).await),
            Verdict::ReapplyLimits => self.reapply_limits_or_stop(planned, plan, report).await?,
            Verdict::Leave => {}
        }
        report_differences(plan, &[&report.lacking[..], &report.changed].concat());
        let Plan { pod, container, .. } = plan;
        match Cause::chief_of(&report.unverified) {
            None => debug!(pod, container, %id, "verified"),
            Some(cause) => {
                metrics::count(Event::Unverified(cause));
                let reason = joined(&report.unverified, "; ");
                info!(pod, container, %id, reason, "unverified");
            }
        }
        Ok(())
    }

    /// Stops a starting container whose limits cannot be set.
    async fn reapply_limits_or_stop(
        &self,
        planned: &Planned,
        plan: &Plan,
        report: &mut Report,
    ) -> Result<(), CallError> {
        let faults = match self.limits.reapply(planned).await {
            Ok(()) => return Ok(()),
            Err(faults) if faults.is(Kind::FailedPrecondition) => faults.to_string(),
            Err(error) if report.unheld.is_empty() => {
                let unverified = Unverified::new(Cause::Transient, error);
                report.unverified.push(unverified);
                return Ok(());
            }
            Err(error) => format!(
                "{}, and that cannot be repaired ({error})",
                report.unheld.join("; ")
            ),
        };
        Err(self.stop(&planned.id, plan, faults).await)
    }

    pub(super) async fn stop(&self, id: &RuntimeId, plan: &Plan, faults: String) -> CallError {
        let fate = match self.runtime.stop(id.as_str(), 0).await {
            Ok(()) => "was stopped".to_owned(),
            Err(status) => format!("could not be stopped yet ({})", status.message()),
        };
        let name = &plan.container;
        Refusal::failed_precondition(format!(
            "container {name} did not get what was planned, and {fate}: {faults}"
        ))
        .into()
    }

    async fn inspect(&self, id: &RuntimeId, plan: &Plan) -> Inspection {
        let unverified = match self.runtime.running(id).await {
            Ok(Some(running)) => {
                let container = ContainerLocation {
                    id,
                    pid: running.pid,
                    cgroups_path: &running.cgroups_path,
                };
                return Inspection {
                    report: Report::read(plan, &container, &self.machine.cgroups),
                    cgroups_path: running.cgroups_path,
                    age: Some(running.age),
                };
            }
            _ if !plan.verifiable => Unverified::unknown_handler(),
            Ok(None) => Unverified::exited(),
            Err(status) => Unverified::new(Cause::Transient, status.message()),
        };
        Inspection {
            report: Report::unverified(unverified),
            cgroups_path: String::new(),
            age: None,
        }
    }
}

//! The shim's own verification at a start, for containers that the wrapper did not verify.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cri_shim_agent::cpu::CpuRole;
use cri_shim_agent::drift::{Occasion, START_TIMEOUT};
use cri_shim_agent::refusal::{Kind, Refusal};
use cri_shim_oci::{ContainerLocation, Plan, Receipt, Report, RuntimeId};
use cri_shim_proto::cri::ContainerState;
use nix::errno::Errno;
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

pub struct Verifier {
    pub runtime: Arc<Runtime>,
    pub machine: Arc<Machine>,
    pub plans: Arc<Plans>,
    pub limits: Arc<Limits>,
    pub background: Background,
}

impl Verifier {
    /// A container that lacks any part of its plan is stopped, and so has not started.
    pub async fn verify_start(&self, planned: &Planned, plan: &Plan) -> Result<(), CallError> {
        self.verify(planned, plan, |_| Occasion::Start).await
    }

    /// A crash may have come between a container's start and its verification.
    pub(super) async fn catch_up(&self, planned: &Planned, plan: &Plan) -> Result<(), CallError> {
        match self.start_report(&planned.id) {
            Some(_) => Ok(()),
            None => self.verify(planned, plan, Occasion::Later).await,
        }
    }

    /// For a start whose outcome nobody waits for any more.
    pub fn verify_once_started(self: &Arc<Self>, planned: Planned) {
        let (this, name) = (Arc::clone(self), format!("start of {}", planned.id));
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

    /// What was found at the container's start, if it has been verified.
    fn start_report(&self, id: &RuntimeId) -> Option<Report> {
        self.plans.run_dir().receipt(id).ok()??.report
    }

    /// Compares a started container with its plan, unless the wrapper has.
    async fn verify(
        &self,
        planned: &Planned,
        plan: &Plan,
        at_age: fn(Option<Duration>) -> Occasion,
    ) -> Result<(), CallError> {
        let (id, pod, container) = (&planned.id, &plan.pod, &plan.container);
        let (mut report, receipt, age) = match self.start_report(id) {
            Some(report) => (report, None, None),
            None => match self.inspect(id, plan).await {
                Ok((receipt, age)) => (
                    receipt.report.clone().unwrap_or_default(),
                    Some(receipt),
                    age,
                ),
                // No receipt is written, so the next reconciliation tries again.
                Err(error) => (Report::unverified(error.to_string()), None, None),
            },
        };
        let (occasion, mut faults) = (at_age(age), report.unisolated.clone());
        if occasion.stops_for_a_lack() {
            faults.append(&mut report.lacking);
        }
        if !faults.is_empty() {
            return Err(self.stop(id, plan, faults.join("; ")).await);
        }
        if occasion == Occasion::Start {
            self.settle_limits(planned, plan, &mut report).await?;
        }
        report_differences(plan, &[&report.lacking[..], &report.changed].concat());
        match report.unverified.join("; ") {
            reason if reason.is_empty() => debug!(pod, container, %id, "verified"),
            reason => {
                metrics::count(Event::Unverified(cause(plan, &report)));
                info!(pod, container, %id, reason, "unverified");
            }
        }
        let receipt = receipt.filter(|_| !met_a_shortage(&report));
        if let Some(Err(error)) =
            receipt.map(|receipt| self.plans.run_dir().write_receipt(id, &receipt))
        {
            warn!(%id, %error, "cannot record verification");
        }
        Ok(())
    }

    /// Stops a starting container whose limits cannot be set.
    async fn settle_limits(
        &self,
        planned: &Planned,
        plan: &Plan,
        report: &mut Report,
    ) -> Result<(), CallError> {
        // CPUs may have come free while it started.
        if plan.cpu_role() != Some(CpuRole::Shared) && report.unheld.is_empty() {
            return Ok(());
        }
        let faults = match self.limits.hold(planned).await {
            Ok(()) => return Ok(()),
            Err(faults) if faults.is(Kind::FailedPrecondition) => faults.to_string(),
            Err(error) if report.unheld.is_empty() => {
                report.unverified.push(error.to_string());
                return Ok(());
            }
            Err(error) => format!(
                "{}, and that cannot be mended ({error})",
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

    /// With how long the container has run.
    async fn inspect(
        &self,
        id: &RuntimeId,
        plan: &Plan,
    ) -> Result<(Receipt, Option<Duration>), CallError> {
        let Some(running) = self.runtime.running(id).await? else {
            let receipt = Receipt {
                report: Some(Report::unverified(Report::EXITED)),
                ..Receipt::default()
            };
            return Ok((receipt, None));
        };
        let container = ContainerLocation {
            id,
            pid: running.pid,
            cgroups_path: &running.cgroups_path,
        };
        let receipt = Receipt {
            report: Some(Report::read(plan, &container, &self.machine.cgroups)),
            cgroups_path: running.cgroups_path,
            ..Receipt::default()
        };
        Ok((receipt, Some(running.age)))
    }
}

/// The metric's label for an unverified container.
fn cause(plan: &Plan, report: &Report) -> &'static str {
    if !plan.verifiable {
        "handler"
    } else if report
        .unverified
        .iter()
        .any(|why| why.ends_with(Report::EXITED))
    {
        "exited"
    } else {
        "unreadable"
    }
}

/// Such a verification leaves no receipt, so that the next reconciliation repeats it.
fn met_a_shortage(report: &Report) -> bool {
    let shortages = [Errno::EMFILE, Errno::ENFILE, Errno::ENOMEM].map(io::Error::from);
    let is_shortage = |why: &String| shortages.iter().any(|s| why.ends_with(&s.to_string()));
    report.unverified.iter().any(is_shortage)
}

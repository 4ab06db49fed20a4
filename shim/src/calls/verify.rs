//! The shim's own read-back at a start, for containers that the wrapper did not verify.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cri_shim_oci::plan::CpuRole;
use cri_shim_oci::{Plan, Receipt, Report, RuntimeId, Whereabouts};
use cri_shim_proto::cri::ContainerState;
use nix::errno::Errno;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::Shim;
use super::limits::{Parts, report_differences};
use crate::metrics::{self, Event};
use crate::plans::Planned;
use crate::refusal::Refusal;
use crate::threads::DISK;

/// The kubelet's own limit for a start. A container no older than this is taken to be starting.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// A container that lacks any part of its plan is stopped, and so has not started.
    Start,
    /// It is stopped if it lacks its isolation, or has only just started without its devices.
    Later,
}

impl Shim {
    /// The findings of the read-back at the container's start, if there has been one.
    pub(super) fn start_report(&self, id: &RuntimeId) -> Option<Report> {
        self.run_dir.receipt(id).ok()??.report
    }

    /// For a start whose outcome nobody waits for any more.
    pub(super) fn verify_once_started(self: &Arc<Self>, planned: Planned) {
        let Some(alone) = self.jobs.try_lock(&format!("start of {}", planned.id)) else {
            return;
        };
        let shim = Arc::clone(self);
        DISK.spawn(async move {
            let _alone = alone;
            if let Ok(Err(refusal)) = timeout(START_TIMEOUT, shim.follow_start(&planned)).await {
                warn!(id = %planned.id, reason = refusal.to_string(), "not as planned");
            }
        });
    }

    async fn follow_start(self: &Arc<Self>, planned: &Planned) -> Result<(), Refusal> {
        loop {
            let status = self.runtime.container(planned.id.as_str()).await;
            match status.map(|status| status.map(|status| status.state())) {
                Ok(Some(ContainerState::ContainerRunning)) => break,
                Ok(None | Some(ContainerState::ContainerExited)) => return Ok(()),
                _ => sleep(POLL).await,
            }
        }
        self.copy_plan(planned.token);
        (self.verify(planned, &self.plans.read(planned)?, Occasion::Start)).await
    }

    /// Compares a started container with its plan, unless the wrapper has.
    pub(super) async fn verify(
        &self,
        planned: &Planned,
        plan: &Plan,
        occasion: Occasion,
    ) -> Result<(), Refusal> {
        let (id, pod, container) = (&planned.id, &plan.pod, &plan.container);
        let (mut report, receipt, age) = match self.start_report(id) {
            Some(report) => (report, None, None),
            None => match self.read_back(id, plan).await {
                Ok((receipt, age)) => (
                    receipt.report.clone().unwrap_or_default(),
                    Some(receipt),
                    age,
                ),
                // No receipt is written, so the next reconciliation tries again.
                Err(error) => (Report::unverified(error.to_string()), None, None),
            },
        };
        let mut faults = report.unisolated.clone();
        if occasion == Occasion::Start || age.is_some_and(|age| age < START_TIMEOUT) {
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
        if let Some(Err(error)) = receipt.map(|receipt| self.run_dir.write_receipt(id, &receipt)) {
            warn!(%id, %error, "cannot record the read-back");
        }
        Ok(())
    }

    /// Stops a starting container whose limits cannot be set.
    async fn settle_limits(
        &self,
        planned: &Planned,
        plan: &Plan,
        report: &mut Report,
    ) -> Result<(), Refusal> {
        // CPUs may have come free while it started.
        let is_shared = (plan.cpus.as_ref()).is_some_and(|cpus| cpus.role == CpuRole::Shared);
        if !is_shared && report.unheld.is_empty() {
            return Ok(());
        }
        let faults = match self.hold_limits(planned, Parts::All).await {
            Ok(()) => return Ok(()),
            Err(Refusal::Unmet(faults)) => faults,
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

    async fn stop(&self, id: &RuntimeId, plan: &Plan, faults: String) -> Refusal {
        let fate = match self.runtime.stop(id.as_str(), 0).await {
            Ok(()) => "was stopped".to_owned(),
            Err(status) => format!("could not be stopped yet ({})", status.message()),
        };
        let name = &plan.container;
        Refusal::Unmet(format!(
            "container {name} did not get what was planned, and {fate}: {faults}"
        ))
    }

    /// With how long the container has run.
    async fn read_back(
        &self,
        id: &RuntimeId,
        plan: &Plan,
    ) -> Result<(Receipt, Option<Duration>), Refusal> {
        let Some(running) = self.runtime.running(id).await? else {
            let receipt = Receipt {
                report: Some(Report::unverified(Report::EXITED)),
                ..Receipt::default()
            };
            return Ok((receipt, None));
        };
        let container = Whereabouts {
            id,
            pid: running.pid,
            cgroups_path: &running.cgroups_path,
        };
        let receipt = Receipt {
            report: Some(Report::read(plan, &container, &self.node.cgroups)),
            pid_file: None,
            cgroups_path: running.cgroups_path,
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

/// Such a read-back leaves no receipt, so that the next reconciliation repeats it.
fn met_a_shortage(report: &Report) -> bool {
    let shortages = [Errno::EMFILE, Errno::ENFILE, Errno::ENOMEM].map(io::Error::from);
    let is_shortage = |why: &String| shortages.iter().any(|s| why.ends_with(&s.to_string()));
    report.unverified.iter().any(is_shortage)
}

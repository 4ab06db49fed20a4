//! The shim's own read-back at a start, for containers that the wrapper did not verify.

use std::io;

use cri_shim_oci::plan::CpuRole;
use cri_shim_oci::{Plan, Receipt, Report, RuntimeId, Whereabouts};
use nix::errno::Errno;
use tracing::{debug, info, warn};

use super::limits::{Parts, report_differences};
use super::{Planned, Shim};
use crate::refusal::{Refusal, blocking};

impl Shim {
    /// The findings of the read-back at the container's start, if there has been one.
    pub(super) fn start_report(&self, id: &RuntimeId) -> Option<Report> {
        self.run_dir.receipt(id).ok()??.report
    }

    /// Stops a started container that lacks its isolation or devices, or whose limits cannot be set.
    pub(super) async fn verify_start(&self, planned: &Planned, plan: &Plan) -> Result<(), Refusal> {
        let (id, pod, container) = (&planned.id, &plan.pod, &plan.container);
        let (mut report, receipt) = match self.start_report(id) {
            Some(report) => (report, None),
            None => match self.read_back(id, plan.clone()).await {
                Ok(receipt) => (receipt.report.clone().unwrap_or_default(), Some(receipt)),
                // No receipt is written, so the next reconciliation tries again.
                Err(error) => (Report::unverified(error.to_string()), None),
            },
        };
        if !report.lacking.is_empty() {
            return Err(self.stop(id, plan, report.lacking.join("; ")).await);
        }
        // CPUs may have come free while it started.
        let is_shared = plan
            .cpus
            .as_ref()
            .is_some_and(|cpus| cpus.role == CpuRole::Shared);
        if is_shared || !report.unheld.is_empty() {
            match self.hold_limits(planned, Parts::All).await {
                Ok(()) => {}
                Err(Refusal::Unmet(faults)) => return Err(self.stop(id, plan, faults).await),
                Err(error) if report.unheld.is_empty() => report.unverified.push(error.to_string()),
                Err(error) => {
                    let faults = report.unheld.join("; ");
                    let faults = format!("{faults}, and that cannot be mended ({error})");
                    return Err(self.stop(id, plan, faults).await);
                }
            }
        }
        report_differences(plan, &report.changed);
        match report.unverified.join("; ") {
            reason if reason.is_empty() => debug!(pod, container, %id, "verified"),
            reason => info!(pod, container, %id, reason, "unverified"),
        }
        let receipt = receipt.filter(|_| !met_a_shortage(&report));
        if let Some(Err(error)) = receipt.map(|receipt| self.run_dir.write_receipt(id, &receipt)) {
            warn!(%id, %error, "cannot record the read-back");
        }
        Ok(())
    }

    async fn stop(&self, id: &RuntimeId, plan: &Plan, faults: String) -> Refusal {
        let fate = match self.runtime.kill(id).await {
            Ok(()) => "was stopped".to_owned(),
            Err(status) => format!("could not be stopped yet ({})", status.message()),
        };
        let name = &plan.container;
        Refusal::Unmet(format!(
            "container {name} did not get what was planned, and {fate}: {faults}"
        ))
    }

    async fn read_back(&self, id: &RuntimeId, plan: Plan) -> Result<Receipt, Refusal> {
        let Some(running) = self.runtime.running(id).await? else {
            return Ok(Receipt {
                report: Some(Report::unverified("it is not running")),
                ..Receipt::default()
            });
        };
        let (id, cgroups) = (id.clone(), self.node.cgroups.clone());
        blocking(move || {
            let container = Whereabouts {
                id: &id,
                pid: running.pid,
                cgroups_path: &running.cgroups_path,
            };
            Receipt {
                report: Some(Report::read(&plan, &container, &cgroups)),
                pid_file: None,
                cgroups_path: running.cgroups_path,
            }
        })
        .await
    }
}

/// Such a read-back leaves no receipt, so that the next reconciliation repeats it.
fn met_a_shortage(report: &Report) -> bool {
    let shortages = [Errno::EMFILE, Errno::ENFILE, Errno::ENOMEM].map(io::Error::from);
    let is_shortage = |why: &String| shortages.iter().any(|s| why.ends_with(&s.to_string()));
    report.unverified.iter().any(is_shortage)
}

//! Keeps a running container's limits as planned: bring the plan up to date, read the kernel, and
//! send an update where they differ.
//!
//! No lock is held across an update. One that crosses a newer one is found by the next round, which
//! reads the plan afresh.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use cri_shim_agent::cpu::CpuRole;
use cri_shim_agent::decide::Update;
use cri_shim_agent::drift::{Limit, Step};
use cri_shim_agent::plan::{Part, Plan};
use cri_shim_agent::policy::Feature;
use cri_shim_agent::{Labels, Refusal};
use cri_shim_oci::{Receipt, Report, RuntimeId};
use cri_shim_proto::cri::LinuxContainerResources;
use tracing::{info, warn};

use crate::edits::Edits;
use crate::error::CallError;
use crate::machine::Machine;
use crate::metrics::{self, Event};
use crate::node::pod_watch::PodWatch;
use crate::node::runtime::Runtime;
use crate::state::plans::{Planned, Plans};
use crate::sync::lock;

/// Enough for a repair that crosses one other update.
const UPDATES: usize = 2;

pub(crate) struct Limits {
    pub runtime: Arc<Runtime>,
    pub machine: Arc<Machine>,
    pub pods: Arc<PodWatch>,
    pub plans: Arc<Plans>,
    pub edits: Arc<Edits>,
    pub(crate) in_flight: InFlight,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parts {
    All,
    Cpus,
}

/// The containers whose limits are being looked at.
#[derive(Default)]
pub(crate) struct InFlight(Mutex<HashMap<RuntimeId, Weak<()>>>);

/// How a container's limits stand against its plan.
#[derive(Default)]
struct Drift {
    /// What would set them right; empty if nothing needs setting.
    update: LinuxContainerResources,
    /// The names of the parts that another has changed.
    repaired: Vec<&'static str>,
    is_replanned: bool,
    faults: Vec<String>,
    differences: Vec<String>,
}

impl Drift {
    fn needs_update(&self) -> bool {
        self.update != LinuxContainerResources::default()
    }
}

impl InFlight {
    /// Returns a visit, which lasts until it is dropped, and whether it is the container's only one.
    fn begin(&self, id: &RuntimeId) -> (Arc<()>, bool) {
        let mut visits = lock(&self.0);
        visits.retain(|_, visit| visit.strong_count() > 0);
        if let Some(visit) = visits.get(id).and_then(Weak::upgrade) {
            return (visit, false);
        }
        let visit = Arc::new(());
        visits.insert(id.clone(), Arc::downgrade(&visit));
        (visit, true)
    }
}

impl Limits {
    /// Reapplies the limits, unless `plan`, the kernel and `receipt` show that nothing has changed.
    /// In that usual case it reads no file of the shim's.
    pub(super) async fn verify(
        &self,
        planned: &Planned,
        plan: &Plan,
        receipt: &Receipt,
    ) -> Result<(), CallError> {
        if !plan.parts().any(Part::is_limit) {
            return Ok(());
        }
        let Some(cgroups_path) = self.cgroups_path(&planned.id, receipt).await? else {
            return Ok(());
        };
        let mut current = plan.clone();
        let replanned = self.replan(planned, &mut current, Parts::All).await;
        let drift = self.drift(plan, plan, &cgroups_path, Parts::All, true);
        let report = receipt.report.as_ref();
        let is_recorded = report.is_some_and(|report| records(report, &drift.differences));
        if replanned.is_ok() && current == *plan && !drift.needs_update() && is_recorded {
            return Ok(());
        }
        self.reapply(planned).await
    }

    /// Fails with a failed precondition if the kernel will not hold a value that the shim set.
    pub(crate) async fn reapply(&self, planned: &Planned) -> Result<(), CallError> {
        self.reapply_parts(planned, Parts::All).await
    }

    pub(super) async fn reapply_parts(
        &self,
        planned: &Planned,
        parts: Parts,
    ) -> Result<(), CallError> {
        // What another visit is about to set is no drift.
        let (_visit, is_alone) = self.in_flight.begin(&planned.id);
        let mut told = self.plans.read(planned)?;
        if !told.parts().any(Part::is_limit) {
            return Ok(());
        }
        let Some(cgroups_path) = self
            .cgroups_path(&planned.id, &self.plans.receipt(&planned.id))
            .await?
        else {
            return Ok(());
        };
        let mut failure = String::new();
        for round in 0.. {
            let plan = self.refresh(planned, parts).await?;
            let drift = self.drift(&plan, &told, &cgroups_path, parts, round == 0);
            if !drift.needs_update() {
                self.record_differences(&planned.id, &plan, drift.differences);
                break;
            }
            let Plan { pod, container, .. } = &plan;
            let faults = drift.faults.join("; ");
            if round == UPDATES {
                // Where the kernel agrees, the plan is merely changing under us.
                if faults.is_empty() || self.has_exited(&planned.id).await? {
                    break;
                }
                return Err(Refusal::failed_precondition(format!(
                    "{faults}, and an update does not repair that{failure}"
                ))
                .into());
            }
            if is_alone && round == 0 {
                for feature in drift.repaired {
                    metrics::count(Event::Repair(feature));
                    warn!(pod, container, feature, faults, "repairing");
                }
            }
            if drift.is_replanned {
                info!(pod, container, plan = plan.to_string(), "updated");
            }
            match self.runtime.update(&planned.id, drift.update).await {
                Ok(()) => told = plan,
                Err(status) => failure = format!(" ({})", status.message()),
            }
        }
        Ok(())
    }

    /// The kernel knows of an exit before the runtime's status does.
    async fn has_exited(&self, id: &RuntimeId) -> Result<bool, CallError> {
        let is_gone = |pid| !Path::new(&format!("/proc/{pid}")).exists();
        let running = self.runtime.running(id).await?;
        Ok(running.is_none_or(|running| running.pid.is_some_and(is_gone)))
    }

    /// `told` is the plan as the runtime last heard of it.
    fn drift(
        &self,
        plan: &Plan,
        told: &Plan,
        cgroups_path: &str,
        parts: Parts,
        is_first: bool,
    ) -> Drift {
        let update_for = |feature, plan: &Plan| {
            let mut update = LinuxContainerResources::default();
            plan.add_limit(feature, &mut update);
            update
        };
        let mut drift = Drift::default();
        for feature in [Feature::Swap, Feature::Cpu] {
            let report = Report::read_limits_named(
                plan,
                |name| name == feature.name(),
                cgroups_path,
                &self.machine.cgroups,
            );
            let differs = !report.changed.is_empty();
            drift.differences.extend(report.changed);
            if parts == Parts::Cpus && feature != Feature::Cpu {
                continue;
            }
            // A crash may have come between the widening of a shared container's plan and its update.
            let is_shared = feature == Feature::Cpu && plan.cpu_role() == Some(CpuRole::Shared);
            let limit = Limit {
                is_replanned: update_for(feature, plan) != update_for(feature, told),
                is_unheld: !report.unheld.is_empty(),
                may_lag: is_first && differs && is_shared,
            };
            drift.faults.extend(report.unheld);
            match limit.step() {
                Step::Leave => continue,
                Step::Resend => {}
                Step::Update => drift.is_replanned = true,
                Step::Repair => drift.repaired.push(feature.name()),
            }
            plan.add_limit(feature, &mut drift.update);
        }
        drift
    }

    /// Brings the stored plan up to date, and returns it.
    pub(super) async fn refresh(&self, planned: &Planned, parts: Parts) -> Result<Plan, CallError> {
        let _lock = self.plans.lock(&planned.id).await;
        let stored = self.plans.read(planned)?;
        let mut plan = stored.clone();
        match self.replan(planned, &mut plan, parts).await {
            // The other parts are still kept as planned.
            Err(error) if parts == Parts::All => warn!(
                pod = plan.pod,
                container = plan.container,
                reason = error.to_string(),
                "cannot bring all of its plan up to date"
            ),
            replanned => replanned?,
        }
        if plan != stored {
            self.plans.write(planned, &plan)?;
        }
        Ok(plan)
    }

    /// Takes in what has changed around the container: other containers' exclusive CPUs, and a
    /// resize of which only the API server has told.
    async fn replan(
        &self,
        planned: &Planned,
        plan: &mut Plan,
        parts: Parts,
    ) -> Result<(), CallError> {
        let facts = self.pods.get(&plan.pod_uid);
        let update = Update {
            resources: &LinuxContainerResources::default(),
            annotations: &Labels::new(),
            labels: &planned.labels,
            manifest: facts
                .as_deref()
                .filter(|pod| pod.settled && parts == Parts::All),
        };
        let replanned = self.edits.update_plan(update, plan).await;
        if plan.swap.is_some() && facts.is_none() {
            self.pods.missed();
        }
        replanned
    }

    /// Returns `None` for a container that has never run.
    pub(super) async fn cgroups_path(
        &self,
        id: &RuntimeId,
        receipt: &Receipt,
    ) -> Result<Option<String>, CallError> {
        if !receipt.cgroups_path.is_empty() {
            return Ok(Some(receipt.cgroups_path.clone()));
        }
        let running = self.runtime.running(id).await?;
        Ok(running.map(|running| running.cgroups_path))
    }

    /// Reports what another, such as an NRI plugin, has changed. The receipt keeps it from being
    /// reported again at every pass.
    fn record_differences(&self, id: &RuntimeId, plan: &Plan, changed: Vec<String>) {
        let mut receipt = self.plans.receipt(id);
        if let Some(report) = &mut receipt.report
            && !records(report, &changed)
        {
            report_differences(plan, &changed);
            report.changed = changed;
            report.unheld.clear();
            // If this write fails, the differences are only reported once more.
            let _ = self.plans.write_receipt(id, &receipt);
        }
    }
}

/// Whether a receipt's report has these differences, and no fault that has since been repaired.
fn records(report: &Report, differences: &[String]) -> bool {
    report.changed == differences && report.unheld.is_empty()
}

pub(super) fn report_differences(plan: &Plan, changed: &[String]) {
    if !changed.is_empty() {
        metrics::count(Event::Difference);
        warn!(
            pod = plan.pod,
            container = plan.container,
            differences = changed.join("; "),
            "differs from its plan"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_visit_is_alone_unless_one_to_the_same_container_lasts() {
        let visits = InFlight::default();
        let begin = |id: &str| visits.begin(&id.parse().unwrap());
        let first = begin("a");
        let second = begin("a");
        let other = begin("b");
        assert_eq!([first.1, second.1, other.1], [true, false, true]);
        drop(first);
        assert!(!begin("a").1);
        drop(second);
        assert!(begin("a").1);
    }
}

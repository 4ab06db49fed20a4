//! Keeps a running container's swap and CPUs as planned: bring the plan up to date, read the
//! kernel, and send an update where they differ.
//!
//! No lock is held across an update. An update that crosses a newer one is found by the next round, which reads the
//! plan afresh.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use cri_shim_oci::plan::{CpuRole, SWAP_MAX, SwapControl};
use cri_shim_oci::{Plan, Report, RuntimeId};
use cri_shim_proto::cri::LinuxContainerResources;
use tracing::{info, warn};

use super::Shim;
use crate::features::Update;
use crate::holds::lock;
use crate::metrics::{self, Event};
use crate::plans::Planned;
use crate::refusal::Refusal;
use crate::runtime::Labels;

/// Enough for a repair that crosses one other update.
const UPDATES: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parts {
    All,
    Cpus,
}

/// The containers whose limits are being looked at.
#[derive(Default)]
pub(super) struct Visits(Mutex<HashMap<RuntimeId, Weak<()>>>);

impl Visits {
    /// A visit, which lasts until it is dropped, and whether it is the container's only one.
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

impl Shim {
    /// Fails with [`Refusal::Unmet`] if the kernel will not hold a value that the shim set.
    pub(super) async fn hold_limits(&self, planned: &Planned, parts: Parts) -> Result<(), Refusal> {
        // What another visit is about to set is no drift.
        let (_visit, is_alone) = self.visits.begin(&planned.id);
        let mut told = self.plans.read(planned)?;
        if told.swap.is_none() && told.cpus.is_none() {
            return Ok(());
        }
        let Some(cgroups_path) = self.cgroups_path(&planned.id).await? else {
            return Ok(());
        };
        let mut failure = String::new();
        for round in 0.. {
            let plan = self.refresh(planned, parts).await?;
            let [swap, cpus] = self.read_limits(&plan, &cgroups_path);
            let is_shared = plan
                .cpus
                .as_ref()
                .is_some_and(|c| c.role == CpuRole::Shared);
            let (new_swap, new_cpus) = (
                swap_of(&plan) != swap_of(&told),
                cpus_of(&plan) != cpus_of(&told),
            );
            let tell_swap = parts == Parts::All && (new_swap || !swap.unheld.is_empty());
            // A crash may have come between the plan's widening and the update.
            let may_widen = round == 0 && is_shared && !cpus.changed.is_empty();
            let tell_cpus = new_cpus || may_widen || !cpus.unheld.is_empty();
            if !tell_swap && !tell_cpus {
                self.record_differences(&planned.id, &plan, [swap.changed, cpus.changed].concat());
                break;
            }
            let faults = [&swap.unheld[..], &cpus.unheld].concat().join("; ");
            if round == UPDATES {
                // Where the kernel agrees, the plan is merely changing under us.
                if faults.is_empty() || self.runtime.running(&planned.id).await?.is_none() {
                    break;
                }
                return Err(Refusal::Unmet(format!(
                    "{faults}, and an update does not mend that{failure}"
                )));
            }

            let (pod, container) = (&plan.pod, &plan.container);
            for (feature, is_repair) in [
                ("swap", tell_swap && !new_swap),
                ("cpu", !cpus.unheld.is_empty() && !new_cpus),
            ] {
                if is_repair && is_alone && round == 0 {
                    metrics::count(Event::Repair(feature));
                    warn!(pod, container, feature, faults, "repairing");
                }
            }
            if new_swap || new_cpus {
                info!(pod, container, plan = plan.to_string(), "updated");
            }
            let mut resources = if tell_swap {
                swap_of(&plan)
            } else {
                LinuxContainerResources::default()
            };
            if tell_cpus {
                resources.cpuset_cpus = cpus_of(&plan);
            }
            match self.runtime.update(&planned.id, resources).await {
                Ok(()) => told = plan,
                Err(status) => failure = format!(" ({})", status.message()),
            }
        }
        Ok(())
    }

    /// The stored plan, after what has changed around the container since: other containers'
    /// exclusive CPUs, and a resize of which only the API server has told.
    pub(super) async fn refresh(&self, planned: &Planned, parts: Parts) -> Result<Plan, Refusal> {
        let _lock = self.plans.lock(&planned.id).await;
        let stored = self.plans.read(planned)?;
        let facts = self
            .pods
            .as_ref()
            .and_then(|watch| watch.get(&stored.pod_uid));
        let update = Update {
            resources: &LinuxContainerResources::default(),
            annotations: &Labels::new(),
            labels: &planned.labels,
            facts: facts
                .as_deref()
                .filter(|pod| pod.settled && parts == Parts::All),
        };
        let mut plan = stored.clone();
        match self.features.plan_update(update, &mut plan) {
            // The other parts are still held.
            Err(error) if parts == Parts::All => {
                let (pod, container, reason) = (&plan.pod, &plan.container, error.to_string());
                warn!(
                    pod,
                    container, reason, "cannot bring all of its plan up to date"
                );
            }
            updated => updated?,
        }
        if plan.swap.is_some() && facts.is_none() {
            self.awaits_pods.store(true, Ordering::Relaxed);
        }
        if plan != stored {
            self.plans.write(planned, &plan)?;
        }
        Ok(plan)
    }

    /// `None` for a container that has never run.
    pub(super) async fn cgroups_path(&self, id: &RuntimeId) -> Result<Option<String>, Refusal> {
        match self.run_dir.receipt(id) {
            Ok(Some(receipt)) if !receipt.cgroups_path.is_empty() => Ok(Some(receipt.cgroups_path)),
            _ => Ok(self
                .runtime
                .running(id)
                .await?
                .map(|running| running.cgroups_path)),
        }
    }

    /// A report on swap, and one on CPUs.
    fn read_limits(&self, plan: &Plan, cgroups_path: &str) -> [Report; 2] {
        let parts = [(plan.swap.clone(), None), (None, plan.cpus.clone())];
        parts.map(|(swap, cpus)| {
            let part = Plan {
                swap,
                cpus,
                ..Plan::default()
            };
            Report::read_limits(&part, cgroups_path, &self.node.cgroups)
        })
    }

    /// Reports what another, such as an NRI plugin, has changed. The receipt keeps it from being
    /// reported again at every pass.
    fn record_differences(&self, id: &RuntimeId, plan: &Plan, changed: Vec<String>) {
        let Ok(Some(mut receipt)) = self.run_dir.receipt(id) else {
            return;
        };
        let Some(report) = &mut receipt.report else {
            return;
        };
        if report.changed != changed || !report.unheld.is_empty() {
            report_differences(plan, &changed);
            (report.changed, report.unheld) = (changed, Vec::new());
            // Without it they are only reported once more.
            let _ = self.run_dir.write_receipt(id, &receipt);
        }
    }
}

pub(super) fn report_differences(plan: &Plan, changed: &[String]) {
    if !changed.is_empty() {
        metrics::count(Event::Difference);
        let (pod, container, differences) = (&plan.pod, &plan.container, changed.join("; "));
        warn!(pod, container, differences, "differs from its plan");
    }
}

/// An update that sets the plan's swap and nothing else.
fn swap_of(plan: &Plan) -> LinuxContainerResources {
    let mut resources = LinuxContainerResources::default();
    match plan.held_swap() {
        Some(swap) if swap.control == SwapControl::V2 => {
            resources.unified.insert(SWAP_MAX.into(), swap.text());
        }
        Some(swap) => {
            let limit = swap.facts.memory_limit.unwrap_or_default();
            let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(-1);
            resources.memory_limit_in_bytes = signed(limit);
            resources.memory_swap_limit_in_bytes = signed(limit.saturating_add(swap.bytes));
        }
        None => {}
    }
    resources
}

pub(super) fn cpus_of(plan: &Plan) -> String {
    plan.cpus
        .as_ref()
        .map(|cpus| cpus.allowed.to_string())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_visit_is_alone_unless_one_to_the_same_container_lasts() {
        let visits = Visits::default();
        let begin = |id: &str| visits.begin(&id.parse().unwrap());
        let (first, second, other) = (begin("a"), begin("a"), begin("b"));
        assert_eq!([first.1, second.1, other.1], [true, false, true]);
        drop(first);
        assert!(!begin("a").1);
        drop(second);
        assert!(begin("a").1);
    }
}

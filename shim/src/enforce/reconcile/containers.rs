//! The passes that visit every running container.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cri_shim_agent::plan::{PLAN_LABEL, Plan};
use cri_shim_oci::PlanToken;
use cri_shim_proto::cri::{Container, ContainerState};
use tracing::warn;

use super::Reconciler;
use super::workers::visit_each;
use crate::error::CallError;
use crate::node::snapshot::{RuntimeSnapshot, is_running};

/// Each of these containers needs an update, which is a runc process.
const WIDENED_AT_ONCE: usize = 4;

impl Reconciler {
    /// `collectors` end first, since they restore the files that verification reads.
    pub(super) async fn verify_containers(self: Arc<Self>, collectors: impl Future) {
        let listing = self.list_for_verification(collectors);
        let Some(Some(snapshot)) = self.background.attempt("containers", listing).await else {
            return;
        };
        let visit = move |container| Arc::clone(&self).verify_and_copy(container);
        visit_each(snapshot.into_running(), 1, visit).await;
    }

    /// Gives the shared containers the exclusive CPUs that have been freed.
    pub(super) async fn widen_shared_containers(self: Arc<Self>) {
        let listing = async { Ok(self.runtime.snapshot().await?.with_containers().await?) };
        let Some(snapshot) = self.background.attempt("shared CPUs", listing).await else {
            return;
        };
        let visit = move |container| Arc::clone(&self).widen(container);
        visit_each(snapshot.into_running(), WIDENED_AT_ONCE, visit).await;
    }

    /// Returns `None` on a node where no container can have a plan.
    async fn list_for_verification(
        &self,
        collectors: impl Future,
    ) -> Result<Option<Arc<RuntimeSnapshot>>, CallError> {
        let mut snapshot = self.plans.sweep(&self.runtime).await?;
        collectors.await;
        if snapshot.is_none() && !self.plans.are_none() {
            snapshot = self.plans.sweep(&self.runtime).await?;
        }
        if snapshot.is_none() && self.may_have_lost_all_plans().await {
            snapshot = Some(self.runtime.snapshot().await?);
        }
        let Some(snapshot) = snapshot else {
            return Ok(None);
        };
        let containers = snapshot.containers().await?;
        if !self.has_listed.swap(true, Ordering::Relaxed) {
            for container in containers {
                self.follow_if_starting(container);
            }
        }
        let running = Vec::from_iter(containers.iter().filter(|container| is_running(container)));
        let names_a_plan = |container: &&Container| container.labels.contains_key(PLAN_LABEL);
        self.saw_no_plans
            .store(!running.iter().any(names_a_plan), Ordering::Relaxed);
        self.unreadable_plans.forget_all_but(&running);
        Ok(Some(snapshot))
    }

    /// Without any file, only the runtime's list shows the containers that had a plan.
    async fn may_have_lost_all_plans(&self) -> bool {
        let may_have_planned =
            !self.saw_no_plans.load(Ordering::Relaxed) && !self.config.get().policy().is_off();
        may_have_planned || !self.edits.id_ranges.are_none().await
    }

    /// The last shim may have forwarded this container's start.
    fn follow_if_starting(&self, container: &Container) {
        if container.state() == ContainerState::ContainerCreated
            && let Ok(Some(planned)) = self.plans.find(&container.id, &container.labels)
            && matches!(self.plans.run_dir().binding(&planned.id), Ok(Some(_)))
        {
            self.verifier.verify_once_started(planned);
        }
    }

    async fn verify_and_copy(self: Arc<Self>, container: Container) {
        let name = job_name(&container);
        let this = Arc::clone(&self);
        let work = async move {
            let verified = this.verify(&container).await;
            Ok(unless_failed(&container, verified).flatten())
        };
        // The copy is no part of the job, so that a hung `state_dir` keeps no container from the
        // next pass.
        if let Some(Some((token, plan))) = self.background.job_in_this_task(name, work).await {
            self.plans.copy_unless_same(token, &plan);
        }
    }

    async fn widen(self: Arc<Self>, container: Container) {
        let name = job_name(&container);
        let conflicts = Arc::clone(&self.cpuset_conflicts);
        let work = async move {
            unless_failed(&container, conflicts.fit_to_shared_cpus(&container).await);
            Ok(())
        };
        self.background.job_in_this_task(name, work).await;
    }

    /// Returns the container's plan, which is read only once if all is as planned.
    async fn verify(&self, container: &Container) -> Result<Option<(PlanToken, Plan)>, CallError> {
        // This comes first, since adoption gives a container whose plan is lost a plan of CPUs alone.
        let mut found = None;
        if let Some(planned) = self.plans.find(&container.id, &container.labels)? {
            match self.plans.read_with_source(&planned) {
                Ok((plan, source)) => found = Some((planned, plan, source)),
                Err(error) => {
                    self.unreadable_plans.report(container, &error);
                    self.verifier.verify_isolation(container).await?;
                }
            }
        }
        let plan = found.as_ref().map(|(_, plan, _)| plan);
        if let Some(planned) = self.cpuset_conflicts.adopt(container, plan).await? {
            let (plan, source) = self.plans.read_with_source(&planned)?;
            found = Some((planned, plan, source));
        }
        let Some((planned, plan, source)) = found else {
            return Ok(None);
        };

        let restored = self.plans.restore(&planned, source).await;
        let receipt = self.plans.receipt(&planned.id);
        // A crash may have come between the container's start and its verification.
        if receipt.report.is_none() {
            self.verifier.verify_late(&planned, &plan).await?;
        }
        let limits = self.limits.verify(&planned, &plan, &receipt).await;
        unless_failed(container, limits.and(restored));
        Ok(Some((planned.token, plan)))
    }
}

fn job_name(container: &Container) -> String {
    format!("container {}", container.id)
}

fn unless_failed<T>(container: &Container, result: Result<T, CallError>) -> Option<T> {
    if let Err(error) = &result {
        warn!(
            id = container.id,
            reason = error.to_string(),
            "not as planned"
        );
    }
    result.ok()
}

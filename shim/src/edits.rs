//! The edits, and the planning that runs them all: enforced, audited or explained.

mod audit;
mod cdi;
mod cpu;
mod edit;
mod pod;
pub mod rewrite;
mod swap;
mod userns;

use std::sync::Arc;

use cri_shim_agent::{annotations, devices};
use cri_shim_oci::Plan;
use cri_shim_proto::cri::ContainerConfig;

pub use self::audit::report_refusal as report_audited_refusal;
pub use self::cdi::cri_fields;
pub use self::cpu::is_kubelets;
pub use self::edit::{Edit, SandboxPlan};
pub use self::pod::{IMAGINED_REMOTE, Pod, Update};
pub use self::userns::isolation_reason;
use crate::config::{Config, Mode};
use crate::error::CallError;
use crate::machine::Machine;
use crate::node::runtime::{Labels, Runtime};
use crate::state::cpus::ExclusiveCpus;
use crate::state::fuse_mounts::FuseMounts;
use crate::state::id_ranges::IdRanges;
use crate::state::pending::Reservation;
use crate::state::plans::Plans;
use crate::state::pool::Pool;

pub struct Edits {
    /// A later one sees the earlier ones' parts of a plan.
    all: Vec<Arc<dyn Edit>>,
    pub id_ranges: Arc<IdRanges>,
    pub cpus: Arc<ExclusiveCpus>,
    pub fuse_mounts: Arc<FuseMounts>,
}

impl Edits {
    pub fn new(
        config: &Config,
        runtime: &Arc<Runtime>,
        machine: &Arc<Machine>,
        plans: &Arc<Plans>,
    ) -> Self {
        let id_ranges = Arc::new(IdRanges::new(config, runtime));
        let cpus = Arc::new(ExclusiveCpus::new(runtime, plans));
        let fuse_mounts = Arc::new(FuseMounts::new(config, runtime));
        let all: Vec<Arc<dyn Edit>> = vec![
            // First, while the request's mounts still have the positions that they were sent in.
            Arc::new(userns::Userns::new(&id_ranges, &fuse_mounts, runtime)),
            Arc::new(cdi::Cdi::new(&config.cdi, &fuse_mounts)),
            Arc::new(swap::LimitedSwap::new(machine)),
            Arc::new(cpu::Cpu::new(machine, &cpus)),
        ];
        Self {
            all,
            id_ranges,
            cpus,
            fuse_mounts,
        }
    }

    pub fn all(&self) -> &[Arc<dyn Edit>] {
        &self.all
    }

    pub fn in_mode(&self, policy: &Config, mode: Mode) -> impl Iterator<Item = &dyn Edit> {
        let all = self.all.iter().map(|edit| &**edit);
        all.filter(move |edit| policy.mode_of(edit.mode(policy)) == mode)
    }

    pub fn any_in_mode(&self, policy: &Config, mode: Mode) -> bool {
        self.in_mode(policy, mode).next().is_some()
    }

    pub fn are_off(&self, policy: &Config) -> bool {
        self.in_mode(policy, Mode::Off).count() == self.all.len()
    }

    /// Under audit, it also plans as if all were enforced, and logs how that differs.
    pub async fn plan_sandbox(
        &self,
        pod: &Pod,
        reservation: &mut Reservation,
    ) -> Result<SandboxPlan, CallError> {
        let plan = self.enforce_on_sandbox(pod, reservation).await?;
        if self.any_in_mode(&pod.policy, Mode::Audit) {
            let audited = self
                .enforce_on_sandbox(&audit::as_enforced(pod), reservation)
                .await;
            audit::report_sandbox(pod, audited, &plan);
        }
        Ok(plan)
    }

    async fn enforce_on_sandbox(
        &self,
        pod: &Pod,
        reservation: &mut Reservation,
    ) -> Result<SandboxPlan, CallError> {
        let about = |refusal: CallError| refusal.about(format_args!("pod {}", pod.name()));
        self.check_annotations(&pod.config.annotations, pod)
            .map_err(about)?;
        let mut plan = SandboxPlan::default();
        for edit in self.in_mode(&pod.policy, Mode::Enforce) {
            edit.plan_sandbox(pod, &mut plan, reservation)
                .await
                .map_err(about)?;
        }
        Ok(plan)
    }

    /// Under audit, it also plans as if all were enforced, and logs how that differs.
    pub async fn plan_container(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Plan, CallError> {
        let mut plan = self
            .enforce_on_container(pod, container, reservation)
            .await?;
        if self.any_in_mode(&pod.policy, Mode::Audit) {
            let mut enforced = audit::as_enforced(pod);
            enforced.sandbox.range = userns::range_if_enforced(pod);
            let audited = self
                .enforce_on_container(&enforced, container, reservation)
                .await;
            audit::report_container(pod, audited, &mut plan);
        }
        Ok(plan)
    }

    async fn enforce_on_container(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Plan, CallError> {
        let about =
            |refusal: CallError| refusal.about(format_args!("container {}", container.name()));
        self.check_annotations(&container.annotations, pod)
            .map_err(about)?;
        let mut plan = Plan {
            pod: pod.name(),
            pod_uid: pod.config.uid().to_owned(),
            container: container.name().to_owned(),
            verifiable: pod.is_verifiable(),
            ..Plan::default()
        };
        for edit in &self.all {
            if edit.plans_in_every_mode() || pod.mode_of(edit.mode(&pod.policy)) == Mode::Enforce {
                edit.plan_container(pod, container, &mut plan, reservation)
                    .await
                    .map_err(about)?;
            }
        }
        Ok(plan)
    }

    fn check_annotations(&self, sent: &Labels, pod: &Pod) -> Result<(), CallError> {
        let known = self.all.iter().flat_map(|edit| {
            let is_enforced = pod.mode_of(edit.mode(&pod.policy)) == Mode::Enforce;
            edit.annotations()
                .iter()
                .map(move |&name| (name, is_enforced))
        });
        // The hosting layer reads these, in the mode of `[cdi]`.
        let hosts = pod.mode_of(pod.policy.cdi.mode) == Mode::Enforce;
        let known = known.chain(devices::ANNOTATIONS.map(|name| (name, hosts)));
        let keys = sent
            .keys()
            .map(String::as_str)
            .filter(|key| !rewrite::is_ours(key.as_bytes()));
        Ok(annotations::check(keys, &Vec::from_iter(known))?)
    }

    /// One edit's failure leaves its own part as it was, and holds up no other.
    pub fn plan_update(&self, update: Update<'_>, plan: &mut Plan) -> Result<(), CallError> {
        let mut result = Ok(());
        for edit in &self.all {
            result = result.and(edit.plan_update(update, plan));
        }
        result
    }

    /// Those that are configured or in use.
    pub async fn pools(&self, policy: &Config) -> Vec<Pool> {
        let mut pools = Vec::new();
        for edit in &self.all {
            pools.extend(edit.pools(policy).await.into_iter().filter(Pool::is_shown));
        }
        pools
    }
}

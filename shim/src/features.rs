//! The edits, each behind one interface.
//!
//! A feature only decides: it adds its part to a plan. Rewriting the request, storing the plan and
//! reading it back happen elsewhere, the same way for all of them.

mod annotations;
mod cdi;
mod census;
mod cpu;
mod file_lock;
mod hosting;
mod pools;
mod reservation;
mod swap;
mod userns;

use std::sync::Arc;

use cri_shim_agent::id_range::IdRange;
use cri_shim_agent::pods::{ContainerFacts, PodFacts};
use cri_shim_agent::qos::Qos;
use cri_shim_oci::Plan;
use cri_shim_oci::plan::IdMapping;
use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources, PodSandboxConfig};
use tonic::async_trait;
use tracing::{info, warn};

pub(crate) use self::cpu::{Cpu, is_kubelets};
pub(crate) use self::hosting::Hosting;
pub(crate) use self::pools::{Pool, pools};
pub(crate) use self::reservation::Reservation;
pub(crate) use self::userns::{RANGE_LABEL, assigned_range, isolation_demand, sent_mapping};
use crate::config::{Config, Mode};
use crate::metrics::{self, Event};
use crate::node::Node;
use crate::plans::Plans;
use crate::refusal::Refusal;
use crate::runtime::{HandlerKind, Labels, Profile, Runtime};

/// A pod, and what will run its containers.
#[derive(Clone, Copy)]
pub(crate) struct Pod<'a> {
    /// The configuration as it was when the call began.
    pub(crate) policy: &'a Config,
    /// The sandbox's whole id; empty until the runtime has made it.
    pub(crate) id: &'a str,
    /// From its manifest, where that is known.
    pub(crate) facts: Option<&'a PodFacts>,
    /// As the caller sent it. Its labels and annotations are the pod author's: they may tighten
    /// policy, never grant.
    pub(crate) config: &'a PodSandboxConfig,
    pub(crate) runtime: &'a Profile,
    pub(crate) handler: &'a str,
    /// The range that the shim gave the running sandbox.
    pub(crate) range: Option<IdRange>,
    /// The mapping that the node agent gave the running sandbox.
    pub(crate) agents_mapping: Option<&'a IdMapping>,
    /// Whether the wrapper is proven to run this pod's containers.
    pub(crate) has_wrapper: bool,
    /// The plan will not be carried out, so nothing may be reserved for it.
    pub(crate) dry_run: bool,
    /// For a pod that is on no node: the sources of its subPaths' bind mounts. Its host paths are
    /// then taken as they are written.
    pub(crate) imagined_binds: Option<&'a Labels>,
}

/// A reason to look at a container's plan again: a resize, or only the passing of time.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    /// What the node agent sends. Fields that it leaves empty stay as they are.
    pub(crate) resources: &'a LinuxContainerResources,
    pub(crate) annotations: &'a Labels,
    /// The container's.
    pub(crate) labels: &'a Labels,
    pub(crate) facts: Option<&'a PodFacts>,
}

#[derive(Default)]
pub(crate) struct SandboxPlan {
    pub(crate) range: Option<IdRange>,
    pub(crate) drops_privileged: bool,
}

#[async_trait]
trait Feature: Send + Sync {
    /// As set in its own section of the configuration.
    fn mode(&self, policy: &Config) -> Option<Mode>;

    async fn plan_sandbox(
        &self,
        _pod: Pod<'_>,
        _plan: &mut SandboxPlan,
        _reservation: &mut Reservation,
    ) -> Result<(), Refusal> {
        Ok(())
    }

    async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        plan: &mut Plan,
        reservation: &mut Reservation,
    ) -> Result<(), Refusal>;

    /// Records that the container exists, so that it keeps what it has through its restarts.
    async fn confirm(&self, _reservation: &Reservation) -> Result<(), Refusal> {
        Ok(())
    }

    /// Brings this feature's part of a plan up to date. It runs in every mode, since a container
    /// keeps the policy that it was created under.
    fn plan_update(&self, _update: Update<'_>, _plan: &mut Plan) -> Result<(), Refusal> {
        Ok(())
    }
}

pub(crate) struct Features {
    /// In the order in which they plan; a later one sees the earlier ones' parts.
    all: [Arc<dyn Feature>; 6],
    /// The one feature whose decisions bear on other containers.
    pub(crate) cpu: Arc<Cpu>,
    pub(crate) userns: Arc<userns::Userns>,
}

impl Pod<'_> {
    /// `namespace/name`.
    pub(crate) fn name(&self) -> String {
        let metadata = self.config.metadata.clone().unwrap_or_default();
        format!("{}/{}", metadata.namespace, metadata.name)
    }

    fn qos(&self) -> Option<Qos> {
        let by_cgroup = || Qos::from_cgroup_parent(self.config.cgroup_parent());
        self.facts.map(|facts| facts.qos).or_else(by_cgroup)
    }

    fn container_facts(&self, container: &ContainerConfig) -> Option<&ContainerFacts> {
        self.facts?.container(container.name())
    }

    fn handler_kind(&self) -> HandlerKind {
        self.runtime.handler_kind(self.handler)
    }

    /// Whether its containers are ordinary processes in ordinary cgroups of this node.
    fn is_verifiable(&self) -> bool {
        self.handler_kind() != HandlerKind::Unknown
    }
}

impl Features {
    pub(crate) fn new(
        config: &Config,
        runtime: &Arc<Runtime>,
        node: &Arc<Node>,
        plans: &Arc<Plans>,
    ) -> Self {
        let cpu = Arc::new(Cpu::new(config, runtime, node, plans));
        let userns = Arc::new(userns::Userns::new(config, runtime));
        let all: [Arc<dyn Feature>; _] = [
            Arc::new(userns::FollowSandbox),
            Arc::clone(&userns) as _,
            Arc::new(userns::ImageVolumes(Arc::clone(runtime))),
            Arc::new(cdi::Cdi::new(&config.cdi)),
            Arc::new(swap::Swap::new(node)),
            Arc::clone(&cpu) as _,
        ];
        Self { all, cpu, userns }
    }

    fn enforced(&self, policy: &Config) -> impl Iterator<Item = &dyn Feature> {
        let all = self.all.iter().map(|feature| &**feature);
        all.filter(|feature| policy.mode_of(feature.mode(policy)) == Mode::Enforce)
    }

    /// Under audit, it also plans as if all were enforced, and logs how that differs.
    pub(crate) async fn plan_sandbox(
        &self,
        pod: Pod<'_>,
        reservation: &mut Reservation,
    ) -> Result<SandboxPlan, Refusal> {
        let plan = self.enforce_on_sandbox(pod, reservation).await?;
        if let Some(policy) = &audited(pod.policy) {
            let audited = Pod {
                policy,
                dry_run: true,
                ..pod
            };
            match self.enforce_on_sandbox(audited, reservation).await {
                Ok(SandboxPlan {
                    range: Some(range), ..
                }) if plan.range.is_none() => {
                    metrics::count(Event::Edit("userns", Mode::Audit));
                    info!(pod = pod.name(), %range, "audit: would assign host ids");
                }
                Ok(_) => {}
                Err(refusal) => would_refuse(pod, &refusal),
            }
        }
        Ok(plan)
    }

    async fn enforce_on_sandbox(
        &self,
        pod: Pod<'_>,
        reservation: &mut Reservation,
    ) -> Result<SandboxPlan, Refusal> {
        let about = |refusal: Refusal| refusal.about(format_args!("pod {}", pod.name()));
        annotations::check(&pod.config.annotations, pod.policy).map_err(about)?;
        let mut plan = SandboxPlan::default();
        for feature in self.enforced(pod.policy) {
            feature
                .plan_sandbox(pod, &mut plan, reservation)
                .await
                .map_err(about)?;
        }
        Ok(plan)
    }

    /// Under audit, it also plans as if all were enforced, and logs how that differs.
    pub(crate) async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Plan, Refusal> {
        let mut plan = self
            .enforce_on_container(pod, container, reservation)
            .await?;
        if let Some(policy) = &audited(pod.policy) {
            let range = userns::range_if_enforced(pod);
            let audited = Pod {
                policy,
                range,
                dry_run: true,
                ..pod
            };
            match self
                .enforce_on_container(audited, container, reservation)
                .await
            {
                Ok(audited) => {
                    plan.unenforced.clone_from(&audited.unenforced);
                    would_plan(audited, &plan);
                }
                Err(refusal) => would_refuse(pod, &refusal),
            }
        }
        Ok(plan)
    }

    async fn enforce_on_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Plan, Refusal> {
        let about =
            |refusal: Refusal| refusal.about(format_args!("container {}", container.name()));
        annotations::check(&container.annotations, pod.policy).map_err(about)?;
        let mut plan = Plan {
            pod: pod.name(),
            pod_uid: pod.config.uid().to_owned(),
            container: container.name().to_owned(),
            verifiable: pod.is_verifiable(),
            ..Plan::default()
        };
        for feature in self.enforced(pod.policy) {
            feature
                .plan_container(pod, container, &mut plan, reservation)
                .await
                .map_err(about)?;
        }
        Ok(plan)
    }

    pub(crate) async fn confirm(&self, reservation: &Reservation) -> Result<(), Refusal> {
        for feature in &self.all {
            feature.confirm(reservation).await?;
        }
        Ok(())
    }

    /// One feature's failure leaves its own part as it was, and holds up no other.
    pub(crate) fn plan_update(&self, update: Update<'_>, plan: &mut Plan) -> Result<(), Refusal> {
        let mut result = Ok(());
        for feature in &self.all {
            result = result.and(feature.plan_update(update, plan));
        }
        result
    }
}

/// The policy with all that it audits enforced; `None` if it audits nothing.
fn audited(policy: &Config) -> Option<Config> {
    (policy.edit_modes().contains(&Mode::Audit)).then(|| policy.as_enforced())
}

fn would_refuse(pod: Pod<'_>, refusal: &Refusal) {
    metrics::count(Event::Refusal(Mode::Audit));
    warn!(
        pod = pod.name(),
        reason = refusal.to_string(),
        "audit: would refuse"
    );
}

fn would_plan(mut audited: Plan, enforced: &Plan) {
    fn unless_same<T: PartialEq>(part: &mut Option<T>, enforced: &Option<T>) {
        part.take_if(|part| Some(&*part) == enforced.as_ref());
    }
    unless_same(&mut audited.devices, &enforced.devices);
    unless_same(&mut audited.user_namespace, &enforced.user_namespace);
    unless_same(&mut audited.swap, &enforced.swap);
    unless_same(&mut audited.cpus, &enforced.cpus);
    if !audited.is_empty() {
        metrics::count_edits(&audited, Mode::Audit);
        let (pod, container) = (&audited.pod, &audited.container);
        info!(
            pod,
            container,
            plan = audited.to_string(),
            "audit: would plan"
        );
    }
}

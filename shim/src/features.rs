//! The edits, each behind one interface.
//!
//! A feature only decides: it adds its part to a plan. Rewriting the request, storing the plan and
//! reading it back happen elsewhere, the same way for all of them.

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
use crate::holds::Hold;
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
    /// To be released when the runtime has answered.
    pub(crate) holds: Vec<Hold>,
}

#[async_trait]
trait Feature: Send + Sync {
    /// As set in its own section of the configuration.
    fn mode(&self, policy: &Config) -> Option<Mode>;

    async fn plan_sandbox(&self, _pod: Pod<'_>, _plan: &mut SandboxPlan) -> Result<(), Refusal> {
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
    all: [Arc<dyn Feature>; 5],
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

    fn under(self, mode: Mode) -> Self {
        Self {
            dry_run: self.dry_run || mode == Mode::Audit,
            ..self
        }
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
            Arc::new(cdi::Cdi::new(&config.cdi)),
            Arc::new(swap::Swap::new(node)),
            Arc::clone(&cpu) as _,
        ];
        Self { all, cpu, userns }
    }

    fn active(&self, policy: &Config) -> impl Iterator<Item = (Mode, &dyn Feature)> {
        let all = self
            .all
            .iter()
            .map(|f| (policy.mode_of(f.mode(policy)), &**f));
        all.filter(|(mode, _)| *mode != Mode::Off)
    }

    pub(crate) async fn plan_sandbox(&self, pod: Pod<'_>) -> Result<SandboxPlan, Refusal> {
        let name = pod.name();
        let (mut enforced, mut audited) = (SandboxPlan::default(), SandboxPlan::default());
        for (mode, feature) in self.active(pod.policy) {
            let plan = match mode {
                Mode::Audit => &mut audited,
                _ => &mut enforced,
            };
            let result = feature.plan_sandbox(pod.under(mode), plan).await;
            let result = result.map_err(|r| r.about(format_args!("pod {name}")));
            spare_if_auditing(mode, &name, result)?;
        }
        if let Some(range) = audited.range {
            metrics::count(Event::Edit("userns", Mode::Audit));
            info!(pod = name, %range, "audit: would assign host ids");
        }
        Ok(enforced)
    }

    pub(crate) async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        reservation: &mut Reservation,
    ) -> Result<Plan, Refusal> {
        let name = container.name();
        let metadata = pod.config.metadata.as_ref();
        let mut enforced = Plan {
            pod: pod.name(),
            pod_uid: metadata.map(|m| m.uid.clone()).unwrap_or_default(),
            container: name.to_owned(),
            verifiable: pod.is_verifiable(),
            ..Plan::default()
        };
        let mut audited = enforced.clone();
        for (mode, feature) in self.active(pod.policy) {
            let plan = match mode {
                Mode::Audit => &mut audited,
                _ => &mut enforced,
            };
            let planned = feature.plan_container(pod.under(mode), container, plan, reservation);
            let result = (planned.await).map_err(|r| r.about(format_args!("container {name}")));
            spare_if_auditing(mode, &enforced.pod, result)?;
        }
        if !audited.is_empty() {
            metrics::count_edits(&audited, Mode::Audit);
            let plan = audited.to_string();
            info!(
                pod = audited.pod,
                container = name,
                plan,
                "audit: would plan"
            );
        }
        enforced.unenforced.append(&mut audited.unenforced);
        Ok(enforced)
    }

    pub(crate) async fn confirm(&self, reservation: &Reservation) -> Result<(), Refusal> {
        for feature in &self.all {
            feature.confirm(reservation).await?;
        }
        Ok(())
    }

    pub(crate) fn plan_update(&self, update: Update<'_>, plan: &mut Plan) -> Result<(), Refusal> {
        let mut features = self.all.iter();
        features.try_for_each(|feature| feature.plan_update(update, plan))
    }
}

fn spare_if_auditing(mode: Mode, pod: &str, result: Result<(), Refusal>) -> Result<(), Refusal> {
    match result {
        Err(refusal) if mode == Mode::Audit => {
            metrics::count(Event::Refusal(mode));
            warn!(pod, reason = refusal.to_string(), "audit: would refuse");
            Ok(())
        }
        other => other,
    }
}

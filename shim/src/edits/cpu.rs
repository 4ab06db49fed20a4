//! Keeps containers off reserved CPUs and, under the static policy, off each other's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cri_shim_agent::Refusal;
use cri_shim_agent::cpu::{self, CpuRequest, CpuRole, CpuSet, Cpus, Rules};
use cri_shim_agent::qos::Qos;
use cri_shim_oci::Plan;
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};
use tonic::async_trait;
use tracing::warn;

use super::edit::Edited;
use super::{Edit, Pod, Update};
use crate::config::{Config, CpuPolicy, Mode};
use crate::error::CallError;
use crate::machine::Machine;
use crate::metrics::{self, Event};
use crate::node::runtime::Labels;
use crate::state::cpus::ExclusiveCpus;
use crate::state::pending::Reservation;
use crate::state::pool::Pool;

pub(super) struct Cpu {
    machine: Arc<Machine>,
    exclusive: Arc<ExclusiveCpus>,
    has_told_of_kubelet: AtomicBool,
}

/// By a container's labels. A kubelet sends a cpuset exactly when its own static policy is on.
pub fn is_kubelets(labels: &Labels) -> bool {
    labels.contains_key("io.kubernetes.pod.uid")
}

fn whole_cpus(resources: &LinuxContainerResources) -> usize {
    cpu::whole_cpus(
        resources.cpu_shares,
        resources.cpu_quota,
        resources.cpu_period(),
    )
}

/// How many CPUs the container's request entitles it to have for itself.
fn entitlement(pod: &Pod, container: &ContainerConfig) -> usize {
    match (
        pod.facts.as_ref().zip(pod.container_facts(container)),
        container.resources(),
    ) {
        (Some((pod, container)), _) => pod.exclusive_cpus(container),
        (None, Some(resources)) if pod.qos() == Some(Qos::Guaranteed) => whole_cpus(resources),
        _ => 0,
    }
}

impl Cpu {
    pub(super) fn new(machine: &Arc<Machine>, exclusive: &Arc<ExclusiveCpus>) -> Self {
        Self {
            machine: Arc::clone(machine),
            exclusive: Arc::clone(exclusive),
            has_told_of_kubelet: AtomicBool::new(false),
        }
    }

    fn parse(&self, list: &str) -> Result<CpuSet, CallError> {
        let parsed = list
            .parse::<CpuSet>()
            .map_err(|error| Refusal::invalid_argument(error).into());
        let checked = parsed.and_then(|cpus| self.machine.check_cpus(&cpus).map(|()| cpus));
        checked.map_err(|refusal| refusal.about("cpuset_cpus"))
    }

    fn yields_to_kubelet(&self, labels: &Labels, asked: &CpuSet) -> bool {
        let yields = is_kubelets(labels) && !asked.is_empty();
        if yields && !self.has_told_of_kubelet.swap(true, Ordering::Relaxed) {
            warn!(
                "the kubelet's own static CPU policy is on, so cri-shim keeps the kubelet's sets; \
                 set [cpu] policy = \"none\""
            );
        }
        yields
    }

    async fn plan_shared(&self, pod: &Pod, asked: CpuSet) -> Result<Cpus, CallError> {
        let taken = if pod.dry_run {
            self.exclusive.taken().unwrap_or_default()
        } else {
            self.exclusive.ensure_known().await?;
            self.exclusive.taken()?
        };
        let shared = Cpus::shared(
            asked,
            &self.machine.cpus()?,
            &pod.policy.cpu.reserved,
            &taken,
        )?;
        shared.check_asked()?;
        Ok(shared)
    }

    async fn plan_exclusive(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        asked: CpuSet,
        reservation: &mut Reservation,
    ) -> Result<Cpus, CallError> {
        let count = entitlement(pod, container);
        let request = CpuRequest {
            owner: pod.owner(container)?,
            count,
            pods_count: pod
                .config
                .resources()
                .map(whole_cpus)
                .filter(|&count| count > 0),
            within: &asked,
            ends_first: pod
                .container_facts(container)
                .is_some_and(|facts| facts.role.ends_first()),
        };
        let rules = Rules {
            reserved: pod.policy.cpu.reserved.clone(),
            strict: true,
            full_pcpus_only: pod.policy.cpu.full_pcpus_only,
        };
        let (topology, reservation) = (
            self.machine.topology()?,
            (!pod.dry_run).then_some(reservation),
        );
        let allowed = self
            .exclusive
            .assign(request, &rules, &topology, reservation)
            .await?;
        Ok(Cpus {
            allowed,
            reserved: rules.reserved,
            role: CpuRole::Exclusive,
            asked,
            exclusive: count,
        })
    }
}

#[async_trait]
impl Edit for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.cpu.mode
    }

    async fn plan_container(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        plan: &mut Plan,
        reservation: &mut Reservation,
    ) -> Result<(), CallError> {
        if !pod.is_verifiable() {
            return Ok(());
        }
        let asked = self.parse(
            container
                .resources()
                .map_or("", |resources| &resources.cpuset_cpus),
        )?;
        let (policy, count) = (&pod.policy.cpu, entitlement(pod, container));
        if policy.policy == CpuPolicy::Static && !self.yields_to_kubelet(&container.labels, &asked)
        {
            plan.cpus = Some(match count {
                0 => self.plan_shared(pod, asked).await?,
                _ => {
                    self.plan_exclusive(pod, container, asked, reservation)
                        .await?
                }
            });
        } else if !asked.is_empty() {
            plan.cpus = Some(Cpus::kept(
                asked,
                &CpuSet::default(),
                &policy.reserved,
                count,
            )?);
        } else if !policy.reserved.is_empty() {
            // Without a set of its own it has no exclusive CPUs to lose.
            plan.cpus = Some(Cpus::kept(
                asked,
                &self.machine.cpus()?,
                &policy.reserved,
                0,
            )?);
        }
        Ok(())
    }

    fn plan_update(&self, update: Update<'_>, plan: &mut Plan) -> Result<(), CallError> {
        let Some(cpus) = &mut plan.cpus else {
            return Ok(());
        };
        let sent = self.parse(&update.resources.cpuset_cpus)?;
        if cpus.role != CpuRole::Agent && self.yields_to_kubelet(update.labels, &sent) {
            cpus.role = CpuRole::Agent;
        }
        match cpus.role {
            CpuRole::Exclusive => {}
            CpuRole::Shared => {
                let asked = if sent.is_empty() { &cpus.asked } else { &sent };
                *cpus = Cpus::shared(
                    asked.clone(),
                    &self.machine.cpus()?,
                    &cpus.reserved,
                    &self.exclusive.taken()?,
                )?;
            }
            CpuRole::Agent if sent.is_empty() => {}
            CpuRole::Agent => match Cpus::kept(sent.clone(), &sent, &cpus.reserved, cpus.exclusive)
            {
                Ok(kept) => *cpus = kept,
                // The kubelet has already given the old ones to another container.
                Err(refusal) => {
                    metrics::count(Event::UpdateOnReservedCpus);
                    let (pod, container, reason) =
                        (&plan.pod, &plan.container, refusal.to_string());
                    warn!(pod, container, reason, "forwarding a cpuset unchanged");
                    (cpus.allowed, cpus.asked) = (sent.clone(), sent);
                }
            },
        }
        Ok(())
    }

    fn rewrite_resources(
        &self,
        resources: &mut Editor<LinuxContainerResources>,
        sent: &LinuxContainerResources,
        plan: &Plan,
        is_update: bool,
    ) -> Edited {
        // A cpuset that cannot be read, or names no CPU of this node, is the runtime's to refuse.
        let (Some(cpus), Ok(asked)) = (&plan.cpus, self.parse(&sent.cpuset_cpus)) else {
            return Ok(());
        };
        // Not every OCI runtime reads spaces.
        let is_as_planned =
            asked == cpus.allowed && !sent.cpuset_cpus.contains(char::is_whitespace);
        if !(is_as_planned || is_update && sent.cpuset_cpus.is_empty()) {
            resources.set_text(
                LinuxContainerResources::CPUSET_CPUS,
                &cpus.allowed.to_string(),
            );
        }
        // As under the kubelet's static policy: a quota would only throttle a container on its own
        // CPUs. A resize to fewer than it keeps is held to by the quota.
        let quota = usize::try_from(sent.cpu_quota / sent.cpu_period()).unwrap_or_default();
        if cpus.role == CpuRole::Exclusive && quota >= cpus.allowed.len() {
            resources.set_int(LinuxContainerResources::CPU_QUOTA, -1);
        }
        Ok(())
    }

    fn restate(&self, plan: &Plan, update: &mut LinuxContainerResources) {
        update.cpuset_cpus = plan
            .cpus
            .as_ref()
            .map(|cpus| cpus.allowed.to_string())
            .unwrap_or_default();
    }

    /// A crash may have come between the widening of a shared container's plan and its update.
    fn restates_any_difference(&self, plan: &Plan) -> bool {
        plan.cpu_role() == Some(CpuRole::Shared)
    }

    async fn collect(&self, policy: &Config) -> Result<(), CallError> {
        if policy.assigns_cpus() {
            self.exclusive.ensure_known().await?;
        }
        self.exclusive.collect().await
    }

    async fn pools(&self, policy: &Config) -> Vec<Pool> {
        let all = self
            .machine
            .cpus()
            .ok()
            .filter(|_| policy.cpu.policy == CpuPolicy::Static);
        vec![Pool {
            size: all.map(|all| all.without(&policy.cpu.reserved).len()),
            ..Pool::named("exclusive_cpus", self.exclusive.pool())
        }]
    }
}

//! Keeps containers off reserved CPUs and, under the static policy, off each other's.

mod ledger;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cri_shim_agent::cpu::Rules;
use cri_shim_agent::qos::Qos;
use cri_shim_oci::plan::{CpuRole, Cpus};
use cri_shim_oci::{CpuSet, Plan};
use cri_shim_proto::cri::{ContainerConfig, LinuxContainerResources};
use tonic::async_trait;
use tracing::warn;

pub(super) use self::ledger::pool;
use self::ledger::{Ledger, Wish};
use super::census::User;
use super::{Feature, Pod, Reservation, Update};
use crate::config::{Config, CpuPolicy, Mode};
use crate::metrics::{self, Event};
use crate::node::Node;
use crate::plans::Plans;
use crate::refusal::Refusal;
use crate::runtime::{Labels, Runtime};

/// What the kubelet sends for one CPU, and the most that it ever sends.
const SHARES_PER_CPU: i64 = 1024;
const MOST_SHARES: i64 = 262_144;

pub(crate) struct Cpu {
    node: Arc<Node>,
    ledger: Ledger,
    has_told_of_kubelet: AtomicBool,
}

/// By a container's labels. A kubelet sends a cpuset exactly when its own static policy is on.
pub(crate) fn is_kubelets(labels: &Labels) -> bool {
    labels.contains_key("io.kubernetes.pod.uid")
}

impl Cpu {
    pub(super) fn new(
        config: &Config,
        runtime: &Arc<Runtime>,
        node: &Arc<Node>,
        plans: &Arc<Plans>,
    ) -> Self {
        Self {
            node: Arc::clone(node),
            ledger: Ledger::new(&config.run_dir, runtime, plans),
            has_told_of_kubelet: AtomicBool::new(false),
        }
    }

    /// The CPUs that containers have for themselves.
    pub(crate) fn taken(&self) -> Result<CpuSet, Refusal> {
        self.ledger.taken()
    }

    /// Frees the CPUs of pods that have stopped. It runs in every mode.
    pub(crate) async fn reconcile(&self, policy: &Config) -> Result<(), Refusal> {
        if policy.assigns_cpus() {
            self.ledger.ensure_known().await?;
        }
        self.ledger.reconcile().await
    }

    /// The plan for a container that has no CPUs of its own. `asked` may be empty.
    fn share(&self, asked: CpuSet, reserved: &CpuSet, taken: &CpuSet) -> Result<Cpus, Refusal> {
        let rules = Rules {
            reserved: reserved.clone(),
            strict: true,
            full_pcpus_only: false,
        };
        let pool = rules.shared(&*self.node.topology()?, taken);
        if pool.is_empty() {
            return Err(Refusal::Exhausted(format!(
                "no CPU is left to share: [{reserved}] are reserved and [{taken}] exclusive; stop \
                 a pod that has exclusive CPUs, or shrink [cpu] reserved"
            )));
        }
        let wanted = Some(asked.shared_with(&pool)).filter(|wanted| !wanted.is_empty());
        Ok(Cpus {
            allowed: wanted.unwrap_or(pool),
            reserved: rules.reserved,
            role: CpuRole::Shared,
            asked,
            exclusive: 0,
        })
    }

    pub(crate) fn parse(&self, list: &str) -> Result<CpuSet, Refusal> {
        let parsed = (list.parse::<CpuSet>()).map_err(|error| Refusal::Invalid(error.to_string()));
        let checked = parsed.and_then(|cpus| self.node.check_cpus(&cpus).map(|()| cpus));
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

    /// The node agent's set, or else every CPU, less the reserved ones.
    fn keep(&self, asked: CpuSet, reserved: &CpuSet, exclusive: usize) -> Result<Cpus, Refusal> {
        let all = if asked.is_empty() {
            self.node.cpus()?
        } else {
            asked.clone()
        };
        let allowed = all.without(reserved);
        let way_out = "give it others, or shrink [cpu] reserved";
        if allowed.is_empty() {
            return Err(Refusal::Unmet(format!(
                "all of its CPUs ({all}) are reserved ({reserved}); {way_out}"
            )));
        }
        if allowed != all && allowed.len() < exclusive {
            return Err(Refusal::Unmet(format!(
                "it asks for {exclusive} whole CPUs, and of its set {all} only {allowed} is not \
                 reserved ({reserved}); {way_out}"
            )));
        }
        Ok(Cpus {
            allowed,
            reserved: reserved.clone(),
            role: CpuRole::Agent,
            asked,
            exclusive,
        })
    }
}

#[async_trait]
impl Feature for Cpu {
    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.cpu.mode
    }

    async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        plan: &mut Plan,
        reservation: &mut Reservation,
    ) -> Result<(), Refusal> {
        if !pod.is_verifiable() {
            return Ok(());
        }
        let (policy, resources) = (&pod.policy.cpu, container.resources());
        let asked = self.parse(resources.map_or("", |resources| &resources.cpuset_cpus))?;
        let manifest = pod.facts.zip(pod.container_facts(container));
        let exclusive = match (manifest, resources) {
            (Some((pod, container)), _) => pod.exclusive_cpus(container),
            (None, Some(resources)) if pod.qos() == Some(Qos::Guaranteed) => whole_cpus(resources),
            _ => 0,
        };

        if policy.policy == CpuPolicy::None || self.yields_to_kubelet(&container.labels, &asked) {
            if !asked.is_empty() || !policy.reserved.is_empty() {
                // Without a set of its own it has no exclusive CPUs to lose.
                let exclusive = if asked.is_empty() { 0 } else { exclusive };
                plan.cpus = Some(self.keep(asked, &policy.reserved, exclusive)?);
            }
        } else if exclusive == 0 {
            let taken = match pod.dry_run {
                true => self.taken().unwrap_or_default(),
                false => self
                    .ledger
                    .ensure_known()
                    .await
                    .and_then(|()| self.taken())?,
            };
            let shared = self.share(asked, &policy.reserved, &taken)?;
            if !shared.asked.is_empty() && shared.asked.shared_with(&shared.allowed).is_empty() {
                return Err(Refusal::Unmet(format!(
                    "all of its CPUs ({}) are reserved or exclusive; the shared ones are {}",
                    shared.asked, shared.allowed
                )));
            }
            plan.cpus = Some(shared);
        } else {
            let wish = Wish {
                user: User::in_pod(pod, container.name()).or_else(|refusal| match pod.dry_run {
                    true => Ok(User::default()),
                    false => Err(refusal),
                })?,
                count: exclusive,
                pods_count: pod
                    .config
                    .resources()
                    .map(whole_cpus)
                    .filter(|&count| count > 0),
                within: &asked,
                ends_first: manifest.is_some_and(|(_, container)| container.role.ends_first()),
                dry_run: pod.dry_run,
            };
            let rules = Rules {
                reserved: policy.reserved.clone(),
                strict: true,
                full_pcpus_only: policy.full_pcpus_only,
            };
            let topology = self.node.topology()?;
            let allowed = self.ledger.assign(wish, &rules, &topology, reservation);
            plan.cpus = Some(Cpus {
                allowed: allowed.await?,
                reserved: rules.reserved,
                role: CpuRole::Exclusive,
                asked,
                exclusive,
            });
        }
        Ok(())
    }

    async fn confirm(&self, reservation: &Reservation) -> Result<(), Refusal> {
        match &reservation.cpu_user {
            Some(user) => self.ledger.confirm(user).await,
            None => Ok(()),
        }
    }

    fn plan_update(&self, update: Update<'_>, plan: &mut Plan) -> Result<(), Refusal> {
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
                *cpus = self.share(asked.clone(), &cpus.reserved, &self.taken()?)?;
            }
            CpuRole::Agent if sent.is_empty() => {}
            CpuRole::Agent => match self.keep(sent.clone(), &cpus.reserved, cpus.exclusive) {
                Ok(kept) => *cpus = kept,
                // The agent has already given the old ones to another container.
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
}

/// The CPUs that a container of a Guaranteed pod requests, if they are a whole number; else 0.
fn whole_cpus(resources: &LinuxContainerResources) -> usize {
    let (quota, shares) = (resources.cpu_quota, resources.cpu_shares);
    let (amount, unit) = match quota {
        1.. => (quota, resources.cpu_period()),
        _ => (shares, SHARES_PER_CPU),
    };
    let count = amount / unit;
    let is_requested = [0, count.saturating_mul(SHARES_PER_CPU).min(MOST_SHARES)].contains(&shares);
    match amount % unit == 0 && is_requested {
        true => usize::try_from(count).unwrap_or_default(),
        false => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_cpus_are_read_from_the_quota_or_the_shares() {
        for (cpu_shares, cpu_quota, cpu_period, expected) in [
            (2048, 200_000, 100_000, 2),
            (2048, -1, 100_000, 2),
            (1024, 0, 0, 1),
            (0, 100_000, 0, 1),
            (262_144, 3_000_000, 10_000, 300),
            (1536, 150_000, 100_000, 0),
            (1025, 0, 0, 0),
            (512, 100_000, 100_000, 0),
            (-1024, 0, 0, 0),
            (2, i64::MAX, 1, 0),
        ] {
            let resources = LinuxContainerResources {
                cpu_period,
                cpu_quota,
                cpu_shares,
                ..LinuxContainerResources::default()
            };
            assert_eq!(whole_cpus(&resources), expected, "{resources:?}");
        }
    }
}

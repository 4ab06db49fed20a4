//! Which container has which exclusive CPUs, and which the next one gets.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{CpuRole, CpuSet, Cpus, Rules, Topology};
use crate::Refusal;
use crate::gc::{Owner, Record};

/// Its JSON form is stored.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignments {
    users: BTreeMap<Owner, Assignment>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Assignment {
    cpus: CpuSet,
    /// An init container's, which the pod's later containers may use again.
    ends_first: bool,
    was_created: bool,
}

/// The exclusive CPUs that a container asks for.
#[derive(Debug)]
pub struct CpuRequest {
    pub count: usize,
    /// What its whole pod requests, if that is known. With pod-level resources, the kubelet sends
    /// that number for each container too.
    pub pods_count: Option<usize>,
    /// The CPUs to choose among; empty for all.
    pub within: CpuSet,
    pub ends_first: bool,
    pub rules: Rules,
}

impl CpuRequest {
    /// The part of the plan of a container that has been given `allowed`.
    pub fn granted(&self, allowed: CpuSet) -> Cpus {
        Cpus {
            allowed,
            reserved: self.rules.reserved.clone(),
            role: CpuRole::Exclusive,
            asked: self.within.clone(),
            exclusive: self.count,
        }
    }
}

impl Assignments {
    pub fn iter(&self) -> impl Iterator<Item = (&Owner, &CpuSet)> {
        self.users.iter().map(|(owner, held)| (owner, &held.cpus))
    }

    /// All CPUs that are some container's own.
    pub fn cpus(&self) -> CpuSet {
        self.cpus_where(|_, _| true)
    }

    fn cpus_where(&self, wanted: impl Fn(&Owner, &Assignment) -> bool) -> CpuSet {
        let held = self
            .users
            .iter()
            .filter(|(owner, held)| wanted(owner, held));
        held.flat_map(|(_, held)| held.cpus.iter()).collect()
    }

    /// Adds those of `other`.
    pub fn extend(&mut self, other: Self) {
        self.users.extend(other.users);
    }

    /// The container's CPUs: those that it had before its restart, else new ones. `running` are
    /// the node's running containers.
    pub fn assign(
        &mut self,
        owner: &Owner,
        request: &CpuRequest,
        topology: &Topology,
        running: &BTreeSet<Owner>,
    ) -> Result<CpuSet, Refusal> {
        let count = request.count;
        if let Some(Assignment { cpus, .. }) = self.users.get(owner) {
            if cpus.len() == count {
                return Ok(cpus.clone());
            }
            return Err(Refusal::failed_precondition(format!(
                "it asks for {count} exclusive CPUs, and keeps the {} that it has ({cpus}) until \
                 its pod stops",
                cpus.len()
            ))
            .way_out("use another name or a new pod"));
        }
        let cpus = self.choose(owner, request, topology, running)?;
        let pool = request.rules.shared(topology, &self.cpus());
        let sharers = running
            .iter()
            .filter(|owner| !self.users.contains_key(owner))
            .count();
        if sharers > 0 && pool.without(&cpus).is_empty() {
            return Err(Refusal::resource_exhausted(format!(
                "it asks for {count} exclusive CPUs, and {} are free, since the last of {pool} \
                 must stay for the {sharers} running containers that share them",
                pool.len().saturating_sub(1)
            )));
        }
        let assignment = Assignment {
            cpus: cpus.clone(),
            ends_first: request.ends_first,
            was_created: false,
        };
        self.users.insert(owner.clone(), assignment);
        Ok(cpus)
    }

    fn choose(
        &self,
        owner: &Owner,
        request: &CpuRequest,
        topology: &Topology,
        running: &BTreeSet<Owner>,
    ) -> Result<CpuSet, Refusal> {
        let reused = self.reused(owner, request, running);
        let count = request.count - reused.len();
        if count == 0 {
            return Ok(reused);
        }
        let is_reusable = |other: &Owner, held: &Assignment| {
            held.ends_first && other.sandbox() == owner.sandbox()
        };
        let mut taken = self
            .cpus_where(|owner, held| !is_reusable(owner, held))
            .with(&reused);
        if !request.within.is_empty() {
            taken = taken.with(&topology.cpus().without(&request.within));
        }
        let chosen = request.rules.allocate(topology, count, &taken);
        let chosen = chosen.map_err(Refusal::resource_exhausted)?;
        Ok(chosen.with(&reused))
    }

    /// Those of its pod's CPUs that the container gets, so that the pod has no more than it
    /// requests. The ones that the fewest containers have, and then the fewest running ones, come first.
    fn reused(&self, owner: &Owner, request: &CpuRequest, running: &BTreeSet<Owner>) -> CpuSet {
        let pods = self.cpus_where(|other, _| other.sandbox() == owner.sandbox());
        let excess = (request.pods_count)
            .map_or(0, |most| (pods.len() + request.count).saturating_sub(most));
        let owners = |cpu| self.iter().filter(move |(_, cpus)| cpus.contains(cpu));
        let is_within = |cpu: &u16| request.within.is_empty() || request.within.contains(*cpu);
        let mut cpus = Vec::from_iter(pods.iter().filter(is_within));
        cpus.sort_by_key(|&cpu| {
            (
                owners(cpu).count(),
                owners(cpu)
                    .filter(|(owner, _)| running.contains(owner))
                    .count(),
            )
        });
        cpus.into_iter().take(excess.min(request.count)).collect()
    }
}

/// Of containers that exist.
impl FromIterator<(Owner, CpuSet)> for Assignments {
    fn from_iter<T: IntoIterator<Item = (Owner, CpuSet)>>(assigned: T) -> Self {
        let assignment = |(owner, cpus)| {
            (
                owner,
                Assignment {
                    cpus,
                    ends_first: false,
                    was_created: true,
                },
            )
        };
        Self {
            users: assigned.into_iter().map(assignment).collect(),
        }
    }
}

impl Record for Assignments {
    fn owners(&self) -> Vec<Owner> {
        self.users.keys().cloned().collect()
    }

    fn retain(&mut self, mut keeps: impl FnMut(&Owner, &mut bool) -> bool) {
        self.users
            .retain(|owner, held| keeps(owner, &mut held.was_created));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Place;

    /// On four CPUs, for a container of a pod that requests two.
    fn assign(
        all: &mut Assignments,
        name: &str,
        count: usize,
        running: &[Owner],
    ) -> Result<String, Refusal> {
        let place = |cpu| Place {
            cpu,
            core: cpu,
            socket: 0,
            numa_node: 0,
        };
        let topology = Topology::new(&[0, 1, 2, 3].map(place));
        let request = CpuRequest {
            count,
            pods_count: Some(2),
            within: CpuSet::default(),
            rules: Rules::default(),
            ends_first: false,
        };
        let running = running.iter().cloned().collect();
        Ok(all
            .assign(&Owner::new("pod", name), &request, &topology, &running)?
            .to_string())
    }

    #[test]
    fn a_pod_has_no_more_than_it_requests_and_its_containers_stay_apart() {
        let mut all = Assignments::default();
        let assigned = [("init", 2), ("a", 1), ("b", 1), ("a", 1)]
            .map(|(name, count)| assign(&mut all, name, count, &[]).unwrap());
        assert_eq!(assigned, ["0-1", "0", "1", "0"]);
        assign(&mut all, "a", 2, &[]).unwrap_err();
    }

    #[test]
    fn the_last_cpu_stays_for_those_who_share() {
        let mut all = Assignments::default();
        assign(&mut all, "a", 4, &[Owner::new("other", "app")]).unwrap_err();
        assert_eq!(assign(&mut all, "a", 4, &[]).unwrap(), "0-3");
    }
}

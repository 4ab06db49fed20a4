//! Which container has which exclusive CPUs: one file, written before the container is made.
//!
//! The plans of existing containers say the same, so a lost or damaged file is rebuilt from them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use cri_shim_agent::cpu::{Rules, Topology};
use cri_shim_oci::plan::CpuRole;
use cri_shim_oci::state_file::{self, Lifetime};
use cri_shim_oci::{CpuSet, StateError};
use cri_shim_proto::cri::{Container, ContainerState};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::features::Reservation;
use crate::features::census::{Census, User};
use crate::features::file_lock::FileLock;
use crate::features::pools::Pool;
use crate::holds::{Holds, lock};
use crate::plans::Plans;
use crate::refusal::Refusal;
use crate::runtime::Runtime;

pub(super) struct Ledger {
    run_dir: PathBuf,
    plans: Arc<Plans>,
    runtime: Arc<Runtime>,
    holds: Holds,
    /// What dry runs would have given out, so that an audit sees a shortage.
    audited: Mutex<Record>,
}

pub(super) struct Wish<'a> {
    pub(super) user: User,
    pub(super) count: usize,
    /// What its whole pod requests, if that is known. With pod-level resources, the kubelet sends
    /// that number for each container too.
    pub(super) pods_count: Option<usize>,
    /// The CPUs to choose among; empty for all.
    pub(super) within: &'a CpuSet,
    pub(super) ends_first: bool,
    pub(super) dry_run: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    users: BTreeMap<User, Holding>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Holding {
    cpus: CpuSet,
    /// An init container's, which the pod's later containers may use again.
    ends_first: bool,
    was_created: bool,
}

impl Wish<'_> {
    fn holding(&self, cpus: &CpuSet) -> Holding {
        Holding {
            cpus: cpus.clone(),
            ends_first: self.ends_first,
            was_created: false,
        }
    }
}

fn live_users(containers: &[Container]) -> BTreeSet<User> {
    let live = containers
        .iter()
        .filter(|c| c.state() != ContainerState::ContainerExited);
    live.map(User::of).collect()
}

impl Record {
    fn cpus(&self, wanted: impl Fn(&User, &Holding) -> bool) -> CpuSet {
        let holdings = self.users.iter().filter(|(user, held)| wanted(user, held));
        holdings.flat_map(|(_, held)| held.cpus.iter()).collect()
    }

    /// Those of its pod's CPUs that the container gets, so that the pod has no more than it
    /// requests. The ones that the fewest containers have, and then the fewest live ones, come first.
    fn reused(&self, wish: &Wish, live: &BTreeSet<User>) -> CpuSet {
        let pods = self.cpus(|user, _| user.sandbox() == wish.user.sandbox());
        let excess = wish
            .pods_count
            .map_or(0, |most| (pods.len() + wish.count).saturating_sub(most));
        let users = |cpu| {
            self.users
                .iter()
                .filter(move |(_, held)| held.cpus.contains(cpu))
        };
        let mut cpus = Vec::from_iter(
            pods.iter()
                .filter(|&cpu| wish.within.is_empty() || wish.within.contains(cpu)),
        );
        cpus.sort_by_key(|&cpu| {
            (
                users(cpu).count(),
                users(cpu).filter(|(user, _)| live.contains(user)).count(),
            )
        });
        cpus.into_iter().take(excess.min(wish.count)).collect()
    }

    fn choose(
        &self,
        wish: &Wish,
        live: &BTreeSet<User>,
        rules: &Rules,
        topology: &Topology,
    ) -> Result<CpuSet, Refusal> {
        let reused = self.reused(wish, live);
        let count = wish.count - reused.len();
        if count == 0 {
            return Ok(reused);
        }
        let is_reusable =
            |user: &User, held: &Holding| held.ends_first && user.sandbox() == wish.user.sandbox();
        let mut taken = self
            .cpus(|user, held| !is_reusable(user, held))
            .with(&reused);
        if !wish.within.is_empty() {
            taken = taken.with(&topology.cpus().without(wish.within));
        }
        let chosen = rules.allocate(topology, count, &taken);
        let chosen = chosen.map_err(|shortage| Refusal::Exhausted(shortage.to_string()))?;
        Ok(chosen.with(&reused))
    }
}

const FILE: &str = "cpus.json";

pub(in crate::features) fn pool(run_dir: &Path) -> Result<Pool, Refusal> {
    let record: Record = state_file::read(&run_dir.join(FILE))?.unwrap_or_default();
    let holder = |(user, held): (&User, &Holding)| user.holding(held.cpus.to_string());
    Ok(Pool {
        used: record.cpus(|_, _| true).len(),
        holders: record.users.iter().map(holder).collect(),
        ..Pool::default()
    })
}

impl Ledger {
    pub(super) fn new(run_dir: &Path, runtime: &Arc<Runtime>, plans: &Arc<Plans>) -> Self {
        Self {
            run_dir: run_dir.into(),
            plans: Arc::clone(plans),
            runtime: Arc::clone(runtime),
            holds: Holds::default(),
            audited: Mutex::default(),
        }
    }

    pub(super) fn taken(&self) -> Result<CpuSet, Refusal> {
        Ok(self.read()?.ok_or_else(|| self.lost())?.cpus(|_, _| true))
    }

    /// The container's CPUs: those that it had before its restart, else new ones.
    pub(super) async fn assign(
        &self,
        wish: Wish<'_>,
        rules: &Rules,
        topology: &Topology,
        reservation: &mut Reservation,
    ) -> Result<CpuSet, Refusal> {
        if !wish.dry_run {
            self.ensure_known().await?;
        }
        // So that what a pod gave up a moment ago is free.
        self.reconcile().await?;
        let containers = self.runtime.containers().await?;
        if wish.dry_run {
            let (mut record, live) = (self.read()?.unwrap_or_default(), live_users(&containers));
            let mut audited = lock(&self.audited);
            audited.users.retain(|user, _| live.contains(user));
            record.users.extend(audited.users.clone());
            let cpus = Self::decide(&record, &wish, rules, topology, &containers)?;
            audited.users.insert(wish.user.clone(), wish.holding(&cpus));
            return Ok(cpus);
        }
        let _lock = self.lock().await?;
        let mut record = self.read()?.ok_or_else(|| self.lost())?;
        let cpus = Self::decide(&record, &wish, rules, topology, &containers)?;
        reservation.holds.push(wish.user.hold(&self.holds));
        reservation.cpu_user = Some(wish.user.clone());
        let holding = wish.holding(&cpus);
        record.users.entry(wish.user).or_insert(holding);
        self.write(&record)?;
        Ok(cpus)
    }

    fn decide(
        record: &Record,
        wish: &Wish,
        rules: &Rules,
        topology: &Topology,
        containers: &[Container],
    ) -> Result<CpuSet, Refusal> {
        let count = wish.count;
        match record.users.get(&wish.user) {
            Some(held) if held.cpus.len() == count => return Ok(held.cpus.clone()),
            Some(held) => {
                return Err(Refusal::Unmet(format!(
                    "it asks for {count} exclusive CPUs, and keeps the {} that it has ({}) until \
                     its pod stops; use another name or a new pod",
                    held.cpus.len(),
                    held.cpus
                )));
            }
            None => {}
        }
        let cpus = record.choose(wish, &live_users(containers), rules, topology)?;
        let is_shared = |container: &&Container| {
            container.state() == ContainerState::ContainerRunning
                && !record.users.contains_key(&User::of(container))
        };
        let pool = rules.shared(topology, &record.cpus(|_, _| true));
        match containers.iter().filter(is_shared).count() {
            sharers @ 1.. if pool.without(&cpus).is_empty() => Err(Refusal::Exhausted(format!(
                "it asks for {count} exclusive CPUs, and {} are free, since the last of {pool} \
                 must stay for the {sharers} running containers that share them",
                pool.len().saturating_sub(1)
            ))),
            _ => Ok(cpus),
        }
    }

    pub(super) async fn confirm(&self, user: &User) -> Result<(), Refusal> {
        let _lock = self.lock().await?;
        let mut record = self.read()?.ok_or_else(|| self.lost())?;
        if let Some(holding) = record.users.get_mut(user) {
            holding.was_created = true;
            self.write(&record)?;
        }
        Ok(())
    }

    /// Frees the CPUs of stopped pods and failed creates.
    pub(super) async fn reconcile(&self) -> Result<(), Refusal> {
        let record = match self.read() {
            Err(StateError::Damaged { .. }) => return self.ensure_known().await,
            other => other?.unwrap_or_default(),
        };
        if record.users.is_empty() {
            return Ok(());
        }
        let sandboxes = record.users.keys().map(|user| user.sandbox().to_owned());
        let mut census = Census::take(&self.runtime, sandboxes.collect()).await?;

        let _lock = self.lock().await?;
        let before = self.read()?.ok_or_else(|| self.lost())?;
        census.review(&self.holds, before.users.keys());
        let mut record = before.clone();
        record.users.retain(|user, holding| {
            let keeps = census.keeps(user, &mut holding.was_created);
            if !keeps {
                info!(?user, cpus = %holding.cpus, "freed its CPUs");
            }
            keeps
        });
        if record != before {
            self.write(&record)?;
        }
        Ok(())
    }

    /// Makes the file, from the plans, unless it is there and sound.
    pub(super) async fn ensure_known(&self) -> Result<(), Refusal> {
        let is_known = || match self.read() {
            Err(StateError::Damaged { .. }) => Ok(false),
            other => other.map(|record| record.is_some()),
        };
        if is_known()? {
            return Ok(());
        }
        // These include stopped pods' containers, which the next census drops again.
        let containers = self.runtime.containers().await?;
        let _lock = self.lock().await?;
        if is_known()? {
            return Ok(());
        }
        let holding = |container: &Container| {
            let found = self.plans.find(&container.id, &container.labels).ok()??;
            let planned = self.plans.read(&found).ok()?.cpus?;
            let holding = Holding {
                cpus: planned.allowed,
                ends_first: false,
                was_created: true,
            };
            (planned.role == CpuRole::Exclusive).then(|| (User::of(container), holding))
        };
        let users: BTreeMap<_, _> = containers.iter().filter_map(holding).collect();
        if !users.is_empty() {
            warn!(file = ?self.path(), "rebuilt the record of exclusive CPUs from the plans");
        }
        Ok(self.write(&Record { users })?)
    }

    fn lost(&self) -> Refusal {
        let path = self.path();
        Refusal::Broken(format!("{} has vanished; try again", path.display()))
    }

    fn path(&self) -> PathBuf {
        self.run_dir.join(FILE)
    }

    async fn lock(&self) -> Result<FileLock, Refusal> {
        FileLock::take(&self.run_dir.join("cpus.lock")).await
    }

    fn read(&self) -> Result<Option<Record>, StateError> {
        state_file::read(&self.path())
    }

    fn write(&self, record: &Record) -> Result<(), StateError> {
        state_file::write(&self.path(), record, Lifetime::UntilReboot)
    }
}

//! Which container has which exclusive CPUs.
//!
//! The plans of existing containers say the same, so a lost or damaged file is rebuilt from them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cri_shim_agent::Refusal;
use cri_shim_agent::cpu::{Assignments, CpuRequest, CpuRole, CpuSet, Topology};
use cri_shim_agent::gc::{Owner, Record};
use cri_shim_agent::policy::CpuPolicy;
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{Lifetime, StateFile};
use cri_shim_proto::cri::{Container, ContainerState};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tonic::async_trait;
use tracing::warn;

use super::collector::Collector;
use super::pending::Reservation;
use super::plans::Plans;
use super::pool::{Holder, Pool};
use super::store::{Layout, Store};
use crate::config::Config;
use crate::error::CallError;
use crate::machine::Machine;
use crate::node::runtime::Runtime;
use crate::node::snapshot::{is_running, owner_of};
use crate::sync::lock;

const KEY: &str = "cpus";

pub struct ExclusiveCpus {
    store: Arc<Store<File>>,
    plans: Arc<Plans>,
    runtime: Arc<Runtime>,
    machine: Arc<Machine>,
    /// What the previews have named, so that an audit sees a shortage.
    previewed: Mutex<Assignments>,
    /// The plans were seen to hold no exclusive CPUs, and none have been given since. An audit
    /// makes no file, and would otherwise read every plan for each container.
    has_none: AtomicBool,
    freed: Notify,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
struct File(Assignments);

impl StateFile for File {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl Record for File {
    fn owners(&self) -> Vec<Owner> {
        self.0.owners()
    }

    fn retain(&mut self, keeps: impl FnMut(&Owner, &mut bool) -> bool) {
        self.0.retain(keeps);
    }
}

impl ExclusiveCpus {
    pub(crate) fn new(runtime: &Arc<Runtime>, machine: &Arc<Machine>, plans: &Arc<Plans>) -> Self {
        Self {
            store: Store::new(
                "CPUs",
                plans.run_dir().path().into(),
                Layout::Single(KEY),
                runtime,
            ),
            plans: Arc::clone(plans),
            runtime: Arc::clone(runtime),
            machine: Arc::clone(machine),
            previewed: Mutex::default(),
            has_none: AtomicBool::new(false),
            freed: Notify::new(),
        }
    }

    fn read(&self) -> Result<File, CallError> {
        let lost = || {
            Refusal::internal(format!("{} has vanished", self.store.path(KEY).display()))
                .way_out("try again")
                .into()
        };
        self.store.read(KEY)?.ok_or_else(lost)
    }

    /// The CPUs that containers have for themselves.
    pub(crate) fn taken(&self) -> Result<CpuSet, CallError> {
        Ok(self.read()?.0.cpus())
    }

    fn pool(&self) -> Result<Pool, CallError> {
        let File(all) = self.store.read(KEY)?.unwrap_or_default();
        Ok(Pool {
            used: all.cpus().len(),
            holders: all
                .iter()
                .map(|(owner, cpus)| Holder::new(owner, cpus))
                .collect(),
            ..Pool::default()
        })
    }

    /// The record, or what it would be rebuilt as. It writes nothing.
    pub(crate) async fn assignments(&self) -> Result<Assignments, CallError> {
        if let Some(File(stored)) = self.read_if_sound()? {
            return Ok(stored);
        }
        if self.has_none.load(Ordering::Relaxed) {
            return Ok(Assignments::default());
        }
        let rebuilt = self.of_plans(self.runtime.snapshot().await?.containers().await?);
        let has_none = rebuilt.cpus().is_empty();
        self.has_none.store(has_none, Ordering::Relaxed);
        Ok(rebuilt)
    }

    /// The container's CPUs: those that it had before its restart, else new ones.
    pub(crate) async fn assign(
        &self,
        owner: &Owner,
        request: &CpuRequest,
        reservation: &mut Reservation,
    ) -> Result<CpuSet, CallError> {
        let topology = self.machine.topology()?;
        self.ensure_known().await?;
        // The collection frees what a pod gave up a moment ago.
        let (collected, snapshot) = tokio::join!(self.free_ended(), self.runtime.snapshot());
        collected?;
        let running = running(snapshot?.containers().await?);

        let lock = self.store.lock(KEY).await?;
        let mut file = self.read()?;
        let cpus = file.0.assign(owner, request, &topology, &running)?;
        self.has_none.store(false, Ordering::Relaxed);
        self.store.reserve(&lock, KEY, owner, reservation);
        self.store.write(&lock, KEY, &file)?;
        Ok(cpus)
    }

    /// What [`Self::assign`] would answer if it had served the earlier previews. It writes nothing.
    pub(crate) async fn preview(
        &self,
        owner: &Owner,
        request: &CpuRequest,
        topology: &Topology,
    ) -> Result<CpuSet, CallError> {
        let mut all = self.assignments().await?;
        let snapshot = self.runtime.snapshot().await?;
        let containers = snapshot.containers().await?;
        let live = containers.iter();
        let live = live.filter(|c| c.state() != ContainerState::ContainerExited);
        let live: BTreeSet<_> = live.map(owner_of).collect();

        let mut previewed = lock(&self.previewed);
        previewed.retain(|other, _| live.contains(other));
        all.extend(previewed.clone());
        let cpus = all.assign(owner, request, topology, &running(containers))?;
        all.retain(|other, _| other == owner);
        previewed.extend(all);
        Ok(cpus)
    }

    pub(crate) async fn free_ended(&self) -> Result<(), CallError> {
        match self.store.read(KEY) {
            Err(StateError::Damaged { .. }) => self.ensure_known().await,
            Err(error) => Err(error.into()),
            Ok(before) => {
                self.store.collect().await?;
                if let Some(File(before)) = before
                    && !before.cpus().without(&self.taken()?).is_empty()
                {
                    self.freed.notify_one();
                }
                Ok(())
            }
        }
    }

    /// Returns once a collection has freed CPUs, which the shared containers are then to get.
    pub(crate) async fn until_freed(&self) {
        self.freed.notified().await;
    }

    /// Makes the file, from the plans, unless it is there and sound.
    pub(crate) async fn ensure_known(&self) -> Result<(), CallError> {
        if self.read_if_sound()?.is_some() {
            return Ok(());
        }
        // These include stopped pods' containers, which the next collection drops again.
        let snapshot = self.runtime.snapshot().await?;
        let containers = snapshot.containers().await?;
        let lock = self.store.lock(KEY).await?;
        if self.read_if_sound()?.is_some() {
            return Ok(());
        }
        let file = File(self.of_plans(containers));
        if !file.owners().is_empty() {
            warn!(file = ?self.store.path(KEY), "rebuilt the record of exclusive CPUs from the plans");
        }
        Ok(self.store.write(&lock, KEY, &file)?)
    }

    fn read_if_sound(&self) -> Result<Option<File>, StateError> {
        match self.store.read(KEY) {
            Err(StateError::Damaged { .. }) => Ok(None),
            other => other,
        }
    }

    fn of_plans(&self, containers: &[Container]) -> Assignments {
        let assigned = |container: &Container| {
            let found = self.plans.find(&container.id, &container.labels).ok()??;
            let planned = self.plans.read(&found).ok()?.cpus?;
            (planned.role == CpuRole::Exclusive).then(|| (owner_of(container), planned.allowed))
        };
        containers.iter().filter_map(assigned).collect()
    }
}

fn running(containers: &[Container]) -> BTreeSet<Owner> {
    let running = containers.iter().filter(|container| is_running(container));
    running.map(owner_of).collect()
}

#[async_trait]
impl Collector for ExclusiveCpus {
    fn name(&self) -> &'static str {
        "cpu"
    }

    async fn collect(&self, config: &Config) -> Result<(), CallError> {
        if config.assigns_cpus() {
            self.ensure_known().await?;
        }
        self.free_ended().await
    }

    async fn pools(&self, config: &Config) -> Vec<Pool> {
        let mut pool = Pool::named("exclusive_cpus", self.pool());
        if config.cpu.policy == CpuPolicy::Static {
            let all = self.machine.cpus().ok();
            pool.size = all.map(|all| all.without(&config.cpu.reserved).len());
        }
        Vec::from_iter(Some(pool).filter(Pool::is_shown))
    }
}

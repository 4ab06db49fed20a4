//! Which container has which exclusive CPUs.
//!
//! The plans of existing containers say the same, so a lost or damaged file is rebuilt from them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use cri_shim_agent::Refusal;
use cri_shim_agent::cpu::{Assignments, CpuRequest, CpuRole, CpuSet, Rules, Topology};
use cri_shim_agent::gc::{Owner, Record};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{Lifetime, StateFile};
use cri_shim_proto::cri::{Container, ContainerState};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tracing::warn;

use super::pending::Reservation;
use super::plans::Plans;
use super::pool::{Holder, Pool};
use super::store::{Layout, Store};
use crate::error::CallError;
use crate::node::runtime::Runtime;
use crate::node::snapshot::{is_running, owner_of};
use crate::sync::lock;

const KEY: &str = "cpus";

pub struct ExclusiveCpus {
    store: Arc<Store<File>>,
    plans: Arc<Plans>,
    runtime: Arc<Runtime>,
    /// What dry runs would have given out, so that an audit sees a shortage.
    audited: Mutex<Assignments>,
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
    pub fn new(runtime: &Arc<Runtime>, plans: &Arc<Plans>) -> Self {
        Self {
            store: Store::new(
                "CPUs",
                plans.run_dir().path().into(),
                Layout::Single(KEY),
                runtime,
            ),
            plans: Arc::clone(plans),
            runtime: Arc::clone(runtime),
            audited: Mutex::default(),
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
    pub fn taken(&self) -> Result<CpuSet, CallError> {
        Ok(self.read()?.0.cpus())
    }

    pub fn pool(&self) -> Result<Pool, CallError> {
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

    /// The container's CPUs. Without a `reservation` it is a dry run, which writes nothing.
    pub async fn assign(
        &self,
        request: CpuRequest<'_>,
        rules: &Rules,
        topology: &Topology,
        reservation: Option<&mut Reservation>,
    ) -> Result<CpuSet, CallError> {
        if reservation.is_some() {
            self.ensure_known().await?;
        }
        // So that what a pod gave up a moment ago is free.
        let (collected, snapshot) = tokio::join!(self.collect(), self.runtime.snapshot());
        let snapshot = collected.and(Ok(snapshot?))?;
        let containers = snapshot.containers().await?;
        let running = containers
            .iter()
            .filter(|c| is_running(c))
            .map(owner_of)
            .collect();
        let owner = request.owner.clone();
        let Some(reservation) = reservation else {
            let live = containers
                .iter()
                .filter(|c| c.state() != ContainerState::ContainerExited);
            let live: BTreeSet<_> = live.map(owner_of).collect();
            let (File(mut all), mut audited) = (
                self.store.read(KEY)?.unwrap_or_default(),
                lock(&self.audited),
            );
            audited.retain(|owner, _| live.contains(owner));
            all.extend(audited.clone());
            let cpus = all.assign(request, rules, topology, &running)?;
            all.retain(|other, _| *other == owner);
            audited.extend(all);
            return Ok(cpus);
        };
        let lock = self.store.lock(KEY).await?;
        let mut file = self.read()?;
        let cpus = file.0.assign(request, rules, topology, &running)?;
        self.store.reserve(&lock, KEY, &owner, reservation);
        self.store.write(&lock, KEY, &file)?;
        Ok(cpus)
    }

    pub async fn collect(&self) -> Result<(), CallError> {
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
    pub async fn until_freed(&self) {
        self.freed.notified().await;
    }

    /// Makes the file, from the plans, unless it is there and sound.
    pub async fn ensure_known(&self) -> Result<(), CallError> {
        let is_known = || match self.store.read(KEY) {
            Err(StateError::Damaged { .. }) => Ok(false),
            other => other.map(|file| file.is_some()),
        };
        if is_known()? {
            return Ok(());
        }
        // These include stopped pods' containers, which the next collection drops again.
        let snapshot = self.runtime.snapshot().await?;
        let containers = snapshot.containers().await?;
        let lock = self.store.lock(KEY).await?;
        if is_known()? {
            return Ok(());
        }
        let assigned = |container: &Container| {
            let found = self.plans.find(&container.id, &container.labels).ok()??;
            let planned = self.plans.read(&found).ok()?.cpus?;
            (planned.role == CpuRole::Exclusive).then(|| (owner_of(container), planned.allowed))
        };
        let file = File(containers.iter().filter_map(assigned).collect());
        if !file.owners().is_empty() {
            warn!(file = ?self.store.path(KEY), "rebuilt the record of exclusive CPUs from the plans");
        }
        Ok(self.store.write(&lock, KEY, &file)?)
    }
}

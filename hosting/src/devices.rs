//! Gives out the devices of hosted plugins: one record a sandbox, written before a plugin is asked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::Grant;
use cri_shim_agent::gc::{self, Owner};
use cri_shim_daemon::config::Config;
use cri_shim_daemon::error::CallError;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::pending::Reservation;
use cri_shim_daemon::state::pool::{Holder, Pool};
use cri_shim_daemon::state::store::{Layout, Store};
use cri_shim_daemon::threads::SERVICES;
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{Lifetime, StateFile};
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::plugins::{DevicePlugins, Plugin};
use crate::registration;

const DIRECTORY: &str = "devices";

pub(crate) struct Devices {
    plugin_dir: PathBuf,
    plugins: Arc<DevicePlugins>,
    store: Arc<Store<Record>>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    users: BTreeMap<Owner, Assignment>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Assignment {
    was_created: bool,
    resources: BTreeMap<String, Allocation>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Allocation {
    ids: Vec<String>,
    needs_pre_start: bool,
    /// The plugin's answer, which serves every restart.
    grant: Option<Grant>,
}

impl StateFile for Record {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl gc::Record for Record {
    fn owners(&self) -> Vec<Owner> {
        self.users.keys().cloned().collect()
    }

    fn retain(&mut self, mut keeps: impl FnMut(&Owner, &mut bool) -> bool) {
        self.users
            .retain(|owner, assignment| keeps(owner, &mut assignment.was_created));
    }
}

impl Record {
    fn allocation(&mut self, owner: &Owner, resource: &str) -> Option<&mut Allocation> {
        self.users.get_mut(owner)?.resources.get_mut(resource)
    }
}

impl Devices {
    pub(crate) fn new(plugin_dir: PathBuf, config: &Config, runtime: &Arc<Runtime>) -> Self {
        let layout = Layout::BySandbox {
            copies: config.state_dir.join(DIRECTORY),
        };
        Self {
            plugins: Arc::new(DevicePlugins::new(plugin_dir.clone())),
            plugin_dir,
            store: Store::new("devices", config.run_dir.join(DIRECTORY), layout, runtime),
        }
    }

    pub(crate) fn start(&self) {
        SERVICES.spawn(registration::serve_forever(
            self.plugin_dir.clone(),
            Arc::clone(&self.plugins),
        ));
    }

    pub(crate) async fn collect(&self) -> Result<(), CallError> {
        self.store.collect().await.map(drop)
    }

    /// Each resource is a pool.
    pub(crate) async fn pools(&self) -> Result<Vec<Pool>, CallError> {
        let mut pools = BTreeMap::<String, Pool>::new();
        for (resource, size) in self.plugins.counts().await {
            pools.entry(resource).or_default().size = Some(size);
        }
        for (owner, assignment) in self
            .store
            .read_all()?
            .into_iter()
            .flat_map(|record| record.users)
        {
            for (resource, Allocation { ids, .. }) in assignment.resources {
                let pool = pools.entry(resource).or_default();
                pool.used += ids.len();
                pool.holders.push(Holder::new(&owner, ids.join(", ")));
            }
        }
        Ok(pools
            .into_iter()
            .map(|(name, pool)| Pool { name, ..pool })
            .collect())
    }

    pub(crate) async fn check_free(&self, resource: &str, count: u16) -> Result<(), CallError> {
        let plugin = self.plugins.get(resource).await?;
        self.free(&plugin, resource, count).map(drop)
    }

    pub(crate) async fn allocate(
        &self,
        owner: &Owner,
        counts: &BTreeMap<String, u16>,
        reservation: &mut Reservation,
    ) -> Result<Grant, CallError> {
        // This frees what a pod gave up a moment ago, and forgets a failed create.
        self.collect().await?;
        let lock = self.store.lock(owner.sandbox()).await?;
        self.store
            .reserve(&lock, owner.sandbox(), owner, reservation);
        drop(lock);
        let mut merged = Grant::default();
        for (resource, &count) in counts {
            let grant = self.allocate_one(owner, resource, count).await?;
            merged.merge(grant).map_err(|conflict| {
                Refusal::failed_precondition(conflict).way_out("use separate containers")
            })?;
        }
        Ok(merged)
    }

    async fn allocate_one(
        &self,
        owner: &Owner,
        resource: &str,
        count: u16,
    ) -> Result<Grant, CallError> {
        let allocation = match self.held(owner, resource, count)? {
            Some(held) => held,
            None => self.choose(owner, resource, count).await?,
        };
        let grant = match allocation.grant {
            Some(grant) => grant,
            None => {
                let plugin = self.plugins.get(resource).await?;
                let grant = plugin.allocate(allocation.ids.clone()).await?;
                let remember = |record: &mut Record| {
                    if let Some(allocation) = record.allocation(owner, resource) {
                        allocation.grant = Some(grant.clone());
                    }
                };
                self.store.amend(owner.sandbox(), remember).await?;
                grant
            }
        };
        if allocation.needs_pre_start {
            self.plugins
                .get(resource)
                .await?
                .pre_start(allocation.ids)
                .await?;
        }
        Ok(grant)
    }

    /// What an earlier create of this container got.
    fn held(
        &self,
        owner: &Owner,
        resource: &str,
        count: u16,
    ) -> Result<Option<Allocation>, CallError> {
        let mut record = self.store.read(owner.sandbox())?.unwrap_or_default();
        match record.allocation(owner, resource) {
            Some(held) if held.ids.len() != usize::from(count) => {
                Err(Refusal::failed_precondition(format!(
                    "asks for {count} {resource}, and keeps the {} that it has until its pod \
                     stops",
                    held.ids.len()
                ))
                .way_out("use another name or a new pod")
                .into())
            }
            held => Ok(held.cloned()),
        }
    }

    async fn choose(
        &self,
        owner: &Owner,
        resource: &str,
        count: u16,
    ) -> Result<Allocation, CallError> {
        let plugin = self.plugins.get(resource).await?;
        let free = self.free(&plugin, resource, count)?;
        let preferred = plugin.preferred(free, count).await?;

        // Other creates have gone on meanwhile, so the choice is made afresh.
        let lock = self.store.lock(owner.sandbox()).await?;
        if let Some(held) = self.held(owner, resource, count)? {
            return Ok(held);
        }
        let allocation = Allocation {
            ids: plugin
                .list()
                .choose(count, &self.taken(resource)?, &preferred)
                .map_err(Refusal::resource_exhausted)?,
            needs_pre_start: plugin.needs_pre_start(),
            grant: None,
        };
        let mut record = self.store.read(owner.sandbox())?.unwrap_or_default();
        let assignment = record.users.entry(owner.clone()).or_default();
        assignment
            .resources
            .insert(resource.to_owned(), allocation.clone());
        self.store.write(&lock, owner.sandbox(), &record)?;
        info!(%owner, resource, ids = ?allocation.ids, "allocated");
        Ok(allocation)
    }

    /// The devices that may be given out, if there are at least `count`.
    fn free(&self, plugin: &Plugin, resource: &str, count: u16) -> Result<Vec<String>, CallError> {
        let free = plugin.list().free(count, &self.taken(resource)?);
        Ok(free.map_err(Refusal::resource_exhausted)?)
    }

    fn taken(&self, resource: &str) -> Result<BTreeSet<String>, StateError> {
        let assignments = self
            .store
            .read_all()?
            .into_iter()
            .flat_map(|record| record.users.into_values());
        let allocations =
            assignments.filter_map(|mut assignment| assignment.resources.remove(resource));
        Ok(allocations.flat_map(|allocation| allocation.ids).collect())
    }
}

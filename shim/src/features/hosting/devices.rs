//! Gives out the devices of hosted plugins: one file a sandbox, written before a plugin is asked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cri_shim_agent::plugins::{DevicePlugins, Grant, Plugin, Shortage};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tracing::{debug, info, warn};

use super::registration;
use crate::config::Config;
use crate::features::Reservation;
use crate::features::census::{Census, User, record_files};
use crate::features::file_lock::FileLock;
use crate::features::pools::Pool;
use crate::holds::Holds;
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::threads::SERVICES;

const FOLDER: &str = "devices";

pub(super) struct Devices {
    plugins: Arc<DevicePlugins>,
    runtime: Arc<Runtime>,
    dir: PathBuf,
    /// In `state_dir`, so that no device is given twice after `run_dir` is wiped.
    copies: PathBuf,
    holds: Holds,
    /// So that a directory which hangs takes one thread.
    reconciling: Mutex<()>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    users: BTreeMap<User, Holding>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Holding {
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

impl From<Shortage> for Refusal {
    fn from(shortage: Shortage) -> Self {
        Self::Exhausted(shortage.to_string())
    }
}

/// By resource.
pub(in crate::features) fn pools(run_dir: &Path) -> Result<BTreeMap<String, Pool>, Refusal> {
    let mut pools = BTreeMap::<String, Pool>::new();
    for (_, path) in record_files(&run_dir.join(FOLDER))? {
        let record: Record = state_file::read(&path)?.unwrap_or_default();
        for (user, holding) in record.users {
            for (resource, Allocation { ids, .. }) in holding.resources {
                let pool = pools.entry(resource).or_default();
                pool.used += ids.len();
                pool.holders.push(user.holding(ids.join(", ")));
            }
        }
    }
    Ok(pools)
}

impl Devices {
    pub(super) fn start(plugin_dir: PathBuf, config: &Config, runtime: &Arc<Runtime>) -> Self {
        let plugins = Arc::new(DevicePlugins::new(plugin_dir.clone()));
        SERVICES.spawn(registration::serve_forever(
            plugin_dir,
            Arc::clone(&plugins),
        ));
        Self {
            plugins,
            runtime: Arc::clone(runtime),
            dir: config.run_dir.join(FOLDER),
            copies: config.state_dir.join(FOLDER),
            holds: Holds::default(),
            reconciling: Mutex::default(),
        }
    }

    pub(super) async fn stock(&self) -> BTreeMap<String, usize> {
        self.plugins.counts().await
    }

    pub(super) async fn check_stock(&self, resource: &str, count: u16) -> Result<(), Refusal> {
        let plugin = self.plugins.get(resource).await?;
        plugin.stock().free(count, &self.taken(resource)?)?;
        Ok(())
    }

    pub(super) async fn allocate(
        &self,
        user: &User,
        counts: &BTreeMap<String, u16>,
        reservation: &mut Reservation,
    ) -> Result<Grant, Refusal> {
        // So that what a pod gave up a moment ago is free, and a failed create is forgotten.
        self.reconcile().await?;
        let lock = self.lock().await?;
        reservation.holds.push(user.hold(&self.holds));
        drop(lock);
        let mut merged = Grant::default();
        for (resource, &count) in counts {
            let grant = self.allocate_one(user, resource, count).await?;
            (merged.merge(grant)).map_err(|conflict| Refusal::Unmet(conflict.to_string()))?;
        }
        Ok(merged)
    }

    async fn allocate_one(
        &self,
        user: &User,
        resource: &str,
        count: u16,
    ) -> Result<Grant, Refusal> {
        let allocation = match self.held(user, resource, count)? {
            Some(held) => held,
            None => {
                let plugin = self.plugins.get(resource).await?;
                self.reserve(user, resource, count, &plugin).await?
            }
        };
        let grant = match allocation.grant {
            Some(grant) => grant,
            None => {
                let plugin = self.plugins.get(resource).await?;
                let grant = plugin.allocate(allocation.ids.clone()).await?;
                self.amend(user, |holding| {
                    if let Some(allocation) = holding.resources.get_mut(resource) {
                        allocation.grant = Some(grant.clone());
                    }
                })
                .await?;
                grant
            }
        };
        if allocation.needs_pre_start {
            let plugin = self.plugins.get(resource).await?;
            plugin.pre_start(allocation.ids).await?;
        }
        Ok(grant)
    }

    /// What an earlier create of this container got.
    fn held(&self, user: &User, resource: &str, count: u16) -> Result<Option<Allocation>, Refusal> {
        let holding = self.read(user.sandbox())?.users.remove(user);
        match holding.and_then(|mut holding| holding.resources.remove(resource)) {
            Some(held) if held.ids.len() != usize::from(count) => Err(Refusal::Unmet(format!(
                "asks for {count} {resource}, and keeps the {} that it has until its pod stops; \
                 use another name or a new pod",
                held.ids.len()
            ))),
            held => Ok(held),
        }
    }

    async fn reserve(
        &self,
        user: &User,
        resource: &str,
        count: u16,
        plugin: &Plugin,
    ) -> Result<Allocation, Refusal> {
        let free = plugin.stock().free(count, &self.taken(resource)?)?;
        let preferred = plugin.preferred(free, count).await?;

        // Other creates have gone on meanwhile, so the choice is made afresh.
        let _lock = self.lock().await?;
        if let Some(held) = self.held(user, resource, count)? {
            return Ok(held);
        }
        let allocation = Allocation {
            ids: (plugin.stock()).choose(count, &self.taken(resource)?, &preferred)?,
            needs_pre_start: plugin.needs_pre_start(),
            grant: None,
        };
        let mut record = self.read(user.sandbox())?;
        let holding = record.users.entry(user.clone()).or_default();
        (holding.resources).insert(resource.to_owned(), allocation.clone());
        self.write(user.sandbox(), &record)?;
        info!(?user, resource, ids = ?allocation.ids, "allocated");
        Ok(allocation)
    }

    /// An unreadable record fails this, since it may name any device.
    fn taken(&self, resource: &str) -> Result<BTreeSet<String>, StateError> {
        let mut taken = BTreeSet::new();
        for (sandbox, _) in record_files(&self.dir)? {
            for mut holding in self.read(&sandbox)?.users.into_values() {
                let allocation = holding.resources.remove(resource);
                taken.extend(allocation.into_iter().flat_map(|allocation| allocation.ids));
            }
        }
        Ok(taken)
    }

    pub(super) async fn confirm(&self, user: &User) -> Result<(), Refusal> {
        self.amend(user, |holding| holding.was_created = true).await
    }

    async fn amend(&self, user: &User, edit: impl FnOnce(&mut Holding)) -> Result<(), Refusal> {
        let _lock = self.lock().await?;
        let mut record = self.read(user.sandbox())?;
        if let Some(holding) = record.users.get_mut(user) {
            edit(holding);
            self.write(user.sandbox(), &record)?;
        }
        Ok(())
    }

    pub(super) async fn reconcile(&self) -> Result<(), Refusal> {
        let _alone = self.reconciling.lock().await;
        let mut files = record_files(&self.dir)?;
        files.extend(record_files(&self.copies).unwrap_or_default());
        if files.is_empty() {
            return Ok(());
        }
        let sandboxes = files.into_iter().map(|(sandbox, _)| sandbox).collect();
        let mut census = Census::take(&self.runtime, sandboxes).await?;

        let _lock = self.lock().await?;
        self.restore(&census)?;
        let mut records = Vec::new();
        for (sandbox, path) in record_files(&self.dir)? {
            match self.read(&sandbox) {
                Ok(record) => records.push((sandbox, record)),
                Err(StateError::Damaged { .. }) if census.has_ended(&sandbox) => {
                    state_file::remove(&path)?;
                }
                // The next allocation reports it.
                Err(_) => {}
            }
        }
        let users = records.iter().flat_map(|(_, record)| record.users.keys());
        census.review(&self.holds, users);
        for (sandbox, before) in records {
            let mut record = before.clone();
            record.users.retain(|user, holding| {
                let keeps = census.keeps(user, &mut holding.was_created);
                if !keeps {
                    info!(?user, "freed its devices");
                }
                keeps
            });
            if record != before {
                self.write(&sandbox, &record)?;
            }
        }
        Ok(())
    }

    /// Puts back the records of running pods that `run_dir` has lost.
    fn restore(&self, census: &Census) -> Result<(), StateError> {
        for (sandbox, copy) in record_files(&self.copies).unwrap_or_default() {
            if census.has_ended(&sandbox) {
                let _ = state_file::remove(&copy);
            } else if !self.path(&sandbox).exists()
                && let Ok(Some(record)) = state_file::read(&copy)
            {
                self.write(&sandbox, &record)?;
                warn!(sandbox, "restored its lost record of devices");
            }
        }
        Ok(())
    }

    async fn lock(&self) -> Result<FileLock, Refusal> {
        FileLock::take(&self.dir.join("lock")).await
    }

    fn path(&self, sandbox: &str) -> PathBuf {
        self.dir.join(format!("{sandbox}.json"))
    }

    fn read(&self, sandbox: &str) -> Result<Record, StateError> {
        Ok(state_file::read(&self.path(sandbox))?.unwrap_or_default())
    }

    fn write(&self, sandbox: &str, record: &Record) -> Result<(), StateError> {
        let write = |dir: &Path| {
            let path = dir.join(format!("{sandbox}.json"));
            match record.users.is_empty() {
                true => state_file::remove(&path),
                false => state_file::create_dir(dir)
                    .and_then(|()| state_file::write(&path, record, Lifetime::UntilReboot)),
            }
        };
        if let Err(error) = write(&self.copies) {
            debug!(%error, "cannot keep a copy of a record of devices");
        }
        write(&self.dir)
    }
}

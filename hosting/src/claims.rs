//! Prepares a claim for its first container, and unprepares it after its last pod.
//!
//! A claim's record is on disk before its driver is called, and goes only once the driver has
//! unprepared it. Its lock is held across both calls, so they never overlap.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::{Claim, ClaimUse};
use cri_shim_agent::gc::{self, Outcome, Owner};
use cri_shim_daemon::config::Config;
use cri_shim_daemon::error::CallError;
use cri_shim_daemon::node::runtime::Runtime;
use cri_shim_daemon::state::pending::Reservation;
use cri_shim_daemon::state::store::{Layout, Store};
use cri_shim_daemon::sync::{Guard, KeyedLocks};
use cri_shim_daemon::threads::DISK;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::plugins::{Drivers, PluginError, PreparedDevice};

/// Only a driver's own readiness waits for this: each prepare scans the directory too.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub(crate) struct Claims {
    registry: PathBuf,
    drivers: Drivers,
    store: Arc<Store<Record>>,
    /// A claim's key is locked here while a task is trying to unprepare it.
    leaving: KeyedLocks<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    claim: Claim,
    /// The value says whether that container was ever created.
    users: BTreeMap<Owner, bool>,
    prepared: Option<Prepared>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Prepared {
    /// A reboot undoes a driver's work.
    boot_id: String,
    devices: Vec<PreparedDevice>,
}

impl StateFile for Record {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

impl gc::Record for Record {
    fn owners(&self) -> Vec<Owner> {
        self.users.keys().cloned().collect()
    }

    fn retain(&mut self, keeps: impl FnMut(&Owner, &mut bool) -> bool) {
        self.users.retain(keeps);
    }
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .to_owned()
}

impl Claims {
    pub(crate) fn new(registry: PathBuf, config: &Config, runtime: &Arc<Runtime>) -> Arc<Self> {
        let layout = Layout::ByKey {
            locks: config.run_dir.join("claim-locks"),
        };
        Arc::new(Self {
            drivers: Drivers::new(registry.clone()),
            registry,
            store: Store::new("claim", config.state_dir.join("claims"), layout, runtime),
            leaving: KeyedLocks::default(),
        })
    }

    pub(crate) fn start(self: &Arc<Self>) {
        let claims = Arc::clone(self);
        DISK.spawn(async move {
            if let Err(error) = state_file::create_dir(&claims.registry) {
                warn!(%error, "DRA drivers cannot register yet");
            }
            loop {
                claims.drivers.scan().await;
                sleep(SCAN_INTERVAL).await;
            }
        });
    }

    pub(crate) async fn check_driver(&self, claim: &Claim) -> Result<(), CallError> {
        self.drivers.connect(&claim.driver).await?;
        Ok(())
    }

    /// Returns the CDI devices that this use of the claim brings.
    pub(crate) async fn prepare(
        &self,
        owner: &Owner,
        used: &ClaimUse,
        reservation: &mut Reservation,
    ) -> Result<Vec<String>, CallError> {
        let claim = &used.claim;
        // Neither part of the key can hold an underscore or a slash.
        let key = format!("{}_{}", claim.driver, claim.uid);
        let lock = self.store.lock(&key).await?;
        self.store.reserve(&lock, &key, owner, reservation);
        let new = || Record {
            claim: claim.clone(),
            users: BTreeMap::new(),
            prepared: None,
        };
        let mut record = self.store.read(&key)?.unwrap_or_else(new);
        if record.claim != *claim {
            return Err(
                Refusal::invalid_argument(format!("its UID is that of {}", record.claim)).into(),
            );
        }
        let is_new_owner = !record.users.contains_key(owner);
        record.users.entry(owner.clone()).or_default();
        if let Some(prepared) = record.prepared.as_ref().filter(|p| p.boot_id == boot_id()) {
            let names = cdi_devices(&prepared.devices, used)?;
            if is_new_owner {
                self.store.write(&lock, &key, &record)?;
            }
            return Ok(names);
        }

        let driver = self.drivers.connect(&claim.driver).await?;
        self.store.write(&lock, &key, &record)?;
        reservation.outcome = Outcome::Unknown;
        let answer = driver.prepare(claim).await;
        if !matches!(answer, Err(PluginError::Silent { .. })) {
            reservation.outcome = Outcome::Known;
        }
        let devices = answer?;
        record.prepared = Some(Prepared {
            boot_id: boot_id(),
            devices: devices.clone(),
        });
        self.store.write(&lock, &key, &record)?;
        info!(%claim, driver = claim.driver, "prepared");
        cdi_devices(&devices, used)
    }

    pub(crate) async fn collect(self: &Arc<Self>) -> Result<(), CallError> {
        for key in self.store.collect().await? {
            if let Some(alone) = self.leaving.try_lock(&key) {
                DISK.spawn(Arc::clone(self).unprepare_until_done(key, alone));
            }
        }
        Ok(())
    }

    async fn unprepare_until_done(self: Arc<Self>, key: String, _alone: Guard) {
        let mut pause = FIRST_RETRY;
        while let Err(refusal) = self.unprepare(&key).await {
            warn!(key, reason = refusal.to_string(), retry_in = ?pause, "cannot unprepare");
            sleep(pause).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    /// Does nothing if the claim has found a new owner.
    async fn unprepare(&self, key: &str) -> Result<(), CallError> {
        let lock = self.store.lock(key).await?;
        let Some(mut record) = self
            .store
            .read(key)?
            .filter(|record| record.users.is_empty())
        else {
            return Ok(());
        };
        // Even a failed attempt may undo part of it.
        if record.prepared.take().is_some() {
            self.store.write(&lock, key, &record)?;
        }
        let claim = &record.claim;
        self.drivers
            .connect(&claim.driver)
            .await?
            .unprepare(claim)
            .await?;
        info!(%claim, driver = claim.driver, "unprepared");
        Ok(self.store.remove(&lock, key)?)
    }
}

/// A driver may prepare a claim and list no device, as one for networks does.
fn cdi_devices(devices: &[PreparedDevice], used: &ClaimUse) -> Result<Vec<String>, CallError> {
    let serves = |device: &&PreparedDevice| {
        let requests = &device.requests;
        (used.request.as_ref()).is_none_or(|name| requests.is_empty() || requests.contains(name))
    };
    let matching: Vec<_> = devices.iter().filter(serves).collect();
    if let Some(request) = &used.request
        && matching.is_empty()
        && !devices.is_empty()
    {
        let requests: BTreeSet<_> = devices.iter().flat_map(|device| &device.requests).collect();
        let requests = Vec::from_iter(requests);
        return Err(Refusal::failed_precondition(format!(
            "it has no device for the request {request}, only for {requests:?}"
        ))
        .into());
    }
    let names = matching.into_iter().flat_map(|device| &device.cdi_devices);
    Ok(names.cloned().collect())
}

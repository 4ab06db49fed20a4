//! Prepares a claim for its first container, and unprepares it after its last pod.
//!
//! A claim's record is on disk before its driver is called, and goes only once the driver has
//! unprepared it. Its lock is held across both calls, so they never overlap.

mod store;

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cri_shim_agent::plugins::{Claim, ClaimUse, Drivers, PluginError, PreparedDevice};
use cri_shim_agent::retention::Outcome;
use cri_shim_oci::state_file;
use tokio::time::sleep;
use tracing::{info, warn};

use self::store::{Record, Store};
use crate::config::Config;
use crate::features::Reservation;
use crate::features::census::{Census, User};
use crate::holds::{Holds, lock};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::threads::DISK;

/// Only a driver's own readiness waits for this: each prepare scans the folder too.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub(super) struct Claims {
    drivers: Drivers,
    runtime: Arc<Runtime>,
    store: Store,
    holds: Holds,
    /// The keys for which a task is trying to unprepare.
    leaving: Mutex<HashSet<String>>,
}

impl Claims {
    pub(super) fn start(registry: PathBuf, config: &Config, runtime: &Arc<Runtime>) -> Arc<Self> {
        let claims = Arc::new(Self {
            drivers: Drivers::new(registry.clone()),
            runtime: Arc::clone(runtime),
            store: Store::new(config),
            holds: Holds::default(),
            leaving: Mutex::default(),
        });
        let scanner = Arc::clone(&claims);
        DISK.spawn(async move {
            if let Err(error) = state_file::create_dir(&registry) {
                warn!(%error, "DRA drivers cannot register yet");
            }
            loop {
                scanner.drivers.scan().await;
                sleep(SCAN_INTERVAL).await;
            }
        });
        claims
    }

    pub(super) async fn check_driver(&self, claim: &Claim) -> Result<(), Refusal> {
        self.drivers.connect(&claim.driver).await?;
        Ok(())
    }

    /// Returns the CDI devices that this use of the claim brings.
    pub(super) async fn prepare(
        &self,
        user: &User,
        used: &ClaimUse,
        reservation: &mut Reservation,
    ) -> Result<Vec<String>, Refusal> {
        let claim = &used.claim;
        reservation.holds.push(user.hold(&self.holds));
        reservation.claims.push(claim.clone());
        let slot = self.store.lock(&store::key(claim)).await?;
        let mut record = slot.read()?.unwrap_or_else(|| Record::new(claim));
        if record.claim != *claim {
            let owner = &record.claim;
            return Err(Refusal::Invalid(format!("its UID is that of {owner}")));
        }
        let is_new_user = !record.users.contains_key(user);
        record.users.entry(user.clone()).or_default();
        if let Some(devices) = self.store.prepared(&record) {
            let names = cdi_devices(devices, used)?;
            if is_new_user {
                slot.write(&record)?;
            }
            return Ok(names);
        }

        let driver = self.drivers.connect(&claim.driver).await?;
        slot.write(&record)?;
        reservation.outcome = Outcome::Unknown;
        let answer = driver.prepare(claim).await;
        if !matches!(answer, Err(PluginError::Silent { .. })) {
            reservation.outcome = Outcome::Known;
        }
        let devices = answer?;
        self.store.set_prepared(&mut record, devices.clone());
        slot.write(&record)?;
        info!(%claim, driver = claim.driver, "prepared");
        cdi_devices(&devices, used)
    }

    pub(super) async fn confirm(&self, user: &User, claims: &[Claim]) -> Result<(), Refusal> {
        for claim in claims {
            let slot = self.store.lock(&store::key(claim)).await?;
            if let Some(mut record) = slot.read()?
                && let Some(was_created @ false) = record.users.get_mut(user)
            {
                *was_created = true;
                slot.write(&record)?;
            }
        }
        Ok(())
    }

    pub(super) async fn reconcile(self: &Arc<Self>) -> Result<(), Refusal> {
        let known = self.store.users()?;
        let mut census = None;
        if !known.is_empty() {
            let sandboxes = known.iter().map(|user| user.sandbox().to_owned()).collect();
            census = Some(Census::take(&self.runtime, sandboxes).await?);
        }
        // A claim whose driver is at work waits for the next pass.
        let slots = self.store.lock_idle()?;
        if let Some(census) = &mut census {
            census.review(&self.holds, self.store.users()?.iter());
        }
        let mut result = Ok(());
        for slot in slots {
            let update = || {
                let Some(mut record) = slot.read()? else {
                    return Ok(());
                };
                let before = record.users.clone();
                if let Some(census) = &census {
                    (record.users).retain(|user, was_created| census.keeps(user, was_created));
                }
                if record.users != before {
                    slot.write(&record)?;
                }
                if record.users.is_empty() && lock(&self.leaving).insert(slot.key.clone()) {
                    DISK.spawn(Arc::clone(self).unprepare_until_done(slot.key.clone()));
                }
                Ok(())
            };
            result = result.and(update());
        }
        result
    }

    async fn unprepare_until_done(self: Arc<Self>, key: String) {
        let mut pause = FIRST_RETRY;
        while let Err(refusal) = self.unprepare(&key).await {
            warn!(key, reason = refusal.to_string(), retry_in = ?pause, "cannot unprepare");
            sleep(pause).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
        lock(&self.leaving).remove(&key);
    }

    /// Does nothing if the claim has found a new user.
    async fn unprepare(&self, key: &str) -> Result<(), Refusal> {
        let slot = self.store.lock(key).await?;
        let Some(mut record) = slot.read()?.filter(|record| record.users.is_empty()) else {
            return Ok(());
        };
        // Even a failed attempt may undo part of it.
        if record.prepared.take().is_some() {
            slot.write(&record)?;
        }
        let claim = &record.claim;
        let driver = self.drivers.connect(&claim.driver).await?;
        driver.unprepare(claim).await?;
        info!(%claim, driver = claim.driver, "unprepared");
        Ok(slot.remove()?)
    }
}

/// A driver may prepare a claim and list no device, as one for networks does.
fn cdi_devices(devices: &[PreparedDevice], used: &ClaimUse) -> Result<Vec<String>, Refusal> {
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
        return Err(Refusal::Unmet(format!(
            "it has no device for the request {request}, only for {requests:?}"
        )));
    }
    let names = matching.into_iter().flat_map(|device| &device.cdi_devices);
    Ok(names.cloned().collect())
}

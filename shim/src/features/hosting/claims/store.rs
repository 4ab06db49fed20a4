//! The records of claims: one file each, which outlives a reboot, and a lock for each.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use cri_shim_agent::plugins::{Claim, PreparedDevice};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::features::census::{User, record_files};
use crate::features::file_lock::FileLock;
use crate::refusal::Refusal;

pub(super) struct Store {
    records: PathBuf,
    locks: PathBuf,
    boot_id: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) claim: Claim,
    /// With whether each was ever created.
    pub(super) users: BTreeMap<User, bool>,
    pub(super) prepared: Option<Prepared>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Prepared {
    boot_id: String,
    devices: Vec<PreparedDevice>,
}

/// The sole right to one claim's record.
pub(super) struct Slot {
    pub(super) key: String,
    path: PathBuf,
    _lock: FileLock,
}

/// Neither part can hold an underscore or a slash.
pub(super) fn key(claim: &Claim) -> String {
    format!("{}_{}", claim.driver, claim.uid)
}

impl Record {
    pub(super) fn new(claim: &Claim) -> Self {
        Self {
            claim: claim.clone(),
            users: BTreeMap::new(),
            prepared: None,
        }
    }
}

impl Store {
    pub(super) fn new(config: &Config) -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            records: config.state_dir.join("claims"),
            locks: config.run_dir.join("claim-locks"),
            boot_id: boot_id.trim().to_owned(),
        }
    }

    /// The claim's devices, unless a reboot has since undone the driver's work.
    pub(super) fn prepared<'a>(&self, record: &'a Record) -> Option<&'a [PreparedDevice]> {
        let prepared = record.prepared.as_ref()?;
        (prepared.boot_id == self.boot_id).then_some(&prepared.devices)
    }

    pub(super) fn set_prepared(&self, record: &mut Record, devices: Vec<PreparedDevice>) {
        let boot_id = self.boot_id.clone();
        record.prepared = Some(Prepared { boot_id, devices });
    }

    /// The users in all readable records.
    pub(super) fn users(&self) -> Result<Vec<User>, StateError> {
        let files = record_files(&self.records)?.into_iter();
        let records = files.filter_map(|(_, path)| state_file::read::<Record>(&path).ok()?);
        Ok(records
            .flat_map(|record| record.users.into_keys())
            .collect())
    }

    pub(super) async fn lock(&self, key: &str) -> Result<Slot, Refusal> {
        Ok(self.slot(key, FileLock::take(&self.locks.join(key)).await?))
    }

    /// Locks every record that nobody else has locked.
    pub(super) fn lock_idle(&self) -> Result<Vec<Slot>, Refusal> {
        let mut slots = Vec::new();
        for (key, _) in record_files(&self.records)? {
            let lock = FileLock::try_take(&self.locks.join(&key))?;
            slots.extend(lock.map(|lock| self.slot(&key, lock)));
        }
        Ok(slots)
    }

    fn slot(&self, key: &str, lock: FileLock) -> Slot {
        Slot {
            key: key.to_owned(),
            path: self.records.join(format!("{key}.json")),
            _lock: lock,
        }
    }
}

impl Slot {
    pub(super) fn read(&self) -> Result<Option<Record>, StateError> {
        state_file::read(&self.path)
    }

    pub(super) fn write(&self, record: &Record) -> Result<(), StateError> {
        self.path.parent().map(state_file::create_dir).transpose()?;
        state_file::write(&self.path, record, Lifetime::Permanent)
    }

    pub(super) fn remove(&self) -> Result<(), StateError> {
        state_file::remove(&self.path)
    }
}

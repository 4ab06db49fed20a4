//! The store of what containers are given: exclusive CPUs, hosted devices and claims.
//!
//! A record is written before its container is made. The collector frees what a container had when
//! its pod has ended, or when its create is known to have failed.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cri_shim_agent::gc::{Liveness, Owner, Record};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, StateFile};
use tokio::sync::Mutex;
use tracing::{debug, info, warn};

use super::file_lock::FileLock;
use super::pending::{PendingAllocations, Reservation};
use crate::error::CallError;
use crate::node::runtime::Runtime;
use crate::node::snapshot::owner_of;
use crate::sync::{Guard, KeyedLocks};

/// A record is the file `<key>.json`.
pub enum Layout {
    /// One record under this key, in a directory that has other files too.
    Single(&'static str),
    /// A record for each sandbox, all under one lock. Each has a copy in a directory that outlasts
    /// a wipe of `run_dir`.
    BySandbox { copies: PathBuf },
    /// Each record has its own lock. One that has no owners stays until it is removed.
    ByKey { locks: PathBuf },
}

pub struct Store<R> {
    /// The log calls what is given by this name.
    what: &'static str,
    dir: PathBuf,
    layout: Layout,
    runtime: Arc<Runtime>,
    pending: PendingAllocations,
    /// These two are waited for without a thread, so that a directory which hangs takes few.
    locks: KeyedLocks<PathBuf>,
    scanning: Mutex<()>,
    records: PhantomData<fn() -> R>,
}

/// The sole right to write a record, among tasks and processes.
pub struct Lock {
    _file: FileLock,
    _turn: Guard,
}

fn keys_in(dir: &Path) -> Result<Vec<String>, StateError> {
    let key = |path: &PathBuf| {
        Some(
            path.file_name()?
                .to_str()?
                .strip_suffix(".json")?
                .to_owned(),
        )
    };
    Ok(state_file::list(dir)?.iter().filter_map(key).collect())
}

fn file(dir: &Path, key: &str) -> PathBuf {
    dir.join(format!("{key}.json"))
}

impl<R: Record + StateFile + Send + Sync + 'static> Store<R> {
    pub fn new(
        what: &'static str,
        dir: PathBuf,
        layout: Layout,
        runtime: &Arc<Runtime>,
    ) -> Arc<Self> {
        Arc::new(Self {
            what,
            dir,
            layout,
            runtime: Arc::clone(runtime),
            pending: PendingAllocations::default(),
            locks: KeyedLocks::default(),
            scanning: Mutex::default(),
            records: PhantomData,
        })
    }

    pub fn path(&self, key: &str) -> PathBuf {
        file(&self.dir, key)
    }

    fn keys(&self) -> Result<Vec<String>, StateError> {
        match self.layout {
            Layout::Single(key) => Ok(vec![key.into()]),
            _ => keys_in(&self.dir),
        }
    }

    pub fn read(&self, key: &str) -> Result<Option<R>, StateError> {
        state_file::read(&self.path(key))
    }

    /// One that cannot be read fails this, since it may name anything.
    pub fn read_all(&self) -> Result<Vec<R>, StateError> {
        self.keys()?
            .iter()
            .filter_map(|key| self.read(key).transpose())
            .collect()
    }

    fn lock_path(&self, key: &str) -> PathBuf {
        match &self.layout {
            Layout::Single(only) => self.dir.join(format!("{only}.lock")),
            Layout::BySandbox { .. } => self.dir.join("lock"),
            Layout::ByKey { locks } => locks.join(key),
        }
    }

    pub async fn lock(&self, key: &str) -> Result<Lock, CallError> {
        let path = self.lock_path(key);
        let _turn = self.locks.lock(&path).await;
        Ok(Lock {
            _file: FileLock::take(&path).await?,
            _turn,
        })
    }

    fn try_lock(&self, key: &str) -> Result<Option<Lock>, CallError> {
        let path = self.lock_path(key);
        let Some(_turn) = self.locks.try_lock(&path) else {
            return Ok(None);
        };
        Ok(FileLock::try_take(&path)?.map(|_file| Lock { _file, _turn }))
    }

    pub fn write(&self, _: &Lock, key: &str, record: &R) -> Result<(), StateError> {
        let write = |dir: &Path| match self.layout {
            Layout::BySandbox { .. } if record.owners().is_empty() => {
                state_file::remove(&file(dir, key))
            }
            _ => state_file::create_dir(dir)
                .and_then(|()| state_file::write(&file(dir, key), record)),
        };
        if let Layout::BySandbox { copies } = &self.layout
            && let Err(error) = write(copies)
        {
            debug!(%error, "cannot keep a copy of a record of {}", self.what);
        }
        write(&self.dir)
    }

    pub fn remove(&self, _: &Lock, key: &str) -> Result<(), StateError> {
        state_file::remove(&self.path(key))
    }

    /// Changes a record, if there is one.
    pub async fn amend(&self, key: &str, edit: impl FnOnce(&mut R)) -> Result<(), CallError> {
        let lock = self.lock(key).await?;
        let Some(before) = self.read(key)? else {
            return Ok(());
        };
        let mut record = before.clone();
        edit(&mut record);
        if record != before {
            self.write(&lock, key, &record)?;
        }
        Ok(())
    }

    /// Keeps the collector from what `owner` is about to get in this record, while the call lasts.
    pub fn reserve(
        self: &Arc<Self>,
        _: &Lock,
        key: &str,
        owner: &Owner,
        reservation: &mut Reservation,
    ) {
        reservation.add(self.pending.begin(owner.to_string()));
        let store = Arc::clone(self);
        let key = key.to_owned();
        let created = owner.clone();
        let confirm = move |record: &mut R| {
            record.retain(|owner, was_created| {
                *was_created |= *owner == created;
                true
            });
        };
        reservation.on_confirm(Box::pin(async move { store.amend(&key, confirm).await }));
    }

    /// Frees what stopped pods and failed creates had. Returns the keys whose records have no owners.
    pub async fn collect(&self) -> Result<Vec<String>, CallError> {
        // Only these are judged: a sandbox that is newer than the snapshot is not in it.
        let scanning = self.scanning.lock().await;
        let (mut ended_sandboxes, has_unowned) = self.scan()?;
        drop(scanning);
        if ended_sandboxes.is_empty() && !has_unowned {
            return Ok(Vec::new());
        }
        let snapshot = self.runtime.snapshot().await?;
        let live = snapshot.live_sandboxes().await?;
        ended_sandboxes.retain(|id| !live.contains(id.as_str()));
        let containers: HashSet<Owner> =
            snapshot.containers().await?.iter().map(owner_of).collect();

        let shared_lock = match self.layout {
            Layout::ByKey { .. } => None,
            _ => Some(self.lock("").await?),
        };
        if let (Some(lock), Layout::BySandbox { copies }) = (&shared_lock, &self.layout) {
            self.restore(lock, copies, &ended_sandboxes)?;
        }
        let mut records = Vec::new();
        let mut owners = Vec::new();
        for key in self.keys()? {
            let own_lock = if shared_lock.is_none() {
                self.try_lock(&key)?
            } else {
                None
            };
            match self.read(&key) {
                Ok(Some(record)) => {
                    owners.extend(record.owners().iter().map(Owner::to_string));
                    records.push((key, record, own_lock));
                }
                Err(StateError::Damaged { .. }) if ended_sandboxes.contains(&key) => {
                    state_file::remove(&self.path(&key))?
                }
                // The next allocation reports it.
                Ok(None) | Err(_) => {}
            }
        }
        // Nothing is awaited from the locks on, so no call begins unseen.
        let listed: HashSet<String> = containers.iter().map(Owner::to_string).collect();
        let never_created =
            self.pending
                .expired(owners, |owner| listed.contains(owner), snapshot.asked_at);
        let liveness = Liveness {
            ended_sandboxes,
            containers,
            never_created: never_created.into_iter().collect(),
        };

        let mut unowned = Vec::new();
        let mut result = Ok(());
        for (key, before, own_lock) in records {
            // A record whose driver is at work waits for the next time.
            let Some(lock) = own_lock.as_ref().or(shared_lock.as_ref()) else {
                continue;
            };
            let mut record = before.clone();
            for owner in liveness.collect(&mut record) {
                info!(%owner, "freed its {}", self.what);
            }
            if record != before {
                result = result.and(self.write(lock, &key, &record));
            }
            unowned.extend(record.owners().is_empty().then_some(key));
        }
        Ok(result.map(|()| unowned)?)
    }

    /// The sandboxes that the files speak of, and whether a record waits to be removed.
    fn scan(&self) -> Result<(HashSet<String>, bool), StateError> {
        let keys = self.keys()?;
        if let Layout::BySandbox { copies } = &self.layout {
            return Ok((
                keys.into_iter()
                    .chain(keys_in(copies).unwrap_or_default())
                    .collect(),
                false,
            ));
        }
        let records = keys.iter().filter_map(|key| self.read(key).ok()?);
        let owners = Vec::from_iter(records.map(|record| record.owners()));
        let has_unowned =
            matches!(self.layout, Layout::ByKey { .. }) && owners.iter().any(Vec::is_empty);
        Ok((
            owners
                .iter()
                .flatten()
                .map(|owner| owner.sandbox().to_owned())
                .collect(),
            has_unowned,
        ))
    }

    /// Puts back the records of running pods that `run_dir` has lost.
    fn restore(
        &self,
        lock: &Lock,
        copies: &Path,
        ended: &HashSet<String>,
    ) -> Result<(), StateError> {
        for sandbox in keys_in(copies).unwrap_or_default() {
            let copy = file(copies, &sandbox);
            if ended.contains(&sandbox) {
                let _ = state_file::remove(&copy);
            } else if !self.path(&sandbox).exists()
                && let Ok(Some(record)) = state_file::read(&copy)
            {
                self.write(lock, &sandbox, &record)?;
                warn!(sandbox, "restored its lost record of {}", self.what);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use cri_shim_agent::gc::Outcome;
    use cri_shim_oci::state_file::Lifetime;
    use serde::{Deserialize, Serialize};

    use super::*;
    use crate::node::runtime::fake;

    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct Owners(BTreeMap<Owner, bool>);

    impl StateFile for Owners {
        const VERSION: u32 = 1;
        const LIFETIME: Lifetime = Lifetime::UntilReboot;
    }

    impl Record for Owners {
        fn owners(&self) -> Vec<Owner> {
            self.0.keys().cloned().collect()
        }

        fn retain(&mut self, keeps: impl FnMut(&Owner, &mut bool) -> bool) {
            self.0.retain(keeps);
        }
    }

    #[tokio::test]
    async fn only_a_known_failure_or_the_pods_end_frees() {
        let sockets = tempfile::tempdir().unwrap();
        let runtime = fake::with_sandbox(sockets.path(), "ready");
        for (sandbox, outcome, is_confirmed, is_kept) in [
            ("ready", Outcome::Known, false, false),
            ("ready", Outcome::Unknown, false, true),
            ("ready", Outcome::Known, true, true),
            ("gone", Outcome::Known, true, false),
        ] {
            let dir = tempfile::tempdir().unwrap();
            for layout in [
                Layout::Single(sandbox),
                Layout::BySandbox {
                    copies: dir.path().join("copies"),
                },
                Layout::ByKey {
                    locks: dir.path().join("locks"),
                },
            ] {
                let store = Store::new("things", dir.path().join("records"), layout, &runtime);
                let owner = Owner::new(sandbox, "app");
                let mut reservation = Reservation::new(None);
                let lock = store.lock(sandbox).await.unwrap();
                store.reserve(&lock, sandbox, &owner, &mut reservation);
                store
                    .write(&lock, sandbox, &Owners([(owner, false)].into()))
                    .unwrap();
                drop(lock);
                reservation.outcome = outcome;
                if is_confirmed {
                    reservation.confirm().await;
                } else {
                    drop(reservation);
                }
                let unowned = store.collect().await.unwrap();
                assert_eq!(
                    unowned.is_empty(),
                    is_kept,
                    "{sandbox} {outcome:?} {is_confirmed}"
                );
            }
        }
    }
}

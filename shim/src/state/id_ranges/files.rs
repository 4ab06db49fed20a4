//! The allocations on disk: one file for each run of host ids, which lists the pods that hold it.
//!
//! A file is named after its ids, so even a damaged one keeps them from other pods.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::id_range::{HeldIds, HostIds, Source};
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::error::CallError;

const SIGNATURE: &str = "last-writer.json";

pub(super) struct Files {
    dir: PathBuf,
    own_signature: Signature,
    /// The directory bore our signature when it was last read.
    signed: bool,
    /// Files of another format version, or unreadable for now. They are never touched.
    foreign: HashSet<HostIds>,
    /// The pods that the runtime has listed since their last RunPodSandbox. For those no call can be
    /// under way from before a crash.
    pub(super) created: HashSet<String>,
}

/// A draining shim and its successor run side by side. This tells each when to read again.
#[derive(PartialEq, Serialize, Deserialize)]
struct Signature {
    pid: u32,
    started: SystemTime,
}

#[derive(Serialize, Deserialize)]
struct Record {
    holders: Vec<Holder>,
}

impl StateFile for Signature {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl StateFile for Record {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

#[derive(Serialize, Deserialize)]
struct Holder {
    pod: String,
    source: Source,
    #[serde(default)]
    was_created: bool,
}

impl Files {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            own_signature: Signature {
                pid: std::process::id(),
                started: SystemTime::now(),
            },
            signed: false,
            foreign: HashSet::new(),
            created: HashSet::new(),
        }
    }

    pub(super) fn is_foreign(&self, ids: HostIds) -> bool {
        self.foreign.contains(&ids)
    }

    pub(super) fn are_absent(&self) -> Result<bool, StateError> {
        let paths = state_file::list(&self.dir)?;
        Ok(paths.iter().all(|path| ids_of(path).is_none()))
    }

    /// Keeps other processes out until the result is dropped.
    pub(super) fn lock(&self) -> Result<File, CallError> {
        state_file::create_dir(&self.dir)?;
        let locked = File::open(&self.dir).and_then(|dir| dir.lock().map(|()| dir));
        locked.map_err(|error| {
            Refusal::internal(format!("cannot lock {}: {error}", self.dir.display())).into()
        })
    }

    /// Call it under the lock, after a read and before a write.
    pub(super) fn sign(&mut self) -> Result<(), StateError> {
        if !self.signed {
            let path = self.dir.join(SIGNATURE);
            state_file::write(&path, &self.own_signature)?;
        }
        Ok(())
    }

    /// All that the files record; `None` if no other process has written since this one did.
    pub(super) fn read_if_changed(&mut self) -> Result<Option<BTreeSet<HeldIds>>, StateError> {
        let signature = state_file::read(&self.dir.join(SIGNATURE)).ok().flatten();
        self.signed = signature.as_ref() == Some(&self.own_signature);
        if self.signed {
            return Ok(None);
        }
        let paths = state_file::list(&self.dir)?;
        self.foreign.clear();
        self.created.clear();
        let mut held_ids = BTreeSet::new();
        for (path, ids) in paths.iter().filter_map(|path| Some((path, ids_of(path)?))) {
            let holders = match state_file::read::<Record>(path) {
                Ok(record) => record.map_or(Vec::new(), |record| record.holders),
                Err(error) => {
                    warn!(%error, "its host ids stay reserved");
                    if !matches!(error, StateError::Damaged { .. }) {
                        self.foreign.insert(ids);
                    }
                    let pod = format!("unknown, of {ids}");
                    let source = Source::Unknown;
                    vec![Holder {
                        pod,
                        source,
                        was_created: false,
                    }]
                }
            };
            let created = holders.iter().filter(|holder| holder.was_created);
            self.created
                .extend(created.map(|holder| holder.pod.clone()));
            let held = |Holder { pod, source, .. }| HeldIds { ids, pod, source };
            held_ids.extend(holders.into_iter().map(held));
        }
        Ok(Some(held_ids))
    }

    /// Makes the file of `ids` list `held_ids`, or removes it if there are none.
    pub(super) fn write<'a>(
        &self,
        ids: HostIds,
        held_ids: impl Iterator<Item = &'a HeldIds>,
    ) -> Result<(), StateError> {
        let path = self.dir.join(format!("{ids}.json").replace(':', "+"));
        let holder = |held: &HeldIds| Holder {
            pod: held.pod.clone(),
            source: held.source,
            was_created: self.created.contains(&held.pod),
        };
        let holders: Vec<Holder> = held_ids.map(holder).collect();
        match holders[..] {
            _ if self.is_foreign(ids) => Ok(()),
            [] => state_file::remove(&path),
            _ => state_file::write(&path, &Record { holders }),
        }
    }
}

fn ids_of(path: &Path) -> Option<HostIds> {
    let name = path.file_name()?.to_str()?.strip_suffix(".json")?;
    name.replace('+', ":").parse().ok()
}

//! What `install` changed, so that `uninstall` can put it back byte for byte.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};

use super::tree::{Change, Entry, Tree};

/// Only root can read it: containerd's file may hold registry passwords.
const FILE: &str = "/etc/cri-shim/install.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    files: BTreeMap<PathBuf, Versions>,
    /// Units whose files may be newer than their processes. If a run is killed, the next one
    /// finds the files done, and still restarts these.
    pub(super) to_restart: BTreeSet<String>,
    /// It is recorded so that `--reapply` leaves the wrapper out too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) without_wrapper: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Versions {
    before: Option<String>,
    after: String,
}

impl StateFile for Record {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

impl Record {
    pub(super) fn load(tree: &Tree) -> Result<Self> {
        Ok(state_file::read(&tree.on_disk(&tree.resolve(FILE)?))?.unwrap_or_default())
    }

    pub(super) fn save(&self, tree: &Tree) -> Result<()> {
        let path = tree.on_disk(&tree.resolve(FILE)?);
        if *self == Self::default() {
            return Ok(state_file::remove(&path)?);
        }
        std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
        Ok(state_file::write(&path, self)?)
    }

    pub(super) fn add(&mut self, change: &Change) {
        let Entry::File(after) = change.after.clone() else {
            return;
        };
        let current = match &change.before {
            Entry::File(text) => Some(text.clone()),
            _ => None,
        };
        let before = match self.files.remove(&change.path) {
            Some(earlier) if Some(&earlier.after) == current.as_ref() => earlier.before,
            _ => current,
        };
        self.files
            .insert(change.path.clone(), Versions { before, after });
    }

    /// Whether `install` wrote the file, and nobody has changed it since.
    pub(super) fn is_untouched(&self, tree: &Tree, path: &Path) -> Result<bool> {
        let versions = self.files.get(&tree.resolve(path)?);
        let current = tree.read(path)?;
        Ok(versions.is_some_and(|versions| current.as_ref() == Some(&versions.after)))
    }

    /// Stages the old content of each untouched file that is `wanted`.
    pub(super) fn restore(&self, tree: &mut Tree, wanted: impl Fn(&Path) -> bool) -> Result<()> {
        for (path, Versions { before, .. }) in &self.files {
            if wanted(path) && self.is_untouched(tree, path)? {
                tree.put(path, before.clone().map_or(Entry::Absent, Entry::File))?;
            }
        }
        Ok(())
    }
}

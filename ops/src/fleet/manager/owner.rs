//! Which release a node belongs to. A file on the node says so, since a Node can be made anew.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::Result;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};

use super::rollout::{self, HOME};
use crate::fleet::values::Release;

#[derive(Serialize, Deserialize)]
struct Owner {
    release: String,
}

impl StateFile for Owner {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::Permanent;
}

fn file() -> PathBuf {
    rollout::path("owner.json")
}

pub(super) fn read() -> Result<Option<String>> {
    Ok(state_file::read(&file())?.map(|Owner { release }| release))
}

/// Takes the node unless another release has it. Returns its owner.
pub(super) fn claim(release: &Release) -> Result<String> {
    let stays =
        |owner: &String| *owner == release.name || !release.values.take_over_from.contains(owner);
    if let Some(owner) = read()?.filter(stays) {
        return Ok(owner);
    }
    fs::create_dir_all(HOME)?;
    let home = File::open(HOME)?;
    home.lock()?;
    if let Some(owner) = read()?.filter(stays) {
        return Ok(owner);
    }
    let release = release.name.clone();
    let owner = Owner { release };
    state_file::write(&file(), &owner)?;
    Ok(owner.release)
}

pub(super) fn give_up() -> Result<()> {
    Ok(state_file::remove(&file())?)
}

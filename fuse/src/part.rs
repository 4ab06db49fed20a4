//! The parts of a layer's volume that containers mount, such as subPaths.
//!
//! A path through the layer would let the pod swap a directory for a link before the runtime follows
//! it. So each part is bound at `part-<id>` in the layer's directory, and the runtime gets that.

use std::io;
use std::path::{Path, PathBuf};

use cri_shim_oci::PlanToken;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "part-";

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// The path that the kubelet has named, without links.
    pub original: PathBuf,
    /// Where the same file should be within the volume.
    pub within: PathBuf,
}

impl StateFile for Part {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl Part {
    pub fn at(mount_point: &Path) -> Option<Self> {
        state_file::read(&record_of(mount_point)).ok()?
    }
}

/// The file that holds the [`Part`] of a mount point.
pub(crate) fn record_of(mount_point: &Path) -> PathBuf {
    mount_point.with_extension("json")
}

pub(crate) fn is_mount_point(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(PREFIX) && path.extension().is_none()
}

/// The parts that are written down in a layer's directory, each with its mount point.
pub(crate) fn all_in(dir: &Path) -> io::Result<Vec<(PathBuf, Part)>> {
    let files = state_file::list(dir).map_err(io::Error::other)?;
    let read = |file: PathBuf| {
        let point = file.with_extension("");
        if point == file || !is_mount_point(&point) {
            return None;
        }
        let part = Part::at(&point)?;
        Some((point, part))
    };
    Ok(files.into_iter().filter_map(read).collect())
}

/// A container that is made again gets the mount points of its predecessor, so that they do not
/// pile up.
pub(crate) fn write_all(dir: &Path, parts: &[&Part]) -> io::Result<Vec<PathBuf>> {
    let known = all_in(dir)?;
    let write = |part: &&Part| {
        let point = match known.iter().find(|(_, old)| old.original == part.original) {
            Some((point, _)) => point.clone(),
            None => dir.join(format!("{PREFIX}{}", PlanToken::random()?)),
        };
        state_file::write(&record_of(&point), *part).map_err(io::Error::other)?;
        Ok(point)
    };
    parts.iter().map(write).collect()
}

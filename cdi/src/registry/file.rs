//! A spec file as last read, and whether the one on disk still matches it.

use std::path::PathBuf;

use super::stamp::Stamp;
use crate::spec::{Spec, SpecError};

#[derive(Debug)]
pub(super) struct SpecFile {
    pub(super) path: PathBuf,
    pub(super) spec: Result<Spec, SpecError>,
    /// A link's target changes without an event in the link's directory.
    pub(super) is_symlink: bool,
    stamp: Stamp,
}

impl SpecFile {
    pub(super) fn read(path: PathBuf) -> Self {
        let stamp = Stamp::of(&path);
        Self {
            spec: Spec::load(&path),
            is_symlink: path.is_symlink(),
            path,
            stamp,
        }
    }

    pub(super) fn has_changed(&self) -> bool {
        self.stamp.differs_from(&self.path)
    }

    /// Whether reading the file again could give another result.
    pub(super) fn may_be_stale(&self) -> bool {
        // An I/O error, such as a shortage of descriptors, can pass with the file untouched.
        matches!(self.spec, Err(SpecError::Io(_))) || !self.stamp.vouches_for(&self.path)
    }
}

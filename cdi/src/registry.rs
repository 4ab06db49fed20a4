//! Resolves device names against the spec files of a list of directories.

mod catalog;
mod error;
mod file;
mod inventory;
mod stamp;
mod watch;

use std::collections::HashSet;
use std::path::PathBuf;

use self::catalog::Catalog;
pub use self::error::ResolveError;
pub use self::inventory::{DeviceReport, FileReport, Inventory};
use self::watch::Watch;
use crate::{ContainerEdits, DeviceName, SpecVersion, host_node, spec};

/// Up to this many spec files are each looked at for every request; more are left to inotify.
/// Closing a watch takes the kernel tens of milliseconds, which a restart's callers would wait.
const FEW_FILES: usize = 32;

/// The devices that the spec directories define at the time of each request.
#[derive(Debug)]
pub struct Registry {
    dirs: Vec<PathBuf>,
    watch: Watch,
    catalog: Catalog,
    /// A change was seen, and the files have not been read since.
    is_stale: bool,
}

/// All that a list of devices needs in a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    /// The devices' edits in the order of the request, each file's own before its first device.
    pub edits: ContainerEdits,
    /// The newest `cdiVersion` among the files used.
    pub version: SpecVersion,
}

impl Registry {
    /// A device in a later directory overrides one of the same name in an earlier one.
    ///
    /// Nothing is read until the first request, and a directory need not exist.
    pub fn new(dirs: Vec<PathBuf>) -> Self {
        Self {
            dirs,
            watch: Watch::default(),
            catalog: Catalog::default(),
            is_stale: false,
        }
    }

    /// Resolves every name or none. Blocks while it reads the spec files that have changed.
    pub fn resolve(&mut self, names: &[DeviceName]) -> Result<Resolved, ResolveError> {
        if !names.is_empty() && self.needs_rescan(names) {
            self.catalog.rescan(&self.dirs);
            self.is_stale = false;
        }
        self.look_up(names)
    }

    /// The same, unless that could block: because a file has to be read, or is not on a local disk.
    pub fn try_resolve(&mut self, names: &[DeviceName]) -> Option<Result<Resolved, ResolveError>> {
        if !self.catalog.is_local() {
            return None;
        }
        self.is_stale = self.needs_rescan(names);
        (!self.is_stale).then(|| self.look_up(names))
    }

    fn look_up(&self, names: &[DeviceName]) -> Result<Resolved, ResolveError> {
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for name in names {
            match self.catalog.find(name) {
                Some(definition) => found.push((name, definition)),
                None => missing.push(name),
            }
        }
        if !missing.is_empty() {
            return Err(ResolveError::unresolved(
                &missing,
                &self.catalog,
                &self.dirs,
            ));
        }

        let mut edits = ContainerEdits::default();
        let mut version = SpecVersion::OLDEST;
        let mut files_used = HashSet::new();
        for (name, definition) in found {
            let path = &definition.file.path;
            let first_new_node = edits.device_nodes.len();
            if files_used.insert(path) {
                edits.append(definition.spec.shared_edits.clone());
                version = version.max(definition.spec.version);
            }
            edits.append(definition.edits.clone());
            for node in &mut edits.device_nodes[first_new_node..] {
                host_node::complete(node).map_err(|reason| {
                    ResolveError::host_node(name.clone(), path.clone(), node.path_on_host(), reason)
                })?;
            }
            spec::check_net_devices(&edits.net_devices)
                .map_err(|violation| ResolveError::clash(name.clone(), violation))?;
        }
        Ok(Resolved { edits, version })
    }

    /// Reads the directories, and describes all that is in them.
    pub fn inventory(&mut self) -> Inventory {
        self.catalog.rescan(&self.dirs);
        Inventory::of(&self.catalog)
    }

    fn needs_rescan(&mut self, names: &[DeviceName]) -> bool {
        let may_have_changed = if self.catalog.files().len() <= FEW_FILES {
            self.catalog.is_in_doubt()
        } else {
            // inotify is deaf to writes through a hard link, a bind mount or a network file system.
            let mut used = names.iter().filter_map(|name| self.catalog.find(name));
            self.watch.may_have_changed(&self.dirs)
                || self.catalog.has_stale_symlink()
                || used.any(|found| found.file.has_changed())
        };
        // A miss is never taken on trust.
        let is_missing = |name| self.catalog.find(name).is_none();
        may_have_changed || self.is_stale || names.iter().any(is_missing)
    }
}

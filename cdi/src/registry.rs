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
}

/// All that a list of devices needs in a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    /// The devices' edits in the order of the request, each file's own before its first device.
    pub edits: ContainerEdits,
    /// The newest `cdiVersion` among the files used.
    pub version: SpecVersion,
}

/// Devices as their specs define them, before a look at the host's nodes.
#[derive(Debug)]
pub struct Found {
    /// Each with its file.
    devices: Vec<(DeviceName, PathBuf, ContainerEdits)>,
    version: SpecVersion,
}

impl Found {
    /// The host's device nodes and files that they need.
    pub fn host_paths(&self) -> impl Iterator<Item = &str> {
        self.devices.iter().flat_map(|(_, _, edits)| {
            let nodes = edits.device_nodes.iter().map(|node| node.path_on_host());
            nodes.chain(edits.mounts.iter().map(|mount| mount.host_path.as_str()))
        })
    }

    /// Takes from the host's nodes what the specs leave out.
    pub fn resolve(self) -> Result<Resolved, ResolveError> {
        let mut edits = ContainerEdits::default();
        for (name, file, mut own) in self.devices {
            for node in &mut own.device_nodes {
                host_node::complete(node).map_err(|reason| {
                    ResolveError::host_node(name.clone(), file.clone(), node.path_on_host(), reason)
                })?;
            }
            edits.append(own);
            spec::check_net_devices(&edits.net_devices)
                .map_err(|violation| ResolveError::clash(name, violation))?;
        }
        let version = self.version;
        Ok(Resolved { edits, version })
    }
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
        }
    }

    /// Resolves every name or none. Blocks while it reads the spec files that have changed.
    pub fn resolve(&mut self, names: &[DeviceName]) -> Result<Resolved, ResolveError> {
        self.find(names)?.resolve()
    }

    /// The first half of [`Self::resolve`], which looks at the spec files and at nothing else.
    pub fn find(&mut self, names: &[DeviceName]) -> Result<Found, ResolveError> {
        if !names.is_empty() && self.needs_rescan(names) {
            self.catalog.rescan(&self.dirs);
        }
        let mut found = Vec::new();
        let mut missing = Vec::new();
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

        let mut devices = Vec::new();
        let mut version = SpecVersion::OLDEST;
        let mut files_used = HashSet::new();
        for (name, definition) in found {
            let path = &definition.file.path;
            let mut edits = ContainerEdits::default();
            if files_used.insert(path) {
                edits.append(definition.spec.shared_edits.clone());
                version = version.max(definition.spec.version);
            }
            edits.append(definition.edits.clone());
            devices.push((name.clone(), path.clone(), edits));
        }
        Ok(Found { devices, version })
    }

    /// Reads the directories, and describes all that is in them.
    pub fn inventory(&mut self) -> Inventory {
        self.catalog.rescan(&self.dirs);
        Inventory::of(&self.catalog)
    }

    fn needs_rescan(&mut self, names: &[DeviceName]) -> bool {
        let may_have_changed = if self.catalog.files().len() <= FEW_FILES {
            self.catalog.may_be_stale()
        } else {
            // inotify is deaf to writes through a hard link, a bind mount or a network file system.
            let mut used = names.iter().filter_map(|name| self.catalog.find(name));
            self.watch.may_have_changed(&self.dirs)
                || self.catalog.has_stale_symlink()
                || used.any(|found| found.file.has_changed())
        };
        // A miss is never taken on trust.
        let is_missing = |name| self.catalog.find(name).is_none();
        may_have_changed || names.iter().any(is_missing)
    }
}

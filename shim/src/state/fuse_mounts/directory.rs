//! The directory of a node's layers, as the daemon and the commands read it.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use cri_shim_fuse::{FuseMount, Part, SHARED_DIR, Spec};
use cri_shim_oci::{StateError, state_file};

use crate::config::Config;
use crate::sync::lock;

/// Why a pod with a layer of [`Spec::is_faulty`] must be made again.
pub const FAULTY: &str = "its FUSE layer is of an earlier release, which can lose data";

pub struct FuseMountDirectory {
    pub(super) path: PathBuf,
    /// A spec never changes, so each is read once.
    specs: Mutex<HashMap<FuseMount, Arc<Spec>>>,
}

#[derive(Clone)]
pub struct Listed {
    pub(crate) fuse_mount: FuseMount,
    /// This is `None` if it cannot be read.
    pub spec: Option<Arc<Spec>>,
}

impl Listed {
    pub(crate) fn sandbox_id(&self) -> Option<&str> {
        Some(&self.spec.as_ref()?.sandbox_id)
    }
}

impl FuseMountDirectory {
    pub fn new(config: &Config) -> Self {
        // It lies beside `run_dir`, so that wiping that leaves the mounts alone.
        let mut path = config.run_dir.components().as_path().as_os_str().to_owned();
        path.push("-volumes");
        Self {
            path: path.into(),
            specs: Mutex::default(),
        }
    }

    pub fn list(&self) -> Result<Vec<Listed>, StateError> {
        let mut specs = lock(&self.specs);
        let mut dirs = state_file::list(&self.path)?;
        dirs.retain(|dir| !dir.ends_with(SHARED_DIR));
        let read = |dir| {
            let fuse_mount = FuseMount { dir };
            let known = specs.get(&fuse_mount).cloned();
            let spec = known.or_else(|| fuse_mount.spec().ok()?.map(Arc::new));
            Listed { fuse_mount, spec }
        };
        let all = Vec::from_iter(dirs.into_iter().map(read));
        let readable = |listed: &Listed| Some((listed.fuse_mount.clone(), listed.spec.clone()?));
        *specs = all.iter().filter_map(readable).collect();
        Ok(all)
    }

    /// The sandboxes in which a faulty layer runs.
    pub fn faulty_sandboxes(&self) -> Result<BTreeSet<String>, StateError> {
        let faulty = |Listed { fuse_mount, spec }| {
            let spec =
                spec.filter(|spec| spec.is_faulty() && fuse_mount.is_alive().unwrap_or(true))?;
            Some(spec.sandbox_id.clone())
        };
        Ok(self.list()?.into_iter().filter_map(faulty).collect())
    }

    /// The path that the kubelet had named for a container's mount. `None` if the mount came through
    /// a layer that has ended.
    pub fn as_sent(&self, host_path: &Path) -> Option<PathBuf> {
        let Some(dir) = (host_path.parent()).filter(|dir| dir.parent() == Some(&self.path)) else {
            return Some(host_path.into());
        };
        let fuse_mount = FuseMount { dir: dir.into() };
        if host_path == fuse_mount.mount_point() {
            return Some(fuse_mount.spec().ok()??.source);
        }
        Some(Part::at(host_path)?.original)
    }
}

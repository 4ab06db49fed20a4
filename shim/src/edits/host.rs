//! The facts that come from this machine's own files: memory, CPUs, device nodes and CDI specs.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::facts::{DeviceNumber, FileStatus, PROBE_TIMEOUT};
use cri_shim_cdi::{DeviceName, Found, NodeKind, Registry, Resolved};
use nix::sys::stat::{major, minor};
use tokio::sync::Mutex;

use crate::config::Config;
use crate::machine::Machine;
use crate::node::mount_probe;

pub struct Host {
    pub machine: Arc<Machine>,
    cdi_specs: Mutex<Registry>,
}

impl Host {
    pub fn new(config: &Config, machine: Arc<Machine>) -> Self {
        Self {
            machine,
            cdi_specs: Mutex::new(Registry::new(config.cdi.spec_dirs.clone())),
        }
    }

    /// The inner error is why the specs do not have the devices, which the runtime may yet find.
    pub(super) async fn cdi_devices(
        &self,
        names: &[DeviceName],
    ) -> Result<Result<Resolved, String>, Refusal> {
        let found = self.cdi_specs.lock().await.find(names);
        if let Ok(found) = &found {
            // A thread that waits for a hung mount cannot be killed, so a child looks first.
            let elsewhere = found.host_paths().filter(|path| !path.starts_with("/dev/"));
            if let Some(path) = mount_probe::first_hung(elsewhere.map(Into::into).collect()).await {
                return Err(Refusal::failed_precondition(format!(
                    "its CDI devices need {}, which has not answered for {} seconds",
                    path.display(),
                    PROBE_TIMEOUT.as_secs()
                ))
                .way_out("repair or unmount its filesystem"));
            }
        }
        let resolved = found.and_then(Found::resolve);
        Ok(resolved.map_err(|error| error.to_string()))
    }
}

pub(super) fn file_status(path: &Path) -> Result<FileStatus, String> {
    let file = path.metadata().map_err(|error| error.to_string())?;
    let kind = match file.file_type() {
        kind if kind.is_block_device() => Some(NodeKind::Block),
        kind if kind.is_char_device() => Some(NodeKind::Char),
        _ => None,
    };
    Ok(FileStatus {
        device: kind.map(|kind| DeviceNumber {
            kind,
            major: major(file.rdev()).cast_signed(),
            minor: minor(file.rdev()).cast_signed(),
        }),
        uid: file.uid(),
        gid: file.gid(),
        mode: file.mode() & 0o7777,
    })
}

/// As a runtime lists them, it follows no link within the directory.
pub(super) fn devices_below(directory: &Path) -> Option<Vec<PathBuf>> {
    let mut devices = Vec::new();
    for entry in directory.read_dir().ok()?.flatten() {
        let name = PathBuf::from(entry.file_name());
        match entry.file_type() {
            Ok(kind) if kind.is_char_device() || kind.is_block_device() => devices.push(name),
            Ok(kind) if kind.is_dir() => {
                let below = devices_below(&entry.path()).unwrap_or_default();
                devices.extend(below.iter().map(|device| name.join(device)));
            }
            _ => {}
        }
    }
    Some(devices)
}

//! Plans the device nodes that a container could not open or make in its user namespace.
//!
//! There runc makes no node. It binds the node's file of the same name, which only its permissions
//! for others then open. crun makes its own.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cri_shim_agent::Refusal;
use cri_shim_oci::OciRuntime;
use cri_shim_oci::plan::{Adjustments, TUN, Tun};
use cri_shim_proto::cri::ContainerConfig;

use super::parity::needs_wrapper;
use crate::edits::Pod;
use crate::error::CallError;
use crate::node::mount_probe;

/// For the devices of the request.
pub(super) async fn plan(
    pod: &Pod,
    container: &ContainerConfig,
    parity: &mut Adjustments,
) -> Result<(), CallError> {
    if container.devices.is_empty() || pod.oci_runtime() == Some(OciRuntime::Crun) {
        return Ok(());
    }
    let sources = container
        .devices
        .iter()
        .map(|device| &device.host_path)
        .filter(|path| !path.starts_with("/dev/"));
    if pod.imagined_binds.is_none()
        && let Some(path) = mount_probe::first_hung(sources.map(Into::into).collect()).await
    {
        return Err(Refusal::failed_precondition(format!(
            "its device {} has not answered",
            path.display()
        ))
        .way_out("repair or unmount its filesystem")
        .into());
    }
    for device in &container.devices {
        let (source, path) = (Path::new(&device.host_path), &device.container_path);
        let Some(closed) = first_closed(source, Path::new(path)) else {
            continue;
        };
        if !pod.has_wrapper {
            return Err(needs_wrapper(&format!(
                "its device {} needs a node of its own",
                closed.display()
            )));
        }
        let list = if source.is_dir() {
            &mut parity.device_directories
        } else {
            &mut parity.devices
        };
        if !list.contains(path) {
            list.push(path.clone());
        }
    }
    Ok(())
}

/// The first device at or below `path` in the container that runc cannot bind so that it opens.
/// A runtime takes a directory for all of the devices in it, and follows no link there.
fn first_closed(source: &Path, path: &Path) -> Option<PathBuf> {
    let Ok(entries) = source.read_dir() else {
        return (!can_be_bound(source, path)).then(|| path.into());
    };
    entries.flatten().find_map(|entry| {
        let kind = entry.file_type().ok()?;
        let counts = kind.is_dir() || kind.is_char_device() || kind.is_block_device();
        counts.then(|| first_closed(&entry.path(), &path.join(entry.file_name())))?
    })
}

pub(in crate::edits) fn can_be_bound(source: &Path, path: &Path) -> bool {
    let files = source.metadata().ok().zip(path.metadata().ok());
    files.is_some_and(|(source, bound)| {
        source.rdev() == bound.rdev() && bound.mode() & 0o006 == 0o006
    })
}

/// For a container that could make `/dev/net/tun` by itself without a user namespace.
pub(super) fn plan_tun(pod: &Pod, container: &ContainerConfig, parity: &mut Adjustments) {
    let tun = Path::new(TUN);
    let mounts = container.mounts.iter().map(|mount| &mount.container_path);
    let devices = container.devices.iter().map(|d| &d.container_path);
    if mounts.chain(devices).any(|path| tun.starts_with(path)) {
        return;
    }
    if pod.has_wrapper {
        parity.tun = Some(Tun::ByWrapper);
        if pod.oci_runtime() != Some(OciRuntime::Crun) {
            parity.devices.push(TUN.into());
        }
    } else if pod.imagined_binds.is_some() || can_be_bound(tun, tun) {
        parity.tun = Some(Tun::Mounted);
    } else {
        let loss = format!("making {TUN}, which cri-shim-oci would give it");
        parity.losses.push(loss);
    }
}

//! The device nodes that a container could not open or make in its user namespace.
//!
//! There runc makes no node. It binds the node's file of the same name, which only its permissions
//! for others then open. crun makes its own.

use std::path::{Path, PathBuf};

use cri_shim_proto::cri::ContainerConfig;

use super::needs_wrapper;
use crate::Refusal;
use crate::facts::{Decided, Facts};
use crate::plan::{Adjustments, TUN, Tun};
use crate::pod::Pod;
use crate::runtime::OciRuntime;

/// Whether the file that runc would bind at `path` is the device `source`, and open to all.
pub(crate) fn can_be_bound(source: &Path, path: &Path, facts: &Facts) -> Decided<bool> {
    Ok(match facts.files([source, path])?[..] {
        [Ok(source), Ok(bound)] => source.device == bound.device && bound.mode & 0o006 == 0o006,
        _ => false,
    })
}

pub(super) fn of_request(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    planned: &mut Adjustments,
) -> Decided<()> {
    if pod.oci_runtime() == Some(OciRuntime::Crun) {
        return Ok(());
    }
    let sources = Vec::from_iter(container.devices.iter().map(|device| &device.host_path));
    refuse_hung(&sources, facts)?;

    // A runtime takes a directory for all of the devices in it.
    let directories = facts.devices_below(&sources)?;
    let mut nodes: Vec<Vec<[PathBuf; 2]>> = Vec::new();
    for (device, below) in container.devices.iter().zip(&directories) {
        let paths = [&device.host_path, &device.container_path].map(Path::new);
        let within = |name| paths.map(|directory| directory.join(name));
        nodes.push(match below {
            Some(names) => names.iter().map(within).collect(),
            None => vec![paths.map(Into::into)],
        });
    }
    facts.files(nodes.iter().flatten().flatten())?;

    for ((device, below), nodes) in container.devices.iter().zip(directories).zip(nodes) {
        let Some(closed) = first_closed(&nodes, facts)? else {
            continue;
        };
        if !pod.has_wrapper {
            let need = format!("its device {} needs a node of its own", closed.display());
            return Err(needs_wrapper(&need).into());
        }
        let list = match below {
            Some(_) => &mut planned.device_directories,
            None => &mut planned.devices,
        };
        if !list.contains(&device.container_path) {
            list.push(device.container_path.clone());
        }
    }
    Ok(())
}

/// A look at a file on a filesystem that hangs could not be ended, so the mount probe goes first.
fn refuse_hung(sources: &[&String], facts: &Facts) -> Decided<()> {
    let elsewhere = sources.iter().filter(|path| !path.starts_with("/dev/"));
    for (path, found) in elsewhere.clone().zip(facts.mounts(elsewhere)?) {
        if found.is_hung() {
            let refusal =
                Refusal::failed_precondition(format!("its device {path} has not answered"));
            return Err(refusal.way_out("repair or unmount its filesystem").into());
        }
    }
    Ok(())
}

/// Each of `nodes` is a path on the node and one in the container. The result is of the second kind.
fn first_closed<'a>(nodes: &'a [[PathBuf; 2]], facts: &Facts) -> Decided<Option<&'a Path>> {
    for [source, path] in nodes {
        if !can_be_bound(source, path, facts)? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// For a container that could make `/dev/net/tun` by itself without a user namespace.
pub(super) fn tun(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    planned: &mut Adjustments,
) -> Decided<()> {
    let tun = Path::new(TUN);
    let mounts = container.mounts.iter().map(|mount| &mount.container_path);
    let devices = container.devices.iter().map(|d| &d.container_path);
    if mounts.chain(devices).any(|path| tun.starts_with(path)) {
        return Ok(());
    }
    if pod.has_wrapper {
        planned.tun = Some(Tun::ByWrapper);
        if pod.oci_runtime() != Some(OciRuntime::Crun) {
            planned.devices.push(TUN.into());
        }
    } else if can_be_bound(tun, tun, facts)? {
        planned.tun = Some(Tun::Mounted);
    } else {
        let loss = format!("making {TUN}, which cri-shim-oci would give it");
        planned.losses.push(loss);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use cri_shim_proto::cri::Device;

    use super::*;
    use crate::facts::Verdict;
    use crate::testing::Case;

    fn asking_for(source: &str, path: &str) -> Case {
        let mut case = Case::isolated();
        case.node.device("/dev/fuse", 229, 0o666);
        case.node.device("/dev/dri/card0", 0, 0o660);
        case.container.devices.push(Device {
            host_path: source.into(),
            container_path: path.into(),
            permissions: "rw".into(),
        });
        case
    }

    #[test]
    fn a_device_that_is_closed_or_renamed_needs_a_node_of_its_own_under_runc() {
        let open = asking_for("/dev/fuse", "/dev/fuse").namespace();
        assert_eq!(open.adjustments, Adjustments::default());
        for (source, path) in [
            ("/dev/fuse", "/dev/f"),
            ("/dev/dri/card0", "/dev/dri/card0"),
        ] {
            let case = || asking_for(source, path);
            case().refused_for(&format!("its device {path} needs a node of its own"));
            assert_eq!(
                case().with_wrapper().namespace().adjustments.devices,
                [path]
            );
            assert!(
                case()
                    .with_crun()
                    .namespace()
                    .adjustments
                    .devices
                    .is_empty()
            );
        }
    }

    #[test]
    fn a_directory_stands_for_its_devices() {
        let case = asking_for("/dev/dri", "/dev/dri");
        case.refused_for("its device /dev/dri/card0 needs");
        let planned = case.with_wrapper().namespace().adjustments;
        assert_eq!(planned.device_directories, ["/dev/dri"]);
    }

    #[test]
    fn a_device_on_a_filesystem_that_hangs_is_not_touched() {
        let mut case = asking_for("/mnt/disk", "/dev/disk");
        case.node.finding("/mnt/disk").verdict = Verdict::Hung;
        case.refused_for("its device /mnt/disk has not answered");
        assert_eq!(case.questions().len(), 1);
    }

    #[test]
    fn a_vpn_finds_its_tun_device_or_hears_that_it_will_not() {
        let mut case = Case::isolated().with_capability("NET_ADMIN");
        let losses = case.namespace().adjustments.losses;
        assert!(losses.last().unwrap().starts_with("making /dev/net/tun"));
        case.node.device(TUN, 200, 0o666);
        assert_eq!(case.namespace().adjustments.tun, Some(Tun::Mounted));
        let planned = case.with_wrapper().namespace().adjustments;
        assert_eq!(planned.tun, Some(Tun::ByWrapper));
    }
}

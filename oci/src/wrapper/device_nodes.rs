//! Device nodes that belong to a container's user namespace.
//!
//! There runc cannot make a node. It binds the node's own file of the same name, whose owner the
//! container cannot see. So `create` has it bind a placeholder, and `start` mounts a new node over
//! that. The new node is on a tmpfs that only the container has, and goes with it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cri_shim_agent::plan::Adjustments;
use cri_shim_agent::userns::{IdMapping, host_id};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use oci_spec::runtime::Mount;
use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, Uid, chmodat, chownat, major, makedev, minor, mknodat,
};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::{Malformed, array_at};
use crate::verify::Process;

/// Any directory would do: the tmpfs covers it only in a mount namespace of one thread.
const TMPFS_MOUNT_POINT: &str = "/dev";

/// An entry of `linux.devices`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceNode {
    path: String,
    #[serde(rename = "type")]
    kind: char,
    #[serde(default)]
    major: u32,
    #[serde(default)]
    minor: u32,
    #[serde(rename = "fileMode")]
    file_mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
}

/// Takes the planned devices out of `config`. Their rules in the device cgroup stay.
pub(super) fn take(
    config: &mut Value,
    planned: &Adjustments,
) -> Result<Vec<DeviceNode>, Malformed> {
    if planned.devices.is_empty() && planned.device_directories.is_empty() {
        return Ok(Vec::new());
    }
    let is_planned = |device: &mut Value| {
        let path = Path::new(device["path"].as_str().unwrap_or_default());
        let mut directories = planned.device_directories.iter();
        // runc makes this one a link, whatever the list says.
        let is_listed = path != Path::new("/dev/ptmx") && directories.any(|d| path.starts_with(d));
        is_listed || planned.devices.iter().any(|named| path == Path::new(named))
    };
    // Of several devices at one path, the last counts.
    let mut nodes = BTreeMap::new();
    for device in array_at(config, &["linux", "devices"])?.extract_if(.., is_planned) {
        let node = DeviceNode::deserialize(device)
            .map_err(|_| Malformed::new(&["linux", "devices"], "a list of devices"))?;
        nodes.insert(PathBuf::from(&node.path), node);
    }
    let mut named = planned.devices.iter();
    if let Some(path) = named.find(|path| !nodes.contains_key(Path::new(path))) {
        return Err(Malformed::new(&[path], "a device in linux.devices"));
    }
    let placeholders = nodes.values().map(|node| json!(node.placeholder()));
    array_at(config, &["mounts"])?.extend(placeholders);
    Ok(nodes.into_values().collect())
}

/// The container must be created, and have run no code. `label` is its SELinux mount label.
pub(super) fn attach(
    nodes: &[DeviceNode],
    label: Option<&str>,
    process: &Process,
    mapping: &IdMapping,
) -> io::Result<()> {
    // The namespaces that it enters must not be those of the OCI runtime that follows.
    let work = || attach_in_this_thread(nodes, label, process, mapping);
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn attach_in_this_thread(
    nodes: &[DeviceNode],
    label: Option<&str>,
    process: &Process,
    mapping: &IdMapping,
) -> io::Result<()> {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    let own_namespace = File::open("/proc/thread-self/ns/mnt")?;
    let container = process.mount_namespace()?;
    let tmpfs = new_tmpfs(label)?;
    move_mount(
        tmpfs,
        "",
        CWD,
        TMPFS_MOUNT_POINT,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?;
    // One at a time, since a device may come with more nodes than a process may have descriptors.
    for (index, node) in nodes.iter().enumerate() {
        let file = format!("{TMPFS_MOUNT_POINT}/{index}");
        node.make(&file, mapping)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let made = open_tree(CWD, file, flags)?;
        let target = process.find(&node.path)?.ok_or(io::ErrorKind::NotFound)?;
        setns(&container, CloneFlags::CLONE_NEWNS)?;
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(made, "", target, "", flags)?;
        setns(&own_namespace, CloneFlags::CLONE_NEWNS)?;
    }
    Ok(())
}

/// Its files have `label`, without which SELinux would let no container open them.
pub(super) fn new_tmpfs(label: Option<&str>) -> io::Result<OwnedFd> {
    let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&tmpfs, "source", "cri-shim")?;
    fsconfig_set_string(&tmpfs, "size", "64k")?;
    if let Some(label) = label {
        fsconfig_set_string(&tmpfs, "context", label).map_err(|error| {
            io::Error::other(format!(
                "the kernel refuses the SELinux label {label:?}: {error}"
            ))
        })?;
    }
    fsconfig_create(&tmpfs)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(fsmount(tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

impl DeviceNode {
    /// Describes a copy of the node's own `device`, at `path` in the container.
    pub(super) fn like(device: &Metadata, path: &Path) -> Self {
        let is_block = device.file_type().is_block_device();
        Self {
            path: path.to_string_lossy().into_owned(),
            kind: if is_block { 'b' } else { 'c' },
            major: major(device.rdev()),
            minor: minor(device.rdev()),
            file_mode: Some(device.mode()),
            uid: Some(device.uid()),
            gid: Some(device.gid()),
        }
    }

    fn placeholder(&self) -> Mount {
        let mut mount = Mount::default();
        mount
            .set_destination(self.path.clone().into())
            .set_source(Some("/dev/null".into()))
            .set_typ(Some("bind".into()))
            .set_options(Some(vec!["bind".into()]));
        mount
    }

    /// Makes the node with the owner and mode that runc gives it outside a user namespace.
    fn make(&self, file: &str, mapping: &IdMapping) -> io::Result<()> {
        let kind = match self.kind {
            'b' => FileType::BlockDevice,
            'p' => FileType::Fifo,
            _ => FileType::CharacterDevice,
        };
        mknodat(
            CWD,
            file,
            kind,
            Mode::empty(),
            makedev(self.major, self.minor),
        )?;
        // An owner that the pod lacks becomes its root.
        let shifted =
            |spans, id: Option<u32>| id.and_then(|id| host_id(spans, id)).or(host_id(spans, 0));
        let uid = shifted(&mapping.uids, self.uid);
        let gid = shifted(&mapping.gids, self.gid);
        chownat(
            CWD,
            file,
            uid.map(Uid::from_raw),
            gid.map(Gid::from_raw),
            AtFlags::empty(),
        )?;
        Ok(chmodat(
            CWD,
            file,
            Mode::from_raw_mode(self.file_mode.unwrap_or(0o666) & 0o777),
            AtFlags::empty(),
        )?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_planned_nodes_are_taken_and_no_others() {
        let device = |path: &str| json!({"path": path, "type": "c", "major": 60});
        let devices = ["/dev/dri/card0", "/dev/drive", "/dev/a", "/dev/dri/x/y"].map(device);
        let mut config = json!({"linux": {"devices": devices}});
        let planned = Adjustments {
            devices: vec!["/dev/a".into()],
            device_directories: vec!["/dev/dri/".into()],
            ..Adjustments::default()
        };
        let nodes = take(&mut config, &planned).unwrap();
        let paths = Vec::from_iter(nodes.iter().map(|node| node.path.as_str()));
        assert_eq!(paths, ["/dev/a", "/dev/dri/card0", "/dev/dri/x/y"]);
        assert_eq!(config["linux"]["devices"], json!([device("/dev/drive")]));
        assert_eq!(
            config["mounts"][1],
            json!({"destination": "/dev/dri/card0", "source": "/dev/null", "type": "bind", "options": ["bind"]})
        );
        // A device that the runtime has left out must not go unnoticed.
        take(&mut config, &planned).unwrap_err();
    }
}

//! Device nodes that belong to a container's user namespace.
//!
//! There runc cannot make a node. It binds the node's own file of the same name, whose owner the
//! container cannot see. So `create` has it bind a placeholder, and `start` mounts a new node over
//! that. The new node is on a tmpfs that only the container has, and goes with it.

use std::fs::File;
use std::io;
use std::path::Path;

use cri_shim_agent::userns::{IdMapping, host_id};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, Uid, chmodat, chownat, makedev, mknodat};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::{Malformed, array_at};
use crate::verify::Process;

/// Any directory would do: the tmpfs covers it only in a mount namespace of one thread.
const WORKSHOP: &str = "/dev";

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

/// Takes the devices at `paths` out of `config`. Their rules in the device cgroup stay.
pub(super) fn take(config: &mut Value, paths: &[String]) -> Result<Vec<DeviceNode>, Malformed> {
    let mut nodes = Vec::new();
    for path in paths {
        let is_it =
            |device: &mut Value| device["path"].as_str().map(Path::new) == Some(Path::new(path));
        let device = array_at(config, &["linux", "devices"])?
            .extract_if(.., is_it)
            .last();
        let node = device.and_then(|device| DeviceNode::deserialize(device).ok());
        nodes.push(node.ok_or_else(|| Malformed::new(&[path], "a device in linux.devices"))?);
        let placeholder = json!({"destination": path, "source": "/dev/null", "type": "bind", "options": ["bind"]});
        array_at(config, &["mounts"])?.push(placeholder);
    }
    Ok(nodes)
}

/// For a container that is created and has run no code.
pub(super) fn attach(
    nodes: &[DeviceNode],
    process: &Process,
    mapping: &IdMapping,
) -> io::Result<()> {
    // The namespaces that it enters must not be those of the OCI runtime that follows.
    let work = || attach_in_this_thread(nodes, process, mapping);
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn attach_in_this_thread(
    nodes: &[DeviceNode],
    process: &Process,
    mapping: &IdMapping,
) -> io::Result<()> {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    mount(
        Some("cri-shim"),
        WORKSHOP,
        Some("tmpfs"),
        MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC,
        Some("size=64k"),
    )?;
    let mut made = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let file = format!("{WORKSHOP}/{index}");
        node.make(&file, mapping)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let target: Option<File> = process.find(&node.path)?;
        made.push((
            open_tree(CWD, file, flags)?,
            target.ok_or(io::ErrorKind::NotFound)?,
        ));
    }
    setns(process.mount_namespace()?, CloneFlags::CLONE_NEWNS)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    made.iter()
        .try_for_each(|(node, target)| Ok(move_mount(node, "", target, "", flags)?))
}

impl DeviceNode {
    /// With the owner and mode that runc gives it outside a user namespace.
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
        let (uid, gid) = (
            shifted(&mapping.uids, self.uid),
            shifted(&mapping.gids, self.gid),
        );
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

//! What becomes of CDI nodes in a user namespace, where runc cannot make one.
//!
//! It binds the host's node instead, with its owner and mode, and it looks for it at
//! the path that it is to have in the container.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cri_shim_agent::userns::{IdMapping, container_id};
use cri_shim_cdi::{ContainerEdits, DeviceNode};

use crate::edits::userns::can_be_bound;

/// The paths of those that the wrapper is to make anew.
pub(super) fn not_bindable(edits: &ContainerEdits) -> impl Iterator<Item = String> {
    let nodes = edits.device_nodes.iter();
    nodes
        .filter(|node| !can_be_bound(Path::new(node.path_on_host()), Path::new(&node.path)))
        .map(|node| node.path.clone())
}

/// Names the first node that runc would not find, because the host has it elsewhere.
pub(super) fn renamed(edits: &ContainerEdits) -> Option<String> {
    let numbers = |path: &str| fs::metadata(path).ok().map(|node| node.rdev());
    let is_renamed = |node: &&DeviceNode| {
        node.path != node.path_on_host() && numbers(&node.path) != numbers(node.path_on_host())
    };
    let node = edits.device_nodes.iter().find(is_renamed)?;
    Some(format!(
        "in a user namespace only cri-shim-oci can give it the host's {} as {}; install that and \
         re-create the pod",
        node.path_on_host(),
        node.path
    ))
}

/// Names the first node that no process of the pod could open.
pub(super) fn closed(edits: &ContainerEdits, mapping: &IdMapping) -> Option<String> {
    let mut granted = edits.device_nodes.iter().filter(|n| n.access().is_some());
    granted.find_map(|node| {
        let path = node.path_on_host();
        let host = match fs::metadata(path) {
            Ok(host) => host,
            Err(error) => {
                return Some(format!(
                    "a user namespace needs {path} on the host: {error}"
                ));
            }
        };
        let (uid, gid, mode) = (host.uid(), host.gid(), host.mode() & 0o777);
        let is_open = mode & 0o006 != 0
            || container_id(&mapping.uids, uid).is_some()
            || container_id(&mapping.gids, gid).is_some();
        (!is_open).then(|| {
            format!(
                "its user namespace cannot open the host's {path}, which has owner {uid}:{gid} \
                 and mode {mode:04o}; open the node to others, or install cri-shim-oci, turn CDI \
                 on in the runtime if the handler is NVIDIA's, and re-create the pod"
            )
        })
    })
}

/// For each node that others may only read.
pub(super) fn losses(edits: &ContainerEdits) -> impl Iterator<Item = String> {
    let is_read_only = |node: &&DeviceNode| {
        let host = fs::metadata(node.path_on_host());
        node.access().is_some_and(|access| access.contains('w'))
            && host.is_ok_and(|host| host.mode() & 0o206 == 0o204)
    };
    let nodes = edits.device_nodes.iter().filter(is_read_only);
    nodes.map(|node| format!("writing to {}, which takes cri-shim-oci", node.path))
}

//! What becomes of CDI nodes in a user namespace, where runc cannot make one.
//!
//! It binds the host's node instead, with its owner and mode, and it looks for it at
//! the path that it is to have in the container.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cri_shim_agent::userns::{IdMapping, IdSpan};
use cri_shim_cdi::{ContainerEdits, DeviceNode};

/// Names the first node that only the wrapper can bind, because the host has it elsewhere.
pub(super) fn renamed_node(edits: &ContainerEdits) -> Option<String> {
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
pub(super) fn closed_node(edits: &ContainerEdits, mapping: &IdMapping) -> Option<String> {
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
        let is_open = mode & 0o006 != 0 || maps(&mapping.uids, uid) || maps(&mapping.gids, gid);
        (!is_open).then(|| {
            format!(
                "its user namespace cannot open the host's {path}, which has owner {uid}:{gid} \
                 and mode {mode:04o}; open the node to others, or run the pod without one"
            )
        })
    })
}

fn maps(spans: &[IdSpan], id: u32) -> bool {
    (spans.iter()).any(|span| span.has_host_id(id))
}

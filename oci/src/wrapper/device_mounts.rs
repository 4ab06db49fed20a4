//! A mount of the node's device, or of a directory of them. The kernel cannot id-map devtmpfs, so
//! each device that is closed to other users is covered with a node that belongs to the pod.
//!
//! No device rule is added. As without a user namespace, the mount alone does not open a device.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fs, io};

use serde_json::Value;

use super::DeviceNode;

const OPEN_TO_ALL: u32 = 0o006;

/// The nodes to make for the mounts of `config` at `paths`.
pub(super) fn nodes(config: &Value, paths: &[String]) -> io::Result<Vec<DeviceNode>> {
    let mut nodes = Vec::new();
    for mount in config["mounts"].as_array().into_iter().flatten() {
        let field = |key: &str| Path::new(mount[key].as_str().unwrap_or_default());
        let destination = Path::new("/").join(field("destination"));
        let is_here = |path: &String| Path::new("/").join(path) == destination;
        if paths.iter().any(is_here) {
            let source = fs::canonicalize(field("source"))?;
            let filesystem = source.metadata()?.dev();
            collect(&source, &destination, filesystem, &mut nodes)?;
        }
    }
    Ok(nodes)
}

fn collect(
    source: &Path,
    destination: &Path,
    filesystem: u64,
    nodes: &mut Vec<DeviceNode>,
) -> io::Result<()> {
    let file = source.symlink_metadata()?;
    let kind = file.file_type();
    if kind.is_dir() && file.dev() == filesystem {
        for entry in fs::read_dir(source)? {
            let name = entry?.file_name();
            let source = source.join(&name);
            let destination = destination.join(&name);
            collect(&source, &destination, filesystem, nodes)?;
        }
    }
    let is_device = kind.is_char_device() || kind.is_block_device();
    if is_device && file.mode() & OPEN_TO_ALL != OPEN_TO_ALL {
        nodes.push(DeviceNode::like(&file, destination));
    }
    Ok(())
}

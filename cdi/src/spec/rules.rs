//! What makes a `containerEdits` object valid, beyond its shape.

use std::collections::HashSet;

use crate::{ContainerEdits, DeviceNode, NetDevice};

/// A class of service is a directory under the resctrl mount, so its name must fit in a path.
const PATH_MAX: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Violation {
    #[error("{0} is empty")]
    Empty(&'static str),
    #[error("env entry {0:?} is not NAME=value")]
    Env(String),
    #[error("node {0:?} has a negative major or minor number")]
    NegativeNumber(String),
    #[error("node {path:?} has permissions {access:?}; use letters of \"rwm\", or \"none\"")]
    Permissions { path: String, access: String },
    #[error("closID {0:?} cannot be the name of a directory")]
    ClosId(String),
    #[error("two netDevices use the name {0:?}")]
    DuplicateInterface(String),
}

pub(super) fn check(edits: &ContainerEdits) -> Result<(), Violation> {
    check_env(&edits.env)?;
    edits.device_nodes.iter().try_for_each(check_node)?;
    for mount in &edits.mounts {
        require(&mount.host_path, "a mount's hostPath")?;
        require(&mount.container_path, "a mount's containerPath")?;
    }
    for hook in &edits.hooks {
        require(&hook.path, "a hook's path")?;
        check_env(&hook.env)?;
    }
    if let Some(id) = edits
        .intel_rdt
        .as_ref()
        .and_then(|rdt| rdt.clos_id.as_ref())
    {
        check_clos_id(id)?;
    }
    check_net_devices(&edits.net_devices)
}

fn require(text: &str, what: &'static str) -> Result<(), Violation> {
    if text.is_empty() {
        return Err(Violation::Empty(what));
    }
    Ok(())
}

fn check_env(entries: &[String]) -> Result<(), Violation> {
    let lacks_name = |entry: &&String| matches!(entry.find('='), None | Some(0));
    match entries.iter().find(lacks_name) {
        Some(entry) => Err(Violation::Env(entry.clone())),
        None => Ok(()),
    }
}

fn check_node(node: &DeviceNode) -> Result<(), Violation> {
    require(&node.path, "a device node's path")?;
    if node
        .major
        .into_iter()
        .chain(node.minor)
        .any(i64::is_negative)
    {
        return Err(Violation::NegativeNumber(node.path.clone()));
    }
    match node.access() {
        Some(access) if !access.chars().all(|c| "rwm".contains(c)) => Err(Violation::Permissions {
            path: node.path.clone(),
            access: access.to_owned(),
        }),
        _ => Ok(()),
    }
}

fn check_clos_id(id: &str) -> Result<(), Violation> {
    let is_default_class = id == "/";
    let is_file_name = id.len() < PATH_MAX && id != "." && id != ".." && !id.contains(['/', '\n']);
    if is_default_class || is_file_name {
        return Ok(());
    }
    Err(Violation::ClosId(id.to_owned()))
}

/// Holds for the joined edits of a request too: an interface can move only once, to a free name.
pub(crate) fn check_net_devices(devices: &[NetDevice]) -> Result<(), Violation> {
    let mut on_host = HashSet::new();
    let mut in_container = HashSet::new();
    for device in devices {
        require(
            &device.host_interface_name,
            "a net device's hostInterfaceName",
        )?;
        require(&device.name, "a net device's name")?;
        if !on_host.insert(&device.host_interface_name) {
            return Err(Violation::DuplicateInterface(
                device.host_interface_name.clone(),
            ));
        }
        if !in_container.insert(&device.name) {
            return Err(Violation::DuplicateInterface(device.name.clone()));
        }
    }
    Ok(())
}

//! CDI device nodes, and the cgroup rules that let the container open them.

use cri_shim_cdi::{DeviceNode, NodeKind};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType};
use serde_json::{Value, json};

use super::{put_last, put_last_by};
use crate::json::{Malformed, array_at};

pub(super) fn add(config: &mut Value, nodes: &[DeviceNode]) -> Result<(), Malformed> {
    let uid = process_id(config, "/process/user/uid");
    let gid = process_id(config, "/process/user/gid");
    let mut rules = Vec::new();
    for node in nodes {
        let mut device = LinuxDevice::default();
        device
            .set_path(node.path.clone().into())
            .set_typ(device_type(node)?)
            .set_major(node.major.unwrap_or(0))
            .set_minor(node.minor.unwrap_or(0))
            .set_file_mode(node.file_mode)
            .set_uid(node.uid.or(uid))
            .set_gid(node.gid.or(gid));
        put_last_by(
            "path",
            array_at(config, &["linux", "devices"])?,
            json!(device),
        );
        // For `none` the reference writes a rule with empty access, which runc refuses.
        rules.extend(node.access().and_then(|access| allow_rule(&device, access)));
    }
    if !rules.is_empty() {
        // Later rules win, so these follow the daemon's rule that denies everything.
        put_last(array_at(config, &["linux", "resources", "devices"])?, rules);
    }
    Ok(())
}

/// The process's user or group, which owns a node that names no owner. Root needs no mention.
fn process_id(config: &Value, pointer: &str) -> Option<u32> {
    let id = config.pointer(pointer)?.as_u64()?;
    u32::try_from(id).ok().filter(|&id| id != 0)
}

fn device_type(node: &DeviceNode) -> Result<LinuxDeviceType, Malformed> {
    match node.kind {
        Some(NodeKind::Block) => Ok(LinuxDeviceType::B),
        Some(NodeKind::Char) => Ok(LinuxDeviceType::C),
        Some(NodeKind::Unbuffered) => Ok(LinuxDeviceType::U),
        Some(NodeKind::Fifo) => Ok(LinuxDeviceType::P),
        None => Err(Malformed::new(
            &[&node.path],
            "a device node of a known type",
        )),
    }
}

fn allow_rule(device: &LinuxDevice, access: &str) -> Option<Value> {
    if !matches!(device.typ(), LinuxDeviceType::B | LinuxDeviceType::C) {
        return None;
    }
    let mut rule = LinuxDeviceCgroup::default();
    rule.set_allow(true)
        .set_typ(Some(device.typ()))
        .set_major(Some(device.major()))
        .set_minor(Some(device.minor()))
        .set_access(Some(access.to_owned()));
    Some(json!(rule))
}

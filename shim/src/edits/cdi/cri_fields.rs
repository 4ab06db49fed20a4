//! CDI edits in CRI's own device, mount and environment fields, where those can express them in full.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use cri_shim_cdi::{ContainerEdits, DeviceNode, Mount, NodeKind};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{self, ContainerConfig, Device, KeyValue};
use nix::sys::stat::{major, minor};

use crate::edits::edit::Edited;
use crate::edits::rewrite::bind_mount;

/// What a runtime makes of a CRI mount.
const MOUNT_OPTIONS: [&str; 6] = ["bind", "rbind", "ro", "rw", "private", "rprivate"];

/// Names the first part that they cannot.
pub(super) fn check(edits: &ContainerEdits) -> Result<(), String> {
    if let Some(hook) = edits.hooks.first() {
        return Err(format!("the hook {}", hook.path));
    }
    for (present, part) in [
        (!edits.additional_gids.is_empty(), "additional groups"),
        (edits.intel_rdt.is_some(), "an Intel RDT class"),
        (!edits.net_devices.is_empty(), "a network device"),
    ] {
        if present {
            return Err(part.into());
        }
    }
    edits.device_nodes.iter().try_for_each(check_node)?;
    edits.mounts.iter().try_for_each(check_mount)
}

/// A CRI device is a copy of the host's node.
fn check_node(node: &DeviceNode) -> Result<(), String> {
    let copies_host = fs::metadata(node.path_on_host()).is_ok_and(|host| {
        let kind = match host.file_type() {
            kind if kind.is_block_device() => NodeKind::Block,
            kind if kind.is_char_device() => NodeKind::Char,
            _ => return false,
        };
        let numbers = [major(host.rdev()), minor(host.rdev())].map(|n| i64::try_from(n).ok());
        (node.kind, [node.major, node.minor]) == (Some(kind), numbers)
            && node
                .file_mode
                .is_none_or(|mode| mode & 0o777 == host.mode() & 0o777)
            && node.uid.is_none_or(|uid| uid == host.uid())
            && node.gid.is_none_or(|gid| gid == host.gid())
    });
    match (copies_host, node.access()) {
        (true, Some(_)) => Ok(()),
        (true, None) => Err(format!("a node {} without access", node.path)),
        (false, _) => Err(format!("a node {} that differs from the host's", node.path)),
    }
}

fn check_mount(mount: &Mount) -> Result<(), String> {
    let path = &mount.container_path;
    let options = || mount.options.iter().map(String::as_str);
    if !is_bind(mount) {
        return Err(format!("a mount {path} that is not a bind mount"));
    }
    if let Some(option) = options().find(|option| !MOUNT_OPTIONS.contains(option)) {
        return Err(format!("the option {option} on mount {path}"));
    }
    // The runtime would make an empty directory there and carry on.
    if !Path::new(&mount.host_path).exists() {
        return Err(format!("a mount of the missing {}", mount.host_path));
    }
    Ok(())
}

/// As in CDI, a device's edit replaces what the container has under the same name or path.
/// Runtimes do that themselves for a later variable or node, but not for a mount.
pub fn rewrite(config: &mut Editor<ContainerConfig>, edits: &ContainerEdits) -> Edited {
    let variables = edits.env.iter().filter_map(|entry| entry.split_once('='));
    config.extend(
        ContainerConfig::ENVS,
        variables.map(|(key, value)| variable(key, value)),
    );
    config.extend(
        ContainerConfig::DEVICES,
        edits.device_nodes.iter().map(|node| Device {
            container_path: node.path.clone(),
            host_path: node.path_on_host().into(),
            permissions: node.access().unwrap_or_default().into(),
        }),
    );
    replace_mounts(config, edits.mounts.iter().map(as_cri_mount).collect())
}

/// Puts `mounts` in the place of any that the request has at their paths.
pub(super) fn replace_mounts(
    config: &mut Editor<ContainerConfig>,
    mounts: Vec<cri::Mount>,
) -> Edited {
    let paths: HashSet<&String> = mounts.iter().map(|mount| &mount.container_path).collect();
    config.remove_items(ContainerConfig::MOUNTS, |mount| {
        paths.contains(&mount.container_path)
    })?;
    config.extend(ContainerConfig::MOUNTS, mounts);
    Ok(())
}

pub(super) fn as_cri_mount(mount: &Mount) -> cri::Mount {
    let access = mount
        .options
        .iter()
        .rfind(|option| *option == "ro" || *option == "rw");
    bind_mount(
        &mount.host_path,
        &mount.container_path,
        access.is_some_and(|a| a == "ro"),
    )
}

pub(super) fn is_bind(mount: &Mount) -> bool {
    let mut words = mount.options.iter().chain(&mount.kind);
    words.any(|word| word == "bind" || word == "rbind")
}

pub fn variable(key: &str, value: &str) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: value.to_owned().into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdict(edits: Value) -> Result<(), String> {
        check(&serde_json::from_value(edits).unwrap())
    }

    #[test]
    fn only_what_cri_says_exactly_is_accepted() {
        let node = |minor| json!([{"path": "/dev/a", "hostPath": "/dev/zero", "type": "c", "major": 1, "minor": minor}]);
        let mount =
            |from, options| json!([{"hostPath": from, "containerPath": "/m", "options": options}]);
        let plain =
            json!({"env": ["A=1"], "deviceNodes": node(5), "mounts": mount("/", ["ro", "bind"])});
        assert_eq!(verdict(plain), Ok(()));

        for (edits, part) in [
            (
                json!({"hooks": [{"hookName": "poststop", "path": "/h"}]}),
                "the hook /h",
            ),
            (json!({"additionalGids": [44]}), "additional groups"),
            (
                json!({"deviceNodes": node(3)}),
                "a node /dev/a that differs from the host's",
            ),
            (
                json!({"mounts": mount("/", ["nosuid", "bind"])}),
                "the option nosuid on mount /m",
            ),
            (
                json!({"mounts": mount("/", ["ro", "rw"])}),
                "a mount /m that is not a bind mount",
            ),
            (
                json!({"mounts": mount("/absent", ["ro", "bind"])}),
                "a mount of the missing /absent",
            ),
        ] {
            assert_eq!(verdict(edits), Err(part.into()));
        }
    }
}

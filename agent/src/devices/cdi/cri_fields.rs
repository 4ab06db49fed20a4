//! Whether CRI's own device, mount and environment fields can express CDI edits in full.

use cri_shim_cdi::{ContainerEdits, DeviceNode, Mount};
use cri_shim_proto::cri;

use crate::facts::{Decided, Facts, FileStatus};

/// What a runtime makes of a CRI mount.
const MOUNT_OPTIONS: [&str; 6] = ["bind", "rbind", "ro", "rw", "private", "rprivate"];

/// Names the first part of `edits` that they cannot express.
pub(super) fn first_inexpressible(
    edits: &ContainerEdits,
    facts: &Facts,
) -> Decided<Option<String>> {
    if let Some(hook) = edits.hooks.first() {
        return Ok(Some(format!("the hook {}", hook.path)));
    }
    for (is_present, part) in [
        (!edits.additional_gids.is_empty(), "additional groups"),
        (edits.intel_rdt.is_some(), "an Intel RDT class"),
        (!edits.net_devices.is_empty(), "a network device"),
    ] {
        if is_present {
            return Ok(Some(part.into()));
        }
    }
    let hosts = facts.files(edits.device_nodes.iter().map(DeviceNode::path_on_host))?;
    let mut nodes = edits.device_nodes.iter().zip(hosts);
    if let Some(fault) = nodes.find_map(|(node, host)| node_fault(node, host.as_ref().ok())) {
        return Ok(Some(fault));
    }
    let sources = facts.files(edits.mounts.iter().map(|mount| &mount.host_path))?;
    let mut mounts = edits.mounts.iter().zip(sources);
    Ok(mounts.find_map(|(mount, source)| mount_fault(mount, source.is_ok())))
}

/// A CRI device is a copy of the host's node.
fn node_fault(node: &DeviceNode, host: Option<&FileStatus>) -> Option<String> {
    let copies_host = host.is_some_and(|host| {
        let is_same_device = host.device.is_some_and(|device| {
            node.kind == Some(device.kind)
                && node.major == Some(device.major)
                && node.minor == Some(device.minor)
        });
        is_same_device
            && node
                .file_mode
                .is_none_or(|mode| mode & 0o777 == host.mode & 0o777)
            && node.uid.is_none_or(|uid| uid == host.uid)
            && node.gid.is_none_or(|gid| gid == host.gid)
    });
    if !copies_host {
        return Some(format!("a node {} that differs from the host's", node.path));
    }
    let lacks_access = node.access().is_none();
    lacks_access.then(|| format!("a node {} without access", node.path))
}

fn mount_fault(mount: &Mount, source_exists: bool) -> Option<String> {
    let path = &mount.container_path;
    if !is_bind(mount) {
        return Some(format!("a mount {path} that is not a bind mount"));
    }
    let mut options = mount.options.iter().map(String::as_str);
    if let Some(option) = options.find(|option| !MOUNT_OPTIONS.contains(option)) {
        return Some(format!("the option {option} on mount {path}"));
    }
    // The runtime would make an empty directory there and carry on.
    (!source_exists).then(|| format!("a mount of the missing {}", mount.host_path))
}

pub(super) fn is_bind(mount: &Mount) -> bool {
    let mut words = mount.options.iter().chain(&mount.kind);
    words.any(|word| word == "bind" || word == "rbind")
}

pub fn as_cri_mount(mount: &Mount) -> cri::Mount {
    let mut options = mount.options.iter();
    let access = options.rfind(|option| *option == "ro" || *option == "rw");
    cri::Mount {
        host_path: mount.host_path.clone(),
        container_path: mount.container_path.clone(),
        readonly: access.is_some_and(|access| access == "ro"),
        ..cri::Mount::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::testing::Case;

    fn case(edits: Value) -> Case {
        let mut case = Case::plain().on("containerd", "1.6.20").with_cdi(edits);
        case.node.device("/dev/b", 5, 0o666);
        case
    }

    #[test]
    fn only_what_cri_says_exactly_is_accepted() {
        let node = |minor| json!([{"path": "/dev/a", "hostPath": "/dev/b", "type": "c", "major": 10, "minor": minor}]);
        let mount =
            |from, options| json!([{"hostPath": from, "containerPath": "/m", "options": options}]);
        let plain = json!({"env": ["A=1"], "deviceNodes": node(5), "mounts": mount("/dev/b", ["ro", "bind"])});
        assert!(case(plain).plan().devices.is_some());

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
                json!({"mounts": mount("/dev/b", ["nosuid", "bind"])}),
                "the option nosuid on mount /m",
            ),
            (
                json!({"mounts": mount("/dev/b", ["ro", "rw"])}),
                "a mount /m that is not a bind mount",
            ),
            (
                json!({"mounts": mount("/absent", ["ro", "bind"])}),
                "a mount of the missing /absent",
            ),
        ] {
            case(edits).refused_for(part);
        }
    }
}

//! What a container that is privileged in its pod gets in its OCI documents, beyond what CRI can
//! ask for. The wrapper does the rest between `create` and `start`.

use std::path::Path;

use cri_shim_agent::plan::{CGROUP_MOUNT, FUSE, Privileged, TUN};
use serde_json::{Value, json};

use crate::json::{Malformed, array_at, object_at};
use crate::verify::own_capabilities;

pub(crate) const MISC_MAJOR: u32 = 10;
/// Each with its minor number.
pub(crate) const DEVICES: [(&str, u32); 2] = [(FUSE, 229), (TUN, 200)];

/// They stand in for `IPC_LOCK` and `SYS_NICE`. `RLIMIT_RTPRIO` is not among them, since a
/// real-time process is exempt from its container's CPU limit.
const RLIMITS: [(&str, u64); 2] = [("RLIMIT_MEMLOCK", u64::MAX), ("RLIMIT_NICE", 40)];
const CAP_SYS_RESOURCE: u64 = 1 << 24;

pub(super) fn edit_config(planned: &Privileged, config: &mut Value) -> Result<(), Malformed> {
    // CRI-O takes a request without masked paths for one that wants its defaults.
    let linux = object_at(config, &["linux"])?;
    linux.remove("maskedPaths");
    linux.remove("readonlyPaths");
    let namespaces = array_at(config, &["linux", "namespaces"])?;
    namespaces.retain(|namespace| namespace["type"] != "cgroup");
    namespaces.push(json!({"type": "cgroup"}));
    mount_sys(config)?;
    add_devices(planned, config)?;
    edit_process(config, &["process"])
}

/// CRI-O binds some of the node's cgroups into a container that runs systemd, so those go too.
fn mount_sys(config: &mut Value) -> Result<(), Malformed> {
    let destination =
        |mount: &Value| Path::new("/").join(mount["destination"].as_str().unwrap_or_default());
    let mounts = array_at(config, &["mounts"])?;
    mounts.retain(|mount| {
        let path = destination(mount);
        path != Path::new("/sys") && !path.starts_with(CGROUP_MOUNT)
    });
    let first_below = mounts
        .iter()
        .position(|mount| destination(mount).starts_with("/sys"));
    let at = first_below.unwrap_or_default();
    let writable = |path: &str, kind: &str| {
        let options = ["nosuid", "noexec", "nodev", "rw"];
        json!({"destination": path, "type": kind, "source": kind, "options": options})
    };
    mounts.splice(
        at..at,
        [writable("/sys", "sysfs"), writable(CGROUP_MOUNT, "cgroup")],
    );
    Ok(())
}

fn add_devices(planned: &Privileged, config: &mut Value) -> Result<(), Malformed> {
    for (path, minor) in DEVICES {
        let devices = array_at(config, &["linux", "devices"])?;
        let is_planned = planned.devices.iter().any(|planned| planned == path);
        if is_planned && !devices.iter().any(|device| device["path"] == path) {
            devices.push(json!({
                "path": path, "type": "c", "major": MISC_MAJOR, "minor": minor,
                "fileMode": 0o666, "uid": 0, "gid": 0,
            }));
        }
        // A device that comes as a hostPath needs its rule too.
        let rule = json!({"allow": true, "type": "c", "major": MISC_MAJOR, "minor": minor, "access": "rwm"});
        let rules = array_at(config, &["linux", "resources", "devices"])?;
        if !rules.contains(&rule) {
            rules.push(rule);
        }
    }
    Ok(())
}

/// A runtime that cannot raise limits would fail the container, so there they stay as they are.
pub(super) fn edit_process(document: &mut Value, at: &[&str]) -> Result<(), Malformed> {
    if !own_capabilities().is_ok_and(|own| own & CAP_SYS_RESOURCE != 0) {
        return Ok(());
    }
    let rlimits = array_at(document, &[at, &["rlimits"]].concat())?;
    for (name, value) in RLIMITS {
        rlimits.retain(|limit| limit["type"] != name);
        rlimits.push(json!({"type": name, "soft": value, "hard": value}));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_of_the_nodes_sys_stays_and_a_second_pass_changes_nothing() {
        let mut config = json!({
            "mounts": [
                {"destination": "/proc"},
                {"destination": "/sys", "type": "bind", "source": "/sys"},
                {"destination": "/sys/fs/cgroup/systemd", "type": "bind"},
                {"destination": "/sys/firmware"},
            ],
            "linux": {
                "maskedPaths": ["/proc/kcore"],
                "namespaces": [{"type": "cgroup", "path": "/proc/1/ns/cgroup"}],
                "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            },
        });
        let planned = Privileged {
            devices: vec![FUSE.into()],
            ..Privileged::default()
        };
        edit_config(&planned, &mut config).unwrap();
        let mounts = config["mounts"].as_array().unwrap().iter();
        assert_eq!(
            Vec::from_iter(mounts.map(|mount| mount["type"].as_str())),
            [None, Some("sysfs"), Some("cgroup"), None]
        );
        let linux = &config["linux"];
        assert_eq!(linux["namespaces"], json!([{"type": "cgroup"}]));
        assert_eq!(linux["maskedPaths"], Value::Null);
        assert_eq!(linux["devices"].as_array().unwrap().len(), 1);
        assert_eq!(linux["resources"]["devices"][0]["allow"], false);
        assert_eq!(linux["resources"]["devices"][2]["minor"], 200);
        let once = config.clone();
        edit_config(&planned, &mut config).unwrap();
        assert_eq!(config, once);
    }
}

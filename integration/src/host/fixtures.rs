//! The CDI devices of every node, and a volume and policies, shared by the tests and the demo.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::json;

use super::Node;

/// Brings `/dev/accel0`, which reads as zeros, `/dev/accelctl`, `/opt/accel/version` and `ACCEL=0`.
pub const DEVICE: &str = "example.com/accel=0";
/// Brings `ACCEL=hooked`, and a hook that adds a line to [`hook_log`].
pub const HOOKED_DEVICE: &str = "example.com/accel=hooked";
/// The text of `/opt/accel/version`.
pub const DRIVER_VERSION: &str = "driver-7";

/// The first host id of [`POOL_POLICY`].
pub const POOL_START: u32 = 1 << 20;
/// The ids of one pod.
pub const RANGE: u32 = 1 << 16;
/// A pool of 16 ranges.
pub const POOL_POLICY: &str = "[userns]\npool = \"1048576:1048576\"";
/// The text of the file `secret` in a [`volume`].
pub const SECRET: &str = "for-root-only";

/// Writes the spec of [`DEVICE`] and [`HOOKED_DEVICE`], and the files that it names.
pub(super) fn install_devices(node: &Node) -> Result<()> {
    let dir = node.path("accel");
    fs::create_dir_all(dir.join("lib"))?;
    fs::write(dir.join("lib/version"), DRIVER_VERSION)?;
    // Every container may open 1:5. Major 60 is set aside for local use and has no driver, so
    // opening it gives ENXIO if the device cgroup allows it, and EPERM if not.
    for (name, major, minor) in [("accel0", 1, 5), ("accelctl", 60, 0)] {
        let mode = Mode::from_bits_truncate(0o666);
        mknod(&dir.join(name), SFlag::S_IFCHR, mode, makedev(major, minor))?;
    }
    let device = json!({
        "env": ["ACCEL=0"],
        "deviceNodes": [
            {"path": "/dev/accel0", "hostPath": dir.join("accel0")},
            {"path": "/dev/accelctl", "hostPath": dir.join("accelctl")},
        ],
        "mounts": [
            {"hostPath": dir.join("lib"), "containerPath": "/opt/accel", "options": ["ro", "rbind"]},
        ],
    });
    let hooked = json!({
        "env": ["ACCEL=hooked"],
        "hooks": [{
            "hookName": "createRuntime",
            "path": "/bin/sh",
            "args": ["sh", "-c", "echo ran >> \"$0\"", hook_log(node)],
        }],
    });
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": "example.com/accel",
        "devices": [
            {"name": "0", "containerEdits": device},
            {"name": "hooked", "containerEdits": hooked},
        ],
    });
    Ok(fs::write(node.path("cdi/accel.json"), spec.to_string())?)
}

pub fn hook_log(node: &Node) -> PathBuf {
    node.path("accel/hook.log")
}

/// A new directory of root's that holds `secret`, with mode 0400.
pub fn volume(node: &Node) -> Result<PathBuf> {
    let dir = node.path(&format!("volume-{}", node.serial()));
    fs::create_dir(&dir)?;
    fs::write(dir.join("secret"), SECRET)?;
    fs::set_permissions(dir.join("secret"), fs::Permissions::from_mode(0o400))?;
    Ok(dir)
}

/// The machine's first CPU, and a policy that reserves it.
pub fn reserve_first_cpu() -> Result<(u32, String)> {
    let online = online_cpus()?;
    let [first, _, ..] = online[..] else {
        anyhow::bail!("reserving a CPU takes a machine with two or more");
    };
    Ok((first, format!("[cpu]\nreserved = \"{first}\"")))
}

/// [`POOL_POLICY`] with the first CPU reserved, under which every container has a plan.
pub fn pool_and_reserved_cpu() -> Result<String> {
    Ok(format!("{POOL_POLICY}\n{}", reserve_first_cpu()?.1))
}

pub fn online_cpus() -> Result<Vec<u32>> {
    parse_cpus(&fs::read_to_string("/sys/devices/system/cpu/online")?)
}

/// Expands a list such as `0-2,5`.
pub fn parse_cpus(list: &str) -> Result<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = |text: &str| text.parse::<u32>().context(format!("CPU list {list:?}"));
        cpus.extend(number(first)?..=number(last)?);
    }
    Ok(cpus)
}

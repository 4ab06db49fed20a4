//! Finishes a container that is privileged in its pod, and verifies it against the kernel.
//!
//! All of it happens between `create` and `start`. Once the container's code runs, its mounts,
//! cgroups and capabilities are its own to change, and prove nothing.

mod binfmt;
mod delegation;
mod devices;
mod freezer;
mod layer_stores;
mod sysfs;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use cri_shim_agent::mountinfo::Line;
use cri_shim_agent::plan::{Privileged, UserNamespace};
use cri_shim_agent::userns::host_id;

pub(super) use self::binfmt::{MOUNT_BINFMT, mount_binfmt};
use self::delegation::Cgroups;
pub(super) use self::devices::{PROBE_DEVICES, probe_devices};
pub(super) use self::freezer::{note_freezer, thaw};
use crate::RuntimeId;
use crate::verify::{MountTable, Process, own_capabilities};

/// Those of Linux 5.9. A runtime may not know a later one.
const KNOWN_CAPABILITIES: u64 = (1 << 41) - 1;

/// The container must be created, and have run no code.
pub(super) fn finish(
    planned: &UserNamespace,
    granted: &Privileged,
    process: &Process,
    id: &RuntimeId,
    sandbox_pid: Option<u32>,
) -> io::Result<()> {
    // This comes first, so that nothing of the node's is handed over below.
    verify_namespaces(process)?;
    let mounts = process.mounts()?;
    verify_rights(planned, process, &mounts)?;
    layer_stores::refuse_those_of_host_root(planned, process, &mounts)?;

    let mapping = &planned.mapping;
    let root = host_id(&mapping.uids, 0).zip(host_id(&mapping.gids, 0));
    let root = root.ok_or_else(|| io::Error::other("its user namespace has no root"))?;
    let cgroups = Cgroups::of(process, id)?;
    cgroups.verify_mounts(&mounts)?;
    cgroups.delegate(root, granted.max_cgroups)?;
    devices::verify(granted, process, cgroups.of_devices()?)?;
    sysfs::make_writable(process)?;
    let sandbox = sandbox_pid.and_then(|pid| process.peer(pid));
    binfmt::provide(process, sandbox.as_ref())
}

fn verify_namespaces(process: &Process) -> io::Result<()> {
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let own = File::from(process.namespace(kind)?).metadata()?.ino();
        if own == fs::metadata(format!("/proc/self/ns/{kind}"))?.ino() {
            return Err(io::Error::other(format!(
                "it is in the node's {kind} namespace"
            )));
        }
    }
    Ok(())
}

/// A runtime gives a privileged container the capabilities that it has itself, and so does this.
fn verify_rights(
    planned: &UserNamespace,
    process: &Process,
    mounts: &MountTable,
) -> io::Result<()> {
    let lacking = own_capabilities()? & KNOWN_CAPABILITIES & !process.bounding_capabilities()?;
    if lacking != 0 {
        return Err(io::Error::other(format!(
            "it lacks the capabilities {lacking:#x}"
        )));
    }
    if !planned.adjustments.fails_syncfs && process.has_own_seccomp_filter()? {
        return Err(io::Error::other("it has a seccomp profile"));
    }
    // The file names the profile of the next program, and cannot be read where there is none.
    let profile = process.read("attr/apparmor/exec").unwrap_or_default();
    if !profile.is_empty() && !profile.contains("unconfined") {
        let profile = profile.trim();
        return Err(io::Error::other(format!(
            "it has the AppArmor profile {profile}"
        )));
    }
    // A volume or a device's hook may mount something else there.
    let is_mask =
        |mount: &Line<'_>| mount.filesystem() == "proc" || mount.root() == Path::new("/null");
    let mut masked = mounts.lines().filter(is_mask).map(|mount| mount.point());
    match masked.find(|point| point.starts_with("/proc") && point != Path::new("/proc")) {
        Some(point) => Err(io::Error::other(format!(
            "its {} is masked",
            point.display()
        ))),
        None => Ok(()),
    }
}

/// The wrapper itself, in the `role` of one of its helpers.
fn helper(role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(role);
    command
}

/// Fails with what the helper has said.
fn run(helper: &mut Command) -> io::Result<()> {
    let output = helper.output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(
        match String::from_utf8_lossy(&output.stderr).trim() {
            "" => format!("a check of it has ended with {}", output.status),
            said => said.to_owned(),
        },
    ))
}

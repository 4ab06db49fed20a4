//! Starts the processes that serve layers, bind their parts and unmount them.
//!
//! Under systemd they are transient units. The shim's own unit may not mount or change its ids, its
//! mounts would not reach the runtime, and a layer has to outlive it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use std::{env, io};

use cri_shim_fuse::FuseMount;
use cri_shim_fuse::program::COMMAND;
use tokio::process::{Child, Command};
use tokio::time::timeout;

/// An unmount waits for no filesystem, so only for systemd.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(30);

/// None of them gives the unit a mount namespace of its own.
const PROPERTIES: [&str; 8] = [
    "CapabilityBoundingSet=CAP_CHOWN CAP_DAC_OVERRIDE CAP_DAC_READ_SEARCH CAP_FOWNER CAP_FSETID CAP_SETFCAP CAP_SETGID CAP_SETUID CAP_SYS_ADMIN CAP_SYS_PTRACE",
    "NoNewPrivileges=yes",
    "DevicePolicy=closed",
    "DeviceAllow=/dev/fuse rw",
    "RestrictAddressFamilies=AF_UNIX",
    "SystemCallFilter=@system-service @mount",
    "OOMScoreAdjust=-998",
    "Environment=MALLOC_ARENA_MAX=2",
];

const SERVER_PROPERTIES: [&str; 7] = [
    // A layer keeps itself below 1,200 threads, and holds a descriptor of each file that is in use.
    "LimitNOFILE=524288",
    "TasksMax=1280",
    // The page cache of the volume is charged to it too. `MemoryHigh` has that reclaimed, and
    // slows a writer down, well before the layer would be killed.
    "MemoryHigh=768M",
    "MemoryMax=1G",
    // A restart would kill the pod's containers, and tools ask for one after each upgrade.
    "RefuseManualStop=yes",
    // At a shutdown it then ends after the pods, and before the network.
    "Before=kubepods.slice",
    "After=network-online.target remote-fs.target",
];

/// The child ends in failure if the layer could not be started. Its success says nothing.
pub(super) fn serve(fuse_mount: &FuseMount) -> io::Result<Child> {
    let name = fuse_mount.dir.file_name().unwrap_or_default().display();
    let mut options = vec![format!("--unit=cri-shim-volume-{name}")];
    options.extend(SERVER_PROPERTIES.map(|property| format!("--property={property}")));
    spawn(&options, &[fuse_mount.dir.as_os_str()])
}

pub(super) fn bind(fuse_mount: &FuseMount, points: &[PathBuf]) -> io::Result<Child> {
    let mut args = vec![fuse_mount.dir.as_os_str()];
    for name in points.iter().filter_map(|point| point.file_name()) {
        args.extend(["--bind".as_ref(), name]);
    }
    spawn(&["--wait".into()], &args)
}

pub(super) async fn unmount(fuse_mounts: &[&FuseMount]) -> io::Result<()> {
    let mut args = Vec::from_iter(
        fuse_mounts
            .iter()
            .map(|fuse_mount| fuse_mount.dir.as_os_str()),
    );
    args.push("--unmount".as_ref());
    let child = spawn(&["--wait".into()], &args)?;
    timeout(UNMOUNT_TIMEOUT, wait(child)).await?
}

pub(super) async fn wait(child: Child) -> io::Result<()> {
    let output = child.wait_with_output().await?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "{} ({})",
        String::from_utf8_lossy(&output.stderr).trim(),
        output.status
    )))
}

fn spawn(for_systemd: &[String], args: &[&OsStr]) -> io::Result<Child> {
    let mut command;
    if env::var_os("INVOCATION_ID").is_some() && sd_notify::booted()? {
        // After an upgrade the path is the new release's, which reads this one's files.
        let program = env::current_exe()?.display().to_string();
        command = Command::new("systemd-run");
        command.args([
            "--quiet",
            "--collect",
            "--service-type=exec",
            "--description=cri-shim's FUSE layer",
        ]);
        command.args(for_systemd);
        command.args(PROPERTIES.map(|property| format!("--property={property}")));
        command.args(["--", program.trim_end_matches(" (deleted)"), COMMAND]);
        command.args((args.iter()).map(|arg| arg.to_string_lossy().replace('$', "$$")));
    } else {
        command = Command::new("/proc/self/exe");
        command
            .arg0("cri-shim")
            .arg(COMMAND)
            .args(args)
            .process_group(0);
    }
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
}

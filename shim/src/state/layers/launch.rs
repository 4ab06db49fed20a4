//! Starts the processes that mount and unmount layers.
//!
//! Under systemd they are transient units. The shim's own unit may not mount or change its ids, its
//! mounts would not reach the runtime, and a layer has to outlive it.

use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::{env, io};

use tokio::process::{Child, Command};

use super::Layer;

/// The hidden subcommand that they run.
pub(crate) const COMMAND: &str = "serve-volume";

/// None of them gives the unit a mount namespace of its own.
const PROPERTIES: [&str; 11] = [
    "CapabilityBoundingSet=CAP_CHOWN CAP_DAC_OVERRIDE CAP_DAC_READ_SEARCH CAP_FOWNER CAP_FSETID CAP_SETFCAP CAP_SETGID CAP_SETUID CAP_SYS_ADMIN",
    "NoNewPrivileges=yes",
    "DevicePolicy=closed",
    "DeviceAllow=/dev/fuse rw",
    "RestrictAddressFamilies=AF_UNIX",
    "SystemCallFilter=@system-service @mount",
    "OOMScoreAdjust=-998",
    "LimitNOFILE=524288",
    "Environment=MALLOC_ARENA_MAX=2",
    // At a shutdown it then ends after the pods, and before the network.
    "Before=kubepods.slice",
    "After=network-online.target remote-fs.target",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The layer's directory
    dir: PathBuf,
    /// Take its mount away instead
    #[arg(long)]
    unmount: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let layer = Layer { dir: args.dir };
    if args.unmount {
        cri_shim_fuse::unmount(&layer.mount_point())?;
    } else {
        // A layer that has lost a thread must end, so that its containers get a new one.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("cri-shim: {panic}");
            std::process::exit(1);
        }));
        layer.serve()?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The child ends in failure if the layer could not be started. Its success says nothing.
pub(super) fn serve(dir: &Path) -> io::Result<Child> {
    let unit = format!(
        "--unit=cri-shim-volume-{}",
        dir.file_name().unwrap_or_default().display()
    );
    command(dir, &unit)?.spawn()
}

pub(super) async fn unmount(dir: &Path) -> io::Result<()> {
    let child = command(dir, "--wait")?.arg("--unmount").spawn()?;
    failure(child).await.map_or(Ok(()), Err)
}

/// Waits for the child's end.
pub(super) async fn failure(child: Child) -> Option<io::Error> {
    match child.wait_with_output().await {
        Ok(output) if output.status.success() => None,
        Ok(output) => Some(io::Error::other(format!(
            "{} ({})",
            String::from_utf8_lossy(&output.stderr).trim(),
            output.status
        ))),
        Err(error) => Some(error),
    }
}

fn command(dir: &Path, for_systemd: &str) -> io::Result<Command> {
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
            for_systemd,
        ]);
        command.args(PROPERTIES.map(|property| format!("--property={property}")));
        command.args(["--", program.trim_end_matches(" (deleted)"), COMMAND]);
        command.arg(dir.display().to_string().replace('$', "$$"));
    } else {
        command = Command::new("/proc/self/exe");
        command
            .arg0("cri-shim")
            .arg(COMMAND)
            .arg(dir)
            .process_group(0);
    }
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    Ok(command)
}

//! Namespaces and child processes that cannot outlive the thread that made them.
//!
//! The kernel does the cleaning, so it also happens after a panic, Ctrl-C or `kill -9`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::geteuid;

use crate::process::Run;
use crate::workspace;

/// Moves the calling thread into a mount namespace of its own, and returns an empty directory in
/// memory that exists only there.
pub(crate) fn private_scratch() -> Result<PathBuf> {
    ensure!(
        geteuid().is_root(),
        "this needs root: start it through `cargo xtask`, which uses sudo"
    );
    let dir = workspace::target_dir().join("guest");
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)
        .and_then(|()| mount(Some("tmpfs"), &dir, Some("tmpfs"), MsFlags::empty(), none))
        .with_context(|| format!("cannot mount a tmpfs on {}", dir.display()))?;
    Ok(dir)
}

/// Moves the calling thread into a network namespace that has nothing but loopback.
pub(crate) fn private_network() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot create a network namespace")?;
    ip(&["link", "set", "lo", "up"])
}

pub(crate) fn ip(args: &[&str]) -> Result<()> {
    let busybox = crate::tools::busybox()?;
    Command::new(busybox).arg("ip").args(args).run()
}

/// A command whose process is killed when the thread that spawns it ends.
pub(crate) fn tethered(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "--"]).arg(program);
    command
}

/// A process in the background, killed on drop.
pub(crate) struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts `command` with its stderr in the file `log`.
    pub(crate) fn spawn(command: &mut Command, log: PathBuf) -> Result<Self> {
        let child = command.stderr(File::create(&log)?).spawn();
        let child = child.with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self { child, log })
    }

    /// The same for a program that uses neither stdin nor stdout.
    pub(crate) fn spawn_quiet(command: &mut Command, log: PathBuf) -> Result<Self> {
        Self::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()), log)
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn log_tail(&self) -> String {
        tail(&self.log)
    }

    /// `Some(success)` once the process has ended.
    pub(crate) fn outcome(&mut self) -> Result<Option<bool>> {
        Ok(self.child.try_wait()?.map(|status| status.success()))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The end of a log file, under its name.
pub(crate) fn tail(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    let last = lines[lines.len().saturating_sub(30)..].join("\n");
    let name = log.file_name().unwrap_or_default().display();
    format!("--- {name}\n{last}\n")
}

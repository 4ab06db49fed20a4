//! A background process of a node.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::enclosure::Enclosure;
use crate::wait;

/// Dropping it is `kill -9`. It must go before its node, whose init waits until it is reaped.
pub(super) struct Daemon(Child);

impl Daemon {
    /// Starts `command` in the node, appending its output to `log`.
    pub(super) fn spawn(enclosure: &Enclosure, mut command: Command, log: &Path) -> Result<Self> {
        let log = File::options().create(true).append(true).open(log)?;
        // In the tests' own group, a stopped daemon would make the kernel send SIGHUP to all of it
        // whenever another node's end leaves that group orphaned.
        command.process_group(0).stdin(Stdio::null());
        command.stdout(log.try_clone()?).stderr(log);
        let child = enclosure.enter(|| Ok(command.spawn()?));
        let program = command.get_program().display();
        Ok(Self(
            child.with_context(|| format!("cannot start {program}"))?,
        ))
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.0.id().try_into()?), signal)?)
    }

    /// Sends SIGTERM and waits for the exit.
    pub(super) fn terminate(mut self) -> Result<()> {
        self.signal(Signal::SIGTERM)?;
        wait::until("an exit on SIGTERM", Duration::from_secs(60), || {
            self.0.try_wait()?.context("still running").map(drop)
        })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The place of a daemon that one thread may restart while others use the node.
#[derive(Default)]
pub(super) struct Slot(Mutex<Option<Daemon>>);

impl Slot {
    fn lock(&self) -> MutexGuard<'_, Option<Daemon>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn fill(&self, daemon: Daemon) {
        *self.lock() = Some(daemon);
    }

    pub(super) fn take(&self) -> Option<Daemon> {
        self.lock().take()
    }

    /// A daemon that has ended by itself; only one caller gets it.
    pub(super) fn take_exited(&self) -> Option<Daemon> {
        (self.lock()).take_if(|daemon| matches!(daemon.0.try_wait(), Ok(Some(_))))
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        self.lock().as_ref().context("not running")?.signal(signal)
    }
}

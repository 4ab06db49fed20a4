//! The pod's way to the node's own files and programs.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};

pub(super) struct Host(pub(super) PathBuf);

impl Host {
    /// Runs `work` on a thread whose root directory is the node's.
    pub(super) fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let on_host = || {
            unshare(CloneFlags::CLONE_FS)?;
            std::os::unix::fs::chroot(&self.0)
                .with_context(|| format!("cannot enter {}", self.0.display()))?;
            std::env::set_current_dir("/")?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(on_host).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

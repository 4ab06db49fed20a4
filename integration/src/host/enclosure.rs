//! A node's directory, cgroup parent and namespaces, and the way into them.

use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};

use super::keeper;
use crate::workspace;

/// Dropping it ends every process inside and removes all that they made.
pub(super) struct Enclosure {
    /// Has the same path inside and outside. Its name is also that of the cgroup parent.
    pub(super) dir: PathBuf,
    keeper: Child,
    init_pid: u32,
}

impl Enclosure {
    pub(super) fn create() -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "a test node needs root: run it through `cargo xtask`"
        );
        for hidden in keeper::PRIVATE_DIRS {
            ensure!(
                !workspace::target_dir().starts_with(hidden),
                "a test node cannot see {hidden}: set CARGO_TARGET_DIR to a directory elsewhere"
            );
        }
        // On disk, since tmpfs has id-mapped mounts only from Linux 6.3. Short, for socket paths.
        // Traversable, for the mapped ids of pods.
        let dir = tempfile::Builder::new()
            .prefix("cri-test-node-")
            .permissions(Permissions::from_mode(0o711))
            .tempdir_in("/var/tmp")?;
        let keeper = keeper::command(dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0) // Ctrl-C must not reach the process that cleans up.
            .spawn()?;
        let mut enclosure = Self {
            dir: dir.keep(),
            keeper,
            init_pid: 0,
        };
        let report = enclosure.keeper.stdout.take().context("no keeper output")?;
        let lines = BufReader::new(report).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take(2).collect();
        let pid = lines.iter().find_map(|line| line.parse().ok());
        enclosure.init_pid = pid
            .filter(|_| lines.iter().any(|line| line == "ready"))
            .context("the node's init did not start")?;
        Ok(enclosure)
    }

    pub(super) fn cgroup_parent(&self) -> String {
        let name = Path::new(self.dir.file_name().unwrap_or_default());
        format!("/{}", name.display())
    }

    /// Runs `work` on a thread that sees the node's files and network, and whose child processes
    /// start in the node. That thread cannot start threads.
    pub(super) fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let open = |kind| File::open(format!("/proc/{}/ns/{kind}", self.init_pid));
        let namespaces = [open("net")?, open("ipc")?, open("pid")?, open("mnt")?];
        let enter_and_work = || {
            // A thread may change its mount namespace only once its root is its own.
            unshare(CloneFlags::CLONE_FS)?;
            for namespace in namespaces {
                setns(namespace, CloneFlags::empty())?;
            }
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join())
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        // `wait` first closes the keeper's input, which is its signal. It reports its own errors.
        let _ = self.keeper.wait();
    }
}

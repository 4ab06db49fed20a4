//! One FUSE layer's directory, through which the shim and the layer's processes talk.
//!
//! | File | Holds |
//! |---|---|
//! | `layer.json` | a [`Spec`] |
//! | `lock` | nothing; the process holds a lock on it, which shows that it lives and gives its pid |
//! | `outcome` | nothing once it serves, or why it cannot |
//! | `ending` | nothing; from when it exists, the layer may neither start nor be joined |
//! | `nested` | the names on the way to mounts within the volume |
//! | `mount` | the volume, with its ids shifted |
//! | `part-<id>` | a part of the volume, bound there |
//! | `part-<id>.json` | its [`Part`] |
//! | `binding` | nothing; the process that binds parts holds a lock on it |
//! | `binding-error` | why that process has failed |

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cri_shim_agent::userns::IdMapping;
use cri_shim_agent::userns::layers::below::MountBelow;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use cri_shim_oci::{StateError, atomic_file};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{FlockType, Pid, PidfdFlags, fcntl_getlk, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::part::{self, Part};

/// This directory lies beside those of the layers. It holds the lock files that they share.
pub const SHARED_DIR: &str = "locks";
const SPEC: &str = "layer.json";
const OUTCOME: &str = "outcome";
const ENDING: &str = "ending";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub sandbox_id: String,
    pub source: PathBuf,
    /// The source's device and inode. Once it has been made anew, it needs a new layer.
    pub file: (u64, u64),
    pub mapping: IdMapping,
    /// The mounts that make up the source. Format 1 lacks them.
    pub mounts: Option<Vec<MountBelow>>,
}

impl StateFile for Spec {
    const VERSION: u32 = 2;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

impl Spec {
    /// Whether the release that wrote format 1 has started it. Those layers can lose data.
    pub fn is_faulty(&self) -> bool {
        self.mounts.is_none()
    }
}

/// A layer has at most one of each.
#[derive(Clone, Copy)]
pub enum Process {
    Server,
    Binder,
}

/// The manual calls it a FUSE layer.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FuseMount {
    pub dir: PathBuf,
}

impl FuseMount {
    pub fn mount_point(&self) -> PathBuf {
        self.dir.join("mount")
    }

    /// Whether a container's mount of this path comes through the layer.
    pub fn serves(&self, host_path: &str) -> bool {
        Path::new(host_path).parent() == Some(&self.dir)
    }

    pub fn spec(&self) -> Result<Option<Spec>, StateError> {
        state_file::read(&self.dir.join(SPEC))
    }

    pub fn prepare(&self, spec: &Spec) -> Result<(), StateError> {
        state_file::create_dir(&self.dir)?;
        state_file::write(&self.dir.join(SPEC), spec)
    }

    pub(crate) fn shared_dir(&self) -> PathBuf {
        self.dir.with_file_name(SHARED_DIR)
    }

    pub(crate) fn nested_names(&self) -> PathBuf {
        self.dir.join("nested")
    }

    pub fn add_nested(&self, paths: &[PathBuf]) -> io::Result<()> {
        let file = self.nested_names();
        let known = fs::read(&file).unwrap_or_default();
        let mut new = Vec::new();
        for name in paths.iter().flatten().map(OsStrExt::as_bytes) {
            if !known.split(|&byte| byte == 0).any(|known| known == name) {
                new.extend([name, b"\0"].concat());
            }
        }
        File::options()
            .create(true)
            .append(true)
            .open(file)?
            .write_all(&new)
    }

    pub fn outcome(&self) -> Option<String> {
        fs::read_to_string(self.dir.join(OUTCOME)).ok()
    }

    pub(crate) fn write_outcome(&self, failure: &str) -> io::Result<()> {
        atomic_file::replace(&self.dir.join(OUTCOME), Lifetime::UntilReboot, |file| {
            file.write_all(failure.as_bytes())
        })
    }

    /// Returns for how long it has been ending. A full disk must not keep a layer alive, so a
    /// failure is no error.
    pub fn mark_ending(&self) -> Duration {
        let file = self.dir.join(ENDING);
        let _ = File::create_new(&file);
        let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
        age().unwrap_or_default()
    }

    pub fn is_ending(&self) -> bool {
        self.dir.join(ENDING).exists()
    }

    pub fn is_alive(&self) -> io::Result<bool> {
        Ok(holder(&self.lock_file(Process::Server))?.is_some())
    }

    /// A process that has been killed lives on while one of its threads waits for a filesystem,
    /// which may be its own mount. It answers nothing then, and its first thread is a zombie.
    pub fn is_serving(&self) -> io::Result<bool> {
        let Some(pid) = holder(&self.lock_file(Process::Server))? else {
            return Ok(false);
        };
        match fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())) {
            Ok(status) => Ok(!status.contains("\nState:\tZ")),
            Err(_) => self.is_alive(),
        }
    }

    /// Returns a pidfd if that process lives. It becomes readable when the process ends.
    pub fn pidfd(&self, process: Process) -> io::Result<Option<OwnedFd>> {
        let lock = self.lock_file(process);
        let Some(pid) = holder(&lock)? else {
            return Ok(None);
        };
        let pidfd = pidfd_open(pid, PidfdFlags::NONBLOCK);
        // The holder is asked for again, since the pid may have gone to another process in between.
        if holder(&lock)? != Some(pid) {
            return Ok(None);
        }
        Ok(Some(pidfd?))
    }

    fn lock_file(&self, process: Process) -> PathBuf {
        self.dir.join(match process {
            Process::Server => "lock",
            Process::Binder => "binding",
        })
    }

    /// Writes down what is to be bound, and returns the mount points.
    pub fn prepare_parts(&self, parts: &[&Part]) -> io::Result<Vec<PathBuf>> {
        part::write_all(&self.dir, parts)
    }

    pub fn binding_error(&self) -> PathBuf {
        self.dir.join("binding-error")
    }

    /// `mount` and those of the parts, as far as they exist. None of them is looked into.
    pub fn mount_points(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = state_file::list(&self.dir).map_err(io::Error::other)?;
        paths.retain(|path| *path == self.mount_point() || part::is_mount_point(path));
        Ok(paths)
    }

    /// It fails while one is mounted. It never descends, so it cannot reach a volume's files.
    pub fn remove_mount_points(&self) -> io::Result<()> {
        (self.mount_points()?.iter()).try_for_each(|path| remove_entry(path))
    }

    /// Removes the directory, which must have no mount points.
    pub fn remove(&self) -> io::Result<()> {
        // The spec goes first, since a process that starts late may no longer find `ending`.
        remove_entry(&self.dir.join(SPEC))?;
        let rest = state_file::list(&self.dir).map_err(io::Error::other)?;
        rest.iter().try_for_each(|path| remove_entry(path))?;
        remove_entry(&self.dir)
    }

    /// Locks a file for a process of this layer. The shim marks the layer before it looks for
    /// locks, so either it finds this process, or this process finds the mark.
    pub(crate) fn lock_as(&self, process: Process) -> io::Result<File> {
        let lock = File::create(self.lock_file(process))?;
        fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive)?;
        if self.is_ending() {
            return Err(io::Error::other("it is being ended"));
        }
        Ok(lock)
    }
}

fn holder(lock: &Path) -> io::Result<Option<Pid>> {
    match File::open(lock) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        lock => Ok(fcntl_getlk(lock?, &FlockType::WriteLock.into())?.and_then(|held| held.pid)),
    }
}

/// Removes a file or an empty directory, if there is one.
pub(crate) fn remove_entry(path: &Path) -> io::Result<()> {
    let removed = match fs::remove_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => fs::remove_file(path),
        removed => removed,
    };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

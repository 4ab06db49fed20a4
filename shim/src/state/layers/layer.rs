//! One FUSE layer's directory, through which the shim and the layer's process talk.
//!
//! | File | Holds |
//! |---|---|
//! | `layer.json` | a [`Spec`] |
//! | `lock` | nothing; the process holds a lock on it, which shows that it lives and gives its pid |
//! | `outcome` | nothing once it serves, or why it cannot |
//! | `nested` | the names on the way to mounts within the volume |
//! | `mount` | the volume, with its ids shifted |

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cri_shim_agent::userns::IdMapping;
use cri_shim_oci::StateError;
use cri_shim_oci::state_file::{self, Lifetime, StateFile};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{FlockType, Pid, PidfdFlags, fcntl_getlk, pidfd_open};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

/// Beside the layers' directories. It holds the lock files that they share.
pub(super) const SHARED_DIR: &str = "locks";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) sandbox_id: String,
    pub(crate) source: PathBuf,
    /// The source's device and inode. Once it has been mounted anew, it needs a new layer.
    pub(crate) file: (u64, u64),
    pub(crate) mapping: IdMapping,
}

impl StateFile for Spec {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

#[derive(Clone)]
pub(crate) struct Layer {
    pub(crate) dir: PathBuf,
}

impl Layer {
    pub(crate) fn mount_point(&self) -> PathBuf {
        self.dir.join("mount")
    }

    pub(crate) fn spec(&self) -> Result<Option<Spec>, StateError> {
        state_file::read(&self.dir.join("layer.json"))
    }

    pub(super) fn prepare(&self, spec: &Spec) -> Result<(), StateError> {
        state_file::create_dir(&self.dir)?;
        state_file::write(&self.dir.join("layer.json"), spec)
    }

    /// `paths` are relative to the volume.
    pub(crate) fn add_nested<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> io::Result<()> {
        let file = self.dir.join("nested");
        let (known, mut new) = (fs::read(&file).unwrap_or_default(), Vec::new());
        for name in paths.flat_map(Path::iter).map(OsStrExt::as_bytes) {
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

    pub(super) fn outcome(&self) -> Option<String> {
        fs::read_to_string(self.dir.join("outcome")).ok()
    }

    fn pid(&self) -> io::Result<Option<Pid>> {
        match File::open(self.dir.join("lock")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            lock => Ok(fcntl_getlk(lock?, &FlockType::WriteLock.into())?.and_then(|held| held.pid)),
        }
    }

    /// A pidfd of its process, if that lives. It becomes readable when the process ends.
    #[expect(
        deprecated,
        reason = "it is sound for an OwnedFd, and its successor is unsafe"
    )]
    pub(crate) fn process(&self) -> io::Result<Option<AsyncFd<OwnedFd>>> {
        let Some(pid) = self.pid()? else {
            return Ok(None);
        };
        let process = pidfd_open(pid, PidfdFlags::NONBLOCK);
        // Asked again, since the pid may have gone to another process in between.
        match self.pid()? == Some(pid) {
            true => AsyncFd::new(process?).map(Some),
            false => Ok(None),
        }
    }

    /// Of one that is unmounted. It never descends, so it cannot reach a volume's files.
    pub(super) fn remove(&self) -> io::Result<()> {
        let _ = fs::remove_dir(self.mount_point());
        fs::read_dir(&self.dir)?.try_for_each(|entry| fs::remove_file(entry?.path()))?;
        fs::remove_dir(&self.dir)
    }

    /// In the layer's own process.
    pub(crate) fn serve(&self) -> anyhow::Result<()> {
        let lock = File::create(self.dir.join("lock"))?;
        fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive)?;
        let mounted = self.spec().map_err(io::Error::other).and_then(|spec| {
            let spec = spec.ok_or(io::ErrorKind::NotFound)?;
            let settings = cri_shim_fuse::Settings {
                mount_point: self.mount_point(),
                mapping: spec.mapping,
                nested_names: self.dir.join("nested"),
                shared_dir: self.dir.with_file_name(SHARED_DIR),
            };
            cri_shim_fuse::mount(&spec.source, settings)
        });
        let unfinished = self.dir.join("outcome.new");
        fs::write(
            &unfinished,
            mounted
                .as_ref()
                .err()
                .map(ToString::to_string)
                .unwrap_or_default(),
        )?;
        fs::rename(unfinished, self.dir.join("outcome"))?;
        Ok(mounted?.serve()?)
    }
}

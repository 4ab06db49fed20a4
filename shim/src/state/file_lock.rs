//! A lock between tasks and between processes, since a draining shim runs beside its successor.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cri_shim_agent::Refusal;
use cri_shim_oci::state_file;

use crate::error::CallError;

const POLL: Duration = Duration::from_millis(10);

/// Its file exists only while it is held.
pub(super) struct FileLock {
    path: PathBuf,
    _file: File,
}

impl FileLock {
    pub(super) async fn take(path: &Path) -> Result<Self, CallError> {
        loop {
            if let Some(lock) = Self::try_take(path)? {
                return Ok(lock);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub(super) fn try_take(path: &Path) -> Result<Option<Self>, CallError> {
        path.parent().map(state_file::create_dir).transpose()?;
        let attempt = || -> io::Result<Option<File>> {
            let file = File::create(path)?;
            match file.try_lock() {
                // The last holder may have removed the file since it was opened.
                Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(file)),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        let file = attempt().map_err(|error| {
            Refusal::internal(format!("cannot lock {}: {error}", path.display()))
        })?;
        Ok(file.map(|_file| Self {
            path: path.to_owned(),
            _file,
        }))
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // One that stays behind is used again.
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_is_one_holder_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("locks/a");
        let take = || FileLock::try_take(&path).unwrap();
        let first = take();
        assert!(first.is_some() && take().is_none() && take().is_none());
        drop(first);
        assert!(!path.exists() && take().is_some());
    }
}

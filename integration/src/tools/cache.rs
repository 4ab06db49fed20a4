//! The directories under `target/tools`, each filled once.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};

use crate::workspace;

/// Returns `target/tools/<name>`, first calling `fill` on it, empty, unless that has succeeded
/// before. Put whatever decides the contents, such as a version, into `name`.
///
/// Concurrent callers wait for the first. An interrupted `fill` starts again from nothing.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    cached_in(&workspace::target_dir().join("tools"), name, fill)
}

fn cached_in(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let dir = cache.join(name);
    // Filled in place and marked afterwards, since some packages record their own location.
    let complete = dir.join(".complete");
    if complete.exists() {
        return Ok(dir);
    }
    let _lock = lock(cache, name)?;
    if complete.exists() {
        return Ok(dir);
    }
    if dir.exists() {
        fs::remove_dir_all(&dir).with_context(|| format!("cannot clear {}", dir.display()))?;
    }
    fs::create_dir(&dir)?;
    eprintln!("    Fetching {name}");
    let start = Instant::now();
    fill(&dir)?;
    File::create(complete)?;
    eprintln!("     Fetched {name} in {} s", start.elapsed().as_secs());
    Ok(dir)
}

/// Excludes other threads and processes that lock `name` in `dir`, until the file is dropped.
pub(super) fn lock(dir: &Path, name: &str) -> Result<File> {
    let path = dir.join(format!(".{name}.lock"));
    let file = fs::create_dir_all(dir)
        .and_then(|()| File::create(&path))
        .with_context(|| format!("cannot create {}", path.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            eprintln!("     Waiting for another fetch of {name}");
            file.lock()?;
        }
        other => other?,
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn concurrent_callers_share_one_fill() {
        let cache = tempfile::tempdir().unwrap();
        let fills = AtomicUsize::new(0);
        let fill = |dir: &Path| {
            fills.fetch_add(1, Ordering::SeqCst);
            std::thread::sleep(std::time::Duration::from_millis(50));
            Ok(fs::write(dir.join("program"), "")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let dir = cached_in(cache.path(), "tool", fill).unwrap();
                    assert!(dir.join("program").exists());
                });
            }
        });
        assert_eq!(fills.into_inner(), 1);
    }

    #[test]
    fn a_failed_fill_is_not_kept() {
        let cache = tempfile::tempdir().unwrap();
        let failed = cached_in(cache.path(), "tool", |dir| {
            fs::write(dir.join("half"), "")?;
            anyhow::bail!("interrupted")
        });
        assert!(failed.is_err());
        let dir = cached_in(cache.path(), "tool", |_| Ok(())).unwrap();
        assert!(!dir.join("half").exists());
    }
}

//! Replaces a file in one rename, so that it is whole at every instant.

use std::fs::File;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

/// Begins the name of a file that is being written.
pub(crate) const UNFINISHED: &str = ".unfinished-";

/// How long a file has to last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    UntilReboot,
    /// The file is flushed to disk before the write returns.
    Permanent,
}

/// Has `fill` write a new file beside `path`, and renames it into place. Only its owner can read
/// the file, unless `fill` changes that.
pub fn replace(
    path: &Path,
    lifetime: Lifetime,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let dir = parent(path)?;
    let mut file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, dir)?;
    fill(file.as_file_mut())?;
    if lifetime == Lifetime::Permanent {
        file.as_file().sync_all()?;
    }
    // A program cannot be started while it is open for writing.
    file.into_temp_path().persist(path)?;
    if lifetime == Lifetime::Permanent {
        flush_name(path)?;
    }
    Ok(())
}

/// Puts a permanent symbolic link to `target` in place of whatever is at `path`.
pub fn replace_with_link(path: &Path, target: &Path) -> io::Result<()> {
    let link = tempfile::Builder::new()
        .prefix(UNFINISHED)
        .make_in(parent(path)?, |name| symlink(target, name))?;
    link.persist(path)?;
    flush_name(path)
}

/// Makes a rename to `path`, or its removal, outlast a power cut.
pub fn flush_name(path: &Path) -> io::Result<()> {
    File::open(parent(path)?)?.sync_all()
}

fn parent(path: &Path) -> io::Result<&Path> {
    Ok(path.parent().ok_or(io::ErrorKind::InvalidInput)?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a");
        fs::write(&path, "old").unwrap();
        let failed = replace(&path, Lifetime::Permanent, |file| {
            file.write_all(b"half")?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}

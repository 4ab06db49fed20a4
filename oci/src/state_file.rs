//! JSON files that carry a format version and are whole at every instant.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crate::atomic_file::Lifetime;
use crate::atomic_file::{self, UNFINISHED};

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("cannot {action} {path}: {cause}")]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("{path} is damaged: {cause}")]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
    #[error(
        "{path} has format version {found} and this cri-shim reads {newest}; run the release that wrote it"
    )]
    OtherVersion {
        path: PathBuf,
        found: u32,
        newest: u32,
    },
    #[error(
        "{path} has a part {part:?} that this release does not know; install cri-shim and cri-shim-oci of the release that wrote it"
    )]
    UnknownPart { path: PathBuf, part: String },
}

impl StateError {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.to_owned(),
            cause,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

/// A kind of file. Each has a format version of its own.
pub trait StateFile: Serialize + DeserializeOwned {
    /// The newest that is read. Raise it when an older release would misread the file.
    const VERSION: u32;
    const LIFETIME: Lifetime;
}

/// Turns "no such file" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Reads a file; `None` if there is none.
pub fn read<T: StateFile>(path: &Path) -> Result<Option<T>, StateError> {
    read_up_to(T::VERSION, path)
}

pub(crate) fn read_up_to<T: DeserializeOwned>(
    newest: u32,
    path: &Path,
) -> Result<Option<T>, StateError> {
    let Some(bytes) = if_present(fs::read(path)).map_err(StateError::io("read", path))? else {
        return Ok(None);
    };
    let damaged = |cause| StateError::Damaged {
        path: path.to_owned(),
        cause,
    };
    // The version is read first, since another version's content may not parse.
    let header: Header = serde_json::from_slice(&bytes).map_err(damaged)?;
    if !(1..=newest).contains(&header.version) {
        return Err(StateError::OtherVersion {
            path: path.to_owned(),
            found: header.version,
            newest,
        });
    }
    let file: Versioned<T> = serde_json::from_slice(&bytes).map_err(damaged)?;
    Ok(Some(file.content))
}

/// Writes a root-only file beside `path` and renames it into place.
pub fn write<T: StateFile>(path: &Path, content: &T) -> Result<(), StateError> {
    let version = T::VERSION;
    let lifetime = T::LIFETIME;
    let write = || -> io::Result<()> {
        let versioned = Versioned { version, content };
        // Indenting a plan takes a tenth of a create's work, and is nothing beside a flush.
        let text = match lifetime {
            Lifetime::UntilReboot => serde_json::to_vec(&versioned)?,
            Lifetime::Permanent => serde_json::to_vec_pretty(&versioned)?,
        };
        atomic_file::replace(path, lifetime, |file| file.write_all(&text))
    };
    write().map_err(StateError::io("write", path))
}

/// Removes a file, if there is one.
pub fn remove(path: &Path) -> Result<(), StateError> {
    if_present(fs::remove_file(path)).map_err(StateError::io("remove", path))?;
    Ok(())
}

/// The paths in a directory; none if there is no directory.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, StateError> {
    entries(dir.into())?.collect()
}

/// Yields the paths in a directory one at a time.
fn entries(dir: PathBuf) -> Result<impl Iterator<Item = Result<PathBuf, StateError>>, StateError> {
    let entries = if_present(fs::read_dir(&dir)).map_err(StateError::io("list", &dir))?;
    let paths = entries.into_iter().flatten().map(|entry| Ok(entry?.path()));
    Ok(paths.map(move |path| path.map_err(StateError::io("list", &dir))))
}

/// Removes what writers that were killed over `age` ago left in `dir` and its subdirectories.
pub fn remove_unfinished(dir: &Path, age: Duration) -> Result<(), StateError> {
    let is_abandoned = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        let written = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
        name.starts_with(UNFINISHED.as_bytes()) && written().is_some_and(|ago| ago >= age)
    };
    let top = list(dir)?;
    let below = top.iter().cloned().flat_map(entries).flatten().flatten();
    let mut abandoned = top.iter().cloned().chain(below).filter(is_abandoned);
    abandoned.try_for_each(|path| remove(&path))
}

/// Makes a root-only directory, with its parents.
pub fn create_dir(dir: &Path) -> Result<(), StateError> {
    use std::os::unix::fs::DirBuilderExt;
    let created = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir);
    created.map_err(StateError::io("create", dir))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    type Content = BTreeMap<String, u64>;

    impl StateFile for Content {
        const VERSION: u32 = 1;
        const LIFETIME: Lifetime = Lifetime::Permanent;
    }

    #[test]
    fn a_file_is_private_versioned_and_reads_back() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.json");
        assert_eq!(read::<Content>(&path).unwrap(), None);

        let content = Content::from([("n".into(), u64::MAX)]);
        write(&path, &content).unwrap();
        assert_eq!(read(&path).unwrap(), Some(content));
        assert!(
            fs::read_to_string(&path)
                .unwrap()
                .contains(r#""version": 1"#)
        );
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(list(dir.path()).unwrap(), [path]);
    }

    #[test]
    fn an_unreadable_file_says_why() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.json");
        for (text, cause) in [
            (r#"{"version": 2, "n": []}"#, "has format version 2"),
            (r#"{"version": 1, "n"#, "is damaged: EOF"),
            (r#"{"n": 1}"#, "is damaged: missing field `version`"),
        ] {
            fs::write(&path, text).unwrap();
            let error = read::<Content>(&path).unwrap_err().to_string();
            assert!(error.contains("a.json") && error.contains(cause), "{error}");
        }
    }
}

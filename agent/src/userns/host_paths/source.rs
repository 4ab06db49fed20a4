//! What the node says of the path of a mount.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::is_sub_path;

/// The bits of `st_mode` that give a file's type, and their values.
const TYPE: u32 = 0o170_000;
const CHARACTER_DEVICE: u32 = 0o020_000;
const DIRECTORY: u32 = 0o040_000;
const BLOCK_DEVICE: u32 = 0o060_000;
const SOCKET: u32 = 0o140_000;
/// What users other than a file's owner and group may do.
const READ: u32 = 0o004;
const WRITE: u32 = 0o002;
const SEARCH: u32 = 0o001;

/// What the path of a mount leads to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The path without links and `..`.
    pub real: PathBuf,
    /// If that is within a subPath's bind mount: the other paths that lead to the same file.
    pub bound_from: Option<Vec<PathBuf>>,
    /// If it is not: the paths at which bind mounts show the same file.
    pub aliases: Vec<PathBuf>,
    /// Whether a directory below it is mounted as some pod's volume, as a `local` volume is.
    pub holds_a_pods_volume: bool,
    pub permissions: Permissions,
}

/// What decides whether an ordinary user of the node can use a path. It is empty where the path does
/// not exist.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    /// The file's `st_mode`.
    pub mode: Option<u32>,
    /// A directory on the way to the file that such a user may not enter. A mount would skip it.
    pub closed_dir: Option<PathBuf>,
    /// The names and modes of the sockets in it, if it is a directory.
    pub sockets: Vec<(String, u32)>,
}

impl Source {
    /// For a path that is on no machine.
    pub fn as_written(path: &Path) -> Self {
        let mut real = PathBuf::new();
        for component in path.components() {
            match component {
                Component::ParentDir => drop(real.pop()),
                other => real.push(other),
            }
        }
        Self {
            real,
            ..Self::default()
        }
    }

    /// The paths by which the node knows the file. A subPath's bind mount is not one of them.
    pub fn origins(&self) -> impl Iterator<Item = &Path> {
        let paths = match &self.bound_from {
            Some(others) => others.as_slice(),
            None => std::slice::from_ref(&self.real),
        };
        let paths = paths.iter().map(PathBuf::as_path);
        paths.filter(|path| self.bound_from.is_none() || !is_sub_path(path))
    }

    pub(super) fn describe(&self, sent: &Path) -> String {
        match self.origins().next().unwrap_or(&self.real) {
            real if real == sent => real.display().to_string(),
            real => format!("{} (through {})", real.display(), sent.display()),
        }
    }
}

impl Permissions {
    pub fn lets_all_enter(directory_mode: u32) -> bool {
        directory_mode & SEARCH != 0
    }

    pub fn is_device(&self) -> bool {
        self.mode
            .is_some_and(|mode| matches!(mode & TYPE, CHARACTER_DEVICE | BLOCK_DEVICE))
    }

    /// Whether it is a device that all users may read and write.
    pub fn is_open_device(&self) -> bool {
        self.is_device() && self.lets_all(READ) && self.lets_all(WRITE)
    }

    fn lets_all(&self, access: u32) -> bool {
        self.mode.is_some_and(|mode| mode & access != 0)
    }

    /// What keeps an ordinary user from the file, or from all that a mount of it would be good for.
    pub(super) fn obstacle(&self) -> Option<String> {
        if let Some(dir) = &self.closed_dir {
            return Some(format!("{} is closed to other users", dir.display()));
        }
        let mode = self.mode?;
        let (kind, needed) = match mode & TYPE {
            DIRECTORY => ("directory", SEARCH),
            SOCKET => ("socket", WRITE),
            CHARACTER_DEVICE | BLOCK_DEVICE => ("device", READ | WRITE),
            _ => ("file", READ | WRITE),
        };
        if !self.lets_all(needed) {
            return Some(format!(
                "the {kind} is closed to other users (mode {:04o})",
                mode & !TYPE
            ));
        }
        let (name, mode) = self.sockets.first()?;
        let are_closed = self.sockets.iter().all(|(_, mode)| mode & WRITE == 0);
        are_closed.then(|| {
            format!(
                "its socket {name:?} is closed to other users (mode {:04o})",
                mode & !TYPE
            )
        })
    }
}

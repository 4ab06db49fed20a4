//! A node's files, with changes that are staged in memory before any is made.
//!
//! Paths are as the node sees them. Links are followed inside the root, never out of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cri_shim_oci::atomic_file::{self, Lifetime};

/// This is far above any real configuration file.
const SIZE_LIMIT: u64 = 4 << 20;
/// The kernel's own limit for one look-up.
const LINK_LIMIT: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Absent,
    File(String),
    Link(PathBuf),
}

#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub(crate) path: PathBuf,
    pub(crate) before: Entry,
    pub(crate) after: Entry,
}

pub(crate) struct Tree {
    root: PathBuf,
    staged: BTreeMap<PathBuf, Entry>,
    changes: Vec<Change>,
}

impl Tree {
    pub(crate) fn at(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            staged: BTreeMap::new(),
            changes: Vec::new(),
        }
    }

    /// Where this process finds `path`, whose links must have been resolved.
    pub(crate) fn on_disk(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    fn link_target(&self, path: &Path) -> Option<PathBuf> {
        match self.staged.get(path) {
            Some(Entry::Link(target)) => Some(target.clone()),
            Some(_) => None,
            None => fs::read_link(self.on_disk(path)).ok(),
        }
    }

    /// `path` with every link followed. What it names need not exist.
    pub(crate) fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        fn names(path: &Path) -> impl Iterator<Item = OsString> {
            let parts = path.components().rev();
            let parts = parts.filter(|part| *part != Component::CurDir);
            parts.map(|part| part.as_os_str().to_owned())
        }
        let path = path.as_ref();
        let mut resolved = PathBuf::from("/");
        let mut links = 0;
        let mut rest: Vec<_> = names(path).collect();
        while let Some(name) = rest.pop() {
            if name == ".." {
                resolved.pop();
                continue;
            }
            resolved.push(name);
            if let Some(target) = self.link_target(&resolved) {
                links += 1;
                ensure!(links <= LINK_LIMIT, "{} is a loop of links", path.display());
                resolved.pop();
                rest.extend(names(&target));
            }
        }
        Ok(resolved)
    }

    /// Like [`Tree::resolve`], but a link at the end is kept.
    fn resolve_directory(&self, path: &Path) -> Result<PathBuf> {
        let directory = self.resolve(path.parent().unwrap_or(path))?;
        Ok(directory.join(path.file_name().unwrap_or_default()))
    }

    pub(crate) fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.resolve(path)
            .is_ok_and(|path| match self.staged.get(&path) {
                Some(entry) => *entry != Entry::Absent,
                None => self.on_disk(&path).exists(),
            })
    }

    pub(crate) fn is_link(&self, path: impl AsRef<Path>) -> bool {
        (self.resolve_directory(path.as_ref())).is_ok_and(|path| self.link_target(&path).is_some())
    }

    /// Whether two paths name one file, as `/var/run/a` and `/run/a` do.
    pub(crate) fn same(&self, a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
        // A rendered root may lack the link that every real node has.
        let real = |path: &Path| match path.strip_prefix("/var/run") {
            Ok(rest) => self.resolve(Path::new("/run").join(rest)).ok(),
            Err(_) => self.resolve(path).ok(),
        };
        real(a.as_ref()).is_some_and(|a| Some(a) == real(b.as_ref()))
    }

    fn entry(&self, path: &Path) -> Result<Entry> {
        match self.staged.get(path) {
            Some(entry) => Ok(entry.clone()),
            None => read_entry(&self.on_disk(path)),
        }
    }

    /// A file's text; `None` if there is no file.
    pub(crate) fn read(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        Ok(match self.entry(&self.resolve(path)?)? {
            Entry::File(text) => Some(text),
            _ => None,
        })
    }

    /// What is in a directory, by name; nothing if it is no directory.
    pub(crate) fn list(&self, dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let dir = dir.as_ref();
        let real = self.resolve(dir)?;
        let entries = match fs::read_dir(self.on_disk(&real)) {
            Err(error) if is_absence(&error) => None,
            entries => Some(entries.with_context(|| format!("cannot list {}", dir.display()))?),
        };
        let mut names = entries
            .into_iter()
            .flatten()
            .map(|entry| Ok(entry?.file_name()))
            .collect::<Result<BTreeSet<_>>>()?;
        for (path, entry) in self
            .staged
            .iter()
            .filter(|(path, _)| path.parent() == Some(&real))
        {
            let name = path.file_name().unwrap_or_default();
            match entry {
                Entry::Absent => names.remove(name),
                _ => names.insert(name.into()),
            };
        }
        Ok(names.into_iter().map(|name| dir.join(name)).collect())
    }

    /// Everything but directories below `dir`, in the order of Go's `filepath.Walk`.
    pub(crate) fn walk(&self, dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for path in self.list(dir)? {
            if !self.is_link(&path) && self.on_disk(&self.resolve(&path)?).is_dir() {
                found.extend(self.walk(path)?);
            } else {
                found.push(path);
            }
        }
        Ok(found)
    }

    /// Stages a file's text. A link to the file stays a link.
    pub(crate) fn write(&mut self, path: impl AsRef<Path>, text: String) -> Result<()> {
        self.put(self.resolve(path)?, Entry::File(text))
    }

    /// Stages `after` in place of whatever has this name.
    pub(crate) fn put(&mut self, path: impl AsRef<Path>, after: Entry) -> Result<()> {
        let path = self.resolve_directory(path.as_ref())?;
        let earlier = self.changes.iter().position(|change| change.path == path);
        let before = match earlier {
            Some(index) => self.changes.remove(index).before,
            None => self.entry(&path)?,
        };
        self.staged.insert(path.clone(), after.clone());
        if before != after {
            self.changes.push(Change {
                path,
                before,
                after,
            });
        }
        Ok(())
    }

    /// The changes that were staged since the last call, in order.
    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// Makes a change on disk in one rename, unless someone else has changed the file meanwhile.
    pub(crate) fn apply(&self, change: &Change) -> Result<()> {
        let path = self.on_disk(&change.path);
        let apply = || -> Result<()> {
            let unchanged = read_entry(&path)? == change.before;
            ensure!(unchanged, "something else has just changed it");
            Ok(write_entry(&path, &change.after)?)
        };
        apply().with_context(|| format!("cannot change {}", path.display()))
    }
}

fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound};
    matches!(error.kind(), NotFound | NotADirectory)
}

fn read_entry(path: &Path) -> Result<Entry> {
    let read = || -> Result<Entry> {
        let kind = match path.symlink_metadata() {
            Err(error) if is_absence(&error) => return Ok(Entry::Absent),
            metadata => metadata?.file_type(),
        };
        if kind.is_symlink() {
            return Ok(Entry::Link(fs::read_link(path)?));
        }
        // A link to /dev/null is how a unit or a drop-in is masked.
        if path.ends_with("dev/null") {
            return Ok(Entry::Absent);
        }
        ensure!(kind.is_file(), "it is not a regular file");
        let mut bytes = Vec::new();
        let file = File::open(path)?;
        let size = file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)?;
        ensure!(
            size as u64 <= SIZE_LIMIT,
            "it is larger than {SIZE_LIMIT} bytes"
        );
        let text = String::from_utf8(bytes).ok();
        Ok(Entry::File(text.context("it is not UTF-8")?))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn write_entry(path: &Path, entry: &Entry) -> io::Result<()> {
    let dir = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(dir)?;
    match entry {
        Entry::Absent => {
            fs::remove_file(path)?;
            atomic_file::flush_name(path)
        }
        Entry::Link(target) => atomic_file::replace_with_link(path, target),
        Entry::File(text) => atomic_file::replace(path, Lifetime::Permanent, |file| {
            file.write_all(text.as_bytes())?;
            let Ok(old) = path.metadata() else {
                return file.set_permissions(Permissions::from_mode(0o644));
            };
            fchown(&*file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())
        }),
    }
}

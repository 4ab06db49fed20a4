//! The spec files of all directories, and which of them defines each device.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::SpecFile;
use super::stamp::Stamp;
use crate::spec::Spec;
use crate::{ContainerEdits, DeviceName};

#[derive(Debug, Default)]
pub(super) struct Catalog {
    dirs: Vec<(PathBuf, Stamp)>,
    files: Vec<Arc<SpecFile>>,
    symlinks: Vec<Arc<SpecFile>>,
    /// Files that no runtime reads, though their authors most likely meant them as specs.
    misnamed: Vec<PathBuf>,
    unreadable_dirs: Vec<(PathBuf, io::Error)>,
    owners: HashMap<DeviceName, Owner>,
}

#[derive(Debug)]
enum Owner {
    File {
        priority: usize,
        file: Arc<SpecFile>,
    },
    /// Two files of one directory define the device. As in the reference, not even a later
    /// directory settles that.
    Disputed(PathBuf, PathBuf),
}

/// A device, with the file that it comes from.
pub(super) struct Definition<'a> {
    pub(super) file: &'a SpecFile,
    pub(super) spec: &'a Spec,
    pub(super) edits: &'a ContainerEdits,
}

impl Catalog {
    /// Lists `dirs` again, and reads only the files that are new or may have changed.
    pub(super) fn rescan(&mut self, dirs: &[PathBuf]) {
        let previous = std::mem::take(self).files;
        let previous: HashMap<_, _> = previous.iter().map(|file| (&file.path, file)).collect();
        for (priority, dir) in dirs.iter().enumerate() {
            self.dirs.push((dir.clone(), Stamp::of(dir)));
            let paths = list_files(dir).unwrap_or_else(|error| {
                if error.kind() != io::ErrorKind::NotFound {
                    self.unreadable_dirs.push((dir.clone(), error));
                }
                Vec::new()
            });
            let (specs, others): (Vec<_>, _) = paths.into_iter().partition(|path| is_spec(path));
            self.misnamed
                .extend(others.into_iter().filter(|path| resembles_spec(path)));
            for path in specs {
                let file = match previous.get(&path) {
                    Some(&file) if !file.may_be_stale() => Arc::clone(file),
                    _ => Arc::new(SpecFile::read(path)),
                };
                self.add(priority, file);
            }
        }
    }

    fn add(&mut self, priority: usize, file: Arc<SpecFile>) {
        for name in file.spec.iter().flat_map(|spec| spec.devices.keys()) {
            let owner = match self.owners.get(name) {
                Some(Owner::Disputed(..)) => continue,
                Some(Owner::File {
                    priority: rank,
                    file: other,
                }) if *rank == priority => Owner::Disputed(other.path.clone(), file.path.clone()),
                _ => Owner::File {
                    priority,
                    file: Arc::clone(&file),
                },
            };
            self.owners.insert(name.clone(), owner);
        }
        if file.is_symlink {
            self.symlinks.push(Arc::clone(&file));
        }
        self.files.push(file);
    }

    /// Whether a rescan could change anything. It takes a system call for each directory and file.
    pub(super) fn may_be_stale(&self) -> bool {
        !self.unreadable_dirs.is_empty()
            || !self.dirs.iter().all(|(dir, stamp)| stamp.vouches_for(dir))
            || self.files.iter().any(|file| file.may_be_stale())
    }

    pub(super) fn has_stale_symlink(&self) -> bool {
        self.symlinks.iter().any(|file| file.may_be_stale())
    }

    pub(super) fn find(&self, name: &DeviceName) -> Option<Definition<'_>> {
        let Owner::File { file, .. } = self.owners.get(name)? else {
            return None;
        };
        let spec = file.spec.as_ref().ok()?;
        let edits = spec.devices.get(name)?;
        Some(Definition { file, spec, edits })
    }

    /// Two files of one directory that both define `name`.
    pub(super) fn dispute(&self, name: &DeviceName) -> Option<(&Path, &Path)> {
        match self.owners.get(name)? {
            Owner::Disputed(first, second) => Some((first, second)),
            Owner::File { .. } => None,
        }
    }

    pub(super) fn files(&self) -> &[Arc<SpecFile>] {
        &self.files
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &DeviceName> {
        self.owners.keys()
    }

    /// Each directory and file that could not be loaded, with the reason.
    pub(super) fn failures(&self) -> impl Iterator<Item = (&Path, String)> {
        let dirs =
            (self.unreadable_dirs.iter()).map(|(dir, error)| (dir.as_path(), error.to_string()));
        let files = (self.files.iter())
            .filter_map(|file| Some((file.path.as_path(), file.spec.as_ref().err()?.to_string())));
        let misnamed = (self.misnamed.iter()).map(|path| {
            (
                path.as_path(),
                "its name must end in .json or .yaml".to_owned(),
            )
        });
        dirs.chain(files).chain(misnamed)
    }
}

/// The entries of `dir` that are not directories, sorted.
fn list_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            paths.push(entry.path());
        }
    }
    paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

fn is_spec(path: &Path) -> bool {
    let path = path.as_os_str().as_encoded_bytes();
    path.ends_with(b".json") || path.ends_with(b".yaml")
}

fn resembles_spec(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    matches!(extension.to_str(), Some("json" | "yaml" | "yml"))
}

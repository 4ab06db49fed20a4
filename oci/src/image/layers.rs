//! Finds files in a stack of layers as overlayfs would, without mounting them.
//!
//! An image is its author's, so no link in it is ever left to the kernel to follow.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cri_shim_agent::userns::IdMapping;
use cri_shim_agent::userns::high_ids::Ownership;
use rustix::fs::lgetxattr;

use crate::state_file::if_present;

/// As in the kernel.
const MOST_LINKS: usize = 40;
const LONGEST_TEXT: u64 = 1 << 20;

/// One directory of an image: its counterpart in each layer that adds to it, the topmost first.
#[derive(Clone)]
pub struct Layers(Vec<PathBuf>);

pub(super) enum Entry {
    Directory(Layers),
    /// With its path on the node.
    Other(PathBuf, Metadata),
}

impl Layers {
    pub fn new(topmost_first: Vec<PathBuf>) -> Self {
        Self(topmost_first)
    }

    /// Whether the topmost layer has been chowned for a user namespace.
    pub fn is_shifted(&self, mapping: &IdMapping) -> bool {
        self.0
            .first()
            .is_some_and(|top| super::belongs_to(top, mapping))
    }

    /// `None` if the image has nothing at `path`.
    pub fn ownership(&self, path: &Path) -> io::Result<Option<Ownership>> {
        let file = match self.find(path)? {
            Some(Entry::Directory(dir)) => dir.0.first().map(|top| top.metadata()).transpose()?,
            Some(Entry::Other(_, file)) => Some(file),
            None => None,
        };
        Ok(file.map(|file| Ownership {
            uid: file.uid(),
            gid: file.gid(),
            mode: file.mode(),
        }))
    }

    /// The start of a regular file.
    pub fn read(&self, path: &Path) -> io::Result<String> {
        match self.find(path)? {
            Some(Entry::Other(path, file)) if file.is_file() => {
                let mut bytes = Vec::new();
                File::open(path)?
                    .take(LONGEST_TEXT)
                    .read_to_end(&mut bytes)?;
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Follows links within the image.
    fn find(&self, path: &Path) -> io::Result<Option<Entry>> {
        let reversed = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let mut names = reversed(path);
        // The directories from below the root down to the current one.
        let mut dirs: Vec<Self> = Vec::new();
        let mut links = 0;
        while let Some(name) = names.pop() {
            if name == "/" {
                dirs.clear();
            } else if name == ".." {
                dirs.pop();
            } else if name != "." {
                match dirs.last().unwrap_or(self).entry(&name)? {
                    Some(Entry::Directory(dir)) => dirs.push(dir),
                    Some(Entry::Other(link, file)) if file.is_symlink() && links < MOST_LINKS => {
                        links += 1;
                        names.extend(reversed(&link.read_link()?));
                    }
                    Some(Entry::Other(_, file)) if file.is_symlink() => return Ok(None),
                    other => return Ok(other.filter(|_| names.is_empty())),
                }
            }
        }
        Ok(Some(Entry::Directory(
            dirs.pop().unwrap_or_else(|| self.clone()),
        )))
    }

    pub(super) fn entry(&self, name: &OsStr) -> io::Result<Option<Entry>> {
        let mut dirs = Vec::new();
        for path in self.0.iter().map(|dir| dir.join(name)) {
            let Some(file) = if_present(path.symlink_metadata())? else {
                continue;
            };
            if !file.is_dir() {
                let is_whiteout = file.file_type().is_char_device() && file.rdev() == 0;
                if dirs.is_empty() && !is_whiteout {
                    return Ok(Some(Entry::Other(path, file)));
                }
                break;
            }
            let hides_the_rest = is_opaque(&path);
            dirs.push(path);
            if hides_the_rest {
                break;
            }
        }
        Ok((!dirs.is_empty()).then_some(Entry::Directory(Self(dirs))))
    }
}

fn is_opaque(dir: &Path) -> bool {
    let mut value = [0];
    lgetxattr(dir, "trusted.overlay.opaque", &mut value[..]).is_ok() && value == *b"y"
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_topmost_file_wins_and_links_stay_inside_the_image() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        for name in ["top/etc", "bottom/etc", "bottom/hidden"] {
            fs::create_dir_all(path(name)).unwrap();
        }
        for name in [
            "top/etc/a",
            "top/hidden",
            "bottom/etc/a",
            "bottom/etc/passwd",
            "bottom/hidden/c",
        ] {
            fs::write(path(name), name).unwrap();
        }
        for (target, link) in [
            ("/etc", "top/absolute"),
            ("../../..", "top/etc/up"),
            ("loop", "top/loop"),
        ] {
            symlink(target, path(link)).unwrap();
        }
        let image = Layers::new(vec![path("top"), path("bottom")]);
        for (path, text) in [
            ("/etc/a", Some("top/etc/a")),
            ("etc/./passwd", Some("bottom/etc/passwd")),
            ("/absolute/passwd", Some("bottom/etc/passwd")),
            ("/etc/up/etc/passwd", Some("bottom/etc/passwd")),
            ("/hidden/c", None),
            ("/loop", None),
            ("/etc", None),
        ] {
            assert_eq!(image.read(Path::new(path)).ok().as_deref(), text, "{path}");
        }
        let owner = image.ownership(Path::new("/absolute")).unwrap();
        assert!(owner.unwrap().is_directory());
    }
}

//! An image's files with their own owners and modes, read from its unpacked layers.
//!
//! A container's root does not show those: an id-mapped one hides the owners that its range lacks,
//! and a chowned copy has lost what chown takes from a file.

mod layers;
mod privileges;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cri_shim_agent::userns::IdMapping;

pub use self::layers::Layers;
pub use self::privileges::{PrivilegedFile, lost_privileges};

/// A container's root, as containerd's overlayfs snapshotter and its relatives make it.
pub struct Snapshot {
    /// The topmost first.
    lower_dirs: Vec<PathBuf>,
}

impl Snapshot {
    /// From the options of its mount. `None` for any other kind of mount.
    pub fn from_options<'a>(options: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut upper = None;
        let mut lower = Vec::new();
        for (key, value) in options.into_iter().filter_map(|o| o.split_once('=')) {
            match key {
                "upperdir" => upper = Some(Path::new(value)),
                "lowerdir" => lower.extend(value.split(':')),
                "lowerdir+" => lower.push(value),
                _ => {}
            }
        }
        // Each is `snapshots/NUMBER/fs`. A long list of them is given relative to `snapshots`.
        let snapshots = upper
            .filter(|dir| dir.ends_with("fs"))?
            .ancestors()
            .nth(2)?;
        let lower_dirs = lower.into_iter().map(|dir| snapshots.join(dir)).collect();
        Some(Self { lower_dirs })
    }

    /// `None` where they are yet to be mounted, as those of the erofs snapshotter are.
    pub fn layers(self) -> Option<Layers> {
        let exist = self.lower_dirs.iter().all(|dir| dir.is_dir());
        exist.then(|| Layers::new(self.lower_dirs))
    }

    /// The chowned copy and the layers that it was made from, if the container runs on one.
    pub fn split_copy(self, mapping: &IdMapping) -> Option<(PathBuf, Layers)> {
        let (copy, layers) = self.lower_dirs.split_first()?;
        let is_copy = copy.ends_with("fs") && belongs_to(copy, mapping);
        is_copy.then(|| (copy.clone(), Layers::new(layers.into())))
    }
}

fn belongs_to(dir: &Path, mapping: &IdMapping) -> bool {
    let owner = dir.metadata().map(|dir| dir.uid());
    owner.is_ok_and(|uid| mapping.uids.iter().any(|span| span.has_host_id(uid)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lower_dirs(options: &str) -> Option<Vec<PathBuf>> {
        Snapshot::from_options(options.split(',')).map(|found| found.lower_dirs)
    }

    #[test]
    fn layers_are_found_however_the_mount_names_them() {
        for lower in [
            "lowerdir=/s/2/fs:/s/1/fs",
            "lowerdir=2/fs:1/fs",
            "lowerdir+=/s/2/fs,lowerdir+=/s/1/fs",
        ] {
            let found = lower_dirs(&format!("rw,{lower},upperdir=/s/3/fs,workdir=/s/3/work"));
            assert_eq!(found.unwrap(), ["/s/2/fs", "/s/1/fs"].map(Path::new));
        }
        assert_eq!(lower_dirs("rw,rbind"), None);
        assert_eq!(lower_dirs("lowerdir=l/A,upperdir=/overlay/c/diff"), None);
    }
}

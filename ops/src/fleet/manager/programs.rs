//! The two programs of the manager's own image.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::Result;
use cri_shim_oci::wrapper;

use crate::fleet::digest;

pub(super) const NAMES: [&str; 2] = ["cri-shim", wrapper::NAME];

pub(super) struct Programs {
    /// They stay open, since their paths mean nothing in the node's root directory.
    files: Vec<File>,
    pub(super) digest: String,
    /// The node's files at the last comparison, by inode and change time, and whether they were these.
    compared: Option<(Vec<[i128; 3]>, bool)>,
}

impl Programs {
    pub(super) fn own() -> Result<Self> {
        let own = std::env::current_exe()?;
        let dir = own.parent().unwrap_or(&own);
        let files = NAMES.iter().map(|name| File::open(dir.join(name)));
        Ok(Self {
            files: files.collect::<io::Result<_>>()?,
            digest: digest_in(dir)?,
            compared: None,
        })
    }

    /// It reads the files only if they have changed.
    pub(super) fn are_in(&mut self, dir: &Path) -> bool {
        let stamp = |name| {
            let file = fs::metadata(dir.join(name)).ok()?;
            Some([
                file.ino().into(),
                file.ctime().into(),
                file.ctime_nsec().into(),
            ])
        };
        let stamps = Vec::from_iter(NAMES.into_iter().filter_map(stamp));
        self.compared.take_if(|(earlier, _)| *earlier != stamps);
        let compare = || {
            (
                stamps,
                digest_in(dir).is_ok_and(|digest| digest == self.digest),
            )
        };
        self.compared.get_or_insert_with(compare).1
    }

    pub(super) fn copy_to(&mut self, dir: &Path) -> Result<()> {
        fs::create_dir_all(dir)?;
        for (name, file) in NAMES.iter().zip(&mut self.files) {
            file.rewind()?;
            let mut copy = File::create(dir.join(name))?;
            io::copy(file, &mut copy)?;
            copy.set_permissions(PermissionsExt::from_mode(0o755))?;
        }
        Ok(())
    }
}

fn digest_in(dir: &Path) -> io::Result<String> {
    let each = NAMES
        .iter()
        .map(|name| fs::read(dir.join(name)).map(digest::of));
    each.collect()
}

//! Gives a container the setuid programs and file capabilities that containerd's chowned copy of
//! its image has lost. They go into the container's own layer, so the copy stays as it is.

use std::fs::File;
use std::io;
use std::path::Path;

use cri_shim_agent::userns::IdMapping;
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use serde_json::Value;

use crate::RuntimeId;
use crate::image::{Snapshot, lost_privileges};
use crate::verify::MountTable;

/// The container's root must be mounted, and it must have no process yet.
pub(super) fn restore_privileges(
    bundle: &Path,
    config: &Value,
    id: &RuntimeId,
    mapping: &IdMapping,
) -> io::Result<()> {
    let root = bundle.join(config["root"]["path"].as_str().unwrap_or_default());
    // A root that is missing is the OCI runtime's to refuse.
    let Ok(root) = File::open(root) else {
        return Ok(());
    };
    let options = MountTable::own()?.filesystem_options(&root)?;
    let snapshot = Snapshot::from_options(options.iter().map(String::as_str));
    let Some((copy, image)) = snapshot.and_then(|found| found.split_copy(mapping)) else {
        return Ok(());
    };
    // containerd fills an image's `VOLUME`s from the copy.
    let mut trees = vec![(Path::new("/"), root)];
    let volumes_dir = format!("/containers/{id}/volumes/");
    for mount in config["mounts"].as_array().into_iter().flatten() {
        let text = |key: &str| mount[key].as_str().unwrap_or_default();
        if text("source").contains(&volumes_dir) {
            trees.push((Path::new(text("destination")), File::open(text("source"))?));
        }
    }
    for lost in lost_privileges(&copy, &image)? {
        let path = Path::new("/").join(&lost.path);
        for (place, tree) in &trees {
            if let Ok(below) = path.strip_prefix(place)
                && let Some(file) = open_below(tree, below)?
            {
                lost.restore(&file, mapping)?;
            }
        }
    }
    Ok(())
}

fn open_below(dir: &File, path: &Path) -> io::Result<Option<File>> {
    let how = OpenHow::new()
        .flags(OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
    match openat2(dir, path, how) {
        Ok(file) => Ok(Some(file.into())),
        Err(Errno::ENOENT) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

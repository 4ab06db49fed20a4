//! Where a path leads, and whether an ordinary user of the node could follow it there.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cri_shim_agent::userns::host_paths::{Permissions, Source, is_pod_volume, is_sub_path};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::child::open;
use super::mount_table::MountTable;

/// A directory that is there for its socket is small.
const MOST_ENTRIES: usize = 256;

pub(super) fn of(path: &Path, table: &MountTable) -> io::Result<Source> {
    if !path.is_absolute() {
        return Err(io::Error::other("it is not an absolute path"));
    }
    let (existing, missing) = resolve(path)?;
    let real: PathBuf = existing.iter().chain(&missing).collect();
    if real.to_str().is_none() {
        return Err(io::Error::other("it leads to a name that is not UTF-8"));
    }
    let mut source = Source {
        real,
        ..Source::default()
    };
    // A pod's volume is its own or is refused, so its filesystem need not be asked any more.
    if is_pod_volume(&source.real) && !is_sub_path(&source.real) {
        return Ok(source);
    }
    let file = open(&existing)?;
    // An automounter may have mounted it just now.
    let newer;
    let (table, mount) = match table.mount_of(&file) {
        Ok(mount) => (table, mount),
        Err(_) => {
            newer = MountTable::read()?;
            (&newer, newer.mount_of(&file)?)
        }
    };
    let mut other_paths = table.other_paths(mount, &source.real);
    if !is_sub_path(&source.real) {
        other_paths.retain(|path| !is_sub_path(path));
        source.aliases = other_paths;
    } else if is_sub_path(&mount.point) {
        source.bound_from = Some(other_paths);
    } else {
        return Err(io::Error::other(
            "cri-shim sees no bind mount there; run it in the kubelet's mount namespace",
        ));
    }
    if !source.origins().any(is_pod_volume) {
        source.permissions = permissions(&source);
        source.holds_a_pods_volume = holds_a_pods_volume(&source, table);
    }
    Ok(source)
}

fn holds_a_pods_volume(source: &Source, table: &MountTable) -> bool {
    let is_below = |path: &PathBuf| source.origins().any(|origin| path.starts_with(origin));
    let mut volumes = table.iter().filter(|mount| is_pod_volume(&mount.point));
    volumes.any(|mount| table.other_paths(mount, &mount.point).iter().any(is_below))
}

fn permissions(source: &Source) -> Permissions {
    // One open way to it is enough.
    let closed_dirs: Option<Vec<_>> = source.origins().map(closed_dir).collect();
    Permissions {
        mode: mode(&source.real),
        closed_dir: closed_dirs.and_then(|dirs| dirs.into_iter().next()),
        sockets: sockets(&source.real),
    }
}

/// The outermost directory above `path` that other users may not enter.
fn closed_dir(path: &Path) -> Option<PathBuf> {
    let is_closed = |dir: &&Path| mode(dir).is_some_and(|mode| !Permissions::lets_all_enter(mode));
    let closed = path.ancestors().skip(1).filter(is_closed);
    closed.last().map(Path::to_owned)
}

fn sockets(dir: &Path) -> Vec<(String, u32)> {
    let socket = |entry: fs::DirEntry| {
        entry.file_type().ok().filter(FileTypeExt::is_socket)?;
        let name = entry.file_name().to_string_lossy().into_owned();
        Some((name, mode(&entry.path())?))
    };
    let entries = fs::read_dir(dir).into_iter().flatten().take(MOST_ENTRIES);
    entries.flatten().filter_map(socket).collect()
}

fn mode(path: &Path) -> Option<u32> {
    let wanted = StatxFlags::TYPE | StatxFlags::MODE;
    let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, wanted).ok()?;
    Some(found.stx_mode.into())
}

/// The part of `path` that exists, with its links followed, and the rest, which a runtime would make.
fn resolve(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let error = match path.canonicalize() {
        Ok(real) => return Ok((real, PathBuf::new())),
        Err(error) => error,
    };
    let is_missing = matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
    );
    match path.parent().zip(path.file_name()) {
        // A link that leads nowhere stays an error. The path is put together anew, since a final
        // `/` or `/.` would hide that it ends in a link.
        Some((parent, name)) if is_missing && !parent.join(name).is_symlink() => {
            let (existing, missing) = resolve(parent)?;
            Ok((existing, missing.join(name)))
        }
        _ => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_is_never_taken_for_a_missing_directory() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = temporary.path().canonicalize().unwrap();
        fs::write(dir.join("file"), "").unwrap();
        symlink("file", dir.join("to-file")).unwrap();
        symlink("absent", dir.join("to-nothing")).unwrap();

        let resolved = |name| resolve(&dir.join(name)).ok();
        assert_eq!(resolved("to-file"), Some((dir.join("file"), "".into())));
        assert_eq!(resolved("absent/"), Some((dir.clone(), "absent".into())));
        for name in ["to-file/", "to-file/.", "to-nothing", "to-nothing/"] {
            assert_eq!(resolved(name), None, "{name}");
        }
    }
}

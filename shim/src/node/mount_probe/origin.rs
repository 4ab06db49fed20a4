//! Which directory a FUSE layer must serve, so that a volume and all its subPaths share one.

use std::io;
use std::path::{Path, PathBuf};

use cri_shim_agent::facts::Origin;
use cri_shim_agent::userns::layers::below::{kubelets_volume, pod_dir, volume_name};
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use super::mount_table::{Mount, MountTable};

/// The options of a mount that a layer keeps.
const RESTRICTIONS: [&str; 3] = ["ro", "nosuid", "noexec"];

/// `real` has no links.
pub(super) fn of(real: &Path, table: &MountTable) -> io::Result<Origin> {
    let (volume, within) = locate(real, table);
    // The server is asked, so that one which hangs stalls the probe and not a new layer. A
    // fresh FUSE mount would also give 1 as its inode until then.
    let wanted = StatxFlags::INO | StatxFlags::MODE;
    let found = statx(CWD, &volume, AtFlags::STATX_FORCE_SYNC, wanted)?;
    let device = makedev(found.stx_dev_major, found.stx_dev_minor);
    Ok(Origin {
        file: (device, found.stx_ino),
        mounts: table.below(&volume),
        volume,
        within,
    })
}

/// The volume, and the path within it.
fn locate(real: &Path, table: &MountTable) -> (PathBuf, PathBuf) {
    let path = if is_kubelets_bind(real) {
        bound_from(real, table)
    } else {
        Some(real.into())
    };
    let located = path.and_then(|path| {
        let volume = kubelets_volume(&path).or_else(|| widest_around(&path, table))?;
        let within = path.strip_prefix(&volume).ok()?.into();
        Some((volume, within))
    });
    // What cannot be traced gets a layer of its own.
    located.unwrap_or_else(|| (real.into(), PathBuf::new()))
}

fn is_kubelets_bind(path: &Path) -> bool {
    pod_dir(path).is_some_and(|dir| path.starts_with(dir.join("volume-subpaths")))
}

/// The path that the kubelet has bound at `real`: in a volume of the same pod, or in a hostPath.
fn bound_from(real: &Path, table: &MountTable) -> Option<PathBuf> {
    let [bind] = table.visible_at(real)[..] else {
        return None;
    };
    if bind.root.to_string_lossy().ends_with("//deleted") {
        return None;
    }
    let shows_the_same = |(other, path): &(&Mount, PathBuf)| {
        let keeps = |option: &&str| other.has_option(option) || !bind.has_option(option);
        let is_in_reach = pod_dir(&other.point).is_none()
            || pod_dir(&other.point) == pod_dir(real) && !is_kubelets_bind(path);
        is_in_reach
            && RESTRICTIONS.iter().all(keeps)
            // Two id mappings cannot be compared, but peers have the same.
            && other.is_id_mapped == bind.is_id_mapped
            && (!bind.is_id_mapped || bind.peer_group.is_some() && other.peer_group == bind.peer_group)
            // The kubelet's bind is not recursive, and a layer is.
            && matches!(table.visible_at(path)[..], [only] if only.id == other.id)
    };
    let likelihood = |(other, path): &(&Mount, PathBuf)| {
        let is_own = pod_dir(path) == pod_dir(real) && volume_name(path) == volume_name(real);
        let agrees = |option: &&str| other.has_option(option) == bind.has_option(option);
        let is_peer = other.peer_group == bind.peer_group;
        (is_own, RESTRICTIONS.iter().all(agrees), is_peer)
    };
    let candidates = table.others_showing(bind, real).filter(shows_the_same);
    let best = candidates.map(|found| (likelihood(&found), found.1)).max();
    best.filter(|&((is_own, agrees, _), _)| is_own || agrees)
        .map(|(_, path)| path)
}

/// CRI does not tell where the hostPath of a subPath begins. So all paths on one mount share the
/// highest directory that brings no further mount with it, which the layer would keep in use.
fn widest_around(path: &Path, table: &MountTable) -> Option<PathBuf> {
    let holder = *table.visible_at(path).first()?;
    let is_foreign = |mount: &&Mount| {
        !mount.point.starts_with(path)
            && !path.starts_with(&mount.point)
            && mount.point.starts_with(&holder.point)
            && !table.is_automount(mount)
    };
    let foreign = Vec::from_iter(table.0.iter().filter(is_foreign));
    let fits = |dir: &&Path| {
        dir.starts_with(&holder.point) && !foreign.iter().any(|m| m.point.starts_with(dir))
    };
    path.ancestors().take_while(fits).last().map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "\
1 1 8:1 / / rw shared:1 - zfs pool rw
2 1 0:5 / /proc rw - proc proc rw
10 1 0:50 / /k/pods/w/volumes/k~nfs/v rw shared:9 - nfs4 s:/export rw
11 1 0:50 / /k/pods/u/volumes/k~nfs/v rw shared:2 - nfs4 s:/export/my\\040pv rw
12 1 0:50 / /k/pods/u/volume-subpaths/v/app/0 rw shared:2 - nfs4 s:/export/my\\040pv/a/b rw
13 11 0:51 / /k/pods/u/volumes/k~nfs/v/crossed rw - nfs4 s:/export/my\\040pv/crossed rw
14 1 0:50 / /k/pods/u/volume-subpaths/h/app/1 rw - nfs4 s:/export/other rw
20 1 0:60 / /mnt/smb rw shared:3 - cifs //s/share rw
21 1 0:60 /x/y /k/pods/u/volume-subpaths/h/app/2 rw shared:3 - cifs //s/share rw
22 1 0:60 /x/y /k/pods/u/volume-subpaths/h/app/3 ro shared:3 - cifs //s/share rw
23 1 0:60 /x/f//deleted /k/pods/u/volume-subpaths/h/app/4 rw shared:3 - cifs //s/share rw
30 1 0:70 / /mnt/juice rw - fuse.juicefs j rw
31 30 0:71 / /mnt/juice/inner rw - ramfs r rw
32 1 0:70 /d /k/pods/u/volume-subpaths/j/app/5 rw - fuse.juicefs j rw
33 30 0:72 / /mnt/juice rw - fuse.juicefs j rw
40 1 0:80 / /mnt/expired rw - autofs systemd-1 rw";

    #[test]
    fn a_path_is_traced_to_its_volume_or_stands_alone() {
        let table = MountTable::parse(TABLE);
        let sub_path = |name: &str| format!("/k/pods/u/volume-subpaths/{name}");
        let own = "/k/pods/u/volumes/k~nfs/v";
        for (path, volume, within) in [
            (own, own, ""),
            (&sub_path("v/app/0"), own, "a/b"),
            (&sub_path("h/app/2"), "/mnt/smb", "x/y"),
            ("/mnt/smb/x", "/mnt/smb", "x"),
            ("/srv/data/a", "/srv", "data/a"),
        ] {
            let expected = (volume.into(), within.into());
            assert_eq!(locate(Path::new(path), &table), expected, "{path}");
        }
        // Shown only by another pod's volume, read-only unlike its origin, removed, and covered.
        for name in ["h/app/1", "h/app/3", "h/app/4", "j/app/5"] {
            let path = PathBuf::from(sub_path(name));
            assert_eq!(locate(&path, &table), (path, PathBuf::new()));
        }
    }

    #[test]
    fn hidden_mounts_and_automounts_are_not_below_a_layer() {
        let table = MountTable::parse(TABLE);
        for (path, device) in [
            ("/mnt/juice", "0:72"),
            ("/mnt/expired", "8:1"),
            ("/mnt/juice/inner", "0:72"),
            ("/k/pods/u/volumes/k~nfs/v", "0:50"),
        ] {
            let devices = table.below(Path::new(path)).into_iter().map(|m| m.device);
            assert_eq!(Vec::from_iter(devices), [device], "{path}");
        }
    }
}

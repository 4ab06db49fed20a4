//! The mounts that a layer was started on, and whether the node still has them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// One line of mountinfo, without what changes when the same thing is mounted again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountBelow {
    pub point: PathBuf,
    /// `major:minor`. A layer holds its filesystem, so no other can get this number meanwhile.
    pub device: String,
    /// The directory of the filesystem that is mounted.
    pub root: PathBuf,
}

/// Whether a container that follows the node's mounts would by now see other filesystems at `path`.
///
/// Each list begins with the mount that holds the volume, and goes on with those within it.
pub fn is_replaced(before: &[MountBelow], now: &[MountBelow], path: &Path) -> bool {
    let (Some(first_before), Some(first_now)) = (before.first(), now.first()) else {
        return false;
    };
    // A container keeps a volume that is unmounted, with nothing in its place.
    if !first_now.point.starts_with(&first_before.point) {
        return false;
    }
    let has_more = |these: &[MountBelow], those: &[MountBelow]| {
        let matters = |m: &&MountBelow| m.point.starts_with(path) || path.starts_with(&m.point);
        let is_known = |m: &MountBelow| {
            (those.iter()).any(|other| other.point == m.point && other.device == m.device)
        };
        !these.iter().filter(matters).all(is_known)
    };
    has_more(before, now) || has_more(now, before)
}

/// The `…/pods/UID` of a path among the kubelet's files for a pod.
pub fn pod_dir(path: &Path) -> Option<&Path> {
    const ENTRIES: [&str; 4] = ["volumes", "volume-subpaths", "containers", "etc-hosts"];
    let is_entry = |entry: &&Path| {
        ENTRIES.iter().any(|name| entry.ends_with(name))
            && (entry.ancestors().nth(2)).is_some_and(|pods| pods.ends_with("pods"))
    };
    // The outermost, since a pod can make such names within its volume.
    path.ancestors().filter(is_entry).last()?.parent()
}

/// The kubelet's volume that holds `path`. All termination logs of a pod count as one volume.
pub fn kubelets_volume(path: &Path) -> Option<PathBuf> {
    let dir = pod_dir(path)?;
    let names = Vec::from_iter(
        path.strip_prefix(dir)
            .ok()?
            .iter()
            .map(|name| name.to_str()),
    );
    let depth = match names[..] {
        [
            Some("volumes"),
            Some("kubernetes.io~csi"),
            _,
            Some("mount"),
            ..,
        ] => 4,
        [Some("volumes"), _, _, ..] => 3,
        [Some("containers" | "etc-hosts"), ..] => 1,
        _ => return None,
    };
    Some(path.iter().take(dir.iter().count() + depth).collect())
}

/// The name of the kubelet's volume that `path` is, or is a subPath of.
pub fn volume_name(path: &Path) -> Option<&Path> {
    let mut names = path.strip_prefix(pod_dir(path)?).ok()?.iter();
    let name = match names.next()?.to_str()? {
        "volumes" => names.nth(1),
        "volume-subpaths" => names.next(),
        _ => None,
    };
    name.map(Path::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mounts(all: &[(&str, &str)]) -> Vec<MountBelow> {
        let mount = |&(point, device): &(&str, &str)| MountBelow {
            point: point.into(),
            device: device.into(),
            root: "/".into(),
        };
        all.iter().map(mount).collect()
    }

    #[test]
    fn only_another_filesystem_at_the_path_is_a_replacement() {
        let before = mounts(&[("/v", "0:1"), ("/v/a/old", "0:2")]);
        for (now, path, expected) in [
            (&[("/v", "0:1"), ("/v/a/old", "0:2")][..], "/v", false),
            (&[("/v", "0:9")], "/v/b", true),
            (&[("/", "8:1")], "/v", false),
            (&[("/v", "0:1")], "/v/a", true),
            (&[("/v", "0:1")], "/v/b", false),
            (&[("/v", "0:1"), ("/v/b/new", "0:3")], "/v/b", true),
            (&[("/v", "0:1"), ("/v/b/new", "0:3")], "/v/c", false),
        ] {
            let found = is_replaced(&before, &mounts(now), Path::new(path));
            assert_eq!(found, expected, "{now:?} {path}");
        }
    }

    #[test]
    fn the_kubelets_paths_tell_their_volume() {
        for (path, volume, name) in [
            ("volumes/k~nfs/v/a/b", Some("volumes/k~nfs/v"), Some("v")),
            (
                "volumes/kubernetes.io~csi/pv/mount/a",
                Some("volumes/kubernetes.io~csi/pv/mount"),
                Some("pv"),
            ),
            (
                "volumes/k~nfs/v/pods/w/volumes/k~nfs/x",
                Some("volumes/k~nfs/v"),
                Some("v"),
            ),
            ("containers/app/1f", Some("containers"), None),
            ("volume-subpaths/v/app/0", None, Some("v")),
            ("other", None, None),
        ] {
            let dir = Path::new("/k/pods/u");
            let path = dir.join(path);
            assert_eq!(kubelets_volume(&path), volume.map(|v| dir.join(v)));
            assert_eq!(volume_name(&path), name.map(Path::new));
        }
    }
}

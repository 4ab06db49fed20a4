//! The kubelet's directories for its pods, `…/pods/<UID>`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::Source;

/// Below a pod's directory, where the kubelet binds a part of any volume, a hostPath too.
const SUB_PATHS: &str = "volume-subpaths";
const CSI: &str = "kubernetes.io~csi";
/// The hexadecimal digits of a UID. That of a static pod has no dashes between them.
const UID_DIGITS: usize = 32;

/// Whether a mount at this path may be the kubelet's bind mount for a subPath.
pub fn is_sub_path(mount_point: &Path) -> bool {
    mount_point.iter().any(|name| name == SUB_PATHS)
}

/// Whether the path is below `…/pods/<UID>/volumes`.
pub fn is_pod_volume(path: &Path) -> bool {
    let names = Vec::from_iter(path);
    let mut places = names.windows(3);
    places.any(|names| names[0] == "pods" && names[2] == "volumes")
}

/// Whether `source` is among the kubelet's files for this pod, as the path that was `sent` claims.
pub(super) fn is_own(source: &Source, sent: &Path, pod_uid: &str) -> bool {
    let Some(dir) = pod_dir(sent, pod_uid).and(pod_dir(&source.real, pod_uid)) else {
        return false;
    };
    // With `subPathExpr` a pod can name its UID, below any hostPath. So only this very
    // directory's volumes count, and nothing of the kubelet's around them.
    let is_in_volume = |path: &PathBuf| {
        let below = path
            .strip_prefix(dir.join("volumes"))
            .unwrap_or(Path::new(""));
        match Vec::from_iter(below.iter())[..] {
            [plugin, _name, ref rest @ ..] if plugin == CSI => {
                rest.first().is_some_and(|dir| *dir == "mount")
            }
            [_plugin, _name, ..] => true,
            _ => false,
        }
    };
    (source.bound_from.as_ref()).is_none_or(|others| others.iter().any(is_in_volume))
}

/// Whether `source` is among the files of any pod. A local volume is, by its bind mount there.
pub(super) fn is_some_pods(source: &Source) -> bool {
    // A subPath whose volume cannot be found may be anybody's.
    source.origins().next().is_none()
        || source.origins().any(is_in_pods_dir)
        || source.holds_a_pods_volume
        || source.aliases.iter().any(|alias| is_pod_volume(alias))
}

fn is_in_pods_dir(path: &Path) -> bool {
    let names = Vec::from_iter(path);
    let begins_pods_dir = |names: &[&OsStr]| {
        names[1] == "pods" && names[0] == "kubelet" || names[0] == "pods" && is_uid(names[1])
    };
    is_pod_volume(path) || is_sub_path(path) || names.windows(2).any(begins_pods_dir)
}

fn is_uid(name: &OsStr) -> bool {
    let digits = name.to_string_lossy().replace('-', "");
    digits.len() == UID_DIGITS && digits.chars().all(|digit| digit.is_ascii_hexdigit())
}

/// The `…/pods/<uid>` below which `path` lies.
fn pod_dir<'a>(path: &'a Path, uid: &str) -> Option<&'a Path> {
    let is_pods = |dir: &&Path| {
        dir.file_name().is_some_and(|name| name == uid)
            && dir.ends_with(Path::new("pods").join(uid))
    };
    path.ancestors().skip(1).find(is_pods)
}

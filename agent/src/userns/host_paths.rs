//! On which of the node's paths a pod under the policy is root.

use std::path::{Component, Path, PathBuf};

use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use crate::Refusal;

/// Where provisioners of hostPath PersistentVolumes make one directory for each volume.
const PROVISIONERS: [&str; 4] = [
    "/opt/local-path-provisioner/*",
    "/var/local-path-provisioner/*",
    "/var/lib/rancher/k3s/storage/*",
    "/var/snap/microk8s/common/default-storage/*",
];
/// Below a pod's directory, where the kubelet binds a part of any volume, a hostPath too.
const SUB_PATHS: &str = "volume-subpaths";
const CSI: &str = "kubernetes.io~csi";

/// `[userns] host_paths`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct HostPaths(Vec<Glob>);

#[derive(Clone, Debug, PartialEq)]
struct Glob {
    /// The components before the first wildcard.
    base: PathBuf,
    rest: Pattern,
}

#[derive(Debug, thiserror::Error)]
#[error("{glob:?} in host_paths {fault}; write a path such as \"/srv/volumes/*\"")]
pub struct BadGlob {
    glob: String,
    fault: String,
}

/// What the path of a mount leads to.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, Deserialize)]
pub struct Source {
    /// Without links and `..`.
    pub real: PathBuf,
    /// If that is within a subPath's bind mount: the other paths that lead to the same file.
    pub bound_from: Option<Vec<PathBuf>>,
}

impl Source {
    /// For a path that is on no machine.
    pub fn as_written(path: &Path) -> Self {
        let mut real = PathBuf::new();
        for component in path.components() {
            match component {
                Component::ParentDir => drop(real.pop()),
                other => real.push(other),
            }
        }
        Self {
            real,
            bound_from: None,
        }
    }

    /// Whether it is among the kubelet's files for this pod, as the path that was `sent` claims.
    fn is_own(&self, sent: &Path, pod_uid: &str) -> bool {
        let Some(dir) = pod_dir(sent, pod_uid).and(pod_dir(&self.real, pod_uid)) else {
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
        (self.bound_from.as_ref()).is_none_or(|others| others.iter().any(is_in_volume))
    }
}

/// How a pod under the policy gets one of its mounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    IdMapped,
    /// It reads what all users may read.
    Unmapped,
}

/// A mount as it is requested.
#[derive(Clone, Copy)]
pub struct HostMount<'a> {
    pub container_path: &'a str,
    pub host_path: &'a Path,
    pub is_read_only: bool,
}

impl HostMount<'_> {
    /// `source` is where its host path leads.
    pub fn access(
        self,
        source: &Source,
        pod_uid: &str,
        allowed: &HostPaths,
    ) -> Result<Access, Refusal> {
        if source.is_own(self.host_path, pod_uid) || allowed.allow(source) {
            return Ok(Access::IdMapped);
        }
        if self.is_read_only {
            return Ok(Access::Unmapped);
        }
        Err(Refusal::FailedPrecondition(format!(
            "its volume {} would let it write to the node's {}; mount it read-only, or add that \
             path to [userns] host_paths",
            self.container_path,
            describe(self.host_path, source)
        )))
    }
}

fn describe(sent: &Path, source: &Source) -> String {
    let origin = source.bound_from.iter().flatten().next();
    match origin.unwrap_or(&source.real) {
        real if real == sent => real.display().to_string(),
        real => format!("{} (through {})", real.display(), sent.display()),
    }
}

/// Whether a mount at this path may be the kubelet's bind mount for a subPath.
pub fn is_sub_path(mount_point: &Path) -> bool {
    mount_point.iter().any(|name| name == SUB_PATHS)
}

/// The `…/pods/<uid>` below which `path` lies.
fn pod_dir<'a>(path: &'a Path, uid: &str) -> Option<&'a Path> {
    let is_pods = |dir: &&Path| {
        dir.file_name().is_some_and(|name| name == uid)
            && dir.ends_with(Path::new("pods").join(uid))
    };
    path.ancestors().skip(1).find(is_pods)
}

impl HostPaths {
    /// The directories in which the globs begin.
    pub fn bases(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|glob| glob.base.as_path())
    }

    /// The same globs, and again with each of [`Self::bases`] replaced by where it leads.
    pub fn with_real_bases(&self, real_bases: impl IntoIterator<Item = Option<PathBuf>>) -> Self {
        let rebase = |(glob, base): (&Glob, Option<PathBuf>)| {
            let rest = glob.rest.clone();
            Some(Glob { base: base?, rest })
        };
        let rebased = self.0.iter().zip(real_bases).filter_map(rebase);
        Self(self.0.iter().cloned().chain(rebased).collect())
    }

    /// A subPath may lie anywhere in such a volume, since the kubelet has pinned it. A hostPath may
    /// not: a tenant could swap it for a link between this check and the container's start.
    fn allow(&self, source: &Source) -> bool {
        let mut volumes = source
            .bound_from
            .iter()
            .flatten()
            .flat_map(|path| path.ancestors());
        self.matches(&source.real) || volumes.any(|path| self.matches(path))
    }

    fn matches(&self, path: &Path) -> bool {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        self.0
            .iter()
            .any(|Glob { base, rest }| match path.strip_prefix(base) {
                // `*` would match the nothing that follows the base itself.
                Ok(below) if below == "" => rest.as_str().is_empty(),
                Ok(below) => rest.matches_path_with(below, options),
                Err(_) => false,
            })
    }
}

impl Default for HostPaths {
    fn default() -> Self {
        let globs = PROVISIONERS.map(String::from).to_vec();
        globs.try_into().expect("the defaults are valid")
    }
}

impl TryFrom<Vec<String>> for HostPaths {
    type Error = BadGlob;

    fn try_from(globs: Vec<String>) -> Result<Self, BadGlob> {
        let parse = |glob: String| {
            let path = Path::new(&glob);
            let is_plain =
                |name: &&std::ffi::OsStr| !name.to_string_lossy().contains(['*', '?', '[']);
            let rest: PathBuf = path.iter().skip_while(is_plain).collect();
            let fault = match Pattern::new(&rest.to_string_lossy()) {
                _ if !path.is_absolute() => "is not an absolute path".to_owned(),
                _ if path.iter().any(|name| name == "..") => "holds `..`".to_owned(),
                Err(error) => format!("is not a glob ({})", error.msg),
                Ok(rest) => {
                    let base = path.iter().take_while(is_plain).collect();
                    return Ok(Glob { base, rest });
                }
            };
            Err(BadGlob { glob, fault })
        };
        globs
            .into_iter()
            .map(parse)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl From<HostPaths> for Vec<String> {
    fn from(paths: HostPaths) -> Self {
        let text = |Glob { mut base, rest }| {
            base.extend(Path::new(rest.as_str()));
            base.display().to_string()
        };
        paths.0.into_iter().map(text).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn direct(path: &str) -> Source {
        Source::as_written(Path::new(path))
    }

    fn sub_path_of(path: &str) -> Source {
        Source {
            bound_from: Some(vec![path.into()]),
            ..direct("/k/pods/u/volume-subpaths/v/app/0")
        }
    }

    #[test]
    fn the_defaults_allow_each_volume_and_nothing_around_it() {
        let defaults = HostPaths::default();
        for (source, is_allowed) in [
            (direct("/opt/local-path-provisioner/pvc-1"), true),
            (direct("/var/lib/rancher/k3s/storage//pvc-1/"), true),
            (direct("/opt/local-path-provisioner"), false),
            (direct("/opt/local-path-provisioner/pvc-1/data"), false),
            (direct("/opt/local-path-provisioner/.."), false),
            (direct("/opt/local-path-provisioner-2/pvc-1"), false),
            (sub_path_of("/opt/local-path-provisioner/pvc-1/data"), true),
            (sub_path_of("/opt/local-path-provisioner"), false),
            (sub_path_of("/etc/cron.d"), false),
        ] {
            assert_eq!(defaults.allow(&source), is_allowed, "{source:?}");
        }
    }

    #[test]
    fn a_glob_may_be_a_plain_path_or_reach_deep() {
        let globs = ["/srv/db/", "/mnt/disk?/**"].map(String::from).to_vec();
        let paths = HostPaths::try_from(globs).unwrap();
        let allowed = ["/srv/db", "/srv/db/a", "/mnt/disk1/a/b", "/mnt/other/a"];
        assert_eq!(
            allowed.map(|path| paths.allow(&direct(path))),
            [true, false, true, false]
        );
        assert_eq!(Vec::from(paths), ["/srv/db", "/mnt/disk?/**"]);
    }

    #[test]
    fn a_sub_path_is_own_only_within_one_of_the_pods_volumes() {
        for (origin, is_own) in [
            ("/k/pods/u/volumes/kubernetes.io~empty-dir/v/a", true),
            ("/k/pods/u/volumes/kubernetes.io~csi/pv/mount/a", true),
            ("/k/pods/u/volumes/kubernetes.io~csi/pv", false),
            ("/k/pods/u/volumes/kubernetes.io~empty-dir", false),
            ("/k/pods/u/volumes", false),
            ("/etc/pods/u/volumes/kubernetes.io~empty-dir/v", false),
        ] {
            let source = sub_path_of(origin);
            assert_eq!(source.is_own(&source.real, "u"), is_own, "{origin}");
        }
    }

    #[test]
    fn own_means_below_the_pods_directory_by_name_and_in_fact() {
        let own = "/data/kubelet/pods/u/volumes/kubernetes.io~empty-dir/v";
        for (sent, source, is_own) in [
            (
                "/k/pods/u/volumes/kubernetes.io~empty-dir/v",
                direct(own),
                true,
            ),
            ("/k/pods/u/etc-hosts", direct("/k/pods/u/etc-hosts"), true),
            (
                "/k/pods/u/volume-subpaths/v/app/0",
                sub_path_of("/etc"),
                false,
            ),
            ("/k/pods/u/../w/volumes", direct("/k/pods/w/volumes"), false),
            ("/k/pods/u/link", direct("/etc"), false),
            ("/tmp/link", direct(own), false),
        ] {
            assert_eq!(
                source.is_own(Path::new(sent), "u"),
                is_own,
                "{sent} {source:?}"
            );
        }
    }
}

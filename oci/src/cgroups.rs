//! Finds cgroups and reads their limits.
//!
//! cgroups-rs locates the hierarchies and knows systemd's names. The files are read directly,
//! because its readers turn `max` and errors into 0.

use std::cell::LazyCell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cgroups_rs::fs::hierarchies::{V1, V2, is_cgroup2_unified_mode};
use cgroups_rs::fs::{Controllers, Hierarchy};
use cgroups_rs::systemd::utils::{expand_slice, is_scope_unit};
use cgroups_rs::systemd::{DEFAULT_SLICE, SCOPE_SUFFIX};
use cri_shim_agent::cpu::CpuSet;
use cri_shim_agent::swap::{SWAP_MAX, SwapControl};

const V1_USUAL_PARENT: &str = "/sys/fs/cgroup";
const V1_CPUS: &str = "cpuset.effective_cpus";
const V1_MEMORY: &str = "memory.limit_in_bytes";
const V1_MEMORY_AND_SWAP: &str = "memory.memsw.limit_in_bytes";
/// cgroup v1 shows no limit as the last whole page below 2⁶³.
const V1_UNLIMITED: u64 = 1 << 62;

/// A cgroup's file that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {cause}")]
pub(crate) struct FileError {
    pub(crate) path: PathBuf,
    pub(crate) cause: io::Error,
}

/// The node's cgroup hierarchies.
#[derive(Clone, Debug)]
pub enum Cgroups {
    V1 {
        cpuset: Option<PathBuf>,
        memory: Option<PathBuf>,
    },
    V2 {
        root: PathBuf,
    },
}

impl Cgroups {
    pub fn detect() -> Self {
        if is_cgroup2_unified_mode() {
            return Self::V2 {
                root: V2::new().root(),
            };
        }
        Self::v1_below(Path::new(V1_USUAL_PARENT))
    }

    /// As runc does, it looks in the usual places first: a full node's mount table takes
    /// milliseconds to read, and the wrapper would read it at every start.
    fn v1_below(parent: &Path) -> Self {
        let table = LazyCell::new(V1::new);
        let mount = |controller: Controllers, file: &str| {
            let usual = parent.join(controller.to_string());
            if usual.join(file).exists() {
                return Some(usual);
            }
            table.get_mount_point(controller).map(|(root, _)| root)
        };
        Self::V1 {
            cpuset: mount(Controllers::CpuSet, V1_CPUS),
            memory: mount(Controllers::Mem, V1_MEMORY),
        }
    }

    pub fn swap_control(&self) -> SwapControl {
        match self {
            Self::V1 {
                memory: Some(root), ..
            } if root.join(V1_MEMORY_AND_SWAP).exists() => SwapControl::V1,
            Self::V1 { .. } => SwapControl::Absent,
            Self::V2 { root } => {
                // The true root has no limit files, so its children are asked too.
                let children = fs::read_dir(root).into_iter().flatten().flatten();
                let mut cgroups = children.map(|child| child.path()).chain([root.clone()]);
                if cgroups.any(|cgroup| cgroup.join(SWAP_MAX).exists()) {
                    SwapControl::V2
                } else {
                    SwapControl::Absent
                }
            }
        }
    }

    /// The CPUs that a container can be given.
    pub fn node_cpus(&self) -> io::Result<CpuSet> {
        let (root, file) = self.effective_cpus()?;
        read(&root.join(file))?.parse().map_err(io::Error::other)
    }

    /// The hierarchy's root, and the file's name.
    fn effective_cpus(&self) -> io::Result<(&Path, &str)> {
        Ok(match self {
            Self::V2 { root } => (root, "cpuset.cpus.effective"),
            Self::V1 { cpuset, .. } => (mounted(cpuset, "cpuset")?, V1_CPUS),
        })
    }

    /// The CPUs on which the container with this OCI `cgroupsPath` may run.
    pub fn cpus(&self, cgroups_path: &str) -> io::Result<CpuSet> {
        let (root, file) = self.effective_cpus()?;
        let cgroups = locate(root, cgroups_path)?;
        // Where the controller is not enabled, the nearest cgroup above that has it decides.
        let above = cgroups[0]
            .ancestors()
            .take_while(|dir| dir.starts_with(root));
        let nearest = above.map(|dir| dir.join(file)).find(|path| path.exists());
        let text = read(&nearest.unwrap_or_else(|| root.join(file)))?;
        // The container may have ended meanwhile, and then those files were not its own.
        cgroups[0].metadata()?;
        text.parse().map_err(io::Error::other)
    }

    /// The container's swap limit; `None` for no limit.
    pub fn swap_limit(&self, cgroups_path: &str) -> io::Result<Option<u64>> {
        let limit = |root: &Path, file: &str| -> io::Result<Option<u64>> {
            let mut limits = Vec::new();
            for cgroup in locate(root, cgroups_path)? {
                match read(&cgroup.join(file))?.trim() {
                    "max" => {}
                    bytes => limits.push(bytes.parse().map_err(io::Error::other)?),
                }
            }
            Ok(limits.into_iter().min())
        };
        match self {
            Self::V2 { root } => limit(root, SWAP_MAX),
            Self::V1 { memory, .. } => {
                let root = mounted(memory, "memory")?;
                let both = limit(root, V1_MEMORY_AND_SWAP)?.filter(|&both| both < V1_UNLIMITED);
                let memory = limit(root, V1_MEMORY)?.unwrap_or_default();
                Ok(both.map(|both| both.saturating_sub(memory)))
            }
        }
    }
}

fn mounted<'a>(root: &'a Option<PathBuf>, controller: &str) -> io::Result<&'a Path> {
    let missing = || io::Error::other(format!("the {controller} controller is not mounted"));
    root.as_deref().ok_or_else(missing)
}

fn read(path: &Path) -> io::Result<String> {
    fs::read_to_string(path).map_err(|cause| {
        let path = path.to_owned();
        io::Error::other(FileError { path, cause })
    })
}

/// The container's cgroup, after the child that crun adds to it under systemd, if there is one.
fn locate(root: &Path, cgroups_path: &str) -> io::Result<Vec<PathBuf>> {
    let relative = relative_path(cgroups_path)
        .ok_or_else(|| io::Error::other(format!("cannot locate cgroup {cgroups_path:?}")))?;
    let cgroup = root.join(&relative);
    let is_scope = relative.to_str().is_some_and(is_scope_unit);
    let is_cruns = |child: &PathBuf| is_scope && child.exists() && !is_delegated(&cgroup, root);
    let child = Some(cgroup.join("container")).filter(is_cruns);
    Ok(child.into_iter().chain([cgroup]).collect())
}

/// Whether a cgroup belongs to its container, which then names the children and sets their limits.
fn is_delegated(cgroup: &Path, root: &Path) -> bool {
    let owner = |dir: &Path| dir.metadata().map(|dir| dir.uid()).ok();
    owner(cgroup) != owner(root)
}

/// The cgroup v1 freezer's directory for the container with this OCI `cgroupsPath`.
pub(crate) fn v1_freezer(cgroups_path: &str) -> Option<PathBuf> {
    let relative = relative_path(cgroups_path).filter(|path| path.file_name().is_some())?;
    Some(Path::new(V1_USUAL_PARENT).join("freezer").join(relative)).filter(|dir| dir.exists())
}

/// An OCI `cgroupsPath` is absolute, or systemd's `slice:prefix:name`.
fn relative_path(cgroups_path: &str) -> Option<PathBuf> {
    if cgroups_path.starts_with('/') {
        return Some(cgroups_path.trim_start_matches('/').into());
    }
    let [slice, prefix, name] = cgroups_path.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    let slice = if slice.is_empty() {
        DEFAULT_SLICE
    } else {
        slice
    };
    Some(Path::new(&expand_slice(slice).ok()?).join(format!("{prefix}-{name}{SCOPE_SUFFIX}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCOPE: &str = "kubepods.slice/kubepods-pod1.slice/crio-c1.scope";
    const CGROUPS_PATH: &str = "kubepods-pod1.slice:crio:c1";

    fn v2_with(files: &[(&str, &str)]) -> (tempfile::TempDir, Cgroups) {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let root = dir.path().to_owned();
        (dir, Cgroups::V2 { root })
    }

    #[test]
    fn unlimited_and_unreadable_are_not_zero() {
        let (_dir, cgroups) = v2_with(&[("a/memory.swap.max", "max\n")]);
        assert_eq!(cgroups.swap_limit("/a").unwrap(), None);
        cgroups.swap_limit("/b").unwrap_err();
        cgroups.swap_limit("a").unwrap_err();
    }

    #[test]
    fn cruns_child_cgroup_counts() {
        let (_dir, cgroups) = v2_with(&[
            (&format!("{SCOPE}/memory.swap.max"), "8192\n"),
            (&format!("{SCOPE}/container/memory.swap.max"), "4096\n"),
            (&format!("{SCOPE}/cpuset.cpus.effective"), "0-3\n"),
            (&format!("{SCOPE}/container/cpuset.cpus.effective"), "2\n"),
        ]);
        assert_eq!(cgroups.swap_limit(CGROUPS_PATH).unwrap(), Some(4096));
        assert_eq!(cgroups.cpus(CGROUPS_PATH).unwrap().to_string(), "2");
    }

    #[test]
    fn a_cgroup_without_the_cpuset_controller_has_the_cpus_above_it() {
        let files = [
            ("a/cpuset.cpus.effective", "0-3"),
            ("a/b/c/memory.max", "max"),
        ];
        let (_dir, cgroups) = v2_with(&files);
        assert_eq!(cgroups.cpus("/a/b/c").unwrap().to_string(), "0-3");
        cgroups.cpus("/a/b/gone").unwrap_err();
    }

    #[test]
    fn swap_needs_accounting() {
        let control = |file| v2_with(&[(file, "max")]).1.swap_control();
        assert_eq!(control("system.slice/memory.swap.max"), SwapControl::V2);
        assert_eq!(control("system.slice/memory.max"), SwapControl::Absent);
    }

    #[test]
    fn a_usual_place_counts_only_if_the_controller_is_there() {
        let (dir, _) = v2_with(&[("cpuset/cpuset.effective_cpus", "0"), ("memory/other", "")]);
        let Cgroups::V1 { cpuset, memory } = Cgroups::v1_below(dir.path()) else {
            panic!("not cgroup v1");
        };
        assert_eq!(cpuset, Some(dir.path().join("cpuset")));
        let in_table = V1::new().get_mount_point(Controllers::Mem);
        assert_eq!(memory, in_table.map(|(root, _)| root));
    }

    #[test]
    fn under_v1_swap_is_a_difference() {
        for (both, swap) in [("12288", Some(4096)), ("9223372036854771712", None)] {
            let (dir, _) = v2_with(&[(V1_MEMORY, "8192"), (V1_MEMORY_AND_SWAP, both)]);
            let cgroups = Cgroups::V1 {
                cpuset: None,
                memory: Some(dir.path().into()),
            };
            assert_eq!(cgroups.swap_control(), SwapControl::V1);
            assert_eq!(cgroups.swap_limit("/").unwrap(), swap);
        }
    }
}

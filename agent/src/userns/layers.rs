//! Which volumes a FUSE layer may serve, where the kernel will not id-map them.

pub mod below;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use cri_shim_proto::cri::{ContainerConfig, Mount};

use super::IdMapping;
use crate::Refusal;
use crate::facts::{Finding, Origin};
use crate::plan::Plan;

/// Each layer is a process of the node, and no pod is charged for it.
pub const MOST_PER_POD: usize = 128;
pub const MOST_PER_NODE: usize = 512;

pub const MOUNTPOINT_S3: &str = "Mountpoint for Amazon S3";
/// The CSI driver that mounts it.
pub const S3_DRIVER: &str = "s3.csi.aws.com";

/// The type of a layer's mount.
pub const FILESYSTEM: &str = "fuse.cri-shim";

/// These show the kernel itself, and answer according to which process asks: the layer, not the
/// pod. tmpfs holds secrets and config maps, whose watchers would hear of no change.
const NEVER: [&str; 23] = [
    "autofs",
    "binfmt_misc",
    "bpf",
    "cgroup",
    "cgroup2",
    "configfs",
    "debugfs",
    "devpts",
    "devtmpfs",
    "efivarfs",
    "fusectl",
    "hugetlbfs",
    "mqueue",
    "nfsd",
    "nsfs",
    "proc",
    "pstore",
    "rpc_pipefs",
    "securityfs",
    "selinuxfs",
    "sysfs",
    "tmpfs",
    "tracefs",
];

pub fn can_serve(filesystem: &str) -> bool {
    !NEVER.contains(&filesystem) && filesystem != "unknown"
}

/// The name of a filesystem that ends an upload when the process that wrote the file closes it.
/// Behind a layer every close comes from one process, so a child's exit would cut the object short.
///
/// `filesystem` and `source` are as in mountinfo.
pub fn uploads_by_process(filesystem: &str, source: &str) -> Option<&'static str> {
    match (filesystem, source) {
        ("fuse", "mountpoint-s3") | ("fuse.mountpoint-s3" | "fuse.mount-s3", _) => {
            Some(MOUNTPOINT_S3)
        }
        ("fuse.goofys", _) => Some("goofys"),
        _ => None,
    }
}

/// One mount of a container that is to come through a layer.
#[derive(Debug)]
pub struct FuseVolume {
    pub container_path: String,
    pub host_path: String,
    /// The host path without links.
    pub real: PathBuf,
    pub origin: Origin,
    pub mapping: IdMapping,
    /// The container's other mounts within this one, relative to the volume.
    pub nested: Vec<PathBuf>,
    /// It is a mount of the container's CDI devices, and not one of the request.
    pub(crate) is_of_devices: bool,
}

impl FuseVolume {
    pub(crate) fn new(
        container: &ContainerConfig,
        mount: &Mount,
        found: &Finding,
        mapping: &IdMapping,
    ) -> Result<Self, Refusal> {
        let path = &mount.container_path;
        let unreachable = |reason| {
            let source = &mount.host_path;
            let reason = format!("its volume {path} ({source}) cannot be reached: {reason}");
            Refusal::failed_precondition(reason).way_out("have it mounted again")
        };
        let source = found.source.as_ref().map_err(unreachable)?;
        let origin = found.origin.as_ref().map_err(unreachable)?;
        let inner = |other: &Mount| {
            let below = Path::new(&other.container_path).strip_prefix(path).ok()?;
            (below != "").then(|| origin.within.join(below))
        };
        Ok(Self {
            container_path: path.clone(),
            host_path: mount.host_path.clone(),
            real: source.real.clone(),
            origin: origin.clone(),
            mapping: mapping.clone(),
            nested: container.mounts.iter().filter_map(inner).collect(),
            is_of_devices: false,
        })
    }

    /// Puts the layer's mount in the place of the volume.
    pub fn set_mount_point(&self, mount_point: String, plan: &mut Plan) {
        if let Some(devices) = plan.devices.as_mut().filter(|_| self.is_of_devices) {
            let layered = &mut devices.mounts.layered;
            layered.insert(self.container_path.clone(), mount_point);
        } else if let Some(namespace) = &mut plan.user_namespace {
            let real_paths = &mut namespace.real_paths;
            real_paths.insert(self.host_path.clone(), mount_point);
        }
    }
}

/// Whether one container's layers would fit if its pod and its node had no others.
pub(crate) fn admit_container(volumes: &[FuseVolume]) -> Result<(), Refusal> {
    let distinct: HashSet<_> = volumes.iter().map(|one| &one.origin.volume).collect();
    admit(distinct.len(), 0, 0)
}

/// Whether a pod may get `new` layers besides those that it and its node have.
pub fn admit(new: usize, of_pod: usize, of_node: usize) -> Result<(), Refusal> {
    if new > 0 && of_pod + new > MOST_PER_POD {
        return Err(Refusal::resource_exhausted(format!(
            "its pod would have {} volumes behind FUSE layers, and may have {MOST_PER_POD}",
            of_pod + new
        ))
        .way_out("mount fewer volumes, with a subPath for each part"));
    }
    if new > 0 && of_node + new > MOST_PER_NODE {
        return Err(Refusal::resource_exhausted(format!(
            "it needs {new} more FUSE layers, and this node runs {of_node} of at most \
             {MOST_PER_NODE}"
        ))
        .way_out("move pods with network volumes to another node"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_those_that_go_by_the_closing_process_are_named() {
        for (filesystem, source, name) in [
            ("fuse", "mountpoint-s3", Some(MOUNTPOINT_S3)),
            ("fuse.goofys", "bucket", Some("goofys")),
            ("fuse.rclone", "mountpoint-s3", None),
            ("fuse.juicefs", "JuiceFS:data", None),
            ("cifs", "//server/share", None),
            ("nfs4", "server:/export", None),
        ] {
            assert_eq!(uploads_by_process(filesystem, source), name);
        }
    }

    #[test]
    fn each_limit_may_be_reached_and_not_passed() {
        assert_eq!(admit(28, 100, 484), Ok(()));
        assert_eq!(admit(0, 200, 600), Ok(()));
        let refusal = |new, pod, node| admit(new, pod, node).unwrap_err().to_string();
        assert!(refusal(29, 100, 100).contains("129 volumes"));
        assert!(refusal(2, 0, 511).contains("511 of at most 512"));
    }
}

//! Which volumes a FUSE layer may serve, where the kernel will not id-map them.

pub mod below;

use crate::Refusal;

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

/// Whether a pod may get `new` layers besides those that it and its node have.
pub fn admit(new: usize, of_pod: usize, of_node: usize) -> Result<(), Refusal> {
    let text = if new == 0 {
        return Ok(());
    } else if of_pod + new > MOST_PER_POD {
        format!(
            "its pod would have {} volumes behind FUSE layers, and may have {MOST_PER_POD}; mount \
             fewer volumes, with a subPath for each part",
            of_pod + new
        )
    } else if of_node + new > MOST_PER_NODE {
        format!(
            "it needs {new} more FUSE layers, and this node runs {of_node} of at most \
             {MOST_PER_NODE}; move pods with network volumes to another node"
        )
    } else {
        return Ok(());
    };
    Err(Refusal::resource_exhausted(text))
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

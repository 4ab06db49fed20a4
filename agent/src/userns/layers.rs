//! Which volumes a FUSE layer may serve, where the kernel will not id-map them.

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

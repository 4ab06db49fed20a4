//! What a runtime's error most likely means for a pod that the shim has isolated.

struct Rule {
    /// The error has one of these, in lower case,
    symptoms: &'static [&'static str],
    /// and one of these, unless there is none.
    with: &'static [&'static str],
    cause: &'static str,
}

const DENIED: &[&str] = &["permission denied", "operation not permitted"];
const UNMAPPED_ID: &[&str] = &[
    "cannot be mapped to a host id",
    "unmapped user",
    "unable to setup user",
    "setgroups",
    "setuid",
    "setgid",
    "setresuid",
    "setresgid",
];

/// The first that fits wins.
const RULES: &[Rule] = &[
    Rule {
        symptoms: &[
            "createcontainer hook",
            "startcontainer hook",
            "error running hook",
            "error executing hook",
        ],
        with: &[],
        cause: "a hook that needs the node's root; createContainer and startContainer hooks run as \
                the pod's root, so let all users run the hook and read its files",
    },
    Rule {
        symptoms: &["error setting rlimit", "setrlimit"],
        with: DENIED,
        cause: "the limits that stand in for IPC_LOCK and SYS_NICE cannot be raised on this node; \
                give the runtime CAP_SYS_RESOURCE or higher hard limits, or drop the capability",
    },
    Rule {
        symptoms: &["slow_chown"],
        with: &[],
        cause: "the snapshotter cannot id-map images here; that takes overlayfs on Linux 5.19, or \
                containerd's option slow_chown",
    },
    Rule {
        symptoms: &["mount_attr_idmap", "mount_setattr", "idmap mounts"],
        with: &[],
        cause: "a mount cannot be id-mapped; that takes runc 1.2 or crun 1.9, and a filesystem \
                such as ext4, xfs or btrfs",
    },
    Rule {
        symptoms: UNMAPPED_ID,
        with: &[],
        cause: "a user or group of its image is above the pod's range; raise [userns] ids_per_pod \
                above that id, and re-create the pod",
    },
    Rule {
        symptoms: &["chdir"],
        with: DENIED,
        cause: "its user may not enter its working directory; if that or a directory above it \
                belongs to an id above the pod's range, raise [userns] ids_per_pod",
    },
    Rule {
        symptoms: &["sysctl", "/proc/sys/"],
        with: &[
            "permission denied",
            "operation not permitted",
            "invalid argument",
        ],
        cause: "a sysctl that only the node's root may set, or whose value names an id above the \
                pod's range; remove it from the pod",
    },
    Rule {
        symptoms: &["oom_score_adj"],
        with: DENIED,
        cause: "its OOM score is lower than the runtime may set for a user namespace on this node; \
                give the runtime CAP_SYS_RESOURCE",
    },
    Rule {
        symptoms: &["uid-owner", "gid-owner"],
        with: &[],
        cause: "a CNI plugin, as of a service mesh, sets a rule for a user that the pod's network \
                does not know; use the mesh's init container instead",
    },
    Rule {
        symptoms: &["no space left on device"],
        with: &[],
        cause: "the sysctl user.max_user_namespaces is too low, or the disk has no room for the \
                pod's own copy of the image",
    },
    Rule {
        symptoms: &["read-only file system"],
        with: &["mkdir", "create", "open"],
        cause: "a mount point is missing in a read-only volume, where nobody can make it for an \
                isolated pod; make it in the volume first",
    },
    Rule {
        symptoms: &["mount"],
        with: DENIED,
        cause: "a mount that only the node's root may make, or a directory above its source or the \
                runtime's files that not all users may search",
    },
    Rule {
        symptoms: DENIED,
        with: &[],
        cause: "something that only the node's root may do, unless the pod fails in the same way \
                in a namespace of [userns] exempt_namespaces",
    },
];

/// `None` if nothing in `error` points to the user namespace.
pub fn likely_cause(error: &str) -> Option<&'static str> {
    let error = error.to_ascii_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| error.contains(word));
    let fits =
        |rule: &&Rule| has_any(rule.symptoms) && (rule.with.is_empty() || has_any(rule.with));
    RULES.iter().find(fits).map(|rule| rule.cause)
}

/// Whether a container fails so if its user, or its working directory's, is above its range.
pub fn may_lack_an_id(error: &str) -> bool {
    let error = error.to_ascii_lowercase();
    UNMAPPED_ID
        .iter()
        .chain(DENIED)
        .any(|word| error.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtimes_words_lead_to_a_cause() {
        for (error, cause) in [
            (
                "error running createContainer hook #0: fork/exec /h: permission denied",
                "a hook",
            ),
            ("error executing hook `/h` (exit code: 1)", "a hook"),
            (
                "error setting rlimit type 8: operation not permitted",
                "IPC_LOCK",
            ),
            (
                "setrlimit `RLIMIT_MEMLOCK`: Operation not permitted",
                "IPC_LOCK",
            ),
            (
                "failed to set MOUNT_ATTR_IDMAP on /lib: invalid argument",
                "id-mapped",
            ),
            (
                "container ID 100000 cannot be mapped to a host ID",
                "ids_per_pod",
            ),
            (
                "chdir to cwd (\"/app\") set in config.json failed: permission denied",
                "working directory",
            ),
            (
                "open /proc/sys/kernel/shmmax: permission denied",
                "a sysctl",
            ),
            (
                "error mounting \"sysfs\" to rootfs: operation not permitted",
                "a mount that",
            ),
            ("open /run/x: permission denied", "only the node's root"),
        ] {
            assert!(likely_cause(error).unwrap().contains(cause), "{error}");
        }
    }

    #[test]
    fn other_faults_are_not_blamed_on_the_user_namespace() {
        for error in [
            "exec: \"app\": executable file not found in $PATH",
            "chdir to cwd (\"/app\") set in config.json failed: not a directory",
            "error running createRuntime hook #0: exit status 1",
            "failed to reserve container name",
        ] {
            assert_eq!(likely_cause(error), None, "{error}");
        }
    }
}

//! What becomes of a container's added capabilities in a user namespace, where they count only for
//! what that namespace owns.

use std::collections::BTreeMap;

use self::Effect::{Kept, Limit, Lost};

/// As in `config.json`.
pub(super) const UNLIMITED: u64 = u64::MAX;

enum Effect {
    Kept,
    /// This resource limit lets the container do the same.
    Limit(&'static str, u64),
    Lost(&'static str),
}

/// Every capability of Linux 5.9 and later.
#[rustfmt::skip]
const EFFECTS: &[(&str, &[Effect])] = &[
    ("AUDIT_CONTROL", &[Lost("changing the audit rules")]),
    ("AUDIT_READ", &[Lost("reading the audit log")]),
    ("AUDIT_WRITE", &[Lost("writing to the audit log")]),
    ("BLOCK_SUSPEND", &[Lost("keeping the node awake")]),
    ("BPF", &[Lost("loading BPF programs")]),
    ("CHECKPOINT_RESTORE", &[Lost("reading /proc/PID/map_files")]),
    ("CHOWN", &[Kept]),
    ("DAC_OVERRIDE", &[Kept]),
    ("DAC_READ_SEARCH", &[Lost("opening files by handle")]),
    ("FOWNER", &[Kept]),
    ("FSETID", &[Kept]),
    ("IPC_LOCK", &[Limit("RLIMIT_MEMLOCK", UNLIMITED), Lost("SHM_HUGETLB segments")]),
    ("IPC_OWNER", &[Kept]),
    ("KILL", &[Kept]),
    ("LEASE", &[Lost("leases on other users' files")]),
    ("LINUX_IMMUTABLE", &[Lost("making files immutable or append-only")]),
    ("MAC_ADMIN", &[Lost("changing the MAC policy")]),
    ("MAC_OVERRIDE", &[Lost("overriding the MAC policy")]),
    ("MKNOD", &[Lost("making device nodes")]),
    ("NET_ADMIN", &[Lost("forcing socket buffer sizes, and loading network modules")]),
    ("NET_BIND_SERVICE", &[Kept]),
    ("NET_BROADCAST", &[Kept]),
    ("NET_RAW", &[Kept]),
    ("PERFMON", &[Lost("perf events beyond kernel.perf_event_paranoid")]),
    ("SETFCAP", &[Kept]),
    ("SETGID", &[Kept]),
    ("SETPCAP", &[Kept]),
    ("SETUID", &[Kept]),
    ("SYS_ADMIN", &[Lost("mounting block devices and NFS, trusted xattrs, and all else of the node's")]),
    ("SYS_BOOT", &[Lost("kexec")]),
    ("SYS_CHROOT", &[Kept]),
    ("SYS_MODULE", &[Lost("loading kernel modules")]),
    ("SYS_NICE", &[
        Limit("RLIMIT_NICE", 40), Limit("RLIMIT_RTPRIO", 99),
        Lost("SCHED_DEADLINE, real-time I/O priorities, and moving shared pages"),
    ]),
    ("SYS_PACCT", &[Lost("process accounting")]),
    ("SYS_PTRACE", &[Lost("userfaultfd beyond vm.unprivileged_userfaultfd")]),
    ("SYS_RAWIO", &[Lost("port I/O and raw device commands")]),
    ("SYS_RESOURCE", &[Lost("raising hard limits, exceeding quotas, and lowering oom_score_adj")]),
    ("SYS_TIME", &[Lost("setting the clock")]),
    ("SYS_TTY_CONFIG", &[Lost("configuring virtual terminals")]),
    ("SYSLOG", &[Lost("reading the kernel's log")]),
    ("WAKE_ALARM", &[Lost("alarm timers")]),
];

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Effects {
    /// By the limit's name: its value, and the capability that it stands in for.
    pub(super) rlimits: BTreeMap<&'static str, (u64, &'static str)>,
    /// Each as in `MKNOD: making device nodes`.
    pub(super) losses: Vec<String>,
    /// Without a user namespace it could make `/dev/net/tun` and use it, as a VPN's entry point does.
    pub(super) can_make_tun: bool,
}

/// The names are as in a pod's manifest. As in the runtimes, a name that is dropped wins over the
/// same name added, and an added name over a dropped `ALL`. `has_mknod` is whether the runtime
/// gives that capability unasked.
pub(super) fn effects(added: &[String], dropped: &[String], has_mknod: bool) -> Effects {
    let has = |list: &[String], name: &str| {
        list.iter()
            .any(|listed| listed.to_uppercase().trim_start_matches("CAP_") == name)
    };
    let is_held = |name| {
        !has(dropped, name) && (has(added, name) || has(added, "ALL") && !has(dropped, "ALL"))
    };
    let keeps_mknod = has_mknod && !has(dropped, "MKNOD") && !has(dropped, "ALL");
    let mut found = Effects {
        can_make_tun: is_held("NET_ADMIN") && (keeps_mknod || is_held("MKNOD")),
        ..Effects::default()
    };
    for &(name, effects) in EFFECTS.iter().filter(|(name, _)| is_held(name)) {
        for effect in effects {
            match *effect {
                Kept => {}
                Limit(limit, value) => drop(found.rlimits.insert(limit, (value, name))),
                Lost(what) => found.losses.push(format!("{name}: {what}")),
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(added: &str, dropped: &str) -> Effects {
        let list = |names: &str| Vec::from_iter(names.split_whitespace().map(String::from));
        effects(&list(added), &list(dropped), true)
    }

    #[test]
    fn a_capability_is_kept_stood_in_for_or_named_as_lost() {
        assert_eq!(of("NET_BIND_SERVICE CHOWN", ""), Effects::default());
        assert_eq!(
            of("cap_mknod", "ALL").losses,
            ["MKNOD: making device nodes"]
        );
        assert_eq!(
            of("IPC_LOCK", "").rlimits["RLIMIT_MEMLOCK"],
            (UNLIMITED, "IPC_LOCK")
        );
        assert_eq!(
            Vec::from_iter(of("ALL", "IPC_LOCK").rlimits.into_keys()),
            ["RLIMIT_NICE", "RLIMIT_RTPRIO"]
        );
        assert_eq!(of("ALL", "ALL"), Effects::default());
    }

    #[test]
    fn a_tun_device_takes_net_admin_and_mknod() {
        for (added, dropped, can) in [
            ("NET_ADMIN", "", true),
            ("NET_ADMIN MKNOD", "ALL", true),
            ("NET_ADMIN", "ALL", false),
            ("NET_ADMIN", "MKNOD", false),
            ("MKNOD", "", false),
        ] {
            assert_eq!(of(added, dropped).can_make_tun, can, "{added} - {dropped}");
        }
        assert!(!effects(&["NET_ADMIN".into()], &[], false).can_make_tun);
    }

    #[test]
    fn the_manual_names_every_loss() {
        let manual = include_str!("../../../docs/user-namespaces.md");
        for (name, _) in EFFECTS {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}

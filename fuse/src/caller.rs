//! Who makes a request, and a thread's taking on of that identity.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Read;

use cri_shim_agent::userns::{IdMapping, container_id, id_map};
use fuser::Request;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Gid, Mode, Uid};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::ids::OVERFLOW;
use crate::{Result, from_nix};

/// Those of a caller's capabilities that count below.
pub(crate) const OVER_FILES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETFCAP);
pub(crate) const TO_CHANGE_IDS: CapabilitySet = CapabilitySet::SETUID.union(CapabilitySet::SETGID);

thread_local! {
    static ASSUMED: RefCell<Option<Caller>> = const { RefCell::new(None) };
    static HAS_OWN_UMASK: Cell<bool> = const { Cell::new(false) };
}

/// What a request says of the thread that has made it, in the host's numbering.
#[derive(Clone, Copy)]
pub(crate) struct Sender {
    pub(crate) uid: Option<u32>,
    gid: Option<u32>,
    pub(crate) pid: u32,
}

/// A user and its groups, in the pod's numbering.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) uid: u32,
    gid: u32,
    groups: Vec<Gid>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Caller {
    pub(crate) identity: Identity,
    pub(crate) capabilities: CapabilitySet,
    /// The runtime, the kubelet or an operator.
    pub(crate) is_host_root: bool,
    pub(crate) pid: u32,
}

impl Sender {
    pub(crate) fn of(request: &Request) -> Self {
        Self {
            uid: request.uid(),
            gid: request.gid(),
            pid: request.pid(),
        }
    }
}

impl Caller {
    /// The layer's own root, with these capabilities.
    pub(crate) fn root(capabilities: CapabilitySet) -> Self {
        Self {
            identity: Identity::default(),
            capabilities,
            is_host_root: true,
            pid: 0,
        }
    }

    /// The layer's own root, when it looks into a process of the pod.
    pub(crate) fn inspector() -> Self {
        Self::root(CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_READ_SEARCH)
    }

    /// A user with one group and no capabilities.
    pub(crate) fn user(uid: u32, gid: u32) -> Self {
        let groups = Vec::new();
        Self {
            identity: Identity { uid, gid, groups },
            capabilities: CapabilitySet::empty(),
            is_host_root: false,
            pid: 0,
        }
    }

    /// Anybody but the pod and host root is refused.
    pub(crate) fn of(sender: Sender, mapping: &IdMapping) -> Result<Self> {
        let host_uid = sender.uid.ok_or(Errno::ACCESS)?;
        let pid = sender.pid;
        let Some(uid) = container_id(&mapping.uids, host_uid) else {
            return (host_uid == 0)
                .then(|| Self {
                    pid,
                    ..Self::root(OVER_FILES)
                })
                .ok_or(Errno::ACCESS);
        };
        // A request holds neither groups nor capabilities. They are read each time, since a
        // process may drop them between two requests.
        let status = read_proc(pid, "status")?;
        let field = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.unwrap_or_default().split_whitespace()
        };
        let gid_in_pod = |gid| container_id(&mapping.gids, gid);
        let groups = field("Groups:").filter_map(|gid| gid_in_pod(gid.parse().ok()?));
        let effective = field("CapEff:").find_map(|bits| u64::from_str_radix(bits, 16).ok());
        let capabilities = CapabilitySet::from_bits_truncate(effective.unwrap_or(0)) & OVER_FILES;
        // access(2) asks under the real uid, without the capabilities of the effective one.
        let are_in_force = !capabilities.is_empty()
            && field("Uid:").nth(3).and_then(|fsuid| fsuid.parse().ok()) == Some(host_uid)
            && has_all_ids(&read_proc(pid, "uid_map")?, mapping);
        Ok(Self {
            identity: Identity {
                uid,
                gid: sender.gid.and_then(gid_in_pod).unwrap_or(OVERFLOW),
                groups: groups.map(Gid::from_raw).collect(),
            },
            capabilities: if are_in_force {
                capabilities
            } else {
                CapabilitySet::empty()
            },
            is_host_root: false,
            pid,
        })
    }

    pub(crate) fn with(&self, more: CapabilitySet) -> Self {
        Self {
            capabilities: self.capabilities | more,
            ..self.clone()
        }
    }

    pub(crate) fn without(&self, less: CapabilitySet) -> Self {
        Self {
            capabilities: self.capabilities - less,
            ..self.clone()
        }
    }

    /// Does `work` as `other`, and then goes on as this caller.
    pub(crate) fn switching_to<T>(&self, other: &Self, work: impl FnOnce() -> T) -> Result<T> {
        let done = other.assume().map(|()| work());
        self.assume().and(done)
    }

    /// Makes this thread act as the caller, until it assumes another.
    pub(crate) fn assume(&self) -> Result<()> {
        let before = ASSUMED.take();
        let has_ids = before
            .as_ref()
            .is_some_and(|before| before.identity == self.identity);
        if !has_ids {
            // The real and saved ids stay root's, so that the thread can change again.
            let Identity { uid, gid, groups } = &self.identity;
            set_effective(TO_CHANGE_IDS)?;
            thread::set_thread_groups(groups)?;
            thread::set_thread_res_gid(Gid::ROOT, Gid::from_raw(*gid), Gid::ROOT)?;
            thread::set_thread_res_uid(Uid::ROOT, Uid::from_raw(*uid), Uid::ROOT)?;
        }
        if !has_ids || before.is_some_and(|before| before.capabilities != self.capabilities) {
            set_effective(self.capabilities)?;
        }
        ASSUMED.set(Some(self.clone()));
        Ok(())
    }
}

fn set_effective(effective: CapabilitySet) -> Result<()> {
    let held = thread::capabilities(None)?;
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: effective & held.permitted,
            ..held
        },
    )
}

/// The filesystem below applies it, since a default ACL there overrides it.
pub(crate) fn set_umask(umask: u32) -> Result<()> {
    if !HAS_OWN_UMASK.get() {
        unshare(CloneFlags::CLONE_FS).map_err(from_nix)?;
        HAS_OWN_UMASK.set(true);
    }
    rustix::process::umask(Mode::from_raw_mode(umask));
    Ok(())
}

/// Empty for a caller that has gone, which then has no groups and no capabilities.
pub(crate) fn read_proc(pid: u32, name: &str) -> Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    // Through `take`, which does not ask for the file's size first.
    let read = File::open(format!("/proc/{pid}/{name}"))
        .and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    match read.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
        Ok(_) | Err(Errno::NOENT | Errno::SRCH) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) => Err(error),
    }
}

/// Any user has all capabilities in a user namespace of its own making, but only one id there.
fn has_all_ids(uid_map: &str, mapping: &IdMapping) -> bool {
    id_map::parse(uid_map).is_ok_and(|spans| spans == mapping.uids)
}

//! Mounting the layer above a volume, and taking it away.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use cri_shim_agent::userns::layers::FILESYSTEM;
use nix::mount::MsFlags;
use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, OpenTreeFlags, UnmountFlags, mount_change, open_tree};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::caller::{OVER_FILES, TO_CHANGE_IDS};
use crate::server::{Handover, Mounted, Settings, start};

pub const DEVICE: &str = "/dev/fuse";

/// All that a layer keeps. It raises `SYS_ADMIN` only to pass a file through and to sweep, and
/// `SYS_PTRACE` only to read which system call a caller is in, and what it maps.
pub const CAPABILITIES: CapabilitySet = OVER_FILES
    .union(TO_CHANGE_IDS)
    .union(CapabilitySet::SYS_ADMIN)
    .union(CapabilitySet::SYS_PTRACE);

/// Shows `source` at the mount point, with its owners shifted by the mapping.
///
/// It drops capabilities, so it must run before any other thread starts.
pub(crate) fn mount(source: &Path, settings: Settings) -> io::Result<Mounted> {
    confine()?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&settings.shared_dir)?;
    let root = copy_mounts(source)?;
    let kind = FileType::from_raw_mode(fs::fstat(&root)?.st_mode);
    let flags = flags_above(fs::fstatvfs(&root)?.f_flag);
    let device = File::options().read(true).write(true).open(DEVICE);
    let device =
        device.map_err(|error| io::Error::new(error.kind(), format!("{DEVICE}: {error}")))?;
    // Without `default_permissions`: a server that squashes all users, or has ACLs of its own,
    // allows what the mode does not show.
    let options = format!(
        "fd={},rootmode={:o},user_id=0,group_id=0,allow_other",
        device.as_raw_fd(),
        kind.as_raw_mode()
    );
    match kind {
        FileType::Directory => std::fs::create_dir(&settings.mount_point)?,
        FileType::RegularFile => drop(File::create_new(&settings.mount_point)?),
        _ => {
            return Err(io::Error::other(
                "it is neither a directory nor a regular file",
            ));
        }
    }
    nix::mount::mount(
        Some("cri-shim"),
        &settings.mount_point,
        Some(FILESYSTEM),
        flags,
        Some(&*options),
    )?;
    start(Handover {
        root,
        device: device.into(),
        flags,
        settings,
    })
}

fn confine() -> io::Result<()> {
    let held = thread::capabilities(None)?.permitted & CAPABILITIES;
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: held,
            permitted: held,
            inheritable: CapabilitySet::empty(),
        },
    )?;
    thread::set_no_new_privs(true)?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let all = Rlimit {
        current: maximum,
        maximum,
    };
    Ok(setrlimit(Resource::Nofile, all)?)
}

/// A descriptor in the kubelet's own mount would make its `umount` fail with EBUSY.
fn copy_mounts(source: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let original = fs::openat2(CWD, source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let copy = open_tree(original, "", flags)?;
    // A busy peer would keep a mount within the volume from being unmounted, too.
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    match mount_change(format!("/proc/self/fd/{}", copy.as_raw_fd()), private) {
        // Some kernels of mid-2025 refuse this for a detached mount.
        Ok(()) | Err(Errno::INVAL) => Ok(copy),
        Err(error) => Err(error.into()),
    }
}

fn flags_above(below: StatVfsMountFlags) -> MsFlags {
    let mut flags = MsFlags::MS_NODEV;
    for (kept, flag) in [
        (StatVfsMountFlags::RDONLY, MsFlags::MS_RDONLY),
        (StatVfsMountFlags::NOSUID, MsFlags::MS_NOSUID),
        (StatVfsMountFlags::NOEXEC, MsFlags::MS_NOEXEC),
    ] {
        flags.set(flag, below.contains(kept));
    }
    flags
}

/// Aborts the layer's connection, so that every call that waits for it fails, even if its process
/// cannot die. It is no error if nothing is mounted there.
pub(crate) fn unmount(mount_point: &Path) -> io::Result<()> {
    let flags = UnmountFlags::FORCE | UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
    match rustix::mount::unmount(mount_point, flags) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

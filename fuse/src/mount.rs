//! Mounting the layer, and running it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use cri_shim_agent::userns::IdMapping;
use fuser::{Config, INodeNo, Session, SessionACL};
use nix::mount::MsFlags;
use rustix::fs::{self, CWD, Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{FsPickFlags, UnmountFlags, fsconfig_reconfigure, fspick};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::caller::{OVER_FILES, TO_CHANGE_IDS};
use crate::node::{Key, Node, Place, glance, kind_of};
use crate::nodes::Nodes;
use crate::protocol::Protocol;
use crate::volume::Volume;

pub const DEVICE: &str = "/dev/fuse";

/// All that a layer keeps. `SYS_ADMIN` is raised only to pass a file through, and to prune.
pub const CAPABILITIES: CapabilitySet = OVER_FILES
    .union(TO_CHANGE_IDS)
    .union(CapabilitySet::SYS_ADMIN);

/// As many requests as this can wait for the server at once.
const THREADS: usize = 16;

/// A layer that the kernel has greeted, and whose requests wait for [`Mounted::serve`].
pub struct Mounted(Session<Protocol>);

/// Shows `source` at `mount_point`, with its owners shifted by `mapping`. The file `nested_names`
/// is read whenever it is needed; see the field of that name.
///
/// It drops capabilities, so it must run before any other thread starts.
pub fn mount(
    source: &Path,
    mount_point: &Path,
    mapping: IdMapping,
    nested_names: &Path,
) -> io::Result<Mounted> {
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
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )?;

    let how = fs::ResolveFlags::NO_SYMLINKS;
    let below = fs::openat2(
        CWD,
        source,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        how,
    )?;
    let (found, flags_below) = (glance(&below, "".as_ref())?, fs::fstatvfs(&below)?.f_flag);
    match kind_of(&found) {
        fs::FileType::Directory => std::fs::create_dir(mount_point)?,
        fs::FileType::RegularFile => drop(File::create_new(mount_point)?),
        _ => {
            return Err(io::Error::other(
                "it is neither a directory nor a regular file",
            ));
        }
    }
    let mut flags = MsFlags::MS_NODEV;
    flags.set(
        MsFlags::MS_RDONLY,
        flags_below.contains(StatVfsMountFlags::RDONLY),
    );
    flags.set(
        MsFlags::MS_NOSUID,
        flags_below.contains(StatVfsMountFlags::NOSUID),
    );
    flags.set(
        MsFlags::MS_NOEXEC,
        flags_below.contains(StatVfsMountFlags::NOEXEC),
    );
    let device = File::options().read(true).write(true).open(DEVICE);
    let device =
        device.map_err(|error| io::Error::new(error.kind(), format!("{DEVICE}: {error}")))?;
    // Without `default_permissions`: a server that squashes all users, or has ACLs of its own,
    // allows what the mode does not show.
    let options = format!(
        "fd={},rootmode={:o},user_id=0,group_id=0,allow_other",
        device.as_raw_fd(),
        kind_of(&found).as_raw_mode()
    );
    nix::mount::mount(
        Some("cri-shim"),
        mount_point,
        Some(cri_shim_agent::userns::layers::FILESYSTEM),
        flags,
        Some(&*options),
    )?;

    let root = Node::new(INodeNo::ROOT, 0, Key::of(&found), kind_of(&found));
    root.state().place = Place::Held(Arc::new(below));
    let volume = Arc::new(Volume {
        mapping,
        mount_point: mount_point.into(),
        nested_names: nested_names.into(),
        root_device: root.key.device,
        is_nosuid: flags.contains(MsFlags::MS_NOSUID),
        is_read_only: flags.contains(MsFlags::MS_RDONLY),
        nodes: Mutex::new(Nodes::new(root)),
        files: Default::default(),
        listings: Default::default(),
        locks: Default::default(),
        closing: Default::default(),
        retrying: Default::default(),
        has_passthrough: OnceLock::new(),
        kernel: OnceLock::new(),
    });
    let mut config = Config::default();
    config.n_threads = Some(THREADS);
    let session = Session::from_fd(
        Protocol(Arc::clone(&volume)),
        device.into(),
        SessionACL::All,
        config,
    )?;
    volume.kernel.get_or_init(|| session.notifier());
    Ok(Mounted(session))
}

impl Mounted {
    /// Returns when nothing has the layer mounted any more.
    pub fn serve(self) -> io::Result<()> {
        self.0.run()
    }
}

/// It is no error if nothing is mounted there.
pub fn unmount(mount_point: &Path) -> io::Result<()> {
    match rustix::mount::unmount(mount_point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A remount that changes nothing. It is the one way to drop a filesystem's unused dentries that
/// leaves working directories and mounts alone.
pub(crate) fn reconfigure(mount_point: &Path) -> crate::Result<()> {
    fsconfig_reconfigure(fspick(CWD, mount_point, FsPickFlags::FSPICK_CLOEXEC)?)
}

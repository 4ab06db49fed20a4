//! Running the layer on a connection that is mounted.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{io, thread};

use cri_shim_agent::userns::IdMapping;
use fuser::{Config, INodeNo, Session, SessionACL};
use nix::mount::MsFlags;
use rustix::thread::CapabilitySet;

use crate::below::Found;
use crate::caller::Caller;
use crate::kernel::Kernel;
use crate::leases::Leases;
use crate::lock;
use crate::node::Node;
use crate::nodes::Nodes;
use crate::protocol::Protocol;
use crate::volume::Volume;
use crate::workers::Workers;

/// What a layer is told, besides its volume.
pub(crate) struct Settings {
    /// It must not exist yet.
    pub(crate) mount_point: PathBuf,
    pub(crate) mapping: IdMapping,
    /// A file that holds, between NUL bytes, the names on the way to the pod's mounts within this
    /// volume. It may be missing, and it grows while the layer runs.
    pub(crate) nested_names: PathBuf,
    /// A directory for lock files, which all layers of the node share and only root can enter.
    pub(crate) shared_dir: PathBuf,
}

/// A layer that is mounted, and has not yet answered the kernel's greeting.
pub(crate) struct Handover {
    /// An `O_PATH` descriptor of the volume, in a detached copy of its mounts. It must stay open:
    /// without it the kernel makes no automount there, such as NFS needs to cross into an export.
    pub(crate) root: OwnedFd,
    /// The connection, an open `/dev/fuse`.
    pub(crate) device: OwnedFd,
    /// Those of the layer's own mount.
    pub(crate) flags: MsFlags,
    pub(crate) settings: Settings,
}

/// A layer that the kernel has greeted, and whose requests wait for [`Mounted::serve`].
pub(crate) struct Mounted {
    session: Session<Protocol>,
    volume: &'static Volume,
}

pub(crate) fn start(handover: Handover) -> io::Result<Mounted> {
    let settings = handover.settings;
    let found = Found::new(handover.root, None)?;
    let root = Node::new(INodeNo::ROOT, 0, found.key, found.filesystem);
    root.hold(Arc::clone(&found.fd));
    // A process serves one volume, until it ends.
    let volume = &*Box::leak(Box::new(Volume {
        mapping: settings.mapping,
        nested_names: settings.nested_names,
        root_device: found.key.device,
        is_nosuid: handover.flags.contains(MsFlags::MS_NOSUID),
        is_read_only: handover.flags.contains(MsFlags::MS_RDONLY),
        kernel: Kernel::new(settings.mount_point),
        workers: Workers::new()?,
        nodes: Mutex::new(Nodes::new(root)),
        files: Default::default(),
        listings: Default::default(),
        leases: Leases::open(&settings.shared_dir)?,
        mappable: Default::default(),
        closed_but_mapped: Default::default(),
        is_checking_locks: Default::default(),
        waiters: Default::default(),
        retries: Default::default(),
        sweeps: Default::default(),
    }));
    // The default is the one reading thread that `workers` counts on.
    let config = Config::default();
    let session = Session::from_fd(Protocol(volume), handover.device, SessionACL::All, config)?;
    volume.kernel.notifier.get_or_init(|| session.notifier());
    Ok(Mounted { session, volume })
}

impl Mounted {
    /// Returns when nothing has the layer mounted any more.
    pub(crate) fn serve(self) -> io::Result<()> {
        let volume = self.volume;
        let sweeper = thread::Builder::new().name("sweeper".into());
        sweeper.spawn(move || sweep(volume))?;
        self.session.run()
    }
}

fn sweep(volume: &'static Volume) -> ! {
    loop {
        volume.sweeps.wait_until_due();
        volume.retries.expire();
        volume.check_mapped_locks();
        // What is left is tried again at the next sweep.
        let _ = volume.sweep_originals(&Caller::root(CapabilitySet::empty()));
        if !lock(&volume.nodes).is_empty() {
            // It fails only while the layer is being unmounted.
            let _ = volume.kernel.forget_unused();
        }
    }
}

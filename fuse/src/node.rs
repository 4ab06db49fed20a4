//! One file that the kernel knows of, and the way to it below.
//!
//! A node stands for one file for as long as it lives. A request on it reaches that file, or fails
//! with ESTALE, at which the kernel looks the path up anew.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use fuser::{BackingId, INodeNo};
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

use crate::below::{Directory, Fd, Filesystem, Found, Key};
use crate::lock_table::LockTable;
use crate::originals::Originals;
use crate::{Result, lock};

pub(crate) struct Node {
    pub(crate) id: INodeNo,
    pub(crate) generation: u64,
    pub(crate) key: Key,
    pub(crate) filesystem: Filesystem,
    place: Mutex<Place>,
    pub(crate) opens: Mutex<Opens>,
    pub(crate) locks: Mutex<LockTable>,
    pub(crate) originals: Mutex<Originals>,
    /// The kernel may have some of the file in this layer's own page cache.
    pub(crate) has_pages: AtomicBool,
    /// The size that the kernel has last heard of.
    pub(crate) told_size: AtomicU64,
}

enum Place {
    /// An `O_PATH` descriptor, which also keeps the inode number from being used again.
    Held(Fd),
    /// NFS would keep a file that is held as `.nfsXXXX` after its removal. So there it is found
    /// again by its name, and known by its handle.
    Named {
        parent: Directory,
        name: OsString,
        /// See [`crate::retries`].
        pin: Weak<OwnedFd>,
        /// These are kept only for a FIFO, which the kernel opens without telling the layer.
        last_attributes: Option<Box<Statx>>,
    },
    Nowhere,
}

/// The open files of one node.
#[derive(Default)]
pub(crate) struct Opens {
    pub(crate) files: Vec<Fd>,
    /// How many of them execve has opened.
    pub(crate) running: usize,
    /// How many of them can change pages in this layer's own page cache through a mapping.
    pub(crate) mapping_writers: usize,
    /// The kernel wants all or none of them passed through, to one file.
    pub(crate) backing: Option<Arc<BackingId>>,
    /// One of them, now or earlier, could be mapped by passthrough.
    pub(crate) may_be_mapped: bool,
}

impl Node {
    pub(crate) fn new(id: INodeNo, generation: u64, key: Key, filesystem: Filesystem) -> Arc<Self> {
        Arc::new(Self {
            id,
            generation,
            key,
            filesystem,
            place: Mutex::new(Place::Nowhere),
            opens: Mutex::default(),
            locks: Mutex::default(),
            originals: Mutex::default(),
            has_pages: AtomicBool::new(false),
            told_size: AtomicU64::new(0),
        })
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.key.kind)
    }

    /// Whether a mapping can change its pages in this layer's own page cache.
    pub(crate) fn is_mappable(&self) -> bool {
        lock(&self.opens).mapping_writers > 0
    }

    pub(crate) fn hold(&self, fd: Fd) {
        // SMB and many FUSE servers work by path, and the newest descriptor has the current one.
        let older = std::mem::replace(&mut *lock(&self.place), Place::Held(fd));
        drop(older);
    }

    /// Records where the file has just been found.
    pub(crate) fn place_at(&self, parent: &Directory, name: &OsStr, found: &Found, pins: bool) {
        if self.filesystem != Filesystem::Nfs || self.kind() == FileType::Directory {
            return self.hold(Arc::clone(&found.fd));
        }
        let mut place = lock(&self.place);
        let pin = match &*place {
            Place::Held(_) => return,
            _ if pins => Arc::downgrade(&found.fd),
            Place::Named { pin, .. } => pin.clone(),
            Place::Nowhere => Weak::new(),
        };
        *place = Place::Named {
            parent: parent.clone(),
            name: name.into(),
            pin,
            last_attributes: (self.kind() == FileType::Fifo).then(|| found.attributes.into()),
        };
    }

    /// A descriptor of this very file.
    pub(crate) fn reach(&self) -> Result<Fd> {
        let named = match &*lock(&self.place) {
            Place::Held(fd) => return Ok(Arc::clone(fd)),
            Place::Named {
                parent, name, pin, ..
            } => match pin.upgrade() {
                Some(fd) => return Ok(fd),
                None => Some((parent.clone(), name.clone())),
            },
            Place::Nowhere => None,
        };
        if let Some(open) = lock(&self.opens).files.last() {
            return Ok(Arc::clone(open));
        }
        let (parent, name) = named.ok_or(Errno::STALE)?;
        let found = parent.find(&name).map_err(stale_if_gone)?;
        let key = Key {
            is_stand_in: self.key.is_stand_in,
            ..found.key
        };
        (key == self.key).then_some(found.fd).ok_or(Errno::STALE)
    }

    pub(crate) fn directory(&self) -> Result<Directory> {
        Ok(Directory {
            fd: self.reach()?,
            filesystem: self.filesystem,
            mount: self.key.mount,
        })
    }

    pub(crate) fn last_attributes(&self) -> Option<Statx> {
        match &*lock(&self.place) {
            Place::Named {
                last_attributes, ..
            } => last_attributes.as_deref().copied(),
            _ => None,
        }
    }
}

/// Makes a file that has gone since its lookup stale, as its name may lead to another by now.
pub(crate) fn stale_if_gone(error: Errno) -> Errno {
    if error == Errno::NOENT {
        Errno::STALE
    } else {
        error
    }
}

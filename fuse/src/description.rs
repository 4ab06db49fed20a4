//! An open file description below.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::{Arc, PoisonError, RwLock};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, ReadWriteFlags};

use crate::Result;
use crate::below::{Fd, path_of};

/// The flags of an open above that the open below gets.
pub(crate) const PASSED_ON: OFlags = OFlags::RWMODE
    .union(OFlags::APPEND)
    .union(OFlags::TRUNC)
    .union(OFlags::SYNC)
    .union(OFlags::DIRECT)
    .union(OFlags::NOATIME);
/// `F_SETFL` changes these without a request. Each read and write says how they stand.
const CHANGEABLE: OFlags = OFlags::APPEND.union(OFlags::DIRECT);
/// `O_DIRECT` needs a buffer that is aligned to this.
const ALIGNMENT: usize = 4096;

pub(crate) struct Description {
    pub(crate) fd: Fd,
    access_mode: OFlags,
    /// Those of [`CHANGEABLE`] that `fd` has now.
    status: RwLock<OFlags>,
}

fn aligned(room: &mut Vec<u8>, length: usize) -> &mut [u8] {
    *room = vec![0; length + ALIGNMENT];
    let start = room.as_ptr().align_offset(ALIGNMENT);
    &mut room[start..start + length]
}

impl Description {
    pub(crate) fn new(fd: OwnedFd, flags: OFlags) -> Arc<Self> {
        Arc::new(Self {
            fd: Arc::new(fd),
            access_mode: flags & OFlags::RWMODE,
            status: RwLock::new(flags & CHANGEABLE),
        })
    }

    /// Opens the very file that `found` stands for.
    pub(crate) fn open(found: &OwnedFd, flags: OFlags) -> Result<Arc<Self>> {
        let flags = flags & PASSED_ON | OFlags::CLOEXEC;
        let fd = fs::open(path_of(found), flags, Mode::empty())?;
        Ok(Self::new(fd, flags))
    }

    pub(crate) fn duplicate_open(&self) -> Result<Arc<Self>> {
        Self::open(&self.fd, self.access_mode)
    }

    pub(crate) fn is_readable(&self) -> bool {
        [OFlags::RDONLY, OFlags::RDWR].contains(&self.access_mode)
    }

    pub(crate) fn is_writable(&self) -> bool {
        [OFlags::WRONLY, OFlags::RDWR].contains(&self.access_mode)
    }

    /// Does `work` while the flags in `mask` stand as they do in `flags`.
    pub(crate) fn with_flags<T>(
        &self,
        flags: OFlags,
        mask: OFlags,
        work: impl FnOnce(&OwnedFd) -> Result<T>,
    ) -> Result<T> {
        let status = self.status.read().unwrap_or_else(PoisonError::into_inner);
        if *status & mask == flags & mask {
            return work(&self.fd);
        }
        drop(status);
        let mut status = self.status.write().unwrap_or_else(PoisonError::into_inner);
        fs::fcntl_setfl(&self.fd, (fs::fcntl_getfl(&self.fd)? - mask) | flags & mask)?;
        *status = (*status - mask) | flags & mask;
        work(&self.fd)
    }

    /// It fills the buffer if it can, since to the kernel a short read means the end of the file.
    pub(crate) fn read<'a>(
        &self,
        offset: u64,
        length: usize,
        flags: OFlags,
        room: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let buffer = aligned(room, length);
        let mut filled = 0;
        self.with_flags(flags, OFlags::DIRECT, |fd| {
            while filled < length {
                let count = rustix::io::pread(fd, &mut buffer[filled..], offset + filled as u64)?;
                filled += count;
                if count == 0 || flags.contains(OFlags::DIRECT) {
                    break;
                }
            }
            Ok(())
        })?;
        Ok(&buffer[..filled])
    }

    /// NFS 4 fails every read with EIO once a lock that was taken through this description is lost.
    /// So does a `soft` mount while its server is silent, but then `statfs` fails too.
    pub(crate) fn has_lost_a_lock(&self) -> bool {
        let is_refused = || self.ask_server() == Err(Errno::IO);
        is_refused() && fs::fstatfs(&self.fd).is_ok() && is_refused()
    }

    /// Reads a byte past the client's cache.
    fn ask_server(&self) -> Result<()> {
        let mut room = Vec::new();
        self.with_flags(OFlags::DIRECT, CHANGEABLE, |fd| {
            rustix::io::pread(fd, aligned(&mut room, 1), 0).map(drop)
        })
    }

    pub(crate) fn write(&self, offset: u64, data: &[u8], flags: OFlags) -> Result<usize> {
        let mut room = Vec::new();
        let data = if flags.contains(OFlags::DIRECT) {
            let copy = aligned(&mut room, data.len());
            copy.copy_from_slice(data);
            copy
        } else {
            data
        };
        // The kernel leaves it to the layer to make a synchronous write so.
        let mut how = ReadWriteFlags::empty();
        let has = |flag: i32| flags.bits() & flag.cast_unsigned() == flag.cast_unsigned();
        how.set(ReadWriteFlags::DSYNC, has(nix::libc::O_DSYNC));
        how.set(ReadWriteFlags::SYNC, has(nix::libc::O_SYNC));
        self.with_flags(flags, CHANGEABLE, |fd| {
            rustix::io::pwritev2(fd, &[IoSlice::new(data)], offset, how)
        })
    }
}

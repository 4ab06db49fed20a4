//! Finding files on the mount below, and telling them apart.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use name_to_handle_at::{AT_EMPTY_PATH, name_to_handle_at};
use rustix::fs::{
    self, Access, AtFlags, CWD, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags,
};
use rustix::io::Errno;

use crate::Result;

pub(crate) type Fd = Arc<OwnedFd>;

const ONLY_PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// The kinds of filesystem that the layer has to treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filesystem {
    Nfs,
    Smb,
    Fuse,
    /// One on this node's own disk or memory.
    Local,
    Other,
}

/// What makes a file that file. An inode number alone does not: a server gives it to the next file
/// at once, and two subvolumes of one export both have it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    /// Two mounts may show one file with different rights.
    pub(crate) mount: u64,
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) kind: u32,
    /// A digest of the file's handle, or on SMB, which has none, of its time of birth. Elsewhere
    /// the number cannot be used again while the layer holds the file.
    pub(crate) incarnation: u64,
    /// It is a second inode for the file, for callers who may not use the first.
    pub(crate) is_stand_in: bool,
}

/// A file that has been found, but not opened.
pub(crate) struct Found {
    pub(crate) fd: Fd,
    /// These are as the client below has cached them.
    pub(crate) attributes: Statx,
    pub(crate) filesystem: Filesystem,
    pub(crate) key: Key,
}

/// A directory in which a request works.
#[derive(Clone)]
pub(crate) struct Directory {
    pub(crate) fd: Fd,
    pub(crate) filesystem: Filesystem,
    pub(crate) mount: u64,
}

impl Filesystem {
    fn of(file: impl AsFd) -> Result<Self> {
        const NFS: u32 = 0x6969;
        const CIFS: u32 = 0xff53_4d42;
        const SMB2: u32 = 0xfe53_4d42;
        const FUSE: u32 = 0x6573_5546;
        const EXT4: u32 = 0xef53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683e;
        const F2FS: u32 = 0xf2f5_2010;
        const ZFS: u32 = 0x2fc1_2fc1;
        const TMPFS: u32 = 0x0102_1994;
        const RAMFS: u32 = 0x8584_58f6;
        Ok(match u32::try_from(fs::fstatfs(file)?.f_type) {
            Ok(NFS) => Self::Nfs,
            Ok(CIFS | SMB2) => Self::Smb,
            Ok(FUSE) => Self::Fuse,
            Ok(EXT4 | XFS | BTRFS | F2FS | ZFS | TMPFS | RAMFS) => Self::Local,
            _ => Self::Other,
        })
    }

    /// Passthrough opens each file below a second time. A FUSE server may take that for a second
    /// writer, and SMB would repeat an exclusive create, so only these are known to bear it.
    pub(crate) fn bears_passthrough(self) -> bool {
        matches!(self, Self::Nfs | Self::Local)
    }

    /// Its server sees a `flock` as a byte-range lock, and judges I/O by the locks of the open file
    /// that it comes through.
    pub(crate) fn ties_io_to_locks(self) -> bool {
        matches!(self, Self::Nfs | Self::Smb)
    }

    fn incarnation(self, file: &OwnedFd, attributes: &Statx) -> u64 {
        let mut digest = DefaultHasher::new();
        match self {
            Self::Nfs | Self::Fuse => {
                // A FUSE server may have declined to give handles.
                if let Ok((handle, _)) = name_to_handle_at(file, "".as_ref(), AT_EMPTY_PATH) {
                    handle.handle.hash(&mut digest);
                }
            }
            Self::Smb => {
                let birth = attributes.stx_btime;
                (birth.tv_sec, birth.tv_nsec).hash(&mut digest);
            }
            Self::Local | Self::Other => {}
        }
        digest.finish()
    }
}

impl Found {
    /// `beside` is a directory that is likely to be on the same mount, which saves a question to
    /// the server.
    pub(crate) fn new(fd: OwnedFd, beside: Option<&Directory>) -> Result<Self> {
        let attributes = glance(&fd)?;
        let filesystem = match beside {
            Some(directory) if directory.mount == attributes.stx_mnt_id => directory.filesystem,
            _ => Filesystem::of(&fd)?,
        };
        let key = Key {
            mount: attributes.stx_mnt_id,
            device: fs::makedev(attributes.stx_dev_major, attributes.stx_dev_minor),
            inode: attributes.stx_ino,
            kind: kind_of(&attributes).as_raw_mode(),
            incarnation: filesystem.incarnation(&fd, &attributes),
            is_stand_in: false,
        };
        Ok(Self {
            fd: Arc::new(fd),
            attributes,
            filesystem,
            key,
        })
    }

    pub(crate) fn kind(&self) -> FileType {
        kind_of(&self.attributes)
    }
}

impl Directory {
    /// It opens nothing, and follows no link.
    pub(crate) fn find(&self, name: &OsStr) -> Result<Found> {
        let find = |flags| fs::openat(&self.fd, plain(name)?, flags, Mode::empty());
        let found = Found::new(find(ONLY_PATH | OFlags::NOFOLLOW)?, Some(self))?;
        let flags = found.attributes.stx_attributes;
        if !flags.contains(StatxAttributes::AUTOMOUNT) {
            return Ok(found);
        }
        // NFS crosses into another export only for a caller that asks for a directory.
        let crossed = find(ONLY_PATH | OFlags::NOFOLLOW | OFlags::DIRECTORY)?;
        Found::new(crossed, Some(self))
    }

    /// The file that has just been made here, and is open.
    pub(crate) fn find_made(&self, open: &OwnedFd) -> Result<Found> {
        let path_only = fs::open(path_of(open), ONLY_PATH, Mode::empty())?;
        Found::new(path_only, Some(self))
    }
}

/// The kernel sends no other. This makes sure that no request leaves the volume.
pub(crate) fn plain(name: &OsStr) -> Result<&OsStr> {
    let is_plain =
        !matches!(name.as_bytes(), b"" | b"." | b"..") && !name.as_bytes().contains(&b'/');
    is_plain.then_some(name).ok_or(Errno::INVAL)
}

pub(crate) fn kind_of(attributes: &Statx) -> FileType {
    FileType::from_raw_mode(attributes.stx_mode.into())
}

pub(crate) fn stat(file: impl AsFd, wanted: StatxFlags) -> Result<Statx> {
    fs::statx(file, "", AtFlags::EMPTY_PATH, wanted)
}

/// The attributes that the client below has, without a question to its server.
pub(crate) fn glance(file: impl AsFd) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    fs::statx(file, "", flags, wanted)
}

/// Checks the access of the identity that this thread has taken on.
pub(crate) fn access(file: impl AsFd, wanted: Access) -> Result<()> {
    fs::accessat(CWD, path_of(file), wanted, AtFlags::EACCESS)
}

/// A path that leads to this very file, and no further if it is a symbolic link.
pub(crate) fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

#[cfg(test)]
impl Key {
    pub(crate) fn for_test(inode: u64) -> Self {
        Self {
            mount: 1,
            device: 7,
            inode,
            kind: FileType::RegularFile.as_raw_mode(),
            incarnation: 0,
            is_stand_in: false,
        }
    }
}

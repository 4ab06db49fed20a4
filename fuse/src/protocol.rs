//! Takes each of the kernel's requests to its work, and the result back.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, FileHandle, Filesystem, FopenFlags, INodeNo,
    InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::{
    self, Access, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, SeekFrom,
    XattrFlags,
};
use rustix::io::Errno;

use crate::attributes::{Changes, ttl};
use crate::caller::{Caller, set_umask};
use crate::locks::{Lock, Wanted};
use crate::names::Entry;
use crate::node::path_of;
use crate::volume::Volume;
use crate::{Result, lock};

/// Without these, locks would stay on this node, and `O_TRUNC` and the umask would act twice.
const REQUIRED: InitFlags = InitFlags::FUSE_POSIX_LOCKS
    .union(InitFlags::FUSE_FLOCK_LOCKS)
    .union(InitFlags::FUSE_ATOMIC_O_TRUNC)
    .union(InitFlags::FUSE_DONT_MASK)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_AUTO_INVAL_DATA);
const WELCOME: InitFlags = InitFlags::FUSE_PARALLEL_DIROPS
    .union(InitFlags::FUSE_DO_READDIRPLUS)
    .union(InitFlags::FUSE_READDIRPLUS_AUTO)
    .union(InitFlags::FUSE_ASYNC_DIO)
    .union(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP)
    .union(InitFlags::FUSE_PASSTHROUGH);
const LARGEST_WRITE: u32 = 1 << 20;

pub(crate) struct Protocol(pub(crate) Arc<Volume>);

/// Answers `$reply` with the error, or else with `$ok`.
macro_rules! answer {
    ($reply:ident, $result:expr) => {
        answer!($reply, $result, () => $reply.ok())
    };
    ($reply:ident, $result:expr, $value:pat => $ok:expr) => {
        match $result {
            Ok($value) => $ok,
            Err(error) => $reply.error(errno(error)),
        }
    };
}

/// After ENOSYS the kernel would stop asking, and take every later fsync for a success.
fn errno(error: Errno) -> fuser::Errno {
    let error = if error == Errno::NOSYS {
        Errno::OPNOTSUPP
    } else {
        error
    };
    fuser::Errno::from_i32(error.raw_os_error())
}

fn entry(reply: ReplyEntry, result: Result<Entry>) {
    answer!(reply, result, entry => reply.entry_with_ttls(&entry.attr_ttl, &entry.name_ttl, &entry.attr, entry.generation));
}

fn xattr(reply: ReplyXattr, size: u32, read: impl FnOnce(&mut [u8]) -> Result<usize>) {
    let mut value = vec![0; size as usize];
    answer!(reply, read(&mut value), length => match size {
        0 => reply.size(count(length)),
        _ => reply.data(&value[..length]),
    });
}

fn count(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags.cast_unsigned())
}

impl Protocol {
    /// Does `work` as the one who has made the request.
    fn as_caller<T>(
        &self,
        request: &Request,
        work: impl FnOnce(&Volume, &Caller) -> Result<T>,
    ) -> Result<T> {
        let volume = &*self.0;
        let need_pruning = lock(&volume.nodes).need_pruning();
        if need_pruning {
            // It is tried again once more files have come.
            let _ = volume.prune();
        }
        let caller = Caller::of(request, &volume.mapping)?;
        caller.assume()?;
        let result = work(volume, &caller);
        if result.as_ref().is_err_and(|&error| error == Errno::STALE) {
            volume.retrying.add(caller.pid);
        }
        result
    }

    /// The same, with a path to the file.
    fn on_path<T>(
        &self,
        request: &Request,
        id: INodeNo,
        work: impl FnOnce(String) -> Result<T>,
    ) -> Result<T> {
        self.as_caller(request, |volume, _| {
            let file = volume.node(id)?.reach()?;
            work(path_of(&file))
        })
    }

    fn create_file(
        &self,
        request: &Request,
        place: (INodeNo, Option<&OsStr>),
        (mode, umask): (u32, u32),
        flags: i32,
        reply: ReplyCreate,
    ) {
        let created = self.as_caller(request, |volume, caller| {
            set_umask(umask)?;
            volume.create(
                caller,
                place,
                open_flags(flags),
                Mode::from_raw_mode(mode),
                &|file| reply.open_backing(file),
            )
        });
        answer!(reply, created, (entry, opened) => match &opened.backing {
            Some(backing) => reply.created_passthrough(&entry.ttl(), &entry.attr, entry.generation, opened.handle, opened.flags, backing),
            None => reply.created(&entry.ttl(), &entry.attr, entry.generation, opened.handle, opened.flags),
        });
    }

    fn lock(
        &self,
        request: &Request,
        handle: FileHandle,
        wanted: Wanted,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        answer!(reply, self.0.files.get(handle), file => {
            self.0.lock(file, wanted, waits.then(|| request.request_id()), |taken| answer!(reply, taken));
        });
    }
}

impl Filesystem for Protocol {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let welcome = WELCOME & config.capabilities();
        let lacking = |flags| io::Error::other(format!("this kernel's FUSE lacks {flags:?}"));
        config
            .add_capabilities(REQUIRED | welcome)
            .map_err(lacking)?;
        // The crate refuses only values outside the protocol's limits.
        let _ = (
            config.set_max_write(LARGEST_WRITE),
            config.set_max_background(64),
            config.set_max_stack_depth(1),
        );
        self.0
            .has_passthrough
            .get_or_init(|| welcome.contains(InitFlags::FUSE_PASSTHROUGH));
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> std::result::Result<(), fuser::Errno> {
        self.0.locks.interrupt(request);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = self.as_caller(request, |volume, caller| {
            volume.look_up(caller, &volume.parent(parent)?, name)
        });
        entry(reply, found.map_err(|error| self.0.harmless(error, name)));
    }

    fn forget(&self, _: &Request, id: INodeNo, lookups: u64) {
        let forgotten = lock(&self.0.nodes).forget(id, lookups);
        drop(forgotten);
    }

    fn getattr(
        &self,
        request: &Request,
        id: INodeNo,
        handle: Option<FileHandle>,
        reply: ReplyAttr,
    ) {
        let found = match handle.and_then(|handle| self.0.in_use(handle).ok().map(|_| handle)) {
            Some(handle) => self.0.size(handle),
            None => self.as_caller(request, |volume, _| volume.attributes(id)),
        };
        answer!(reply, found, attr => reply.attr(&ttl(&attr), &attr));
    }

    fn setattr(
        &self,
        request: &Request,
        id: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changes = Changes {
            mode,
            uid,
            gid,
            size,
            atime,
            mtime,
            handle,
        };
        let changed = self.as_caller(request, |volume, _| volume.change(id, &changes));
        answer!(reply, changed, attr => reply.attr(&ttl(&attr), &attr));
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        let target = self.as_caller(request, |volume, _| {
            fs::readlinkat(volume.node(id)?.reach()?, "", Vec::new())
        });
        answer!(reply, target, target => reply.data(target.as_bytes()));
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let made = self.as_caller(request, |volume, caller| {
            let kind = FileType::from_raw_mode(mode);
            if matches!(kind, FileType::BlockDevice | FileType::CharacterDevice) {
                return Err(Errno::PERM);
            }
            set_umask(umask)?;
            volume.make(caller, parent, name, |dir, name| {
                fs::mknodat(dir, name, kind, Mode::from_raw_mode(mode), 0)
            })
        });
        entry(reply, made);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let made = self.as_caller(request, |volume, caller| {
            set_umask(umask)?;
            volume.make(caller, parent, name, |dir, name| {
                fs::mkdirat(dir, name, Mode::from_raw_mode(mode))
            })
        });
        entry(reply, made);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let made = self.as_caller(request, |volume, caller| {
            volume.make(caller, parent, name, |dir, name| {
                fs::symlinkat(target, dir, name)
            })
        });
        entry(reply, made);
    }

    fn link(
        &self,
        request: &Request,
        id: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        entry(
            reply,
            self.as_caller(request, |volume, caller| {
                volume.link(caller, id, parent, name)
            }),
        );
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = self.as_caller(request, |volume, caller| {
            volume.remove(caller, parent, name, AtFlags::empty())
        });
        answer!(reply, removed);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = self.as_caller(request, |volume, caller| {
            volume.remove(caller, parent, name, AtFlags::REMOVEDIR)
        });
        answer!(reply, removed);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: fuser::RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let flags = RenameFlags::from_bits_retain(flags.bits());
        let renamed = self.as_caller(request, |volume, _| {
            volume.rename((parent, name), (new_parent, new_name), flags)
        });
        answer!(reply, renamed, hidden => {
            reply.ok();
            hidden.into_iter().for_each(|(parent, name)| self.0.expire_name(parent, name));
        });
    }

    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let opened = self.as_caller(request, |volume, caller| {
            volume.open(caller, id, open_flags(flags.0), &|file| {
                reply.open_backing(file)
            })
        });
        answer!(reply, opened, opened => match &opened.backing {
            Some(backing) => reply.opened_passthrough(opened.handle, opened.flags, backing),
            None => reply.opened(opened.handle, opened.flags),
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.create_file(request, (parent, Some(name)), (mode, umask), flags, reply);
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.create_file(request, (parent, None), (mode, umask), flags, reply);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut room = Vec::new();
        let read = self
            .0
            .in_use(handle)
            .and_then(|file| file.read(offset, size as usize, &mut room));
        answer!(reply, read, data => reply.data(data));
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let appends = open_flags(flags.0).contains(OFlags::APPEND)
            && !how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let written = self
            .0
            .in_use(handle)
            .and_then(|file| file.write(offset, data, appends));
        answer!(reply, written, length => reply.written(count(length)));
    }

    fn flush(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        answer!(reply, self.0.flush(handle, owner));
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        answer!(reply, self.0.release(handle));
    }

    fn fsync(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        only_data: bool,
        reply: ReplyEmpty,
    ) {
        answer!(reply, self.0.sync(handle, only_data));
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let mode = FallocateFlags::from_bits_retain(mode.cast_unsigned());
        let done = self
            .0
            .in_use(handle)
            .and_then(|file| fs::fallocate(&file.fd, mode, offset, length));
        answer!(reply, done);
    }

    fn lseek(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let from = if whence == nix::libc::SEEK_DATA {
            SeekFrom::Data
        } else {
            SeekFrom::Hole
        };
        let found = self
            .0
            .in_use(handle)
            .and_then(|file| fs::seek(&file.fd, from(offset.cast_unsigned())));
        answer!(reply, found, offset => reply.offset(offset.cast_signed()));
    }

    fn copy_file_range(
        &self,
        _: &Request,
        _: INodeNo,
        from: FileHandle,
        mut from_offset: u64,
        _: INodeNo,
        to: FileHandle,
        mut to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let copied = self.0.files.get(from).and_then(|from| {
            let length = count(length).min(1 << 30) as usize;
            fs::copy_file_range(
                &from.fd,
                Some(&mut from_offset),
                &self.0.in_use(to)?.fd,
                Some(&mut to_offset),
                length,
            )
        });
        answer!(reply, copied, length => reply.written(count(length)));
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        _: u32,
        reply: ReplyLock,
    ) {
        let wanted = Lock {
            start,
            end,
            kind,
            pid: request.pid(),
        };
        let found = self
            .0
            .in_use(handle)
            .and_then(|file| self.0.locks.test(&file, owner, wanted));
        answer!(reply, found, lock => reply.locked(lock.start, lock.end, lock.kind, lock.pid));
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.lock(
            request,
            handle,
            Wanted::Posix(
                owner,
                Lock {
                    start,
                    end,
                    kind,
                    pid,
                },
            ),
            waits,
            reply,
        );
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: i32,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.lock(request, handle, Wanted::Flock(kind), waits, reply);
    }

    fn opendir(&self, request: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let opened = self.as_caller(request, |volume, _| volume.open_directory(id));
        answer!(reply, opened, handle => reply.opened(handle, FopenFlags::empty()));
    }

    fn readdir(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.as_caller(request, |volume, _| {
            volume.list(id, handle, offset, &mut reply)
        });
        answer!(reply, listed);
    }

    fn readdirplus(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let listed = self.as_caller(request, |volume, caller| {
            volume.list_plus(caller, id, handle, offset, &mut reply)
        });
        answer!(reply, listed);
    }

    fn fsyncdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let synced = self.as_caller(request, |volume, _| {
            fs::fsync(lock(&*volume.listings.get(handle)?).dir.fd()?)
        });
        answer!(reply, synced);
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        answer!(reply, self.0.listings.remove(handle).map(drop));
    }

    fn statfs(&self, request: &Request, id: INodeNo, reply: ReplyStatfs) {
        answer!(reply, self.on_path(request, id, fs::statvfs), found => {
            let [block, name, fragment] = [found.f_bsize, found.f_namemax, found.f_frsize].map(count);
            reply.statfs(found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree, block, name, fragment);
        });
    }

    fn access(&self, request: &Request, id: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let wanted = Access::from_bits_truncate(mask.bits().cast_unsigned());
        let allowed = self.on_path(request, id, |path| {
            fs::accessat(CWD, path, wanted, AtFlags::EACCESS)
        });
        answer!(reply, allowed);
    }

    fn getxattr(&self, request: &Request, id: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        xattr(reply, size, |value| {
            self.as_caller(request, |volume, _| volume.xattr(id, name, value))
        });
    }

    fn listxattr(&self, request: &Request, id: INodeNo, size: u32, reply: ReplyXattr) {
        xattr(reply, size, |names| {
            self.on_path(request, id, |path| fs::listxattr(path, names))
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        id: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let flags = XattrFlags::from_bits_retain(flags.cast_unsigned());
        let set = self.as_caller(request, |volume, _| {
            volume.set_xattr(id, name, value, flags)
        });
        answer!(reply, set);
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = self.on_path(request, id, |path| fs::removexattr(path, name));
        answer!(reply, removed);
    }
}

//! Takes each of the kernel's requests to a thread and to its work, and the result back.
//!
//! These functions run on the one thread that reads requests, and so must not block.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, FileHandle, Filesystem, FopenFlags, Forget,
    Generation, INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::{
    self, Access, AtFlags, FallocateFlags, FileType, Mode, OFlags, RenameFlags, SeekFrom,
    XattrFlags,
};
use rustix::io::Errno;

use crate::below::{access, path_of};
use crate::caller::{Caller, Sender, set_umask};
use crate::listing::Listing;
use crate::lock_table::{Kind, RangeLock, Span};
use crate::requests::attributes::{Changes, Xattr};
use crate::requests::io::Transfer;
use crate::requests::locks::Change;
use crate::requests::names::Entry;
use crate::requests::opens::Opening;
use crate::volume::Volume;
use crate::workers::Lane;
use crate::{Result, lock};

/// The kernel may keep no name and no attribute. Only the client below knows when they change.
const UNCACHED: &Duration = &Duration::ZERO;

/// Without these, locks would stay on this node, `O_TRUNC` and the umask would act twice, and
/// cached pages would outlast a change.
const REQUIRED: InitFlags = InitFlags::FUSE_POSIX_LOCKS
    .union(InitFlags::FUSE_FLOCK_LOCKS)
    .union(InitFlags::FUSE_ATOMIC_O_TRUNC)
    .union(InitFlags::FUSE_DONT_MASK)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_AUTO_INVAL_DATA);
/// Not `FUSE_ASYNC_DIO`: such reads could fill the kernel's background queue, while they wait for
/// pages that need a place in it.
const WELCOME: InitFlags = InitFlags::FUSE_PARALLEL_DIROPS.union(InitFlags::FUSE_PASSTHROUGH);
/// The reading thread's buffer stays as large as the largest write.
const LARGEST_WRITE: u32 = 512 << 10;
/// This bounds the requests that no caller waits for, and so the memory of pages on their way out.
const MOST_IN_BACKGROUND: u16 = 128;

pub(crate) struct Protocol(pub(crate) &'static Volume);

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

fn done(reply: ReplyEmpty) -> impl FnOnce(Result<()>) {
    |result| answer!(reply, result)
}

fn entry(reply: ReplyEntry) -> impl FnOnce(Result<Entry>) {
    |result| answer!(reply, result, Entry { node, attr } => reply.entry(UNCACHED, &attr, Generation(node.generation)))
}

fn xattr(reply: ReplyXattr) -> impl FnOnce(Result<Xattr>) {
    |result| {
        answer!(reply, result, xattr => match xattr {
            Xattr::Length(length) => reply.size(count(length)),
            Xattr::Bytes(bytes) => reply.data(&bytes),
        });
    }
}

fn count(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags.cast_unsigned())
}

fn lane_of(transfer: &Transfer) -> Lane {
    match transfer.owner {
        Some(_) => Lane::Files,
        None => Lane::Prompt,
    }
}

impl Protocol {
    fn run(&self, lane: Lane, work: impl FnOnce(&'static Volume) + Send + 'static) {
        let volume = self.0;
        volume.workers.run(lane, move || work(volume));
    }

    /// Does `work` as the one who has made the request.
    fn as_caller<T>(
        &self,
        request: &Request,
        answer: impl FnOnce(Result<T>) + Send + 'static,
        work: impl FnOnce(&Volume, &Caller) -> Result<T> + Send + 'static,
    ) {
        let sender = Sender::of(request);
        self.run(Lane::Calls, move |volume| {
            answer(volume.as_caller(sender, |caller| work(volume, caller)));
        });
    }

    fn create_file(
        &self,
        request: &Request,
        (parent, name): (INodeNo, Option<&OsStr>),
        (mode, umask): (u32, u32),
        flags: i32,
        reply: ReplyCreate,
    ) {
        let sender = Sender::of(request);
        let name = name.map(OsStr::to_owned);
        self.run(Lane::Calls, move |volume| {
            let created = volume.as_caller(sender, |caller| {
                set_umask(umask)?;
                let opening = Opening {
                    caller,
                    flags: open_flags(flags),
                    register: &|file| reply.open_backing(file),
                };
                volume.create(parent, name.as_deref(), Mode::from_raw_mode(mode), &opening)
            });
            answer!(reply, created, (Entry { node, attr }, opened) => {
                let generation = Generation(node.generation);
                match &opened.backing {
                    Some(backing) => reply.created_passthrough(UNCACHED, &attr, generation, opened.handle, opened.flags, backing),
                    None => reply.created(UNCACHED, &attr, generation, opened.handle, opened.flags),
                }
            });
        });
    }

    fn change_lock(
        &self,
        request: &Request,
        handle: FileHandle,
        change: Change,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        // Here, so that its interrupt cannot come first.
        let waiter = waits.then(|| self.0.waiters.admit(request.request_id()));
        let waiter = match waiter.transpose() {
            // An unlock never has to wait, and is what the others are waiting for.
            Err(_) if change.kind().is_none() => Ok(None),
            waiter => waiter,
        };
        answer!(reply, waiter, waiter => self.run(Lane::Locks, move |volume| {
            answer!(reply, volume.change_lock(handle, change, waiter));
        }));
    }

    fn forget_all(&self, counts: impl Iterator<Item = (INodeNo, u64)>) {
        let mut nodes = lock(&self.0.nodes);
        let forgotten = Vec::from_iter(counts.filter_map(|(id, count)| nodes.forget(id, count)));
        drop(nodes);
        if !forgotten.is_empty() {
            self.run(Lane::Prompt, move |_| drop(forgotten));
        }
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
        let _ = config.set_max_write(LARGEST_WRITE);
        let _ = config.set_max_background(MOST_IN_BACKGROUND);
        let _ = config.set_max_stack_depth(1);
        let has_passthrough = &self.0.kernel.has_passthrough;
        has_passthrough.get_or_init(|| welcome.contains(InitFlags::FUSE_PASSTHROUGH));
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> std::result::Result<(), fuser::Errno> {
        self.0.waiters.interrupt(request);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let sender = Sender::of(request);
        let name = name.to_owned();
        self.run(Lane::Calls, move |volume| {
            let found = volume.on_the_way(sender, |caller| volume.look_up(caller, (parent, &name)));
            entry(reply)(found);
        });
    }

    fn forget(&self, _: &Request, id: INodeNo, lookups: u64) {
        self.forget_all([(id, lookups)].into_iter());
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        self.forget_all(nodes.iter().map(|node| (node.ino(), node.nlookup())));
    }

    fn getattr(
        &self,
        request: &Request,
        id: INodeNo,
        handle: Option<FileHandle>,
        reply: ReplyAttr,
    ) {
        let sender = Sender::of(request);
        self.run(Lane::Calls, move |volume| {
            let found = match handle.filter(|&handle| volume.files.get(handle).is_ok()) {
                Some(handle) => volume.size(handle),
                None => volume.as_caller(sender, |_| volume.attributes(id)),
            };
            answer!(reply, found, attr => reply.attr(UNCACHED, &attr));
        });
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
        let answer = |changed| answer!(reply, changed, attr => reply.attr(UNCACHED, &attr));
        self.as_caller(request, answer, move |volume, _| {
            volume.change(id, &changes)
        });
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        let sender = Sender::of(request);
        self.run(Lane::Calls, move |volume| {
            let target = volume.on_the_way(sender, |caller| volume.read_link(caller, id));
            answer!(reply, target, target => reply.data(&target));
        });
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
        let name = name.to_owned();
        self.as_caller(request, entry(reply), move |volume, caller| {
            let kind = FileType::from_raw_mode(mode);
            if matches!(kind, FileType::BlockDevice | FileType::CharacterDevice) {
                return Err(Errno::PERM);
            }
            set_umask(umask)?;
            volume.make(caller, (parent, &name), kind, |dir, name| {
                fs::mknodat(dir, name, kind, Mode::from_raw_mode(mode), 0)
            })
        });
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
        let name = name.to_owned();
        self.as_caller(request, entry(reply), move |volume, caller| {
            set_umask(umask)?;
            volume.make(caller, (parent, &name), FileType::Directory, |dir, name| {
                fs::mkdirat(dir, name, Mode::from_raw_mode(mode))
            })
        });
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
        let name = name.to_owned();
        let target = target.to_owned();
        self.as_caller(request, entry(reply), move |volume, caller| {
            volume.make(caller, (parent, &name), FileType::Symlink, |dir, name| {
                fs::symlinkat(target, dir, name)
            })
        });
    }

    fn link(
        &self,
        request: &Request,
        id: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.as_caller(request, entry(reply), move |volume, caller| {
            volume.link(caller, id, (parent, &name))
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.as_caller(request, done(reply), move |volume, caller| {
            volume.remove(caller, (parent, &name), AtFlags::empty())
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.as_caller(request, done(reply), move |volume, caller| {
            volume.remove(caller, (parent, &name), AtFlags::REMOVEDIR)
        });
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
        let [name, new_name] = [name, new_name].map(OsStr::to_owned);
        self.as_caller(request, done(reply), move |volume, caller| {
            volume.rename(caller, (parent, &name), (new_parent, &new_name), flags)
        });
    }

    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let sender = Sender::of(request);
        self.run(Lane::Calls, move |volume| {
            let opened = volume.as_caller(sender, |caller| {
                let opening = Opening {
                    caller,
                    flags: open_flags(flags.0),
                    register: &|file| reply.open_backing(file),
                };
                volume.open(id, &opening)
            });
            answer!(reply, opened, opened => match &opened.backing {
                Some(backing) => reply.opened_passthrough(opened.handle, opened.flags, backing),
                None => reply.opened(opened.handle, opened.flags),
            });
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
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let transfer = Transfer {
            handle,
            offset,
            flags: open_flags(flags.0),
            owner,
        };
        self.run(lane_of(&transfer), move |volume| {
            let mut room = Vec::new();
            answer!(reply, volume.read(transfer, size as usize, &mut room), data => reply.data(data));
        });
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let transfer = Transfer {
            handle,
            offset,
            flags: open_flags(flags.0),
            owner,
        };
        let workers = &self.0.workers;
        // A mapping's pages are never turned away.
        if how.contains(WriteFlags::FUSE_WRITE_CACHE) {
            let ticket = workers.write_backs.begin();
            let data = data.to_vec();
            return self.run(Lane::Prompt, move |volume| {
                let written = volume.write_pages((handle, offset), &data);
                drop(ticket);
                answer!(reply, written, () => reply.written(count(data.len())));
            });
        }
        answer!(reply, workers.room_for_write(data.len()), room => {
            let sender = Sender::of(request);
            let data = data.to_vec();
            self.run(lane_of(&transfer), move |volume| {
                let written = volume.write(sender, transfer, &data);
                drop(room);
                answer!(reply, written, length => reply.written(count(length)));
            });
        });
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        let thread = request.pid();
        self.run(Lane::Files, move |volume| {
            answer!(reply, volume.flush(handle, owner, thread));
        });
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
        let closing = self.0.workers.closes.begin();
        self.run(Lane::Prompt, move |volume| {
            let released = volume.release(handle);
            drop(closing);
            answer!(reply, released);
        });
    }

    fn fsync(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        only_data: bool,
        reply: ReplyEmpty,
    ) {
        self.run(Lane::Calls, move |volume| {
            answer!(reply, volume.sync(handle, only_data));
        });
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let how = FallocateFlags::from_bits_retain(mode.cast_unsigned());
        let sender = Sender::of(request);
        self.run(Lane::Calls, move |volume| {
            answer!(
                reply,
                volume.allocate(sender, (handle, offset), length, how)
            );
        });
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
            SeekFrom::Data(offset.cast_unsigned())
        } else {
            SeekFrom::Hole(offset.cast_unsigned())
        };
        self.run(Lane::Files, move |volume| {
            answer!(reply, volume.seek(handle, from), offset => reply.offset(offset.cast_signed()));
        });
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        from: FileHandle,
        from_offset: u64,
        _: INodeNo,
        to: FileHandle,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let sender = Sender::of(request);
        self.run(Lane::Calls, move |volume| {
            let copied = volume.copy(sender, (from, from_offset), (to, to_offset), length);
            answer!(reply, copied, length => reply.written(count(length)));
        });
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        through: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        _: u32,
        reply: ReplyLock,
    ) {
        let wanted = RangeLock {
            owner,
            pid: request.pid(),
            span: Span { start, end },
            kind: Kind::from_raw(kind).unwrap_or(Kind::Read),
            through,
        };
        self.run(Lane::Locks, move |volume| {
            answer!(reply, volume.test_lock(&wanted), found => {
                let RangeLock { span, pid, .. } = found.unwrap_or(wanted);
                reply.locked(span.start, span.end, Kind::raw(found.map(|held| held.kind)), pid);
            });
        });
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        through: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let span = Span { start, end };
        let change = match Kind::from_raw(kind) {
            Some(kind) => Change::Lock(RangeLock {
                owner,
                pid,
                span,
                kind,
                through,
            }),
            None => Change::Unlock(owner, span),
        };
        self.change_lock(request, through, change, waits, reply);
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let change = Change::Flock(Kind::from_raw(kind), pid);
        self.change_lock(request, handle, change, waits, reply);
    }

    fn opendir(&self, request: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let answer =
            |opened| answer!(reply, opened, handle => reply.opened(handle, FopenFlags::empty()));
        self.as_caller(request, answer, move |volume, _| {
            let listing = Listing::open(&*volume.node(id)?.reach()?)?;
            Ok(volume.listings.add(|_| Mutex::new(listing)))
        });
    }

    fn readdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let sender = Sender::of(request);
        self.run(Lane::Calls, move |volume| {
            let listed = volume.as_caller(sender, |_| {
                lock(&*volume.listings.get(handle)?).read(offset, &mut reply)
            });
            answer!(reply, listed);
        });
    }

    fn fsyncdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.as_caller(request, done(reply), move |volume, _| {
            lock(&*volume.listings.get(handle)?).sync()
        });
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.run(Lane::Prompt, move |volume| {
            answer!(reply, volume.listings.remove(handle).map(drop));
        });
    }

    fn statfs(&self, request: &Request, id: INodeNo, reply: ReplyStatfs) {
        let answer = |found: Result<fs::StatVfs>| {
            answer!(reply, found, found => {
                let [block, name, fragment] = [found.f_bsize, found.f_namemax, found.f_frsize].map(count);
                reply.statfs(found.f_blocks, found.f_bfree, found.f_bavail, found.f_files, found.f_ffree, block, name, fragment);
            });
        };
        self.as_caller(request, answer, move |volume, _| {
            fs::fstatvfs(volume.node(id)?.reach()?)
        });
    }

    fn access(&self, request: &Request, id: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let wanted = Access::from_bits_truncate(mask.bits().cast_unsigned());
        self.as_caller(request, done(reply), move |volume, _| {
            access(volume.node(id)?.reach()?, wanted)
        });
    }

    fn getxattr(&self, request: &Request, id: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let name = name.to_owned();
        self.as_caller(request, xattr(reply), move |volume, _| {
            volume.xattr(id, &name, size as usize)
        });
    }

    fn listxattr(&self, request: &Request, id: INodeNo, size: u32, reply: ReplyXattr) {
        self.as_caller(request, xattr(reply), move |volume, _| {
            volume.xattr_names(id, size as usize)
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
        let name = name.to_owned();
        let value = value.to_vec();
        self.as_caller(request, done(reply), move |volume, _| {
            volume.set_xattr(id, &name, &value, flags)
        });
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.as_caller(request, done(reply), move |volume, _| {
            let file = volume.node(id)?.reach()?;
            fs::removexattr(path_of(&file), name)
        });
    }
}

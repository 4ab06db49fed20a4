//! The locks that the pod holds on one file. Each is also held below, so that it reaches the server.
//!
//! A POSIX lock belongs to a process, and the layer is one process for the whole pod. So the table
//! settles conflicts within the pod, and a description below holds, as OFD locks, the union of the
//! locks that were taken through it.

use std::sync::Arc;

use fuser::{FileHandle, LockOwner};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{self, FlockOperation};
use rustix::io::Errno;

use crate::description::Description;
use crate::{Result, from_nix};

const LAST_BYTE: u64 = i64::MAX.unsigned_abs();

/// The bytes from `start` to `end`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RangeLock {
    /// A process, or for an OFD lock an open file.
    pub(crate) owner: LockOwner,
    pub(crate) pid: u32,
    pub(crate) span: Span,
    pub(crate) kind: Kind,
    /// The lock ends with this open file. An OFD lock's owner id is that file's address, which the
    /// kernel may give to the next file before the layer hears that this one is closed.
    pub(crate) through: FileHandle,
}

#[derive(Clone)]
struct Held {
    lock: RangeLock,
    description: Arc<Description>,
}

#[derive(Default)]
pub(crate) struct LockTable {
    ranges: Vec<Held>,
    flocks: Vec<(FileHandle, Arc<Description>)>,
}

impl Span {
    pub(crate) const ALL: Self = Self {
        start: 0,
        end: LAST_BYTE,
    };

    pub(crate) fn at(offset: u64, length: usize) -> Self {
        Self {
            start: offset,
            end: offset.saturating_add(length.saturating_sub(1) as u64),
        }
    }

    fn overlap(self, other: Self) -> Option<Self> {
        let start = self.start.max(other.start);
        let end = self.end.min(other.end);
        (start <= end).then_some(Self { start, end })
    }

    fn touches(self, other: Self) -> bool {
        self.start <= other.end.saturating_add(1) && other.start <= self.end.saturating_add(1)
    }

    fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let before = other.start.checked_sub(1).map(|end| Self { start: 0, end });
        let after = Self {
            start: other.end.saturating_add(1),
            end: LAST_BYTE,
        };
        let sides = before.into_iter().chain([after]);
        sides.filter_map(move |side| self.overlap(side))
    }

    fn raw(self, kind: Option<Kind>) -> Result<libc::flock> {
        let length = if self.end >= LAST_BYTE {
            0
        } else {
            (self.end + 1).saturating_sub(self.start)
        };
        Ok(libc::flock {
            l_type: Kind::raw(kind).try_into().map_err(|_| Errno::INVAL)?,
            l_whence: 0,
            l_start: self.start.cast_signed(),
            l_len: length.cast_signed(),
            l_pid: 0,
        })
    }

    /// Takes or, with `None`, ends an OFD lock. It never waits.
    pub(crate) fn lock(self, file: impl std::os::fd::AsFd, kind: Option<Kind>) -> Result<()> {
        match fcntl(file, FcntlArg::F_OFD_SETLK(&self.raw(kind)?)) {
            Ok(_) => Ok(()),
            Err(errno) => Err(from_nix(errno)),
        }
    }
}

impl Kind {
    /// `None` stands for `F_UNLCK`.
    pub(crate) fn from_raw(raw: i32) -> Option<Self> {
        match raw {
            F_RDLCK => Some(Self::Read),
            F_WRLCK => Some(Self::Write),
            _ => None,
        }
    }

    pub(crate) fn raw(kind: Option<Self>) -> i32 {
        match kind {
            Some(Self::Read) => F_RDLCK,
            Some(Self::Write) => F_WRLCK,
            None => F_UNLCK,
        }
    }

    fn is_allowed_by(self, description: &Description) -> bool {
        match self {
            Self::Read => description.is_readable(),
            Self::Write => description.is_writable(),
        }
    }
}

impl Held {
    fn with_span(&self, span: Span) -> Self {
        Self {
            lock: RangeLock { span, ..self.lock },
            description: Arc::clone(&self.description),
        }
    }

    fn is_on(&self, description: &Arc<Description>) -> bool {
        Arc::ptr_eq(&self.description, description)
    }
}

impl LockTable {
    pub(crate) fn is_empty(&self) -> bool {
        self.ranges.is_empty() && self.flocks.is_empty()
    }

    pub(crate) fn has_ranges_on(&self, description: &Arc<Description>) -> bool {
        self.ranges.iter().any(|held| held.is_on(description))
    }

    pub(crate) fn flock_of(&self, file: FileHandle) -> Option<Arc<Description>> {
        let held = self.flocks.iter().find(|(through, _)| *through == file);
        held.map(|(_, description)| Arc::clone(description))
    }

    fn through(&self, file: FileHandle) -> impl Iterator<Item = Arc<Description>> {
        let ranges = self.ranges.iter();
        let own = ranges.filter(move |held| held.lock.through == file);
        let descriptions = own.map(|held| Arc::clone(&held.description));
        descriptions.chain(self.flock_of(file))
    }

    pub(crate) fn has_any_through(&self, file: FileHandle) -> bool {
        self.through(file).next().is_some()
    }

    /// A description that can be read, and has a lock which was taken through this file.
    pub(crate) fn readable_through(&self, file: FileHandle) -> Option<Arc<Description>> {
        self.through(file).find(|one| one.is_readable())
    }

    fn of(&self, owner: LockOwner) -> impl Iterator<Item = &Held> {
        let all = self.ranges.iter();
        all.filter(move |held| held.lock.owner == owner)
    }

    fn conflict(&self, wanted: &RangeLock) -> Option<RangeLock> {
        self.ranges.iter().map(|held| held.lock).find(|held| {
            held.owner != wanted.owner
                && held.span.overlap(wanted.span).is_some()
                && (held.kind == Kind::Write || wanted.kind == Kind::Write)
        })
    }

    /// `F_GETLK`. A holder outside the pod has the pid 0.
    pub(crate) fn test(
        &self,
        wanted: &RangeLock,
        offered: &Arc<Description>,
    ) -> Result<Option<RangeLock>> {
        if let Some(held) = self.conflict(wanted) {
            return Ok(Some(held));
        }
        // The caller's own locks are in nobody's way, whichever description has them.
        let mut parts = vec![(wanted.span, offered)];
        for own in self.of(wanted.owner) {
            parts = parts
                .into_iter()
                .flat_map(|(part, asked)| {
                    let outside = part.without(own.lock.span).map(move |rest| (rest, asked));
                    let within = part.overlap(own.lock.span);
                    outside.chain(within.map(|within| (within, &own.description)))
                })
                .collect();
        }
        for (part, description) in parts {
            let mut found = part.raw(Some(wanted.kind))?;
            fcntl(&description.fd, FcntlArg::F_OFD_GETLK(&mut found)).map_err(from_nix)?;
            if let Some(kind) = Kind::from_raw(found.l_type.into()) {
                let start = found.l_start.unsigned_abs();
                let end = match found.l_len.unsigned_abs() {
                    0 => LAST_BYTE,
                    length => start + length - 1,
                };
                return Ok(Some(RangeLock {
                    pid: 0,
                    span: Span { start, end },
                    kind,
                    ..*wanted
                }));
            }
        }
        Ok(None)
    }

    /// It never waits. `offered` is the description of the file that the request came through.
    pub(crate) fn lock(&mut self, wanted: RangeLock, offered: &Arc<Description>) -> Result<()> {
        if self.conflict(&wanted).is_some() {
            return Err(Errno::AGAIN);
        }
        let description = self.description_for(&wanted, offered);
        if !wanted.kind.is_allowed_by(&description) {
            return Err(Errno::NOLCK);
        }
        self.gather(wanted.owner, wanted.span, &description)?;
        wanted.span.lock(&description.fd, Some(wanted.kind))?;
        self.cut(wanted.span, |held| held.owner == wanted.owner);
        self.add(wanted, description);
        Ok(())
    }

    /// Below, an owner's locks on two descriptions would be in each other's way.
    fn description_for(&self, wanted: &RangeLock, offered: &Arc<Description>) -> Arc<Description> {
        let cannot_move = self.of(wanted.owner).find(|held| {
            held.lock.kind == Kind::Write && held.lock.span.overlap(wanted.span).is_some()
        });
        let takes_any = || {
            self.of(wanted.owner)
                .find(|held| held.description.is_readable() && held.description.is_writable())
        };
        let own = cannot_move.or_else(takes_any);
        Arc::clone(own.map_or(offered, |held| &held.description))
    }

    /// Moves the owner's locks within `span` to one description. Only a read lock can move without
    /// a moment in which nobody holds it.
    fn gather(&mut self, owner: LockOwner, span: Span, target: &Arc<Description>) -> Result<()> {
        let elsewhere = self.of(owner).filter(|held| !held.is_on(target));
        let within = |held: &Held| Some(held.with_span(held.lock.span.overlap(span)?).lock);
        for part in Vec::from_iter(elsewhere.filter_map(within)) {
            if part.kind == Kind::Write || !target.is_readable() {
                return Err(Errno::NOLCK);
            }
            part.span.lock(&target.fd, Some(Kind::Read))?;
            let unlocked = self.unlock(owner, part.span);
            self.add(part, Arc::clone(target));
            unlocked?;
        }
        Ok(())
    }

    fn add(&mut self, mut lock: RangeLock, description: Arc<Description>) {
        let neighbours = self.ranges.extract_if(.., |held| {
            let RangeLock {
                owner,
                kind,
                through,
                ..
            } = held.lock;
            (owner, kind, through) == (lock.owner, lock.kind, lock.through)
                && held.is_on(&description)
                && held.lock.span.touches(lock.span)
        });
        for neighbour in Vec::from_iter(neighbours) {
            lock.span.start = lock.span.start.min(neighbour.lock.span.start);
            lock.span.end = lock.span.end.max(neighbour.lock.span.end);
        }
        self.ranges.push(Held { lock, description });
    }

    /// Takes `span` out of the chosen locks, in the table alone, and returns the pieces.
    fn cut(&mut self, span: Span, is_chosen: impl Fn(&RangeLock) -> bool) -> Vec<Held> {
        let hit = self.ranges.extract_if(.., |held| {
            is_chosen(&held.lock) && held.lock.span.overlap(span).is_some()
        });
        let mut pieces = Vec::new();
        for held in Vec::from_iter(hit) {
            let rests = held.lock.span.without(span);
            self.ranges.extend(rests.map(|rest| held.with_span(rest)));
            let piece = held.lock.span.overlap(span);
            pieces.extend(piece.map(|piece| held.with_span(piece)));
        }
        pieces
    }

    /// Ends them below too, but for the bytes that another owner holds on the same description.
    fn end(&mut self, span: Span, is_chosen: impl Fn(&RangeLock) -> bool) -> Result<()> {
        let mut outcome = Ok(());
        for piece in self.cut(span, is_chosen) {
            let mut free = vec![piece.lock.span];
            let sharing = self.ranges.iter();
            for other in sharing.filter(|other| other.is_on(&piece.description)) {
                let rests = free.iter().flat_map(|part| part.without(other.lock.span));
                free = rests.collect();
            }
            for part in free {
                outcome = outcome.and(part.lock(&piece.description.fd, None));
            }
        }
        outcome
    }

    pub(crate) fn unlock(&mut self, owner: LockOwner, span: Span) -> Result<()> {
        self.end(span, |held| held.owner == owner)
    }

    /// Takes, changes or, with `None`, ends the file's `flock`. It never waits.
    pub(crate) fn flock(
        &mut self,
        file: FileHandle,
        description: &Arc<Description>,
        kind: Option<Kind>,
    ) -> Result<()> {
        let operation = match kind {
            Some(Kind::Read) => FlockOperation::NonBlockingLockShared,
            Some(Kind::Write) => FlockOperation::NonBlockingLockExclusive,
            None => FlockOperation::NonBlockingUnlock,
        };
        fs::flock(&description.fd, operation)?;
        self.flocks.retain(|(through, _)| *through != file);
        if kind.is_some() {
            self.flocks.push((file, Arc::clone(description)));
        }
        Ok(())
    }

    /// The file's OFD locks outlast it. The next file with its address must not take them for its own.
    pub(crate) fn disown(&mut self, file: FileHandle) {
        for held in &mut self.ranges {
            if held.lock.through == file {
                // The kernel's ids are scrambled over all 64 bits, and handles are never used again.
                held.lock.owner = LockOwner(file.0);
            }
        }
    }

    /// The file's OFD locks and its `flock` end with it. If that fails, closing it below does it.
    pub(crate) fn release(&mut self, file: FileHandle) {
        let _ = self.end(Span::ALL, |held| held.through == file);
        if let Some(description) = self.flock_of(file) {
            let _ = self.flock(file, &description, None);
            self.flocks.retain(|(through, _)| *through != file);
        }
    }

    /// The description whose lock covers this I/O, if the caller has one. NFS 4 fails I/O after a
    /// lost lock only on that description, and SMB lets no other touch what is locked.
    ///
    /// The kernel names no owner for I/O through its page cache. Any of the pod's locks will then
    /// do, since they are all lost together.
    pub(crate) fn guarding(
        &self,
        owner: Option<LockOwner>,
        file: FileHandle,
        span: Span,
        kind: Kind,
    ) -> Option<Arc<Description>> {
        let ranges = self.ranges.iter().map(|Held { lock, description }| {
            let is_callers = Some(lock.owner) == owner || lock.through == file;
            (is_callers, lock.span.overlap(span).is_some(), description)
        });
        let flocks = self.flocks.iter();
        ranges
            .chain(flocks.map(|(through, description)| (*through == file, true, description)))
            .filter(|&(is_callers, _, _)| is_callers || owner.is_none())
            .filter(|&(_, _, description)| kind.is_allowed_by(description))
            .max_by_key(|&(is_callers, covers, _)| (covers, is_callers))
            .map(|(_, _, description)| Arc::clone(description))
    }
}

#[cfg(test)]
mod tests;

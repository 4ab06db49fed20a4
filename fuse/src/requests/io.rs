//! The requests that read and write an open file. The layer answers none before the mount below
//! has, and so holds no data that its death would lose.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cri_shim_agent::userns::container_id;
use fuser::{FileHandle, LockOwner};
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};
use rustix::io::ReadWriteFlags;
use rustix::thread::CapabilitySet;

use crate::below::glance;
use crate::caller::Sender;
use crate::lock_table::{Kind, Span};
use crate::node::Node;
use crate::open_file::OpenFile;
use crate::system_call::SystemCall;
use crate::volume::Volume;
use crate::{Result, lock};

const LONGEST_COPY: u64 = 1 << 30;
const NOAPPEND: ReadWriteFlags =
    ReadWriteFlags::from_bits_retain(nix::libc::RWF_NOAPPEND.cast_unsigned());

/// A read or a write.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) handle: FileHandle,
    pub(crate) offset: u64,
    /// The open file's, as they stand now.
    pub(crate) flags: OFlags,
    /// The calling process. There is none for a transfer to or from the page cache.
    pub(crate) owner: Option<LockOwner>,
}

/// A position in an open file.
pub(crate) type Position = (FileHandle, u64);

impl Volume {
    pub(crate) fn read<'a>(
        &self,
        transfer: Transfer,
        length: usize,
        room: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let file = self.in_use(transfer.handle)?;
        let Transfer { offset, owner, .. } = transfer;
        match owner {
            Some(_) => self.write_out_range(&file.node, offset, length),
            // A private mapping, or on some kernels sendfile(2), fills the cache without a lease.
            None => file.node.has_pages.store(true, Ordering::SeqCst),
        }
        let description = file.for_io(owner, Span::at(offset, length), Kind::Read);
        let data = description.read(offset, length, transfer.flags, room)?;
        if owner.is_none() && file.node.is_mappable() {
            lock(&file.node.originals).record_read(offset, length, data);
            self.sweeps.count_uses(length.div_ceil(1024));
        }
        Ok(data)
    }

    /// A user who was handed root's open file must not keep its set-id bits by changing it.
    fn in_use_to_change(&self, sender: Sender, handle: FileHandle) -> Result<Arc<OpenFile>> {
        let file = self.in_use(handle)?;
        let user = sender
            .uid
            .and_then(|uid| container_id(&self.mapping.uids, uid));
        if user != Some(file.opener.identity.uid) {
            file.opener.without(CapabilitySet::FSETID).assume()?;
        }
        Ok(file)
    }

    pub(crate) fn write(&self, sender: Sender, transfer: Transfer, data: &[u8]) -> Result<usize> {
        let Transfer {
            handle,
            offset,
            owner,
            mut flags,
        } = transfer;
        if overrides_append(&*self.in_use(handle)?, sender, transfer)? {
            flags.toggle(OFlags::APPEND);
        }
        let file = self.in_use_to_change(sender, handle)?;
        // The kernel does not know where an append will land. A length of 0 means up to the end.
        let reach = if flags.contains(OFlags::APPEND) {
            0
        } else {
            data.len()
        };
        let bypasses_cache = owner.is_some();
        if bypasses_cache {
            self.write_out_range(&file.node, offset, reach);
        }
        let description = file.for_io(owner, Span::at(offset, data.len()), Kind::Write);
        let written = description.write(offset, data, flags);
        if bypasses_cache {
            self.kernel.drop_pages(&file.node, offset, reach);
        } else {
            self.record_write(&file.node, offset, &data[..written.unwrap_or(0)]);
        }
        let end = offset + written? as u64;
        file.node.told_size.fetch_max(end, Ordering::SeqCst);
        written
    }

    /// The kernel writes out pages that a mapping has changed.
    pub(crate) fn write_pages(&self, (handle, offset): Position, data: &[u8]) -> Result<()> {
        let file = self.in_use(handle)?;
        let description = file.for_io(None, Span::at(offset, data.len()), Kind::Write);
        self.write_back(&file, &description, offset, data)
    }

    fn record_write(&self, node: &Node, offset: u64, data: &[u8]) {
        if node.is_mappable() {
            lock(&node.originals).record_write(offset, data);
            self.sweeps.count_uses(data.len().div_ceil(1024));
        }
    }

    pub(crate) fn sync(&self, handle: FileHandle, only_data: bool) -> Result<()> {
        let file = self.in_use(handle)?;
        if only_data {
            fs::fdatasync(&file.description.fd)
        } else {
            fs::fsync(&file.description.fd)
        }
    }

    /// Seeks data or a hole, which a page that is changed but not written out would hide.
    pub(crate) fn seek(&self, handle: FileHandle, from: SeekFrom) -> Result<u64> {
        let file = self.in_use(handle)?;
        self.write_out_range(&file.node, 0, 0);
        fs::seek(&file.description.fd, from)
    }

    pub(crate) fn allocate(
        &self,
        sender: Sender,
        (handle, offset): Position,
        length: u64,
        how: FallocateFlags,
    ) -> Result<()> {
        let file = self.in_use_to_change(sender, handle)?;
        let description = file.for_io(None, Span::ALL, Kind::Write);
        fs::fallocate(&description.fd, how, offset, length)?;
        if how.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
            lock(&file.node.originals).record_hole(offset..offset.saturating_add(length));
        }
        Ok(())
    }

    pub(crate) fn copy(
        &self,
        sender: Sender,
        (from, mut from_offset): Position,
        (to, mut to_offset): Position,
        length: u64,
    ) -> Result<usize> {
        let source = self.files.get(from)?.for_io(None, Span::ALL, Kind::Read);
        let target = self.in_use_to_change(sender, to)?;
        let target = target.for_io(None, Span::ALL, Kind::Write);
        let length = usize::try_from(length.min(LONGEST_COPY)).unwrap_or_default();
        target.with_flags(OFlags::empty(), OFlags::APPEND, |target| {
            let from_offset = Some(&mut from_offset);
            let to_offset = Some(&mut to_offset);
            fs::copy_file_range(&source.fd, from_offset, target, to_offset, length)
        })
    }
}

/// Whether `RWF_APPEND` or `RWF_NOAPPEND` reverses the file's `O_APPEND` for this write. The kernel
/// does not say, and sends an append to the end that it knows of, where another client may have
/// written since. Finding out is slow, so it is done for a file's first write, after one that had
/// such a flag, and when the flag would move the data.
fn overrides_append(file: &OpenFile, sender: Sender, transfer: Transfer) -> Result<bool> {
    let Transfer { offset, flags, .. } = transfer;
    let has_append = flags.contains(OFlags::APPEND);
    let would_move = || {
        (has_append || offset == file.node.told_size.load(Ordering::SeqCst))
            && glance(&file.description.fd).is_ok_and(|below| below.stx_size != offset)
    };
    if !file.may_override_append.load(Ordering::Relaxed) && !would_move() {
        return Ok(false);
    }
    let reverse = if has_append {
        NOAPPEND
    } else {
        ReadWriteFlags::APPEND
    };
    let call = SystemCall::of(&file.opener, sender.pid)?;
    let overrides = matches!(call, SystemCall::Write(how) if how.contains(reverse));
    file.may_override_append.store(overrides, Ordering::Relaxed);
    Ok(overrides)
}

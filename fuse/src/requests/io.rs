//! The requests that read and write an open file. The layer answers none before the mount below
//! has, and so holds no data that its death would lose.

use std::sync::atomic::Ordering;

use cri_shim_agent::userns::container_id;
use fuser::{FileHandle, LockOwner};
use rustix::fs::{self, FallocateFlags, OFlags, SeekFrom};
use rustix::thread::CapabilitySet;

use crate::lock_table::{Kind, Span};
use crate::open_file::OpenFile;
use crate::volume::Volume;
use crate::{Result, lock};

const LONGEST_COPY: u64 = 1 << 30;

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
        match transfer.owner {
            Some(_) => self.write_out_mapped(&file, transfer.offset, length),
            // A private mapping, or on some kernels sendfile(2), fills the cache without a lease.
            None => file.node.has_pages.store(true, Ordering::SeqCst),
        }
        let span = Span::at(transfer.offset, length);
        let description = file.for_io(transfer.owner, span, Kind::Read);
        description.read(transfer.offset, length, transfer.flags, room)
    }

    /// `writer` is the host uid of the calling process, if there is one.
    pub(crate) fn write(
        &self,
        transfer: Transfer,
        data: &[u8],
        writer: Option<u32>,
    ) -> Result<usize> {
        let file = self.in_use(transfer.handle)?;
        // A user who was handed root's open file must not keep its set-id bits by writing to it.
        let opener = Some(file.opener.identity.uid);
        if writer.is_some_and(|uid| container_id(&self.mapping.uids, uid) != opener) {
            file.opener.without(CapabilitySet::FSETID).assume()?;
        }
        // The kernel does not know where an append will land.
        let (start, length) = if transfer.flags.contains(OFlags::APPEND) {
            (0, 0)
        } else {
            (transfer.offset, data.len())
        };
        let bypasses_cache = transfer.owner.is_some();
        if bypasses_cache {
            self.write_out_mapped(&file, start, length);
        }
        let span = Span::at(transfer.offset, data.len());
        let description = file.for_io(transfer.owner, span, Kind::Write);
        let written = description.write(transfer.offset, data, transfer.flags);
        if bypasses_cache {
            // Pages before the kernel's end of the file are as they were.
            self.kernel.drop_pages(&file.node, transfer.offset, length);
        }
        let end = transfer.offset + written? as u64;
        file.node.told_size.fetch_max(end, Ordering::SeqCst);
        written
    }

    /// I/O that bypasses the page cache must not miss what a mapping has changed there, or be
    /// overwritten by it later.
    fn write_out_mapped(&self, file: &OpenFile, offset: u64, length: usize) {
        if lock(&file.node.opens).mapping_writers > 0 {
            self.kernel.drop_pages(&file.node, offset, length);
            self.workers.write_backs.wait();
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

    /// For data or a hole, which a page that is changed but not written out would hide.
    pub(crate) fn seek(&self, handle: FileHandle, from: SeekFrom) -> Result<u64> {
        let file = self.in_use(handle)?;
        self.write_out_mapped(&file, 0, 0);
        fs::seek(&file.description.fd, from)
    }

    pub(crate) fn allocate(
        &self,
        (handle, offset): Position,
        length: u64,
        how: FallocateFlags,
    ) -> Result<()> {
        let description = self.in_use(handle)?.for_io(None, Span::ALL, Kind::Write);
        fs::fallocate(&description.fd, how, offset, length)
    }

    pub(crate) fn copy(
        &self,
        (from, mut from_offset): Position,
        (to, mut to_offset): Position,
        length: u64,
    ) -> Result<usize> {
        let source = self.files.get(from)?.for_io(None, Span::ALL, Kind::Read);
        let target = self.in_use(to)?.for_io(None, Span::ALL, Kind::Write);
        let length = usize::try_from(length.min(LONGEST_COPY)).unwrap_or_default();
        target.with_flags(OFlags::empty(), OFlags::APPEND, |target| {
            let (from_offset, to_offset) = (Some(&mut from_offset), Some(&mut to_offset));
            fs::copy_file_range(&source.fd, from_offset, target, to_offset, length)
        })
    }
}

//! Keeps this layer's own page cache in step with the file below, where a mapping can change it.

use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::caller::Caller;
use crate::description::Description;
use crate::node::Node;
use crate::open_file::OpenFile;
use crate::volume::Volume;
use crate::{Result, lock};

impl Volume {
    fn mappable_nodes(&self) -> Vec<Arc<Node>> {
        lock(&self.mappable).values().cloned().collect()
    }

    /// Writes out what a mapping has changed in these pages.
    ///
    /// Each write is recorded at once. If a later one fails, the mapping may well put the old bytes
    /// back, and that has to count as a change.
    pub(super) fn write_back(
        &self,
        file: &OpenFile,
        through: &Description,
        offset: u64,
        data: &[u8],
    ) -> Result<()> {
        let flags = OFlags::empty();
        let changes = lock(&file.node.originals).changes(offset, data);
        for mut change in changes {
            while !change.is_empty() {
                let (position, bytes) = (offset + change.start as u64, &data[change.clone()]);
                let written = through.write(position, bytes, flags)?;
                if written == 0 {
                    return Err(Errno::IO);
                }
                lock(&file.node.originals).record_write_back(position, &bytes[..written]);
                change.start += written;
            }
        }
        Ok(())
    }

    /// I/O that bypasses the page cache must not miss what a mapping has changed there, or be
    /// overwritten by it later.
    pub(super) fn write_out_range(&self, node: &Node, offset: u64, length: usize) {
        if node.is_mappable() {
            self.kernel.drop_pages(node, offset, length);
            self.workers.write_backs.wait();
        }
    }

    /// Writes out every file that a mapping may have changed, since a lock on one file often
    /// guards another.
    pub(super) fn write_out_all(&self, caller: &Caller) -> Result<()> {
        if self.drop_mappable_pages() {
            self.kernel.catch_up(caller)?;
            self.workers.write_backs.wait();
        }
        Ok(())
    }

    /// Returns whether there was any such file.
    pub(super) fn drop_mappable_pages(&self) -> bool {
        let nodes = self.mappable_nodes();
        for node in &nodes {
            self.kernel.drop_pages(node, 0, 0);
        }
        !nodes.is_empty()
    }

    /// Frees the originals, together with the pages that they stand for.
    pub(crate) fn sweep_originals(&self, caller: &Caller) -> Result<()> {
        let mut nodes = self.mappable_nodes();
        nodes.retain(|node| !lock(&node.originals).is_empty());
        if nodes.is_empty() {
            return Ok(());
        }
        for node in &nodes {
            lock(&node.originals).begin_sweep();
        }
        self.write_out_all(caller)?;
        for node in &nodes {
            lock(&node.originals).end_sweep();
        }
        Ok(())
    }
}

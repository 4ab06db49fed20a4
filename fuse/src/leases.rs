//! Which pods of this node may keep a file in a page cache of their own.
//!
//! Without passthrough a shared mapping needs such a cache, and two of them would lose each other's
//! changes. So many pods may cache a file to read it, or one to write it. A lease is a lock on one
//! byte of a file that all layers share, and so ends with its layer.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Mutex;

use crate::below::Key;
use crate::lock;
use crate::lock_table::{Kind, Span};

pub(crate) struct Leases {
    file: File,
    by_byte: Mutex<HashMap<u64, Holders>>,
}

/// The open files of this pod that have a lease.
#[derive(Clone, Copy, Default)]
struct Holders {
    readers: usize,
    writers: usize,
}

pub(crate) struct Lease {
    leases: &'static Leases,
    byte: u64,
    pub(crate) kind: Kind,
}

impl Holders {
    fn of(&mut self, kind: Kind) -> &mut usize {
        match kind {
            Kind::Read => &mut self.readers,
            Kind::Write => &mut self.writers,
        }
    }

    fn strongest(self) -> Option<Kind> {
        if self.writers > 0 {
            Some(Kind::Write)
        } else {
            (self.readers > 0).then_some(Kind::Read)
        }
    }
}

/// Layers of different releases run side by side, so this must not change.
fn byte_of(key: &Key) -> u64 {
    (key.inode ^ key.device.rotate_left(38)) % (1 << 62)
}

impl Leases {
    pub(crate) fn open(shared_dir: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true);
        Ok(Self {
            file: options.open(shared_dir.join("page-caches"))?,
            by_byte: Mutex::default(),
        })
    }

    /// `None` if another pod's lease is in the way.
    pub(crate) fn take(&'static self, key: &Key, kind: Kind) -> Option<Lease> {
        let byte = byte_of(key);
        let mut all = lock(&self.by_byte);
        let mut holders = all.get(&byte).copied().unwrap_or_default();
        *holders.of(kind) += 1;
        let wanted = holders.strongest();
        Span::at(byte, 1).lock(&self.file, wanted).ok()?;
        all.insert(byte, holders);
        Some(Lease {
            leases: self,
            byte,
            kind,
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut all = lock(&self.leases.by_byte);
        let holders = all.entry(self.byte).or_default();
        *holders.of(self.kind) -= 1;
        let left = holders.strongest();
        if left.is_none() {
            all.remove(&self.byte);
        }
        // If this fails, other pods are refused a mapping for longer, and lose nothing.
        let _ = Span::at(self.byte, 1).lock(&self.leases.file, left);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_pods_cache_a_file_to_read_it_or_one_to_write_it() {
        let dir = tempfile::tempdir().unwrap();
        let [one, other] = [(); 2].map(|()| &*Box::leak(Leases::open(dir.path()).unwrap().into()));
        let [key, other_key] = [5, 6].map(Key::for_test);
        let reading = one.take(&key, Kind::Read).unwrap();
        let writing = one.take(&key, Kind::Write).unwrap();
        assert!(other.take(&key, Kind::Read).is_none());
        assert!(other.take(&other_key, Kind::Write).is_some());
        drop(writing);
        assert!(other.take(&key, Kind::Read).is_some());
        assert!(other.take(&key, Kind::Write).is_none());
        drop(reading);
        assert!(other.take(&key, Kind::Write).is_some());
    }
}

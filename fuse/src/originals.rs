//! What the pages of one file held when the kernel got them, while a mapping can change them.
//!
//! The kernel writes a changed page out whole, and so would undo what another client has written to
//! the rest of it since. With the original, the layer writes only the bytes that have changed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

/// No page is smaller.
const BLOCK: usize = 4096;
/// This bounds the blocks of all files together, and sweeps keep them far below it. A page without
/// an original is written whole.
const MOST_BLOCKS: usize = 32_768;

static BLOCKS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub(crate) struct Originals {
    by_offset: HashMap<u64, Original>,
    sweeps: u64,
}

struct Original {
    bytes: Box<[u8]>,
    /// The number of sweeps that had begun when the kernel last got or changed it.
    sweep: u64,
}

impl Drop for Original {
    fn drop(&mut self) {
        BLOCKS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Splits `length` bytes at `offset` into each block's offset, their place in it, and among them.
fn pieces(offset: u64, length: usize) -> impl Iterator<Item = (u64, usize, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let position = offset + done as u64;
        let within = usize::try_from(position % BLOCK as u64).ok()?;
        let piece = done..length.min(done + BLOCK - within);
        done = piece.end;
        (!piece.is_empty()).then_some((position - within as u64, within, piece))
    })
}

impl Originals {
    pub(crate) fn is_empty(&self) -> bool {
        self.by_offset.is_empty()
    }

    /// The kernel has asked for `length` bytes, and fills what `data` lacks with zeros.
    pub(crate) fn record_read(&mut self, offset: u64, length: usize, data: &[u8]) {
        let mut padded = data.to_vec();
        padded.resize(length, 0);
        self.record_write(offset, &padded);
    }

    /// The kernel's pages hold `data`, and the file below has got it.
    pub(crate) fn record_write(&mut self, offset: u64, data: &[u8]) {
        for (block, within, piece) in pieces(offset, data.len()) {
            let piece = &data[piece];
            let sweep = self.sweeps;
            if let Some(original) = self.by_offset.get_mut(&block) {
                original.bytes[within..within + piece.len()].copy_from_slice(piece);
                original.sweep = sweep;
            } else if piece.len() == BLOCK && BLOCKS.load(Ordering::Relaxed) < MOST_BLOCKS {
                BLOCKS.fetch_add(1, Ordering::Relaxed);
                let bytes = piece.into();
                self.by_offset.insert(block, Original { bytes, sweep });
            }
        }
    }

    /// The same for a write-back, which does not show that the kernel keeps the pages.
    pub(crate) fn record_write_back(&mut self, offset: u64, data: &[u8]) {
        for (block, within, piece) in pieces(offset, data.len()) {
            if let Some(original) = self.by_offset.get_mut(&block) {
                original.bytes[within..within + piece.len()].copy_from_slice(&data[piece]);
            }
        }
    }

    /// The file below has a new hole, and the kernel is about to zero that part of its pages.
    pub(crate) fn record_hole(&mut self, hole: Range<u64>) {
        for (&block, original) in &mut self.by_offset {
            let [start, end] = [hole.start, hole.end].map(|position| {
                usize::try_from(position.saturating_sub(block)).map_or(BLOCK, |at| at.min(BLOCK))
            });
            original.bytes[start..end].fill(0);
        }
    }

    /// The parts of `data` that have to be written. However many they are, the bytes between them
    /// are left out, since another client may write there at any moment.
    pub(crate) fn changes(&self, offset: u64, data: &[u8]) -> Vec<Range<usize>> {
        let mut changes: Vec<Range<usize>> = Vec::new();
        for (block, within, piece) in pieces(offset, data.len()) {
            let Some(original) = self.by_offset.get(&block) else {
                join(&mut changes, piece);
                continue;
            };
            let original = &original.bytes[within..within + piece.len()];
            for (index, before) in piece.zip(original) {
                if data[index] != *before {
                    join(&mut changes, index..index + 1);
                }
            }
        }
        changes
    }

    /// This is called before the kernel is made to drop the file's pages.
    pub(crate) fn begin_sweep(&mut self) {
        self.sweeps += 1;
    }

    /// Keeps those that the kernel has got meanwhile.
    pub(crate) fn end_sweep(&mut self) {
        let current = self.sweeps;
        self.by_offset.retain(|_, kept| kept.sweep == current);
        self.by_offset.shrink_to_fit();
    }

    /// This is called when no mapping can change the pages any more.
    pub(crate) fn clear(&mut self) {
        self.by_offset = HashMap::new();
    }
}

fn join(ranges: &mut Vec<Range<usize>>, next: Range<usize>) {
    match ranges.last_mut() {
        Some(last) if last.end == next.start => last.end = next.end,
        _ => ranges.push(next),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn a_write_back_keeps_what_another_client_has_written_to_the_same_page() {
        const LENGTH: usize = 2 * BLOCK + 100;
        for seed in 0..20 {
            let mut random = Rng::with_seed(seed);
            let mut below = Vec::from_iter((0..LENGTH).map(|_| random.u8(..3)));
            let mut originals = Originals::default();
            originals.record_read(0, 3 * BLOCK, &below);
            let mut pages = below.clone();
            let mut expected = below.clone();
            for _ in 0..5 {
                // The mapping has the even bytes, and the other client the odd ones.
                for _ in 0..random.usize(..100) {
                    let index = random.usize(..LENGTH);
                    let side = if index.is_multiple_of(2) {
                        &mut pages
                    } else {
                        &mut below
                    };
                    side[index] = random.u8(..3);
                    expected[index] = side[index];
                }
                for change in originals.changes(0, &pages) {
                    below[change.clone()].copy_from_slice(&pages[change]);
                }
                originals.record_write_back(0, &pages);
                assert!(below == expected, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_write_back_has_no_byte_that_the_mapping_has_left_alone() {
        let mut originals = Originals::default();
        originals.record_read(0, BLOCK, &[]);
        let page = [1, 0].repeat(BLOCK / 2);
        let even = Vec::from_iter((0..BLOCK).step_by(2).map(|index| index..index + 1));
        assert!(originals.changes(0, &page) == even);
    }

    #[test]
    fn a_page_without_an_original_is_written_whole() {
        let mut originals = Originals::default();
        let page = [0; BLOCK];
        originals.record_read(0, BLOCK, &[]);
        assert!(originals.changes(0, &page).is_empty());
        originals.begin_sweep();
        originals.end_sweep();
        assert_eq!(originals.changes(0, &page).pop(), Some(0..BLOCK));
    }
}

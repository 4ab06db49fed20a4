//! Which processes map a file of this layer, as `/proc/PID/maps` shows it.
//!
//! With passthrough a mapping holds the file below, and the layer hears neither of its start nor of
//! its end.

use std::fs;

use cri_shim_agent::userns::{IdMapping, container_id};

use crate::caller::read_proc;

/// A file as the pod's processes see it.
#[derive(Clone, Copy)]
pub(crate) struct FileAbove {
    pub(crate) device: (u32, u32),
    /// The kernel shows whichever it has heard last: the node's id, or its inode number.
    pub(crate) inodes: [u64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    /// The address of the file's first byte. It outlasts `mprotect`, a partial `munmap` and `fork`.
    pub(crate) base: u64,
    pub(crate) changes_file: bool,
}

impl FileAbove {
    /// This thread must have `SYS_PTRACE`. A process that has gone has no mappings.
    pub(crate) fn mappings_in(self, pid: u32) -> Vec<Mapping> {
        if is_between_programs(pid) {
            return Vec::new();
        }
        let maps = read_proc(pid, "maps").unwrap_or_default();
        maps.lines().filter_map(|line| self.parse(line)).collect()
    }

    fn parse(self, line: &str) -> Option<Mapping> {
        let mut fields = line.split(' ');
        let [range, rights, offset, device, inode] = [(); 5].map(|()| fields.next());
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (major, minor) = device?.split_once(':')?;
        let is_it = self.inodes.contains(&inode?.parse().ok()?)
            && (hex(major)?, hex(minor)?) == (self.device.0.into(), self.device.1.into());
        is_it.then_some(Mapping {
            base: hex(range?.split_once('-')?.0)?.wrapping_sub(hex(offset?)?),
            changes_file: matches!(rights?.as_bytes(), [_, b'w', _, b's']),
        })
    }
}

/// Whether `execve` has dropped the old program, and not yet loaded the new one.
///
/// Most kernels close its `O_CLOEXEC` files then, and so wait for the layer. Until they have, they
/// make any reader of `maps` wait, but none of `statm`.
pub(crate) fn is_between_programs(pid: u32) -> bool {
    has_memory_but_no_code(&read_proc(pid, "statm").unwrap_or_default())
}

fn has_memory_but_no_code(statm: &str) -> bool {
    matches!(Vec::from_iter(statm.split(' '))[..], [size, _, _, "0", ..] if size != "0")
}

fn status_field(pid: u32, name: &str) -> Option<u32> {
    let status = read_proc(pid, "status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().next()?.parse().ok()
}

pub(crate) fn process_of(thread: u32) -> Option<u32> {
    status_field(thread, "Tgid:")
}

/// It looks at every process of the node.
pub(crate) fn processes_of_pod(mapping: &IdMapping) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(|&pid| {
        status_field(pid, "Uid:").is_some_and(|uid| container_id(&mapping.uids, uid).is_some())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_runs_or_exits_is_not_between_programs() {
        assert!(has_memory_but_no_code("2 1 0 0 0 2 0\n"));
        assert!(!has_memory_but_no_code("0 0 0 0 0 0 0\n"));
        assert!(!is_between_programs(std::process::id()));
    }

    #[test]
    fn a_line_counts_if_it_has_the_files_device_and_inode() {
        let file = FileAbove {
            device: (0, 0x12c),
            inodes: [7, 1 << 63],
        };
        let found = |line| file.parse(line).map(|one| (one.base, one.changes_file));
        for (line, expected) in [
            (
                "5000-6000 rw-s 00002000 00:12c 7   /a b",
                Some((0x3000, true)),
            ),
            (
                "5000-6000 rw-p 00000000 00:12c 7   /a",
                Some((0x5000, false)),
            ),
            (
                "5000-6000 r--s 00000000 00:12c 7   /a",
                Some((0x5000, false)),
            ),
            ("5000-6000 rw-s 00000000 00:12c 8   /b", None),
            ("5000-6000 rw-s 00000000 08:01 7    /c", None),
            ("5000-6000 rw-p 00000000 00:00 0 ", None),
        ] {
            assert_eq!(found(line), expected, "{line}");
        }
    }
}

//! One create asks several questions, and a full node's mount table takes milliseconds to read.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::mount_table::{MOUNTINFO, MountTable};

/// The kernel tells of each mount and unmount, but not of a mount point that moves with its parent
/// directory. So a table serves no longer than a create takes.
const LONGEST_USE: Duration = Duration::from_millis(100);

pub(super) struct RecentTable {
    pub(super) table: MountTable,
    /// It was opened before the table was read, and so reports every change since.
    mountinfo: File,
    read_at: Instant,
}

impl RecentTable {
    /// Returns `last` if it still holds, and else the table as it is now.
    pub(super) fn renew(last: Option<Self>) -> io::Result<Self> {
        if let Some(last) = last.filter(Self::still_holds) {
            return Ok(last);
        }
        let mountinfo = File::open(MOUNTINFO)?;
        let read_at = Instant::now();
        Ok(Self {
            table: MountTable::read()?,
            mountinfo,
            read_at,
        })
    }

    fn still_holds(&self) -> bool {
        let mut changes = [PollFd::new(&self.mountinfo, PollFlags::PRI)];
        let at_once = Timespec::default();
        self.read_at.elapsed() < LONGEST_USE && poll(&mut changes, Some(&at_once)) == Ok(0)
    }
}

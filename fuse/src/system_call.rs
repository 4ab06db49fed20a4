//! The system call in which a caller waits for its answer.
//!
//! A request does not say why the kernel wants a name. A few rights depend on that, and the kernel
//! does not check them above FUSE. Nor does a write's request show `RWF_APPEND`.
//! A call that cannot be told counts as [`SystemCall::Other`].

use std::thread;
use std::time::Duration;

use nix::libc::{self, c_long};
use rustix::fs::OFlags;
use rustix::io::ReadWriteFlags;
use rustix::thread::CapabilitySet;

use crate::Result;
use crate::caller::{Caller, read_proc};

/// The request can arrive before its sender has gone to sleep.
const LOOKS: u32 = 2000;
const PAUSE: Duration = Duration::from_micros(200);

/// They work on a path, and leave their caller neither a descriptor nor a watch of the file.
const KEEP_NOTHING: [c_long; 25] = [
    libc::SYS_bind,
    libc::SYS_chdir,
    libc::SYS_connect,
    libc::SYS_execve,
    libc::SYS_faccessat,
    libc::SYS_faccessat2,
    libc::SYS_fchmodat,
    libc::SYS_fchownat,
    libc::SYS_getxattr,
    libc::SYS_lgetxattr,
    libc::SYS_linkat,
    libc::SYS_listxattr,
    libc::SYS_llistxattr,
    libc::SYS_lsetxattr,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_newfstatat,
    libc::SYS_renameat2,
    libc::SYS_setxattr,
    libc::SYS_statfs,
    libc::SYS_statx,
    libc::SYS_symlinkat,
    libc::SYS_truncate,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SystemCall {
    Open(OFlags),
    ReadLink,
    Watch,
    /// pwritev2(2) with `RWF_APPEND`.
    AppendingWrite,
    KeepsNothing,
    Other,
}

impl SystemCall {
    /// Reads the system call that the thread `pid` is in. This thread goes on as `caller`.
    pub(crate) fn of(caller: &Caller, pid: u32) -> Result<Self> {
        let inspector = Caller::root(CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_READ_SEARCH);
        caller.switching_to(&inspector, || {
            for _ in 0..LOOKS {
                let line = read_proc(pid, "syscall").unwrap_or_default();
                if !line.starts_with("running") {
                    return Self::parse(&line);
                }
                thread::sleep(PAUSE);
            }
            Self::Other
        })
    }

    /// The line holds the call's number, and then its arguments in hexadecimal.
    fn parse(line: &str) -> Self {
        let flags_at = |index: usize| {
            let word = line.split(' ').nth(index + 1)?.strip_prefix("0x")?;
            u32::try_from(u64::from_str_radix(word, 16).ok()? & u64::from(u32::MAX)).ok()
        };
        let open_with_argument = |index| {
            flags_at(index)
                .map(OFlags::from_bits_retain)
                .map(Self::Open)
        };
        let call = match line.split(' ').next().map(str::parse::<c_long>) {
            Some(Ok(libc::SYS_openat)) => open_with_argument(2),
            Some(Ok(libc::SYS_pwritev2)) => flags_at(5)
                .filter(|flags| flags & ReadWriteFlags::APPEND.bits() != 0)
                .map(|_| Self::AppendingWrite),
            Some(Ok(libc::SYS_readlinkat)) => Some(Self::ReadLink),
            Some(Ok(libc::SYS_inotify_add_watch | libc::SYS_fanotify_mark)) => Some(Self::Watch),
            Some(Ok(number)) if KEEP_NOTHING.contains(&number) => Some(Self::KeepsNothing),
            // Newer architectures have only the calls that take a directory.
            #[cfg(target_arch = "x86_64")]
            Some(Ok(number)) => match number {
                libc::SYS_open => open_with_argument(1),
                libc::SYS_creat => Some(Self::Open(OFlags::WRONLY | OFlags::CREATE)),
                libc::SYS_readlink => Some(Self::ReadLink),
                libc::SYS_access
                | libc::SYS_chmod
                | libc::SYS_chown
                | libc::SYS_lchown
                | libc::SYS_link
                | libc::SYS_lstat
                | libc::SYS_mkdir
                | libc::SYS_mknod
                | libc::SYS_rename
                | libc::SYS_renameat
                | libc::SYS_rmdir
                | libc::SYS_stat
                | libc::SYS_symlink
                | libc::SYS_unlink => Some(Self::KeepsNothing),
                _ => None,
            },
            #[cfg(target_arch = "aarch64")]
            Some(Ok(RENAMEAT)) => Some(Self::KeepsNothing),
            _ => None,
        };
        call.unwrap_or(Self::Other)
    }

    /// Whether it opens the file for real, which `O_PATH` does not.
    pub(crate) fn opens(self) -> bool {
        matches!(self, Self::Open(flags) if !flags.contains(OFlags::PATH))
    }
}

/// libc does not name it for every C library.
#[cfg(target_arch = "aarch64")]
const RENAMEAT: c_long = 38;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_is_not_known_to_be_harmless_is_other() {
        let parse = |number, rest| SystemCall::parse(&format!("{number} {rest}\n"));
        assert_eq!(
            parse(libc::SYS_openat, "0xffffff9c 0x7ffc 0x241 0x1b6"),
            SystemCall::Open(OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)
        );
        assert!(!parse(libc::SYS_openat, "0x3 0x7ffc 0xffffffff00200000 0x0").opens());
        assert_eq!(parse(libc::SYS_statx, "0x3"), SystemCall::KeepsNothing);
        for number in [libc::SYS_open_tree, libc::SYS_openat2, -1] {
            assert_eq!(parse(number, "0x3 0x7ffc 0x0 0x0"), SystemCall::Other);
        }
        assert_eq!(SystemCall::parse(""), SystemCall::Other);
    }
}

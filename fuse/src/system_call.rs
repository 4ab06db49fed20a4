//! The system call in which a caller waits for its answer.
//!
//! A request does not say why the kernel wants a name. A few rights depend on that, and the kernel
//! does not check them above FUSE. Nor does a write's request show the flags of `pwritev2`.
//! A call that cannot be told counts as [`SystemCall::Other`].

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use nix::libc::{self, c_long};
use rustix::fs::OFlags;
use rustix::io::ReadWriteFlags;

use crate::Result;
use crate::caller::{Caller, read_proc};

/// The request can arrive before its sender has gone to sleep.
const LOOKS: u32 = 2000;
const PAUSE: Duration = Duration::from_micros(200);

/// They work on a path, and leave their caller neither a descriptor nor a watch of the file.
const KEEP_NOTHING: [c_long; 29] = [
    libc::SYS_bind,
    libc::SYS_chdir,
    libc::SYS_connect,
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_faccessat,
    libc::SYS_faccessat2,
    libc::SYS_fchmodat,
    FCHMODAT2,
    libc::SYS_fchownat,
    libc::SYS_getxattr,
    libc::SYS_lgetxattr,
    libc::SYS_linkat,
    libc::SYS_listxattr,
    libc::SYS_llistxattr,
    libc::SYS_lremovexattr,
    libc::SYS_lsetxattr,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_newfstatat,
    libc::SYS_removexattr,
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
    /// With the address of its path.
    Watch(u64),
    /// pwritev2(2).
    Write(ReadWriteFlags),
    KeepsNothing,
    Other,
}

impl SystemCall {
    /// Reads the system call that the thread `pid` is in. This thread goes on as `caller`.
    pub(crate) fn of(caller: &Caller, pid: u32) -> Result<Self> {
        caller.switching_to(&Caller::inspector(), || {
            for _ in 0..LOOKS {
                let line = read_proc(pid, "syscall").unwrap_or_default();
                if !line.starts_with("running") {
                    return Self::parse(&line, |address| read_memory(pid, address, 8));
                }
                thread::sleep(PAUSE);
            }
            Self::Other
        })
    }

    /// The line holds the call's number, and then in hexadecimal its six arguments and the stack
    /// pointer. `word_at` reads eight bytes of the caller's memory.
    fn parse(line: &str, word_at: impl Fn(u64) -> Vec<u8>) -> Self {
        let argument = |index: usize| {
            let word = line.split(' ').nth(index + 1)?.strip_prefix("0x")?;
            u64::from_str_radix(word, 16).ok()
        };
        // A 32-bit program has other numbers. On ARM its open(2) would pass for setxattr(2).
        if argument(6).is_none_or(|stack| u32::try_from(stack).is_ok()) {
            return Self::Other;
        }
        let low_half = |word: u64| u32::try_from(word & u64::from(u32::MAX)).ok();
        let open_with = |word| Some(Self::Open(OFlags::from_bits_retain(low_half(word)?)));
        let open_with_argument = |index| open_with(argument(index)?);
        let call = match line.split(' ').next().map(str::parse::<c_long>) {
            Some(Ok(libc::SYS_openat)) => open_with_argument(2),
            // The flags come first in `struct open_how`.
            Some(Ok(libc::SYS_openat2)) => argument(2)
                .and_then(|how| open_with(u64::from_ne_bytes(word_at(how).try_into().ok()?))),
            Some(Ok(libc::SYS_pwritev2)) => (argument(5).and_then(low_half))
                .map(|how| Self::Write(ReadWriteFlags::from_bits_retain(how))),
            Some(Ok(libc::SYS_readlinkat)) => Some(Self::ReadLink),
            Some(Ok(libc::SYS_inotify_add_watch)) => argument(1).map(Self::Watch),
            Some(Ok(libc::SYS_fanotify_mark)) => argument(4).map(Self::Watch),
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

/// Whether the path at `address` in the caller's memory ends in `name`, or cannot be read.
pub(crate) fn may_end_in(caller: &Caller, address: u64, name: &OsStr) -> Result<bool> {
    let read = || read_memory(caller.pid, address, libc::PATH_MAX as usize);
    let bytes = caller.switching_to(&Caller::inspector(), read)?;
    let end = bytes.iter().position(|&byte| byte == 0);
    Ok(end.is_none_or(|end| Path::new(OsStr::from_bytes(&bytes[..end])).ends_with(name)))
}

/// As much as can be read.
fn read_memory(pid: u32, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let memory = File::open(format!("/proc/{pid}/mem"));
    let read = memory.and_then(|memory| memory.read_at(&mut bytes, address));
    bytes.truncate(read.unwrap_or(0));
    bytes
}

/// libc does not name these for every C library.
const FCHMODAT2: c_long = 452;
#[cfg(target_arch = "aarch64")]
const RENAMEAT: c_long = 38;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_is_not_known_to_be_harmless_is_other() {
        let parse = |number, rest| {
            let line = format!("{number} {rest} 0x0 0x0 0x7ffc00000000 0x401000\n");
            SystemCall::parse(&line, |_| Vec::new())
        };
        assert_eq!(
            parse(libc::SYS_openat, "0xffffff9c 0x7ffc 0x241 0x1b6"),
            SystemCall::Open(OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)
        );
        assert!(!parse(libc::SYS_openat, "0x3 0x7ffc 0xffffffff00200000 0x0").opens());
        assert_eq!(
            parse(libc::SYS_statx, "0x3 0x0 0x0 0x0"),
            SystemCall::KeepsNothing
        );
        for number in [libc::SYS_open_tree, libc::SYS_openat2, -1] {
            assert_eq!(parse(number, "0x3 0x7ffc 0x0 0x0"), SystemCall::Other);
        }
        let of_32_bits = format!("{} 0x3 0x0 0x0 0x0 0x0 0x0 0xffc0a000 0x0", libc::SYS_statx);
        for line in ["", &of_32_bits] {
            assert_eq!(SystemCall::parse(line, |_| Vec::new()), SystemCall::Other);
        }
    }

    #[test]
    fn the_flags_of_openat2_are_read_from_memory() {
        let how = u64::from(OFlags::CREATE.bits());
        let address = std::ptr::from_ref(&how).expose_provenance();
        let number = libc::SYS_openat2;
        let line = format!("{number} 0x3 0x0 {address:#x} 0x18 0x0 0x0 0x7ffc00000000 0x0");
        let call = SystemCall::parse(&line, |at| read_memory(std::process::id(), at, 8));
        assert_eq!(call, SystemCall::Open(OFlags::CREATE));
    }
}

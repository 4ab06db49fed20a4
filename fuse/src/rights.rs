//! The checks that the kernel makes on any other filesystem, and skips above this one.
//!
//! It would make them with `default_permissions`, but would then also refuse what a server allows
//! beyond the mode. So they are made here, at the lookup that comes before every use of a name.

use std::ffi::OsStr;
use std::fs;

use rustix::fs::{Access, FileType, OFlags};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use crate::Result;
use crate::below::{Directory, Found, access, glance};
use crate::caller::Caller;
use crate::system_call::{SystemCall, may_end_in};

const STICKY: u16 = 0o1000;
const GROUP_WRITES: u16 = 0o020;
const ALL_WRITE: u16 = 0o002;

/// Refuses the lookup, or says whether the caller gets a stand-in for the file.
pub(crate) fn needs_stand_in(
    caller: &Caller,
    parent: &Directory,
    name: &OsStr,
    found: &Found,
) -> Result<bool> {
    let may = |wanted| access(&found.fd, wanted) != Err(Errno::ACCESS);
    let call = || SystemCall::of(caller, caller.pid);
    if is_protected_from_create(caller, parent, found)? && may_create(caller, call()?) {
        return Err(Errno::ACCESS);
    }
    match found.kind() {
        // inotify asks no FUSE server whether its caller may read what it watches.
        FileType::Directory if !could_open_up(caller, found) => {
            if may(Access::READ_OK) {
                return Ok(false);
            }
            let may_search = may(Access::EXEC_OK);
            match call()? {
                SystemCall::Watch(path) if !may_search || may_end_in(caller, path, name)? => {
                    Err(Errno::ACCESS)
                }
                // A stand-in would not keep this caller out, since `..` leads there without a lookup.
                _ if may_search => Ok(false),
                SystemCall::KeepsNothing | SystemCall::ReadLink => Ok(false),
                // A descriptor would lead a later watch there without a lookup.
                call => Ok(!call.opens()),
            }
        }
        FileType::RegularFile if !could_open_up(caller, found) => {
            if !may(Access::READ_OK) && matches!(call()?, SystemCall::Watch(_)) {
                return Err(Errno::ACCESS);
            }
            Ok(false)
        }
        // The kernel opens a FIFO and connects to a socket by itself. Nobody is at a stand-in.
        FileType::Fifo if !may(Access::READ_OK | Access::WRITE_OK) => {
            if call()?.opens() {
                return Err(Errno::ACCESS);
            }
            Ok(true)
        }
        FileType::Socket => Ok(!may(Access::WRITE_OK)),
        FileType::Symlink => is_protected(caller, parent, found, "protected_symlinks"),
        _ => Ok(false),
    }
}

/// Whether the sticky bit forbids the caller to open this file with `O_CREAT`.
pub(crate) fn is_protected_from_create(
    caller: &Caller,
    parent: &Directory,
    found: &Found,
) -> Result<bool> {
    match found.kind() {
        FileType::RegularFile => is_protected(caller, parent, found, "protected_regular"),
        FileType::Fifo => is_protected(caller, parent, found, "protected_fifos"),
        _ => Ok(false),
    }
}

/// The stand-in of a symbolic link may be read, but not followed.
pub(crate) fn check_stand_in_is_only_read(caller: &Caller) -> Result<()> {
    match SystemCall::of(caller, caller.pid)? {
        SystemCall::ReadLink => Ok(()),
        _ => Err(Errno::ACCESS),
    }
}

/// Whether the call can be an open with `O_CREAT` that takes a file which exists.
fn may_create(caller: &Caller, call: SystemCall) -> bool {
    match call {
        // With `O_EXCL` it fails anyway, and with another error.
        SystemCall::Open(flags) => {
            flags & (OFlags::CREATE | OFlags::EXCL | OFlags::PATH) == OFlags::CREATE
        }
        // io_uring or a 32-bit program. Host root also comes here when it mounts the file.
        SystemCall::Other => !caller.is_host_root,
        _ => false,
    }
}

fn could_open_up(caller: &Caller, found: &Found) -> bool {
    let overriding = CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
    caller.capabilities.intersects(overriding) || found.attributes.stx_uid == caller.identity.uid
}

/// Whether the file is a stranger's in a shared sticky directory, as the sysctl `fs.<name>` means it.
fn is_protected(caller: &Caller, parent: &Directory, found: &Found, name: &str) -> Result<bool> {
    let owner = found.attributes.stx_uid;
    if owner == caller.identity.uid {
        return Ok(false);
    }
    let parent = glance(&parent.fd)?;
    if parent.stx_mode & STICKY == 0 || owner == parent.stx_uid {
        return Ok(false);
    }
    // Older kernels show it to root alone.
    let level = caller.switching_to(&Caller::root(CapabilitySet::empty()), || {
        fs::read_to_string(format!("/proc/sys/fs/{name}"))
    })?;
    let writers = match level.as_deref().map(str::trim) {
        Ok("0") => 0,
        Ok("2") => ALL_WRITE | GROUP_WRITES,
        _ => ALL_WRITE,
    };
    Ok(parent.stx_mode & writers != 0)
}

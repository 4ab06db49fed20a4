//! Makes a container's `/sys` writable, without which it cannot mount one for a container of its own.
//!
//! A network namespace has one sysfs, and the first mount decides whether that is read-only. The
//! first is usually the sandbox's or another container's. Their mounts have a read-only flag of
//! their own, which stays.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{StatVfsMountFlags, fstatvfs};
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fsconfig_set_flag, fspick};

use crate::verify::Process;
use crate::wrapper::read_only::{about, in_own_thread};

pub(super) fn make_writable(process: &Process) -> io::Result<()> {
    let sys = process.find("/sys")?.ok_or(io::ErrorKind::NotFound)?;
    let is_sysfs = process.mounts()?.line_of(&sys)?.filesystem() == "sysfs";
    if !is_sysfs || sys.metadata()?.dev() == fs::metadata("/sys")?.dev() {
        return Err(io::Error::other(
            "its /sys is not that of its own network namespace",
        ));
    }
    if is_read_only(&sys)? {
        let reconfigured = in_own_thread(|| {
            unshare(CloneFlags::CLONE_FS)?;
            setns(process.mount_namespace()?, CloneFlags::CLONE_NEWNS)?;
            let flags = FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC;
            let filesystem = fspick(&sys, "", flags)?;
            fsconfig_set_flag(&filesystem, "rw")?;
            Ok(fsconfig_reconfigure(&filesystem)?)
        });
        reconfigured.map_err(about("/sys".as_ref()))?;
    }
    if is_read_only(&sys)? {
        return Err(io::Error::other("its /sys is read-only"));
    }
    Ok(())
}

fn is_read_only(file: &File) -> io::Result<bool> {
    Ok(fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

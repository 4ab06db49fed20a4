//! Gives a pod binfmt handlers of its own, with which a cross-build runs foreign programs.
//!
//! A user namespace's handlers last while it has `binfmt_misc` mounted. An installer mounts that and
//! exits, so the container gets a mount that stays. So does the sandbox, since the installer is often
//! an init container. The first mount also hides the node's handlers from the pod for good, so there
//! is none on a node whose own handlers work in containers.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns};
use rustix::fs::{Dir, Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::{helper, run};
use crate::verify::Process;
use crate::wrapper::read_only::about;

/// The argument with which the wrapper runs [`mount_binfmt`].
pub(in crate::wrapper) const MOUNT_BINFMT: &str = "--cri-shim-mount-binfmt";

const READ_ONLY: &str = "ro";
const FILESYSTEM: &str = "binfmt_misc";
const MOUNT_POINT: &str = "/proc/sys/fs/binfmt_misc";

pub(super) fn provide(process: &Process, sandbox: Option<&Process>) -> io::Result<()> {
    let nodes = match fsopen(FILESYSTEM, FsOpenFlags::FSOPEN_CLOEXEC) {
        Err(rustix::io::Errno::NODEV) => return Ok(()),
        nodes => nodes?,
    };
    fsconfig_create(&nodes)?;
    let nodes = fsmount(
        nodes,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::MOUNT_ATTR_RDONLY,
    )?;
    if has_handler_for_containers(&nodes)? {
        return Ok(());
    }
    // The container's comes first, since the first mount decides whether all are read-only.
    mount_in(process, "rw")?;
    // Containers that share the pod's processes can reach the sandbox's mounts.
    sandbox.map_or(Ok(()), |sandbox| mount_in(sandbox, READ_ONLY))
}

fn mount_in(process: &Process, access: &str) -> io::Result<()> {
    let mut helper = helper(MOUNT_BINFMT);
    helper
        .arg(access)
        .stdin(process.namespace("user")?)
        .stdout(process.mount_namespace()?);
    run(&mut helper).map_err(about(MOUNT_POINT.as_ref()))
}

fn has_handler_for_containers(handlers: &OwnedFd) -> io::Result<bool> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    for entry in Dir::new(openat(handlers, ".", flags, Mode::empty())?)? {
        // Not every entry is a handler that can be read, and a handler may go at any moment.
        let mut text = String::new();
        if let Ok(file) = openat(handlers, entry?.file_name(), flags, Mode::empty())
            && File::from(file).read_to_string(&mut text).is_ok()
            && works_in_containers(&text)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// With the flag `F` the kernel holds the interpreter open, so the container need not have it.
fn works_in_containers(handler: &str) -> bool {
    let flags = handler.lines().find_map(|line| line.strip_prefix("flags:"));
    handler.starts_with("enabled") && flags.is_some_and(|flags| flags.contains('F'))
}

/// The helper. Its standard input and output are the user and mount namespaces to mount in.
pub(in crate::wrapper) fn mount_binfmt(access: &OsStr) -> io::Result<()> {
    setns(io::stdin(), CloneFlags::CLONE_NEWUSER)?;
    setns(io::stdout(), CloneFlags::CLONE_NEWNS)?;
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    flags.set(MsFlags::MS_RDONLY, access == READ_ONLY);
    match mount(
        Some(FILESYSTEM),
        MOUNT_POINT,
        Some(FILESYSTEM),
        flags,
        None::<&str>,
    ) {
        // Before Linux 6.7 only the node has handlers, and the pod's installer fails by itself.
        Err(Errno::EPERM) => Ok(()),
        // The sandbox has it from an earlier container.
        Err(Errno::EBUSY) => Ok(()),
        outcome => Ok(outcome?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_handler_that_holds_its_interpreter_counts() {
        let qemu = "enabled\ninterpreter /usr/bin/qemu-arm\nflags: POCF\noffset 0\n";
        assert!(works_in_containers(qemu));
        assert!(!works_in_containers(&qemu.replace("POCF", "")));
        assert!(!works_in_containers(&qemu.replace("enabled", "disabled")));
    }
}

//! Verifies that a container may open its own devices, and none that nobody has named.
//!
//! Under cgroup v2 the rules are a BPF program, which cannot be read. So a helper joins the
//! container's cgroup and asks the kernel, with `access`, which never reaches a driver.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use cri_shim_agent::plan::Privileged;
use rustix::fs::{Access, AtFlags, FileType, Mode, accessat, makedev, mknodat};
use rustix::io::Errno;

use super::{helper, run};
use crate::plan::privileged::{DEVICES, MISC_MAJOR};
use crate::verify::Process;
use crate::wrapper::device_nodes::new_tmpfs;

/// The argument with which the wrapper runs [`probe_devices`].
pub(in crate::wrapper) const PROBE_DEVICES: &str = "--cri-shim-probe-devices";

/// No driver has the highest numbers, so only a rule for all devices admits them.
const UNUSED: (u32, u32) = (4095, 1_048_575);

pub(super) fn verify(granted: &Privileged, process: &Process, cgroup: &Path) -> io::Result<()> {
    for (path, minor) in DEVICES {
        if !granted.devices.iter().any(|planned| planned == path) {
            continue;
        }
        let found = process
            .find(path)?
            .map(|file| file.metadata())
            .transpose()?;
        if found.is_none_or(|file| file.rdev() != makedev(MISC_MAJOR, minor)) {
            return Err(io::Error::other(format!("it has no device {path}")));
        }
    }
    run(helper(PROBE_DEVICES).arg(cgroup))
}

/// The helper. It ends in `cgroup`.
pub(in crate::wrapper) fn probe_devices(cgroup: &Path) -> io::Result<()> {
    let tmpfs = new_tmpfs(None)?;
    let make = |name: &str, kind, (major, minor)| {
        mknodat(
            &tmpfs,
            name,
            kind,
            Mode::RUSR | Mode::WUSR,
            makedev(major, minor),
        )
    };
    make("block", FileType::BlockDevice, UNUSED)?;
    make("character", FileType::CharacterDevice, UNUSED)?;
    for (_, minor) in DEVICES {
        make(
            &minor.to_string(),
            FileType::CharacterDevice,
            (MISC_MAJOR, minor),
        )?;
    }
    fs::write(cgroup.join("cgroup.procs"), "0")?;

    let may = |name: &str, access| match accessat(&tmpfs, name, access, AtFlags::empty()) {
        Err(Errno::PERM) => Ok(false),
        outcome => outcome.map(|()| true),
    };
    for kind in ["block", "character"] {
        if may(kind, Access::READ_OK)? || may(kind, Access::WRITE_OK)? {
            return Err(io::Error::other(format!(
                "its device cgroup allows every {kind} device of the node; see whether the \
                 runtime's base spec or an NRI plugin adds such a rule"
            )));
        }
    }
    for (path, minor) in DEVICES {
        if !may(&minor.to_string(), Access::READ_OK | Access::WRITE_OK)? {
            return Err(io::Error::other(format!("its device cgroup denies {path}")));
        }
    }
    Ok(())
}

//! Gives up the powers of root that the proxy has no use for.

use caps::{CapSet, Capability, CapsHashSet};

/// Verification opens `/proc/<pid>/root` of other users' processes, and walks their files.
/// `DAC_OVERRIDE` reaches sockets and directories of another owner.
const FOR_PROXY: [Capability; 3] = [
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_DAC_READ_SEARCH,
    Capability::CAP_SYS_PTRACE,
];

/// The mount probe id-maps a detached copy of a mount, with a user namespace that maps root to
/// itself; writing that map takes `SETFCAP`. These take effect only in a process that we start.
const FOR_PROBE: [Capability; 2] = [Capability::CAP_SYS_ADMIN, Capability::CAP_SETFCAP];

/// Those of a FUSE layer, which is the shim's own child where there is no systemd.
fn for_layers() -> CapsHashSet {
    let is_needed =
        |capability: &Capability| cri_shim_fuse::CAPABILITIES.bits() & capability.bitmask() != 0;
    caps::all().into_iter().filter(is_needed).collect()
}

/// Capabilities are per thread, so this must run before any other thread starts.
pub(crate) fn drop_unneeded() -> anyhow::Result<()> {
    let held = caps::read(None, CapSet::Permitted)?;
    let effective = &held & &CapsHashSet::from(FOR_PROXY);
    let for_children = &CapsHashSet::from(FOR_PROBE) | &for_layers();
    let permitted = &effective | &(&held & &for_children);
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &effective)?;
    caps::set(None, CapSet::Permitted, &permitted)?;
    // Or root would get all of them back with each program that it runs.
    Ok(nix::sys::prctl::set_no_new_privs()?)
}

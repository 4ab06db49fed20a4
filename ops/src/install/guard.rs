//! The drop-in that runs `install --reapply` before each start of the kubelet.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cri_shim_daemon::config::NOT_ENFORCED_MARK;

use super::tree::{Entry, Tree};
use super::{SOCKET_UNIT, kinds, unit};

const NAME: &str = "90-cri-shim.conf";

fn file(unit: &str) -> PathBuf {
    format!("/etc/systemd/system/{unit}.d/{NAME}").into()
}

pub(super) fn is_one(path: &Path) -> bool {
    path.starts_with("/etc/systemd") && path.ends_with(NAME)
}

/// Without the program nothing can read the configuration, so the daemon's mark in `state_dir`
/// decides whether the kubelet may start.
pub(super) fn write(tree: &mut Tree, program: &Path, state_dir: &Path) -> Result<()> {
    let mark = state_dir.join(NOT_ENFORCED_MARK);
    let unless_enforced = if unit::can_name(&mark) {
        format!("test ! -e {} || exit 0; ", mark.display())
    } else {
        String::new()
    };
    let program = program.display();
    // A shell would run an empty file as a script that succeeds.
    let script = format!(
        "if test -x {program} && test -s {program}; then exec {program} install --reapply; fi; \
         {unless_enforced}echo \"cri-shim: the kubelet must not start, since {program} is gone and \
         an isolation policy may be enforced. Install cri-shim again. To do without it, then run \
         cri-shim uninstall.\" >&2; exit 1"
    );
    let text = format!(
        "# Written by `cri-shim install`. It puts back the edits that were overwritten since the last start.\n\
         [Unit]\nWants={SOCKET_UNIT}\nAfter={SOCKET_UNIT}\n\n\
         [Service]\n# Without the program, the kubelet starts only if no isolation policy is enforced.\n\
         ExecStartPre=/bin/sh -c '{script}'\n"
    );
    kinds::kubelet_units(tree)?
        .into_iter()
        .try_for_each(|unit| tree.write(file(unit), text.clone()))
}

pub(super) fn remove(tree: &mut Tree) -> Result<()> {
    kinds::kubelet_units(tree)?
        .into_iter()
        .try_for_each(|unit| tree.put(file(unit), Entry::Absent))
}

pub(crate) fn is_in_place(tree: &Tree) -> Result<bool> {
    Ok(kinds::kubelet_units(tree)?
        .into_iter()
        .all(|unit| tree.exists(file(unit))))
}

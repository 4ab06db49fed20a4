//! The drop-in that runs `install --reapply` before each start of the kubelet.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::tree::{Entry, Tree};
use super::{SOCKET_UNIT, kinds};

const NAME: &str = "90-cri-shim.conf";

fn file(unit: &str) -> PathBuf {
    format!("/etc/systemd/system/{unit}.d/{NAME}").into()
}

pub(super) fn is_one(path: &Path) -> bool {
    path.starts_with("/etc/systemd") && path.ends_with(NAME)
}

pub(super) fn write(tree: &mut Tree, program: &Path) -> Result<()> {
    let program = program.display();
    let text = format!(
        "# Written by `cri-shim install`. It puts back the edits that were overwritten since the last start.\n\
         [Unit]\nWants={SOCKET_UNIT}\nAfter={SOCKET_UNIT}\n\n\
         [Service]\n# Without the program, the kubelet starts all the same.\n\
         ExecStartPre=/bin/sh -c 'test ! -x {program} || exec {program} install --reapply'\n"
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

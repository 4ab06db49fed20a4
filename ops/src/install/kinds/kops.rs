//! kOps. nodeup writes the units too, but leaves their drop-ins in `/etc` alone.

use anyhow::Result;

use super::{Found, with_kubelet_unit};
use crate::install::tree::Tree;

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let files = [
        "kops-configuration.service",
        "/opt/kops",
        "/etc/sysconfig/kops-configuration",
    ];
    Ok(with_kubelet_unit(tree, "kOps", &files, "at every boot"))
}

//! kubeadm, with containerd or CRI-O.

use anyhow::Result;

use super::{Found, with_kubelet_unit};
use crate::install::tree::Tree;

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let files = ["/var/lib/kubelet/kubeadm-flags.env", "/usr/bin/kubeadm"];
    Ok(with_kubelet_unit(
        tree,
        "kubeadm",
        &files,
        "at each upgrade",
    ))
}

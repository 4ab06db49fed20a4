//! Kubespray. It uses kubeadm, but its kubelet reads files of its own.

use anyhow::Result;

use super::{Found, with_kubelet_unit};
use crate::install::tree::Tree;

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let files = ["/etc/kubernetes/kubelet.env"];
    Ok(with_kubelet_unit(
        tree,
        "Kubespray",
        &files,
        "at each run of the playbook",
    ))
}

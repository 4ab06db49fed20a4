//! GKE on Ubuntu. Its configuration script writes `/etc/default/kubelet` and the unit.

use anyhow::Result;

use super::{Found, with_kubelet_unit};
use crate::install::tree::Tree;

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let files = ["kube-node-configuration.service", "/home/kubernetes/bin"];
    Ok(with_kubelet_unit(tree, "GKE", &files, "at every boot"))
}

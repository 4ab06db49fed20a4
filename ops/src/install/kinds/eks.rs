//! EKS on Amazon Linux 2023. nodeadm writes the files, and then starts containerd and the kubelet.

use anyhow::Result;

use super::{Found, with_kubelet_unit};
use crate::install::tree::Tree;

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let files = ["nodeadm-config.service", "/usr/bin/nodeadm", "/etc/eks"];
    Ok(with_kubelet_unit(tree, "EKS", &files, "at every boot"))
}

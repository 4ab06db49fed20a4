//! AKS. The endpoint is a flag in a drop-in, and containerd's file has version 3 tables under `version = 2`.

use anyhow::Result;

use super::{Found, with_kubelet_unit};
use crate::install::tree::Tree;

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let files = ["/opt/azure/containers"];
    Ok(with_kubelet_unit(
        tree,
        "AKS",
        &files,
        "when it provisions the node",
    ))
}

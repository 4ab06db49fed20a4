//! MicroK8s. `microk8s join` copies the kubelet's arguments to nodes that may have no shim.

use anyhow::Result;

use super::Found;
use crate::install::tree::Tree;

const STEPS: &str = "MicroK8s copies the kubelet's arguments to every node that joins, so install the shim by hand on each (docs/install.md#microk8s): \
    set runtime_endpoint = \"unix:///var/snap/microk8s/common/run/containerd.sock\" in /etc/cri-shim/config.toml; run `systemctl enable --now cri-shim`; \
    set --container-runtime-endpoint=unix:///run/cri-shim/cri-shim.sock in /var/snap/microk8s/current/args/kubelet; \
    and run `snap restart microk8s.daemon-kubelite`";

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    Ok(tree
        .exists("/var/snap/microk8s/current")
        .then(|| Found::Refused(STEPS.into())))
}

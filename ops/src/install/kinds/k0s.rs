//! k0s. The one lasting place is its unit's own command line, which is the operator's.

use anyhow::Result;

use super::Found;
use crate::install::tree::Tree;
use crate::install::unit;

const STEPS: &str = "k0s writes the kubelet's files at every start, so install the shim by hand (docs/install.md#k0s): \
    set runtime_endpoint = \"unix:///run/k0s/containerd.sock\" in /etc/cri-shim/config.toml; run `systemctl enable --now cri-shim`; \
    add --container-runtime-endpoint=unix:///run/cri-shim/cri-shim.sock to --kubelet-extra-args in the k0s unit; and restart that unit";

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let has_unit = ["k0sworker.service", "k0scontroller.service"]
        .iter()
        .any(|name| unit::find(tree, name).is_some());
    Ok((has_unit || tree.exists("/var/lib/k0s/bin/kubelet")).then(|| Found::Refused(STEPS.into())))
}

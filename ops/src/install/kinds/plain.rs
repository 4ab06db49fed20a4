//! A node that was set up by hand on a general distribution, with a `kubelet.service` or with no
//! kubelet at all.

use anyhow::Result;
use cri_shim_daemon::proxy::USUAL_SOCKETS;

use super::{Found, Kind, os_release};
use crate::install::clients::Kubelet;
use crate::install::tree::Tree;
use crate::install::{handlers, service_config};

/// As `ID` or in `ID_LIKE`. They keep what is written to `/etc`.
const DISTRIBUTIONS: [&str; 12] = [
    "amzn",
    "arch",
    "azurelinux",
    "centos",
    "debian",
    "fedora",
    "flatcar",
    "mariner",
    "photon",
    "rhel",
    "suse",
    "ubuntu",
];
const OF_A_KUBELET: [&str; 2] = ["/var/lib/kubelet", "/etc/kubernetes"];

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let ids = Vec::from_iter(
        ["ID", "ID_LIKE"]
            .into_iter()
            .filter_map(|key| os_release(tree, key)),
    )
    .join(" ");
    let is_general = ids.is_empty() || ids.split(' ').any(|id| DISTRIBUTIONS.contains(&id));
    let has_runtime = || {
        let mut files = USUAL_SOCKETS
            .into_iter()
            .chain([handlers::CONTAINERD_FILE, handlers::CRI_O_DIR]);
        files.any(|file| tree.exists(file))
            || service_config(tree).is_ok_and(|config| config.runtime_endpoint.is_some())
    };
    // A kubelet that something else starts would go on without the shim.
    let hides_a_kubelet = || {
        OF_A_KUBELET.iter().any(|dir| tree.exists(dir))
            || crate::install::unit::any_runs(tree, "kubelet")
    };
    let is_plain =
        is_general && (Kubelet::on_disk(tree)?.is_some() || has_runtime() && !hides_a_kubelet());
    Ok(is_plain.then_some(Found::Supported(Kind {
        name: "plain",
        rewritten: None,
        rancher: None,
    })))
}

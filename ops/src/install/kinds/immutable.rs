//! Systems that build `/etc` anew at each boot, or undo what is changed there.

use anyhow::Result;

use super::{Found, os_release};
use crate::install::tree::Tree;

const NO_WAY: &str = "it offers no lasting way to change the kubelet's endpoint";

/// Each with its `ID` in os-release, files that only its nodes have, and what to do.
const SYSTEMS: [(&str, &str, &[&str], &str); 5] = [
    ("Talos", "talos", &["/etc/cri/conf.d/cri.toml"], NO_WAY),
    (
        "Bottlerocket",
        "bottlerocket",
        &["/.bottlerocket", "/etc/bottlerocket-release"],
        NO_WAY,
    ),
    (
        "Container-Optimized OS",
        "cos",
        &[],
        "it forgets /etc at every boot; use GKE's Ubuntu image",
    ),
    (
        "NixOS",
        "nixos",
        &["/etc/NIXOS"],
        "declare the steps of docs/install.md#by-hand in its configuration",
    ),
    (
        "OpenShift",
        "rhcos",
        &["/etc/machine-config-daemon"],
        "follow the recipe in docs/install.md#openshift",
    ),
];

pub(super) fn detect(tree: &Tree) -> Result<Option<Found>> {
    let own_id = os_release(tree, "ID");
    let system = SYSTEMS.iter().find(|(_, id, files, _)| {
        own_id.as_deref() == Some(id) || files.iter().any(|file| tree.exists(file))
    });
    Ok(system.map(|(name, _, _, way)| {
        Found::Refused(format!(
            "{name} owns the runtime's and the kubelet's files here, and would undo any edit; {way}"
        ))
    }))
}

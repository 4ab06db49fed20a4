//! Distributions that write the runtime's and the kubelet's files themselves, at every start.

use super::tree::Tree;

/// Each one's name, and files that only its nodes have.
const OWNERS: [(&str, &[&str]); 3] = [
    (
        "k3s",
        &["/var/lib/rancher/k3s/agent", "/etc/rancher/k3s/config.yaml"],
    ),
    (
        "RKE2",
        &[
            "/var/lib/rancher/rke2/agent",
            "/etc/rancher/rke2/config.yaml",
        ],
    ),
    ("OpenShift", &["/etc/machine-config-daemon"]),
];

/// Who owns this node's files, and where its recipe is; `None` if nobody does.
pub(crate) fn of(tree: &Tree) -> Option<String> {
    OWNERS.iter().find_map(|(name, files)| {
        let file = files.iter().find(|file| tree.exists(file))?;
        Some(format!(
            "{name} owns the runtime's and the kubelet's files here (found {file}) and would undo \
             any edit; follow the recipe in docs/install.md#{}",
            name.to_lowercase()
        ))
    })
}

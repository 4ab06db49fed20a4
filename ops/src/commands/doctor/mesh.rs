//! Looks through the node's CNI configuration for a mesh's plugin that fails on isolated pods.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cri_shim_agent::userns::mesh::Mesh;
use serde_json::Value;

use super::Findings;
use super::node::Node;

/// CRI-O does not say where it looks.
const USUAL_DIR: &str = "/etc/cni/net.d";
/// Multus calls the plugins that are configured here.
const MULTUS_DIR: &str = "/etc/cni/multus/net.d";

pub(super) fn plugins(node: &Node) -> Result<Findings> {
    if !node.assigns_ids() {
        return Ok(Findings::new("the shim isolates no pod"));
    }
    let mut findings = Findings::new("no mesh's CNI plugin is configured");
    let runtime = node.runtime.as_ref().ok();
    let dir = runtime.and_then(|runtime| runtime.profile.cni_conf_dir.as_deref());
    let mut meshes = BTreeMap::<Mesh, PathBuf>::new();
    for dir in [dir.unwrap_or(Path::new(USUAL_DIR)), Path::new(MULTUS_DIR)] {
        for file in node
            .tree
            .list(dir)?
            .into_iter()
            .filter(|file| is_read(file))
        {
            // A runtime skips a file that it cannot parse, too.
            let text = node.tree.read(&file)?.unwrap_or_default();
            let network: Value = text.parse().unwrap_or_default();
            let chain = network["plugins"].as_array().into_iter().flatten();
            for plugin in chain.chain([&network]) {
                if let Some(mesh) = plugin["type"].as_str().and_then(Mesh::of_plugin) {
                    meshes.entry(mesh).or_insert(file.clone());
                }
            }
        }
    }
    for (mesh, file) in meshes {
        let detail = format!("{}: {}", file.display(), mesh.fault());
        findings.warn(detail, mesh.way_out());
    }
    Ok(findings)
}

fn is_read(file: &Path) -> bool {
    let extension = file.extension().and_then(|extension| extension.to_str());
    matches!(extension, Some("conf" | "conflist" | "json"))
}

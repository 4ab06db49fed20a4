//! The check of the FUSE layers that run on this node.

use anyhow::Result;
use cri_shim_agent::text::joined;
use cri_shim_daemon::state::fuse_mounts::FuseMountDirectory;

use super::Findings;
use super::node::Node;
use crate::commands::running_pods;
use crate::install::live;

pub(super) fn releases(node: &Node) -> Result<Findings> {
    let Ok(runtime) = &node.runtime else {
        return Ok(Findings::skipped());
    };
    let mut findings = Findings::new("no pod has a FUSE layer of an earlier release");
    let faulty = FuseMountDirectory::new(&node.config).faulty_sandboxes()?;
    if faulty.is_empty() {
        return Ok(findings);
    }
    let pods = live::ask(&runtime.socket, &node.config, async |runtime| {
        let mut pods = Vec::new();
        for id in &faulty {
            pods.extend(runtime.sandbox(id).await?.as_ref().map(running_pods::name));
        }
        Ok(pods)
    })?;
    if !pods.is_empty() {
        findings.fail(
            format!(
                "these pods have a FUSE layer of an earlier release, which can lose data: {}",
                joined(&pods, ", ")
            ),
            "re-create them",
        );
    }
    Ok(findings)
}

//! What becomes of CDI nodes in a user namespace, where runc cannot make one.
//!
//! It binds the host's node instead, with its owner and mode, and it looks for it at the path that
//! it is to have in the container.

use std::path::Path;

use cri_shim_cdi::DeviceNode;

use super::Isolated;
use crate::Refusal;
use crate::decide::Warning;
use crate::facts::{Decided, Facts, FileStatus};
use crate::plan::{Devices, UserNamespace};
use crate::userns::device_nodes::can_be_bound;
use crate::userns::{IdMapping, container_id};

impl Isolated<'_> {
    pub(super) fn fit_nodes(
        &self,
        devices: &mut Devices,
        namespace: &mut UserNamespace,
        is_ours: bool,
    ) -> Decided<Option<Warning>> {
        let facts = self.facts;
        let nodes = &devices.edits.device_nodes;
        let planned = &mut namespace.adjustments;
        facts.files(nodes.iter().flat_map(|n| [n.path_on_host(), &n.path]))?;

        let renamed = first_renamed(nodes, facts)?;
        if self.has_wrapper && (is_ours || renamed.is_some()) {
            for node in nodes {
                if !can_be_bound(Path::new(node.path_on_host()), Path::new(&node.path), facts)? {
                    planned.devices.push(node.path.clone());
                }
            }
            planned.devices.sort();
            planned.devices.dedup();
            return Ok(None);
        }
        match first_closed(nodes, &namespace.mapping, facts)?.or(renamed) {
            Some(fault) if is_ours => Err(fault.into()),
            Some(fault) => {
                devices.likely_failure.get_or_insert(fault.to_string());
                Ok(Some(Warning::CdiDeviceMayNotWork(fault)))
            }
            None if is_ours => {
                planned.losses.extend(losses(nodes, facts)?);
                Ok(None)
            }
            None => Ok(None),
        }
    }
}

/// The first node that runc would not find, because the host has it elsewhere.
fn first_renamed(nodes: &[DeviceNode], facts: &Facts) -> Decided<Option<Refusal>> {
    let device =
        |path: &str| -> Decided<_> { Ok(facts.file(path)?.as_ref().ok().map(|file| file.device)) };
    for node in nodes {
        if device(&node.path)? != device(node.path_on_host())? {
            let refusal = Refusal::failed_precondition(format!(
                "in a user namespace only cri-shim-oci can give it the host's {} as {}",
                node.path_on_host(),
                node.path
            ));
            return Ok(Some(refusal.way_out("install that and re-create the pod")));
        }
    }
    Ok(None)
}

/// The first node that no process of the pod could open.
fn first_closed(
    nodes: &[DeviceNode],
    mapping: &IdMapping,
    facts: &Facts,
) -> Decided<Option<Refusal>> {
    for node in nodes.iter().filter(|node| node.access().is_some()) {
        let path = node.path_on_host();
        let FileStatus { uid, gid, mode, .. } = match facts.file(path)? {
            Ok(host) => *host,
            Err(error) => {
                let reason = format!("a user namespace needs {path} on the host: {error}");
                return Ok(Some(Refusal::failed_precondition(reason).or_exempt_it()));
            }
        };
        let is_open = mode & 0o006 != 0
            || container_id(&mapping.uids, uid).is_some()
            || container_id(&mapping.gids, gid).is_some();
        if !is_open {
            let refusal = Refusal::failed_precondition(format!(
                "its user namespace cannot open the host's {path}, which has owner {uid}:{gid} and \
                 mode {:04o}",
                mode & 0o777
            ));
            return Ok(Some(refusal.or_exempt_it().way_out(
                "open the node to others, or install cri-shim-oci, turn CDI on in the runtime if \
                 the handler is NVIDIA's, and re-create the pod",
            )));
        }
    }
    Ok(None)
}

/// One for each node that the container is to write to, and that others may only read.
fn losses(nodes: &[DeviceNode], facts: &Facts) -> Decided<Vec<String>> {
    let mut losses = Vec::new();
    for node in nodes {
        let host = facts.file(node.path_on_host())?.as_ref();
        if node.access().is_some_and(|access| access.contains('w'))
            && host.is_ok_and(|host| host.mode & 0o206 == 0o204)
        {
            losses.push(format!(
                "writing to {}, which takes cri-shim-oci",
                node.path
            ));
        }
    }
    Ok(losses)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::Case;

    fn with_node(case: Case, path: &str, mode: u32) -> Case {
        let node = json!({"path": path, "hostPath": "/dev/gpu"});
        let mut case = case.with_cdi(json!({"deviceNodes": [node]}));
        case.node.device("/dev/gpu", 1, mode);
        case
    }

    #[test]
    fn a_closed_or_renamed_node_is_made_anew_or_refused() {
        for (path, mode, fault) in [
            ("/dev/gpu", 0o660, "has owner 0:0 and mode 0660"),
            ("/dev/other", 0o666, "the host's /dev/gpu as /dev/other"),
        ] {
            let case = || with_node(Case::isolated(), path, mode);
            case().refused_for(fault);
            assert_eq!(
                case().with_wrapper().namespace().adjustments.devices,
                [path]
            );
            assert!(
                case()
                    .with_crun()
                    .namespace()
                    .adjustments
                    .devices
                    .is_empty()
            );
        }
    }

    #[test]
    fn one_that_others_may_only_read_is_a_loss() {
        let planned = with_node(Case::isolated(), "/dev/gpu", 0o644).namespace();
        assert!(planned.adjustments.losses[0].starts_with("writing to /dev/gpu"));
    }

    #[test]
    fn a_pod_that_is_left_to_the_runtime_is_only_warned_of() {
        let case = with_node(Case::plain().with_kubelets_ids(), "/dev/gpu", 0o660);
        let warnings = case.decide().unwrap().warnings;
        assert!(matches!(warnings[..], [Warning::CdiDeviceMayNotWork(_)]));
    }
}

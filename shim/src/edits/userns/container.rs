//! A container's share of its pod's user namespace: its mapping, and its volumes'.

use std::collections::BTreeMap;
use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::text::joined;
use cri_shim_agent::userns::IdMapping;
use cri_shim_oci::plan::{Adjustments, HostMounts, MappedMount, UserNamespace};
use cri_shim_proto::cri::{ContainerConfig, Mount};

use super::{
    device_mounts, host_paths, is_enforced, is_under_policy, layers, parity, security, volumes,
};
use crate::edits::Pod;
use crate::error::CallError;
use crate::node::runtime::{Family, Runtime};
use crate::node::sandboxes::{mapping, sent_mapping};
use crate::state::fuse_mounts::FuseMounts;

/// A container follows its sandbox, whatever the mode, the policy or the state is by now.
pub(super) async fn plan(
    runtime: &Runtime,
    pod: &Pod,
    container: &ContainerConfig,
    layers: &Arc<FuseMounts>,
) -> Result<Option<UserNamespace>, CallError> {
    let (range, sent) = (
        pod.sandbox.range,
        sent_mapping(container.namespace_options()),
    );
    let kubelets = pod
        .sandbox
        .kubelets_mapping
        .clone()
        .filter(|_| pod.runtime.user_namespaces);
    let own = range.map(|range| range.mapping()).or(kubelets);
    let planned = match (own, sent) {
        (None, None) => return Ok(None),
        (Some(own), Some(sent)) if sent != own => {
            if range.is_none()
                || sent_mapping(pod.config.namespace_options()).as_ref() != Some(&sent)
            {
                return Err(Refusal::invalid_argument(format!(
                    "it asks for {}, and its pod has {}",
                    describe(&sent),
                    describe(&own)
                ))
                .way_out("send the pod's mapping, or none")
                .into());
            }
            // The pod was moved off the kubelet's range, of which the kubelet knows nothing.
            let asks = |mount: &Mount| (!mount.uid_mappings.is_empty()).then(|| own.clone());
            UserNamespace {
                assigned: true,
                ..plan_mounts(runtime, pod, container, layers, own.clone(), asks).await?
            }
        }
        (own, Some(sent)) if range.is_none() => {
            // CRI-O forgets the namespace when it restarts, so each container must be checked.
            let may_fail = pod.runtime.family == Family::CriO
                || pod.has_wrapper && !pod.runtime.id_mapped_mounts;
            let is_checked = is_enforced(pod) && pod.runtime.family != Family::Other;
            if !(is_checked || own.is_some() && may_fail) {
                return Ok(None);
            }
            let asked = |mount: &Mount| {
                (!mount.uid_mappings.is_empty())
                    .then(|| mapping(&mount.uid_mappings, &mount.gid_mappings))
            };
            plan_mounts(runtime, pod, container, layers, sent, asked).await?
        }
        // The shim writes the mapping into the request, for every mount too.
        (Some(own), _) | (None, Some(own)) => {
            security::abilities(pod).admit_container(&security::of_container(container))?;
            UserNamespace {
                assigned: true,
                ..plan_mounts(runtime, pod, container, layers, own.clone(), |_| {
                    Some(own.clone())
                })
                .await?
            }
        }
    };
    Ok(Some(planned))
}

fn describe(mapping: &IdMapping) -> String {
    let [uids, gids] =
        [&mapping.uids, &mapping.gids].map(|spans| joined(spans.iter().take(5), ", "));
    format!("host uids {uids} and gids {gids}")
}

async fn plan_mounts(
    runtime: &Runtime,
    pod: &Pod,
    container: &ContainerConfig,
    layers: &Arc<FuseMounts>,
    mapping: IdMapping,
    mapping_of: impl Fn(&Mount) -> Option<IdMapping>,
) -> Result<UserNamespace, CallError> {
    let (abilities, security) = (security::abilities(pod), security::of_container(container));
    abilities.require_user_namespaces()?;
    security.check_ids(&mapping, pod.allocator())?;
    // An image mount has no host path, and is the runtime's to map.
    let mut mounts = Vec::from_iter(container.mounts.iter().filter(|m| !m.host_path.is_empty()));
    let mapped = |mount: &&Mount| {
        let (path, mapping) = (mount.container_path.clone(), mapping_of(mount)?);
        Some(MappedMount { path, mapping })
    };
    let mut plan = UserNamespace {
        mapping,
        assigned: false,
        mounts: mounts.iter().filter_map(mapped).collect(),
        mounts_by_wrapper: false,
        unmapped: Vec::new(),
        layered: Vec::new(),
        unmaps_image_volumes: false,
        adjustments: Adjustments::default(),
        host_mounts: HostMounts::default(),
        real_paths: BTreeMap::new(),
    };
    if !is_under_policy(pod) {
        // Another kind of handler may not hand the mounts to this kernel at all.
        mounts.retain(|mount| pod.is_verifiable() && mapping_of(mount).is_some());
    }
    let mut findings = volumes::examine(pod, &mounts).await?;
    // A pod that has asked the kubelet for its namespace gets what the runtime gives such pods.
    let is_ours = pod.is_isolated_by_shim();
    if !is_ours {
        findings
            .iter_mut()
            .for_each(|found| found.submounts.clear());
    }
    if is_under_policy(pod) {
        abilities.admit_to_devices(&security)?;
        abilities.admit_to_mounting(&security)?;
        host_paths::restrict(runtime, pod, container, &mounts, &findings, &mut plan).await?;
    }
    if is_ours {
        device_mounts::plan(pod, &mounts, &findings, &mut plan)?;
    }
    let layered = layers::choose(pod, &mounts, &findings, &mut plan);
    let lost = is_ours.then(|| super::mount_losses::of(pod, &mounts, &findings, &plan));
    plan.mounts_by_wrapper = volumes::wrapper_maps(pod, &plan.mounts).await?;
    let is_mapped = |mount: &Mount| plan.mounts.iter().any(|m| m.path == mount.container_path);
    let found = mounts
        .iter()
        .copied()
        .zip(&findings)
        .filter(|(mount, _)| is_mapped(mount));
    volumes::check_filesystems(found.clone())?;
    if is_ours {
        let with_submounts = found.filter(|(_, found)| !found.submounts.is_empty());
        let with_submounts = with_submounts
            .map(|(mount, _)| mount.container_path.clone())
            .collect();
        plan.adjustments = parity::of_container(pod, container, with_submounts).await?;
        volumes::check_owners(pod, &mounts, &findings, &mut plan)?;
    }
    plan.adjustments.losses.extend(lost.unwrap_or_default());
    layers::provide(layers, pod, container, layered, &mut plan).await?;
    Ok(plan)
}

//! A container's share of its pod's user namespace: its mapping, and its volumes'.

use std::collections::BTreeMap;

use cri_shim_oci::Plan;
use cri_shim_oci::plan::{IdMapping, MappedMount, UserNamespace};
use cri_shim_proto::cri::{ContainerConfig, Mount};
use tonic::async_trait;

use super::{host_paths, is_under_policy, mapping, obstacles, sent_mapping, volumes};
use crate::config::{Config, Mode};
use crate::features::Reservation;
use crate::features::{Feature, Pod};
use crate::refusal::Refusal;
use crate::runtime::Family;

/// Gives containers their sandbox's mapping whatever the mode, policy or state is by now:
/// containerd would start one that arrives without it as host root.
pub(in crate::features) struct FollowSandbox;

#[async_trait]
impl Feature for FollowSandbox {
    fn mode(&self, _: &Config) -> Option<Mode> {
        Some(Mode::Enforce)
    }

    async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), Refusal> {
        let Some(own) = sandbox_mapping(pod).filter(|_| must_follow(pod, container)) else {
            return Ok(());
        };
        let kubelets = sent_mapping(pod.config.namespace_options()).filter(|_| pod.range.is_some());
        plan.user_namespace = Some(match sent_mapping(container.namespace_options()) {
            // The pod was moved off the kubelet's range, of which the kubelet knows nothing.
            Some(sent) if sent != own && Some(&sent) == kubelets.as_ref() => {
                let asks = |mount: &Mount| (!mount.uid_mappings.is_empty()).then(|| own.clone());
                UserNamespace {
                    assigned: true,
                    ..plan_mounts(pod, container, own.clone(), asks).await?
                }
            }
            Some(sent) if sent != own => {
                return Err(Refusal::Invalid(format!(
                    "it asks for {}, and its pod has {}; send the pod's mapping, or none",
                    describe(&sent),
                    describe(&own)
                )));
            }
            Some(sent) if pod.range.is_none() => as_sent(pod, container, sent).await?,
            _ => supplied(pod, container, own).await?,
        });
        Ok(())
    }
}

fn sandbox_mapping(pod: Pod<'_>) -> Option<IdMapping> {
    match pod.range {
        Some(range) => Some(range.mapping()),
        None => (pod.agents_mapping.cloned()).filter(|_| pod.runtime.user_namespaces),
    }
}

/// Whether the request, passed on as it is, might not give the container its sandbox's mapping.
pub(super) fn must_follow(pod: Pod<'_>, container: &ContainerConfig) -> bool {
    sandbox_mapping(pod).is_some_and(|own| {
        pod.range.is_some()
            || sent_mapping(container.namespace_options()) != Some(own)
            // It forgets the namespace when it restarts, so each container must be checked.
            || pod.runtime.family == Family::CriO
            || (pod.has_wrapper && !pod.runtime.id_mapped_mounts)
    })
}

fn describe(mapping: &IdMapping) -> String {
    let [uids, gids] = [&mapping.uids, &mapping.gids].map(|spans| {
        let spans: Vec<String> = spans.iter().take(5).map(ToString::to_string).collect();
        spans.join(", ")
    });
    format!("host uids {uids} and gids {gids}")
}

/// The plan for a request that carries its mapping. Only the mounts that ask are mapped.
pub(super) async fn as_sent(
    pod: Pod<'_>,
    container: &ContainerConfig,
    sent: IdMapping,
) -> Result<UserNamespace, Refusal> {
    let asked = |mount: &Mount| {
        (!mount.uid_mappings.is_empty()).then(|| mapping(&mount.uid_mappings, &mount.gid_mappings))
    };
    plan_mounts(pod, container, sent, asked).await
}

/// The plan for a request into which the shim writes `mapping`, for every mount too.
async fn supplied(
    pod: Pod<'_>,
    container: &ContainerConfig,
    mapping: IdMapping,
) -> Result<UserNamespace, Refusal> {
    obstacles::container(pod, container)?;
    Ok(UserNamespace {
        assigned: true,
        ..plan_mounts(pod, container, mapping.clone(), |_| Some(mapping.clone())).await?
    })
}

async fn plan_mounts(
    pod: Pod<'_>,
    container: &ContainerConfig,
    mapping: IdMapping,
    mapping_of: impl Fn(&Mount) -> Option<IdMapping>,
) -> Result<UserNamespace, Refusal> {
    obstacles::runtime(pod)?;
    obstacles::container_ids(container, &mapping)?;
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
        unmaps_image_volumes: false,
        real_paths: BTreeMap::new(),
    };
    if !is_under_policy(pod) {
        // Another kind of handler may not hand the mounts to this kernel at all.
        mounts.retain(|mount| pod.is_verifiable() && mapping_of(mount).is_some());
    }
    let findings = volumes::examine(pod, &mounts).await?;
    if is_under_policy(pod) {
        obstacles::privileged_devices(pod, container)?;
        host_paths::restrict(pod, &mounts, &findings, &mut plan).await?;
    }
    plan.mounts_by_wrapper = volumes::wrapper_maps(pod, &plan.mounts).await?;
    let is_mapped = |mount: &Mount| plan.mounts.iter().any(|m| m.path == mount.container_path);
    let found = mounts.into_iter().zip(&findings);
    volumes::check_filesystems(found.filter(|(mount, _)| is_mapped(mount)))?;
    Ok(plan)
}

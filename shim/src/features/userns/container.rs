//! A container's share of its pod's user namespace: its mapping, and its volumes'.

use cri_shim_oci::Plan;
use cri_shim_oci::plan::{IdMapping, MappedMount, UserNamespace};
use cri_shim_proto::cri::{ContainerConfig, Mount};
use tonic::async_trait;

use super::{mapping, obstacles, sent_mapping, volumes};
use crate::config::{Config, Mode};
use crate::features::Reservation;
use crate::features::{Feature, Pod};
use crate::refusal::Refusal;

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
        plan.user_namespace = Some(match sent_mapping(container.namespace_options()) {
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

/// Whether the request, passed on as it is, would not give the container its sandbox's mapping.
pub(super) fn must_follow(pod: Pod<'_>, container: &ContainerConfig) -> bool {
    sandbox_mapping(pod).is_some_and(|own| {
        pod.range.is_some()
            || sent_mapping(container.namespace_options()) != Some(own)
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
    let mounts = host_paths(container)
        .filter(|mount| !mount.uid_mappings.is_empty())
        .map(|mount| (mount, mapping(&mount.uid_mappings, &mount.gid_mappings)));
    plan(pod, container, sent, mounts.collect()).await
}

/// The plan for a request into which the shim writes `mapping`, for every mount too.
pub(super) async fn supplied(
    pod: Pod<'_>,
    container: &ContainerConfig,
    mapping: IdMapping,
) -> Result<UserNamespace, Refusal> {
    obstacles::container(container)?;
    let mounts = host_paths(container).map(|mount| (mount, mapping.clone()));
    let mounts = mounts.collect();
    Ok(UserNamespace {
        assigned: true,
        ..plan(pod, container, mapping, mounts).await?
    })
}

/// An image mount has none, and is the runtime's to map.
fn host_paths(container: &ContainerConfig) -> impl Iterator<Item = &Mount> {
    let mounts = container.mounts.iter();
    mounts.filter(|mount| !mount.host_path.is_empty())
}

async fn plan(
    pod: Pod<'_>,
    container: &ContainerConfig,
    mapping: IdMapping,
    mounts: Vec<(&Mount, IdMapping)>,
) -> Result<UserNamespace, Refusal> {
    obstacles::runtime(pod)?;
    obstacles::container_ids(container, &mapping)?;
    let volumes: Vec<&Mount> = mounts.iter().map(|(mount, _)| *mount).collect();
    let mounts_by_wrapper = volumes::wrapper_maps(pod, &volumes).await?;
    // Another kind of handler may not hand the mounts to this kernel at all.
    if pod.is_verifiable() && !volumes.is_empty() {
        volumes::check_filesystems(&volumes).await?;
    }
    let mapped = |(mount, mapping): (&Mount, IdMapping)| MappedMount {
        path: mount.container_path.clone(),
        mapping,
    };
    Ok(UserNamespace {
        mapping,
        assigned: false,
        mounts: mounts.into_iter().map(mapped).collect(),
        mounts_by_wrapper,
    })
}

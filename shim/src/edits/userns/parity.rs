//! Plans what a container needs so that it works in its user namespace as it would without one. What
//! cannot be had is refused.

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::IdMapping;
use cri_shim_agent::userns::capabilities;
use cri_shim_agent::userns::high_ids::Allocator;
use cri_shim_agent::userns::sysctls::{self, ALL_GROUPS, DOMAIN_NAME, PING_GROUP_RANGE};
use cri_shim_oci::plan::Adjustments;
use cri_shim_proto::cri::{ContainerConfig, NamespaceMode};

use super::{devices, is_under_policy, range_if_enforced};
use crate::edits::Pod;
use crate::error::CallError;
use crate::node::runtime::Family;

impl Pod {
    /// Whether its user namespace is the shim's doing, and not only its own wish to the kubelet.
    pub fn is_isolated_by_shim(&self) -> bool {
        self.sandbox.range.is_some() || is_under_policy(self)
    }

    /// The same pod with the range that it lacks only because isolation is audited.
    pub fn if_isolation_were_enforced(&self) -> Option<Self> {
        let range = range_if_enforced(self).filter(|_| self.sandbox.range.is_none())?;
        let mut pod = self.clone();
        pod.sandbox.range = Some(range);
        Some(pod)
    }

    pub fn allocator(&self) -> Allocator {
        match self.sandbox.range {
            Some(_) => Allocator::Shim {
                pool: self.policy.userns.pool,
            },
            None => Allocator::Kubelet,
        }
    }
}

pub(super) fn needs_wrapper(need: &str) -> CallError {
    Refusal::failed_precondition(format!(
        "in a user namespace {need}, which takes cri-shim-oci"
    ))
    .way_out("install that and re-create the pod")
    .into()
}

/// The sandbox's `ping_group_range`, where it must be another than the one that was sent.
pub(super) fn of_sandbox(pod: &Pod, mapping: &IdMapping) -> Result<Option<String>, CallError> {
    let has_wrapper =
        pod.runtime.wrapper_run_dir(&pod.sandbox.handler).is_some() || pod.has_wrapper;
    if pod.config.sysctl(DOMAIN_NAME).is_some()
        && pod.runtime.family == Family::Containerd
        && !has_wrapper
    {
        return Err(needs_wrapper(
            "its sysctl kernel.domainname must be set in another way",
        ));
    }
    let has_own_network = pod
        .config
        .namespace_options()
        .is_none_or(|options| options.network() != NamespaceMode::Node);
    let by_default = (pod.runtime.allows_ping && has_own_network).then_some(ALL_GROUPS);
    let wanted = pod.config.sysctl(PING_GROUP_RANGE).or(by_default);
    Ok(wanted.and_then(|wanted| sysctls::ping_group_range(wanted, &mapping.gids)))
}

pub(super) async fn of_container(
    pod: &Pod,
    container: &ContainerConfig,
    with_submounts: Vec<String>,
) -> Result<Adjustments, CallError> {
    let sent = container.capabilities().cloned().unwrap_or_default();
    let effects = capabilities::effects(
        &sent.add_capabilities,
        &sent.drop_capabilities,
        pod.runtime.gives_mknod,
    );
    let mut parity = Adjustments {
        image_volumes: image_volumes(pod, container)?,
        rlimits: effects
            .rlimits
            .iter()
            .map(|(name, (value, _))| ((*name).into(), *value))
            .collect(),
        losses: effects.losses,
        domain_name: pod
            .config
            .sysctl(DOMAIN_NAME)
            .filter(|_| pod.has_wrapper && pod.runtime.family == Family::CriO)
            .map(Into::into),
        with_submounts,
        ..Adjustments::default()
    };
    devices::plan(pod, container, &mut parity).await?;
    if effects.can_make_tun {
        devices::plan_tun(pod, container, &mut parity);
    }
    if pod.has_wrapper {
        return Ok(parity);
    }
    if let Some((limit, (_, capability))) = effects.rlimits.first_key_value() {
        return Err(needs_wrapper(&format!(
            "its capability {capability} works only through a raised {limit}"
        )));
    }
    if let Some(path) = parity.with_submounts.first() {
        return Err(needs_wrapper(&format!(
            "the filesystems that are mounted below its volume {path} must be id-mapped too"
        )));
    }
    if pod.runtime.family == Family::CriO {
        parity
            .losses
            .push("reopening /dev/stdout, which takes cri-shim-oci".into());
    }
    Ok(parity)
}

fn image_volumes(pod: &Pod, container: &ContainerConfig) -> Result<Vec<String>, CallError> {
    let images = container
        .mounts
        .iter()
        .filter(|mount| mount.host_path.is_empty() && mount.image.is_some());
    let paths = Vec::from_iter(images.map(|mount| mount.container_path.clone()));
    match paths.first() {
        Some(path) if !pod.runtime.maps_image_mounts => Err(Refusal::failed_precondition(format!(
            "in a user namespace, {} gives the files of its image volume {path} to nobody",
            pod.runtime.name
        ))
        .way_out(
            "that takes containerd 2.3, or else copy the files into a volume with an init \
                 container",
        )
        .into()),
        _ => Ok(paths),
    }
}

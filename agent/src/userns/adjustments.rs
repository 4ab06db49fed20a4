//! What a container needs so that it works in its user namespace as it would without one. What
//! cannot be had is refused.

use cri_shim_proto::cri::ContainerConfig;

use super::sysctls::DOMAIN_NAME;
use super::{capabilities, device_nodes, needs_wrapper};
use crate::Refusal;
use crate::facts::{Decided, Facts};
use crate::plan::Adjustments;
use crate::pod::Pod;
use crate::runtime::Family;

pub(super) fn decide(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    with_submounts: Vec<String>,
) -> Decided<Adjustments> {
    let sent = container.capabilities().cloned().unwrap_or_default();
    let effects = capabilities::effects(
        &sent.add_capabilities,
        &sent.drop_capabilities,
        pod.runtime.gives_mknod,
    );
    let is_cri_o = pod.runtime.family == Family::CriO;
    let rlimits = effects.rlimits.iter();
    let domain_name = pod.config.sysctl(DOMAIN_NAME);
    let mut planned = Adjustments {
        image_volumes: image_mounts(pod, container)?,
        rlimits: rlimits
            .map(|(name, (value, _))| ((*name).into(), *value))
            .collect(),
        losses: effects.losses,
        domain_name: domain_name
            .filter(|_| pod.has_wrapper && is_cri_o)
            .map(Into::into),
        with_submounts,
        ..Adjustments::default()
    };
    device_nodes::of_request(pod, container, facts, &mut planned)?;
    if effects.can_make_tun {
        device_nodes::tun(pod, container, facts, &mut planned)?;
    }
    if pod.has_wrapper {
        return Ok(planned);
    }

    if let Some((limit, (_, capability))) = effects.rlimits.first_key_value() {
        let need = format!("its capability {capability} works only through a raised {limit}");
        return Err(needs_wrapper(&need).into());
    }
    if let Some(path) = planned.with_submounts.first() {
        let need = format!(
            "the filesystems that are mounted below its volume {path} must be id-mapped too"
        );
        return Err(needs_wrapper(&need).into());
    }
    if is_cri_o {
        let loss = "reopening /dev/stdout, which takes cri-shim-oci";
        planned.losses.push(loss.into());
    }
    Ok(planned)
}

/// The paths of the volumes that are images.
fn image_mounts(pod: &Pod, container: &ContainerConfig) -> Result<Vec<String>, Refusal> {
    let mounts = container.mounts.iter();
    let images = mounts.filter(|mount| mount.host_path.is_empty() && mount.image.is_some());
    let paths = Vec::from_iter(images.map(|mount| mount.container_path.clone()));
    match paths.first() {
        Some(path) if !pod.runtime.maps_image_mounts => Err(Refusal::failed_precondition(format!(
            "in a user namespace, {} gives the files of its image volume {path} to nobody",
            pod.runtime.name
        ))
        .way_out(
            "that takes containerd 2.3, or else copy the files into a volume with an init container",
        )
        .or_exempt_it()),
        _ => Ok(paths),
    }
}

#[cfg(test)]
mod tests {
    use cri_shim_proto::cri::ImageSpec;

    use super::*;
    use crate::testing::Case;

    #[test]
    fn a_limit_stands_in_for_a_capability_and_takes_the_wrapper() {
        let case = Case::isolated().with_capability("IPC_LOCK");
        case.refused_for("IPC_LOCK works only through a raised RLIMIT_MEMLOCK");
        let rlimits = case.with_wrapper().namespace().adjustments.rlimits;
        assert_eq!(rlimits["RLIMIT_MEMLOCK"], u64::MAX);
    }

    #[test]
    fn a_pod_that_only_asked_the_kubelet_is_not_adjusted() {
        let case = Case::plain()
            .with_kubelets_ids()
            .with_capability("IPC_LOCK");
        assert_eq!(case.namespace().adjustments, Adjustments::default());
    }

    #[test]
    fn an_image_volume_takes_a_runtime_that_maps_it() {
        let mut case = Case::isolated();
        case.mount("", "/model").image = Some(ImageSpec::default());
        assert_eq!(case.namespace().adjustments.image_volumes, ["/model"]);
        let case = case.on("containerd", "2.1.9");
        case.refused_for("its image volume /model to nobody");
    }

    #[test]
    fn cri_o_needs_the_wrapper_for_stdout_and_the_domain_name() {
        let mut case = Case::isolated().on("cri-o", "1.36.3");
        let linux = case.pod.config.linux.get_or_insert_default();
        linux.sysctls.insert(DOMAIN_NAME.into(), "example".into());
        assert!(case.namespace().adjustments.losses[0].contains("/dev/stdout"));
        let planned = case.with_wrapper().namespace().adjustments;
        assert_eq!(planned.domain_name.as_deref(), Some("example"));
        assert!(planned.losses.is_empty());
    }
}

//! Gives a FUSE layer to each volume that the kernel will not id-map.

use std::path::Path;

use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::{ContainerConfig, Mount};

use crate::edits::Pod;
use crate::node::mount_probe::{Finding, Verdict};
use crate::refusal::Refusal;
use crate::state::layers::{Layers, Spec};

/// Takes them out of the plan's id-mapped mounts. What a layer cannot serve stays, and is refused.
pub(super) fn choose<'a>(
    pod: &Pod,
    mounts: &[&'a Mount],
    findings: &[Finding],
    plan: &mut UserNamespace,
) -> Vec<(&'a Mount, Spec)> {
    let mut chosen = Vec::new();
    for (&mount, found) in mounts.iter().zip(findings) {
        let verdicts = || {
            [&found.verdict]
                .into_iter()
                .chain(found.submounts.iter().map(|(_, verdict)| verdict))
        };
        let is_wanted =
            verdicts().any(Verdict::takes_a_layer) && verdicts().all(Verdict::can_be_shifted);
        let mapped = plan
            .mounts
            .iter()
            .position(|mapped| mapped.path == mount.container_path);
        if let (true, Some(index), Ok(source)) = (is_wanted, mapped, &found.source)
            && (pod.imagined_binds.is_some() || Path::new(cri_shim_fuse::DEVICE).exists())
        {
            let mapped = plan.mounts.remove(index);
            plan.layered.push(mapped.path);
            let spec = Spec {
                sandbox_id: pod.sandbox.id.clone(),
                source: source.real.clone(),
                file: found.file,
                mapping: mapped.mapping,
            };
            chosen.push((mount, spec));
        }
    }
    chosen
}

/// Starts those that the pod lacks, and puts their mounts in the place of the volumes.
pub(super) async fn provide(
    layers: &Layers,
    pod: &Pod,
    container: &ContainerConfig,
    chosen: Vec<(&Mount, Spec)>,
    plan: &mut UserNamespace,
) -> Result<(), Refusal> {
    // `explain` and `status` reserve in a directory of their own, under such a policy.
    let is_for_real = !pod.dry_run && !pod.policy.enforces_audited;
    for (mount, spec) in chosen.into_iter().filter(|_| is_for_real) {
        let path = &mount.container_path;
        let refusal = |error| {
            Refusal::FailedPrecondition(format!(
                "its volume {path} ({}) cannot be id-mapped, and its FUSE layer did not start: {error}",
                mount.host_path
            ))
        };
        let layer = layers.provide(&spec).await.map_err(refusal)?;
        let nested = container
            .mounts
            .iter()
            .filter_map(|other| Path::new(&other.container_path).strip_prefix(path).ok());
        layer.add_nested(nested).map_err(refusal)?;
        plan.real_paths.insert(
            mount.host_path.clone(),
            layer.mount_point().display().to_string(),
        );
    }
    Ok(())
}

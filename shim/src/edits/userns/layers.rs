//! Gives a FUSE layer to each volume that the kernel will not id-map.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::userns::IdMapping;
use cri_shim_agent::userns::layers::admit;
use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::{ContainerConfig, Mount};

use crate::edits::Pod;
use crate::error::CallError;
use crate::node::mount_probe::Finding;
use crate::state::fuse_mounts::{FuseMounts, Part, Spec, Wanted};

/// A mount that is to come through a layer.
pub(super) struct Chosen<'a> {
    mount: &'a Mount,
    found: &'a Finding,
    mapping: IdMapping,
}

/// Takes them out of the plan's id-mapped mounts. What a layer cannot serve stays, and is refused.
pub(super) fn choose<'a>(
    pod: &Pod,
    mounts: &[&'a Mount],
    findings: &'a [Finding],
    plan: &mut UserNamespace,
) -> Vec<Chosen<'a>> {
    let mut chosen = Vec::new();
    for (&mount, found) in mounts.iter().zip(findings) {
        let mapped = plan
            .mounts
            .iter()
            .position(|mapped| mapped.path == mount.container_path);
        if let Some(index) = mapped
            && found.takes_a_layer()
            && (pod.imagined_binds.is_some() || Path::new(cri_shim_fuse::DEVICE).exists())
        {
            let mapped = plan.mounts.remove(index);
            plan.layered.push(mapped.path);
            chosen.push(Chosen {
                mount,
                found,
                mapping: mapped.mapping,
            });
        }
    }
    chosen
}

/// Starts those that the pod lacks, and puts their mounts in the place of the volumes.
pub(super) async fn provide(
    layers: &Arc<FuseMounts>,
    pod: &Pod,
    container: &ContainerConfig,
    chosen: Vec<Chosen<'_>>,
    plan: &mut UserNamespace,
) -> Result<(), CallError> {
    // `explain` and `status` reserve in a directory of their own, under such a policy.
    if pod.dry_run || pod.policy.enforces_audited {
        let volumes: HashSet<_> = chosen.iter().map(Chosen::volume).collect();
        return Ok(admit(volumes.len(), 0, 0)?);
    }
    let wanted = chosen.iter().map(|chosen| chosen.wanted(pod, container));
    let wanted = wanted.collect::<Result<_, _>>()?;
    for (chosen, path) in chosen.iter().zip(layers.provide(wanted).await?) {
        let path = path.display().to_string();
        plan.real_paths.insert(chosen.mount.host_path.clone(), path);
    }
    Ok(())
}

impl Chosen<'_> {
    fn volume(&self) -> &Path {
        let origin = self.found.origin.as_ref();
        origin.map_or(Path::new(&self.mount.host_path), |origin| &origin.volume)
    }

    fn wanted(&self, pod: &Pod, container: &ContainerConfig) -> Result<Wanted, CallError> {
        let path = &self.mount.container_path;
        let name = format!("{path} ({})", self.mount.host_path);
        let unreachable = |reason| {
            Refusal::failed_precondition(format!("its volume {name} cannot be reached: {reason}"))
                .way_out("have it mounted again")
        };
        let source = self.found.source.as_ref().map_err(unreachable)?;
        let origin = self.found.origin.as_ref().map_err(unreachable)?;
        let inner = |other: &Mount| -> Option<PathBuf> {
            let below = Path::new(&other.container_path).strip_prefix(path).ok()?;
            (below != "").then(|| origin.within.join(below))
        };
        Ok(Wanted {
            spec: Spec {
                sandbox_id: pod.sandbox.id.clone(),
                source: origin.volume.clone(),
                file: origin.file,
                mapping: self.mapping.clone(),
                mounts: Some(origin.mounts.clone()),
            },
            part: (source.real != origin.volume).then(|| Part {
                original: source.real.clone(),
                within: origin.within.clone(),
            }),
            nested: container.mounts.iter().filter_map(inner).collect(),
            name,
        })
    }
}

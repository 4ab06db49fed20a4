//! An image's `VOLUME`s, on the releases of containerd that give their files to nobody.

use std::path::Path;

use cri_shim_proto::cri::ContainerConfig;

use crate::Refusal;
use crate::decide::Warning;
use crate::facts::{Decided, Facts};
use crate::plan::UserNamespace;
use crate::pod::Pod;

pub(super) fn decide(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    planned: &mut UserNamespace,
) -> Decided<Option<Warning>> {
    if !pod.runtime.misowns_image_volumes {
        return Ok(None);
    }
    let is_covered = |volume: &String| {
        let volume = Path::new("/").join(volume);
        let mut mounts = container.mounts.iter();
        mounts.any(|mount| volume == Path::new(&mount.container_path))
    };
    let volumes = facts.image_volumes(container.image.as_ref())?;
    let Some(volume) = volumes.iter().find(|volume| !is_covered(volume)) else {
        return Ok(None);
    };
    if pod.has_wrapper {
        planned.unmaps_image_volumes = true;
        return Ok(None);
    }
    let fault = Refusal::failed_precondition(format!(
        "in a user namespace, {} gives the files of its image's VOLUME {volume} the wrong owner",
        pod.runtime.name
    ))
    .way_out(
        "upgrade to containerd 2.0.7 or 2.1.5, install cri-shim-oci and re-create the pod, or \
         mount a volume there",
    );
    // What the runtime would do without the shim is not the shim's to refuse.
    if planned.assigned {
        return Err(fault.into());
    }
    Ok(Some(Warning::VolumeMayNotWork(fault)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Case, OWN_VOLUME};

    fn with_volume(case: Case) -> Case {
        let mut case = case.on("containerd", "2.1.4");
        case.node.image_volumes.push("data".into());
        case
    }

    #[test]
    fn it_is_repaired_covered_refused_or_left_to_the_runtime() {
        let wrapped = with_volume(Case::isolated()).with_wrapper();
        assert!(wrapped.namespace().unmaps_image_volumes);

        let mut case = with_volume(Case::isolated());
        case.refused_for("VOLUME data the wrong owner");
        case.mount(OWN_VOLUME, "/data");
        assert!(!case.namespace().unmaps_image_volumes);

        let kubelets = with_volume(Case::plain().with_kubelets_ids());
        let warnings = kubelets.decide().unwrap().warnings;
        assert!(matches!(warnings[..], [Warning::VolumeMayNotWork(_)]));
    }
}

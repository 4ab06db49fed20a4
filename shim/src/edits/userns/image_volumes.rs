//! An image's `VOLUME`s, on the releases of containerd that give their files to nobody.

use std::path::Path;

use cri_shim_agent::Refusal;
use cri_shim_oci::plan::UserNamespace;
use cri_shim_proto::cri::ContainerConfig;
use tracing::warn;

use crate::edits::Pod;
use crate::error::CallError;
use crate::node::runtime::Runtime;

pub(super) async fn plan(
    runtime: &Runtime,
    pod: &Pod,
    container: &ContainerConfig,
    planned: &mut UserNamespace,
) -> Result<(), CallError> {
    if !pod.runtime.misowns_image_volumes {
        return Ok(());
    }
    let is_covered = |volume: &String| {
        let volume = Path::new("/").join(volume);
        container
            .mounts
            .iter()
            .any(|mount| volume == Path::new(&mount.container_path))
    };
    let volumes = runtime.image_volumes(container.image.clone()).await?;
    let Some(volume) = volumes.into_iter().find(|volume| !is_covered(volume)) else {
        return Ok(());
    };
    if pod.has_wrapper {
        planned.unmaps_image_volumes = true;
        return Ok(());
    }
    let fault = format!(
        "in a user namespace, {} gives the files of its image's VOLUME {volume} the wrong \
             owner; upgrade to containerd 2.0.7 or 2.1.5, install cri-shim-oci and re-create the \
             pod, or mount a volume there",
        pod.runtime.name
    );
    // What the runtime would do without the shim is not the shim's to refuse.
    if planned.assigned {
        return Err(Refusal::failed_precondition(fault).into());
    }
    warn!(
        pod = pod.name(),
        container = container.name(),
        fault,
        "a volume may not work"
    );
    Ok(())
}

//! An image's `VOLUME`s, on the releases of containerd that give their files to nobody.

use std::path::Path;
use std::sync::Arc;

use cri_shim_oci::Plan;
use cri_shim_proto::cri::ContainerConfig;
use tonic::async_trait;
use tracing::warn;

use crate::config::{Config, Mode};
use crate::features::{Feature, Pod, Reservation};
use crate::refusal::Refusal;
use crate::runtime::Runtime;

pub(in crate::features) struct ImageVolumes(pub(in crate::features) Arc<Runtime>);

#[async_trait]
impl Feature for ImageVolumes {
    /// It follows whoever planned the user namespace.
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
        let Some(planned) = plan
            .user_namespace
            .as_mut()
            .filter(|_| pod.runtime.misowns_image_volumes)
        else {
            return Ok(());
        };
        let is_covered = |volume: &String| {
            let volume = Path::new("/").join(volume);
            container
                .mounts
                .iter()
                .any(|mount| volume == Path::new(&mount.container_path))
        };
        let volumes = self.0.image_volumes(container.image.clone()).await?;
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
            return Err(Refusal::Unmet(fault));
        }
        warn!(
            pod = plan.pod,
            container = plan.container,
            fault,
            "a volume may not work"
        );
        Ok(())
    }
}

//! Plans what CDI devices need so that they work in a user namespace as they would without one.

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::Injector;
use cri_shim_oci::OciRuntime;
use cri_shim_oci::plan::{Devices, TUN, Tun, UserNamespace};
use cri_shim_proto::cri::ContainerConfig;
use tracing::warn;

use super::nodes;
use crate::edits::Pod;
use crate::error::CallError;
use crate::state::fuse_mounts::FuseMounts;

/// A container that has a user namespace.
pub(super) struct Isolated<'a> {
    pub(super) pod: &'a Pod,
    pub(super) container: &'a ContainerConfig,
    pub(super) layers: &'a Arc<FuseMounts>,
    /// Whether the wrapper will find the devices' edits in the OCI spec.
    pub(super) has_wrapper: bool,
}

impl Isolated<'_> {
    pub(super) async fn plan(
        &self,
        devices: &mut Devices,
        namespace: &mut UserNamespace,
    ) -> Result<(), CallError> {
        let pod = self.pod;
        // What the runtime would do without the shim is not the shim's to change or to refuse.
        let is_ours = devices.injected_by != Injector::Runtime
            || namespace.assigned
            || pod.is_isolated_by_shim();
        let has_tun = devices
            .edits
            .device_nodes
            .iter()
            .any(|node| node.path == TUN);
        if has_tun && namespace.adjustments.tun == Some(Tun::Mounted) {
            namespace.adjustments.tun = None;
        }
        if pod.oci_runtime() != Some(OciRuntime::Crun) {
            self.plan_nodes(devices, namespace, is_ours)?;
        }
        if is_ours {
            self.plan_mounts(devices, namespace).await?;
        }
        Ok(())
    }

    fn plan_nodes(
        &self,
        devices: &mut Devices,
        namespace: &mut UserNamespace,
        is_ours: bool,
    ) -> Result<(), CallError> {
        let (edits, parity) = (&devices.edits, &mut namespace.adjustments);
        let renamed = nodes::renamed(edits);
        if self.has_wrapper && (is_ours || renamed.is_some()) {
            parity.devices.extend(nodes::not_bindable(edits));
            parity.devices.sort();
            parity.devices.dedup();
            return Ok(());
        }
        match nodes::closed(edits, &namespace.mapping).or(renamed) {
            Some(fault) if is_ours => return Err(Refusal::failed_precondition(fault).into()),
            Some(fault) => {
                if !self.pod.dry_run {
                    let (pod, container) = (self.pod.name(), self.container.name());
                    warn!(pod, container, fault, "a CDI device may not work");
                }
                devices.likely_failure.get_or_insert(fault);
            }
            None if is_ours => parity.losses.extend(nodes::losses(edits)),
            None => {}
        }
        Ok(())
    }
}

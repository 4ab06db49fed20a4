//! Decides who injects a container's CDI devices: the runtime, else the wrapper, else CRI fields.

mod cri_fields;
mod user_namespace;

use cri_shim_cdi::{
    ContainerEdits, DeviceName, DeviceNode, Found, NodeKind, Registry, ResolveError, Resolved,
    requested_devices,
};
use cri_shim_oci::plan::{Devices, Injector};
use cri_shim_oci::{OciRuntime, Plan};
use cri_shim_proto::cri::ContainerConfig;
use tokio::sync::Mutex;
use tonic::async_trait;
use tracing::warn;

use super::{Feature, Pod, Reservation};
use crate::config::{self, Config, Mode};
use crate::refusal::Refusal;
use crate::runtime::HandlerKind;
use crate::runtime::mount_probe;

/// NVIDIA's runtime writes the specs of these names itself, as it starts the container.
const MADE_UP_BY_NVIDIA: &str = "runtime.nvidia.com/";

pub(super) struct Cdi {
    registry: Mutex<Registry>,
}

impl Cdi {
    pub(super) fn new(config: &config::Cdi) -> Self {
        Self {
            registry: Mutex::new(Registry::new(config.spec_dirs.clone())),
        }
    }

    async fn resolve(
        &self,
        names: &[DeviceName],
    ) -> Result<Result<Resolved, ResolveError>, Refusal> {
        let found = self.registry.lock().await.find(names);
        if let Ok(found) = &found {
            // A thread that waits for a hung mount cannot be killed, so a child looks first.
            let elsewhere = found.host_paths().filter(|path| !path.starts_with("/dev/"));
            if let Some(path) = mount_probe::first_hung(elsewhere.map(Into::into).collect()).await {
                return Err(Refusal::Unmet(format!(
                    "its CDI devices need {}, which has not answered for {} seconds; mend or \
                     unmount its filesystem",
                    path.display(),
                    mount_probe::PATIENCE.as_secs()
                )));
            }
        }
        Ok(found.and_then(Found::resolve))
    }
}

#[async_trait]
impl Feature for Cdi {
    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.cdi.mode
    }

    async fn plan_container(
        &self,
        pod: Pod<'_>,
        container: &ContainerConfig,
        plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), Refusal> {
        let field = container
            .cdi_devices
            .iter()
            .map(|device| device.name.as_str());
        let annotations = container
            .annotations
            .iter()
            .map(|(k, v)| (k.as_str(), v.as_str()));
        let names = requested_devices(field, annotations);
        let names = names.map_err(|error| Refusal::Invalid(error.to_string()))?;
        if names.is_empty() {
            return Ok(());
        }
        let resolved = self.resolve(&names).await?;

        let newest = pod.runtime.newest_cdi_spec;
        let by_nvidia = pod.handler_kind() == HandlerKind::Nvidia
            && names
                .iter()
                .all(|name| name.as_str().contains("nvidia.com/"));
        let userns = plan.user_namespace.as_ref();
        let binds_nodes = pod.runtime.oci_runtime(pod.handler) != Some(OciRuntime::Crun);
        let found = resolved.as_ref().ok().zip(userns.filter(|_| binds_nodes));
        let renamed = found.and_then(|(found, _)| user_namespace::renamed_node(&found.edits));
        let closed = found.and_then(|(f, ns)| user_namespace::closed_node(&f.edits, &ns.mapping));
        let unreadable = match (&resolved, newest) {
            (Err(error), _) => Some(error.to_string()),
            (Ok(found), Some(newest)) if found.version > newest => Some(format!(
                "the CDI spec has version {}, and {} is known to read up to {newest}; install \
                 cri-shim-oci and re-create the pod",
                found.version, pod.runtime.name
            )),
            (Ok(_), _) => None,
        };

        let (injected_by, edits) = match resolved {
            // It may read folders that we don't, and it fails by itself on an unknown name.
            Err(_) if newest.is_some() => (Injector::Runtime, ContainerEdits::default()),
            Err(_)
                if by_nvidia
                    && names
                        .iter()
                        .all(|name| name.as_str().starts_with(MADE_UP_BY_NVIDIA)) =>
            {
                (Injector::Runtime, nvidias_control_node())
            }
            Err(error) => return Err(Refusal::Unmet(error.to_string())),
            Ok(found) if renamed.is_some() && pod.has_wrapper && !by_nvidia => {
                (Injector::Wrapper, found.edits)
            }
            Ok(found) if newest >= Some(found.version) => (Injector::Runtime, found.edits),
            // It may work from its own idea of the driver's files, so only nodes are expected.
            Ok(found) if by_nvidia && !found.edits.device_nodes.is_empty() => {
                let device_nodes = found.edits.device_nodes;
                (
                    Injector::Runtime,
                    ContainerEdits {
                        device_nodes,
                        ..ContainerEdits::default()
                    },
                )
            }
            Ok(found) if pod.has_wrapper => (Injector::Wrapper, found.edits),
            // A patch release may read more than we know of; if not, it refuses.
            Ok(found) if newest.is_some() => (Injector::Runtime, found.edits),
            Ok(found) => {
                cri_fields::check(&found.edits).map_err(|part| {
                    Refusal::Unmet(format!(
                        "its CDI devices need {part}, which CRI cannot express, and {} ignores CDI; \
                         enable CDI there, or install cri-shim-oci and re-create the pod",
                        pod.runtime.name
                    ))
                })?;
                (Injector::CriFields, found.edits)
            }
        };
        let fault = closed.or(renamed.filter(|_| injected_by != Injector::Wrapper));
        // What the runtime would do without the shim is not the shim's to refuse.
        let is_ours = injected_by != Injector::Runtime || userns.is_some_and(|ns| ns.assigned);
        match &fault {
            Some(fault) if is_ours => return Err(Refusal::Unmet(fault.clone())),
            Some(_) if pod.dry_run => {}
            Some(fault) => warn!(
                pod = plan.pod,
                container = plan.container,
                fault,
                "a CDI device may not work"
            ),
            None => {}
        }
        plan.devices = Some(Devices {
            names,
            injected_by,
            edits,
            doubt: unreadable
                .or(fault)
                .filter(|_| injected_by == Injector::Runtime),
        });
        Ok(())
    }
}

/// Every GPU comes with it, so it shows whether NVIDIA's runtime acted on the request.
fn nvidias_control_node() -> ContainerEdits {
    let node = DeviceNode {
        path: "/dev/nvidiactl".into(),
        kind: Some(NodeKind::Char),
        major: Some(195),
        minor: Some(255),
        ..DeviceNode::default()
    };
    ContainerEdits {
        device_nodes: vec![node],
        ..ContainerEdits::default()
    }
}

//! Decides who injects a container's CDI devices: the runtime, else the wrapper, else CRI fields.

pub mod cri_fields;
mod mounts;
mod nodes;
mod user_namespace;

use std::sync::Arc;

use cri_shim_agent::Refusal;
use cri_shim_agent::devices::{CdiFacts, Injector};
use cri_shim_cdi::{
    ANNOTATION_PREFIX, ContainerEdits, DeviceName, DeviceNode, Found, NodeKind, Registry,
    ResolveError, Resolved, requested_devices,
};
use cri_shim_oci::Plan;
use cri_shim_oci::plan::{Devices, MountMapping};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::ContainerConfig;
use tokio::sync::Mutex;
use tonic::async_trait;

use super::edit::Edited;
use super::{Edit, Pod};
use crate::config::{self, Config, Mode};
use crate::error::CallError;
use crate::node::mount_probe;
use crate::node::runtime::HandlerKind;
use crate::state::fuse_mounts::FuseMounts;
use crate::state::pending::Reservation;

/// NVIDIA's runtime writes the specs of these names itself, as it starts the container.
const MADE_UP_BY_NVIDIA: &str = "runtime.nvidia.com/";

pub(super) struct Cdi {
    registry: Mutex<Registry>,
    layers: Arc<FuseMounts>,
}

impl Cdi {
    pub(super) fn new(config: &config::Cdi, layers: &Arc<FuseMounts>) -> Self {
        Self {
            registry: Mutex::new(Registry::new(config.spec_dirs.clone())),
            layers: Arc::clone(layers),
        }
    }

    async fn resolve(
        &self,
        names: &[DeviceName],
    ) -> Result<Result<Resolved, ResolveError>, CallError> {
        let found = self.registry.lock().await.find(names);
        if let Ok(found) = &found {
            // A thread that waits for a hung mount cannot be killed, so a child looks first.
            let elsewhere = found.host_paths().filter(|path| !path.starts_with("/dev/"));
            if let Some(path) = mount_probe::first_hung(elsewhere.map(Into::into).collect()).await {
                return Err(Refusal::failed_precondition(format!(
                    "its CDI devices need {}, which has not answered for {} seconds",
                    path.display(),
                    mount_probe::TIMEOUT.as_secs()
                ))
                .way_out("repair or unmount its filesystem")
                .into());
            }
        }
        Ok(found.and_then(Found::resolve))
    }
}

#[async_trait]
impl Edit for Cdi {
    fn name(&self) -> &'static str {
        "cdi"
    }

    fn mode(&self, policy: &Config) -> Option<Mode> {
        policy.cdi.mode
    }

    async fn plan_container(
        &self,
        pod: &Pod,
        container: &ContainerConfig,
        plan: &mut Plan,
        _: &mut Reservation,
    ) -> Result<(), CallError> {
        let field = container
            .cdi_devices
            .iter()
            .map(|device| device.name.as_str());
        let annotations = container
            .annotations
            .iter()
            .map(|(k, v)| (k.as_str(), v.as_str()));
        let names = requested_devices(field, annotations);
        let names = names.map_err(|error| Refusal::invalid_argument(error))?;
        if names.is_empty() {
            return Ok(());
        }
        let resolved = self.resolve(&names).await?;

        let newest = pod.runtime.newest_cdi_spec;
        let by_nvidia = pod.handler_kind() == HandlerKind::Nvidia
            && names
                .iter()
                .all(|name| name.as_str().contains("nvidia.com/"));
        let unreadable = match (&resolved, newest) {
            (Err(error), _) => Some(error.to_string()),
            (Ok(found), Some(newest)) if found.version > newest => Some(format!(
                "the CDI spec has version {}, and {} is known to read up to {newest}; install \
                 cri-shim-oci and re-create the pod",
                found.version, pod.runtime.name
            )),
            (Ok(_), _) => None,
        };

        // NVIDIA's runtime works behind the wrapper, which sees nothing of what it adds.
        let mut is_behind_wrapper = false;
        let (injected_by, edits) = match resolved {
            // It may read directories that we don't, and it fails by itself on an unknown name.
            Err(_) if newest.is_some() => (Injector::Runtime, ContainerEdits::default()),
            Err(_)
                if by_nvidia
                    && names
                        .iter()
                        .all(|name| name.as_str().starts_with(MADE_UP_BY_NVIDIA)) =>
            {
                plan.devices = Some(Devices {
                    names,
                    injected_by: Injector::Runtime,
                    edits: nvidias_control_node(),
                    likely_failure: unreadable,
                    mounts: MountMapping::default(),
                });
                return Ok(());
            }
            Err(error) => return Err(Refusal::failed_precondition(error).into()),
            Ok(found) => {
                let facts = CdiFacts {
                    runtime_has_cdi: newest.is_some(),
                    runtime_reads_spec: newest >= Some(found.version),
                    is_nvidias: by_nvidia && !found.edits.device_nodes.is_empty(),
                    has_wrapper: pod.has_wrapper,
                };
                is_behind_wrapper = facts.is_nvidias && !facts.runtime_reads_spec;
                (facts.injector(), expected_edits(pod, facts, found.edits)?)
            }
        };
        let mut devices = Devices {
            names,
            injected_by,
            edits,
            likely_failure: unreadable.filter(|_| injected_by == Injector::Runtime),
            mounts: MountMapping::default(),
        };
        if let Some(namespace) = &mut plan.user_namespace {
            let isolated = user_namespace::Isolated {
                pod,
                container,
                layers: &self.layers,
                has_wrapper: pod.has_wrapper && !is_behind_wrapper,
            };
            isolated.plan(&mut devices, namespace).await?;
        }
        plan.devices = Some(devices);
        Ok(())
    }

    fn rewrite(
        &self,
        config: &mut Editor<ContainerConfig>,
        _: &ContainerConfig,
        plan: &Plan,
    ) -> Edited {
        let Some(devices) = &plan.devices else {
            return Ok(());
        };
        if devices.injected_by != Injector::CriFields {
            mounts::name_layers(config, devices)?;
        }
        if devices.injected_by == Injector::Runtime {
            return Ok(());
        }
        // The request goes, or a runtime that can inject would do it a second time.
        config.clear(ContainerConfig::CDI_DEVICES);
        config.remove_keys(ContainerConfig::ANNOTATIONS, |key| {
            key.starts_with(ANNOTATION_PREFIX.as_bytes())
        })?;
        if devices.injected_by == Injector::CriFields {
            cri_fields::rewrite(config, &devices.edits)?;
            mounts::map_in_request(config, devices, plan.user_namespace.as_ref())?;
        }
        Ok(())
    }
}

/// What the container is to get of its devices' edits.
fn expected_edits(
    pod: &Pod,
    facts: CdiFacts,
    edits: ContainerEdits,
) -> Result<ContainerEdits, CallError> {
    if facts.is_nvidias && !facts.runtime_reads_spec {
        // It may work from its own idea of the driver's files, so only nodes are expected.
        return Ok(ContainerEdits {
            device_nodes: edits.device_nodes,
            ..ContainerEdits::default()
        });
    }
    if facts.injector() == Injector::CriFields {
        cri_fields::check(&edits).map_err(|part| {
            Refusal::failed_precondition(format!(
                "its CDI devices need {part}, which CRI cannot express, and {} ignores CDI",
                pod.runtime.name
            ))
            .way_out("enable CDI there, or install cri-shim-oci and re-create the pod")
        })?;
    }
    Ok(edits)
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

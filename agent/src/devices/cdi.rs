//! Who injects a container's CDI devices: the runtime, else the wrapper, else CRI's own fields.

pub mod cri_fields;
mod mounts;
mod nodes;

use cri_shim_cdi::{ContainerEdits, DeviceName, DeviceNode, NodeKind, requested_devices};
use cri_shim_proto::cri::ContainerConfig;

use super::Injector;
use crate::Refusal;
use crate::decide::ContainerDecision;
use crate::facts::{Decided, Facts};
use crate::plan::{Devices, MountMapping, TUN, Tun};
use crate::pod::Pod;
use crate::runtime::{HandlerKind, OciRuntime};

/// NVIDIA's runtime writes the specs of these names itself, as it starts the container.
const MADE_UP_BY_NVIDIA: &str = "runtime.nvidia.com/";

/// A container that has both CDI devices and a user namespace.
struct Isolated<'a> {
    pod: &'a Pod,
    container: &'a ContainerConfig,
    facts: &'a Facts,
    /// Whether the wrapper will find the devices' edits in the OCI spec.
    has_wrapper: bool,
}

pub(crate) fn decide(
    pod: &Pod,
    container: &ContainerConfig,
    facts: &Facts,
    decision: &mut ContainerDecision,
) -> Decided<()> {
    let field = container.cdi_devices.iter().map(|d| d.name.as_str());
    let annotations = container.annotations.iter();
    let annotations = annotations.map(|(key, value)| (key.as_str(), value.as_str()));
    let names = requested_devices(field, annotations).map_err(Refusal::invalid_argument)?;
    if names.is_empty() {
        return Ok(());
    }
    let is_nvidias = pod.handler_kind() == HandlerKind::Nvidia
        && names.iter().all(|n| n.as_str().contains("nvidia.com/"));
    let newest = pod.runtime.newest_cdi_spec;
    let mut has_wrapper = pod.has_wrapper;

    let mut devices = match facts.cdi_devices(&names)? {
        // The runtime may read directories that we don't, and it fails by itself on an unknown name.
        Err(reason) if newest.is_some() => Devices {
            likely_failure: Some(reason.clone()),
            ..injected_by(Injector::Runtime, names, ContainerEdits::default())
        },
        Err(reason) if is_nvidias && names.iter().all(is_made_up_by_nvidia) => {
            decision.plan.devices = Some(Devices {
                likely_failure: Some(reason.clone()),
                ..injected_by(Injector::Runtime, names, nvidias_control_node())
            });
            return Ok(());
        }
        Err(reason) => return Err(Refusal::failed_precondition(reason).into()),
        Ok(found) => {
            let mut edits = found.edits.clone();
            let injector = if newest >= Some(found.version) {
                Injector::Runtime
            } else if is_nvidias && !edits.device_nodes.is_empty() {
                // NVIDIA's runtime works behind the wrapper, which sees nothing of what it adds. It
                // may go by its own idea of the driver's files, so only the nodes are expected.
                has_wrapper = false;
                edits = only_nodes(edits.device_nodes);
                Injector::Runtime
            } else if pod.has_wrapper {
                Injector::Wrapper
            } else if newest.is_some() {
                // A patch release may read a newer spec than we know of; if not, it refuses.
                Injector::Runtime
            } else {
                require_cri_fields(pod, &edits, facts)?;
                Injector::CriFields
            };
            let mut devices = injected_by(injector, names, edits);
            if let Some(newest) = newest
                && found.version > newest
                && injector == Injector::Runtime
            {
                devices.likely_failure = Some(format!(
                    "the CDI spec has version {}, and {} is known to read up to {newest}; install \
                     cri-shim-oci and re-create the pod",
                    found.version, pod.runtime.name
                ));
            }
            devices
        }
    };
    let isolated = Isolated {
        pod,
        container,
        facts,
        has_wrapper,
    };
    isolated.fit(&mut devices, decision)?;
    decision.plan.devices = Some(devices);
    Ok(())
}

impl Isolated<'_> {
    /// Plans what the devices need so that they work in the container's user namespace, if it has
    /// one, as they would without.
    fn fit(&self, devices: &mut Devices, decision: &mut ContainerDecision) -> Decided<()> {
        let Some(namespace) = &mut decision.plan.user_namespace else {
            return Ok(());
        };
        // What the runtime would do without the shim is not the shim's to change or to refuse.
        let is_ours = devices.injected_by != Injector::Runtime
            || namespace.assigned
            || self.pod.is_isolated_by_shim();
        let has_tun = devices.edits.device_nodes.iter().any(|n| n.path == TUN);
        if has_tun && namespace.adjustments.tun == Some(Tun::Mounted) {
            namespace.adjustments.tun = None;
        }
        if self.pod.oci_runtime() != Some(OciRuntime::Crun) {
            let warning = self.fit_nodes(devices, namespace, is_ours)?;
            decision.warnings.extend(warning);
        }
        if is_ours {
            let behind_fuse = self.fit_mounts(devices, namespace)?;
            decision.fuse_volumes.extend(behind_fuse);
        }
        Ok(())
    }
}

fn injected_by(injector: Injector, names: Vec<DeviceName>, edits: ContainerEdits) -> Devices {
    Devices {
        names,
        injected_by: injector,
        edits,
        likely_failure: None,
        mounts: MountMapping::default(),
    }
}

fn require_cri_fields(pod: &Pod, edits: &ContainerEdits, facts: &Facts) -> Decided<()> {
    let Some(part) = cri_fields::first_inexpressible(edits, facts)? else {
        return Ok(());
    };
    let refusal = Refusal::failed_precondition(format!(
        "its CDI devices need {part}, which CRI cannot express, and {} ignores CDI",
        pod.runtime.name
    ));
    let way_out = "enable CDI there, or install cri-shim-oci and re-create the pod";
    Err(refusal.way_out(way_out).into())
}

fn is_made_up_by_nvidia(name: &DeviceName) -> bool {
    name.as_str().starts_with(MADE_UP_BY_NVIDIA)
}

fn only_nodes(device_nodes: Vec<DeviceNode>) -> ContainerEdits {
    ContainerEdits {
        device_nodes,
        ..ContainerEdits::default()
    }
}

/// Every GPU comes with it, so it shows whether NVIDIA's runtime acted on the request.
fn nvidias_control_node() -> ContainerEdits {
    only_nodes(vec![DeviceNode {
        path: "/dev/nvidiactl".into(),
        kind: Some(NodeKind::Char),
        major: Some(195),
        minor: Some(255),
        ..DeviceNode::default()
    }])
}

#[cfg(test)]
mod tests {
    use cri_shim_cdi::SpecVersion;
    use serde_json::json;

    use super::*;
    use crate::testing::Case;

    fn gpu(version: &str) -> Case {
        let node = json!({"path": "/dev/gpu", "type": "c", "major": 10, "minor": 1});
        let edits = json!({"env": ["A=1"], "deviceNodes": [node]});
        let mut case = Case::plain().on("containerd", version).with_cdi(edits);
        case.node.device("/dev/gpu", 1, 0o666);
        case
    }

    fn devices(case: &Case) -> Devices {
        case.plan().devices.unwrap()
    }

    #[test]
    fn the_runtime_injects_where_it_can_and_else_the_wrapper() {
        let injector = |case: Case| devices(&case).injected_by;
        assert_eq!(injector(gpu("2.4.0").with_wrapper()), Injector::Runtime);
        assert_eq!(injector(gpu("1.6.20").with_wrapper()), Injector::Wrapper);
        assert_eq!(injector(gpu("1.6.20")), Injector::CriFields);

        let mut newer = gpu("2.0.0");
        newer.node.cdi.as_mut().unwrap().version = SpecVersion::new(1, 1, 0);
        let planned = devices(&newer);
        assert_eq!(planned.injected_by, Injector::Runtime);
        assert!(planned.likely_failure.unwrap().contains("up to 0.8.0"));
        assert_eq!(injector(newer.with_wrapper()), Injector::Wrapper);
    }

    #[test]
    fn an_unknown_device_is_refused_only_where_the_runtime_would_ignore_it() {
        let mut case = gpu("2.4.0");
        case.node.cdi = None;
        assert_eq!(devices(&case).likely_failure.unwrap(), "no such device");
        let case = case.on("containerd", "1.6.20");
        case.refused_for("no such device");
    }

    #[test]
    fn nvidias_runtime_injects_its_own_and_only_its_nodes_are_expected() {
        let mut case = gpu("1.6.20").with_wrapper();
        case.pod.sandbox.handler = "nvidia".into();
        case.container.cdi_devices[0].name = "runtime.nvidia.com/gpu=0".into();
        let planned = devices(&case);
        assert_eq!(planned.injected_by, Injector::Runtime);
        assert!(planned.edits.env.is_empty());
        case.node.cdi = None;
        assert_eq!(devices(&case).edits, nvidias_control_node());
    }
}

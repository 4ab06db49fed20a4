//! Writes what plugins and drivers gave into a container's config.

use cri_shim_agent::devices::Grant;
use cri_shim_cdi::{ContainerEdits, DeviceNode, Mount};
use cri_shim_daemon::edits::rewrite::devices::{add_edits, variable};
use cri_shim_proto::cri::{CdiDevice, ContainerConfig};
use cri_shim_proto::{DecodeError, Editor};

/// As in CDI, the grant wins over what the container has under the same name or path.
pub(crate) fn add_grant(
    config: &mut Editor<ContainerConfig>,
    grant: Grant,
) -> Result<(), DecodeError> {
    for (key, value) in &grant.annotations {
        config.insert(ContainerConfig::ANNOTATIONS, key, value)?;
    }
    config.remove_items(ContainerConfig::CDI_DEVICES, |device| {
        grant.cdi_devices.contains(&device.name)
    })?;
    let names = grant.cdi_devices.into_iter();
    config.extend(
        ContainerConfig::CDI_DEVICES,
        names.map(|name| CdiDevice { name }),
    );
    config.extend(
        ContainerConfig::ENVS,
        grant.env.iter().map(|(key, value)| variable(key, value)),
    );

    let node = |(path, (host_path, permissions))| DeviceNode {
        path,
        host_path: Some(host_path),
        permissions: Some(permissions),
        ..DeviceNode::default()
    };
    let mount = |(container_path, (host_path, read_only))| Mount {
        container_path,
        host_path,
        options: vec![if read_only { "ro" } else { "rw" }.to_owned()],
        kind: None,
    };
    let edits = ContainerEdits {
        device_nodes: grant.devices.into_iter().map(node).collect(),
        mounts: grant.mounts.into_iter().map(mount).collect(),
        ..ContainerEdits::default()
    };
    add_edits(config, &edits)
}

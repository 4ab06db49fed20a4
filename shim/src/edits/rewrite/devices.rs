//! Writes CDI devices into a request, where they are not left to the runtime.

use std::collections::{BTreeMap, HashSet};

use cri_shim_agent::devices::Injector;
use cri_shim_agent::devices::cdi::cri_fields::as_cri_mount;
use cri_shim_agent::plan::{Devices, UserNamespace};
use cri_shim_cdi::{ANNOTATION_PREFIX, ContainerEdits};
use cri_shim_proto::Editor;
use cri_shim_proto::cri::{ContainerConfig, Device, KeyValue, Mount};

use super::Edited;
use super::user_namespace::id_mappings;

pub(super) fn container(
    config: &mut Editor<ContainerConfig>,
    devices: &Devices,
    namespace: Option<&UserNamespace>,
) -> Edited {
    match devices.injected_by {
        Injector::Runtime => name_layers(config, devices),
        Injector::Wrapper => {
            name_layers(config, devices)?;
            remove_request(config)
        }
        Injector::CriFields => {
            remove_request(config)?;
            add_edits(config, &devices.edits)?;
            map_in_request(config, devices, namespace)
        }
    }
}

/// A runtime that can inject devices would otherwise do it a second time.
fn remove_request(config: &mut Editor<ContainerConfig>) -> Edited {
    config.clear(ContainerConfig::CDI_DEVICES);
    config.remove_keys(ContainerConfig::ANNOTATIONS, |key| {
        key.starts_with(ANNOTATION_PREFIX.as_bytes())
    })
}

/// As in CDI, a device's edit replaces what the container has under the same name or path.
/// Runtimes do that themselves for a later variable or node, but not for a mount.
pub fn add_edits(config: &mut Editor<ContainerConfig>, edits: &ContainerEdits) -> Edited {
    let variables = edits.env.iter().filter_map(|entry| entry.split_once('='));
    config.extend(
        ContainerConfig::ENVS,
        variables.map(|(key, value)| variable(key, value)),
    );
    config.extend(
        ContainerConfig::DEVICES,
        edits.device_nodes.iter().map(|node| Device {
            container_path: node.path.clone(),
            host_path: node.path_on_host().into(),
            permissions: node.access().unwrap_or_default().into(),
        }),
    );
    replace_mounts(config, edits.mounts.iter().map(as_cri_mount).collect())
}

/// Puts `mounts` in the place of any that the request has at their paths.
fn replace_mounts(config: &mut Editor<ContainerConfig>, mounts: Vec<Mount>) -> Edited {
    let paths: HashSet<&String> = mounts.iter().map(|mount| &mount.container_path).collect();
    config.remove_items(ContainerConfig::MOUNTS, |mount| {
        paths.contains(&mount.container_path)
    })?;
    config.extend(ContainerConfig::MOUNTS, mounts);
    Ok(())
}

pub fn variable(key: &str, value: &str) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: value.to_owned().into(),
    }
}

fn cri_mounts(devices: &Devices) -> impl Iterator<Item = Mount> {
    let mounts = devices.edits.mounts.iter().map(as_cri_mount);
    let by_path = BTreeMap::from_iter(mounts.map(|mount| (mount.container_path.clone(), mount)));
    by_path.into_values()
}

/// A layer's containers are known by their CRI mounts, so the request gets one for each layer. The
/// devices' own mount then takes its place.
fn name_layers(config: &mut Editor<ContainerConfig>, devices: &Devices) -> Edited {
    let through_layer = |mount: Mount| {
        let host_path = devices.mounts.layered.get(&mount.container_path)?.clone();
        Some(Mount { host_path, ..mount })
    };
    replace_mounts(
        config,
        cri_mounts(devices).filter_map(through_layer).collect(),
    )
}

/// For devices that are injected through the request's own fields.
fn map_in_request(
    config: &mut Editor<ContainerConfig>,
    devices: &Devices,
    namespace: Option<&UserNamespace>,
) -> Edited {
    let Some(UserNamespace { mapping, .. }) = namespace else {
        return Ok(());
    };
    let mapped = cri_mounts(devices)
        .filter(|mount| devices.mounts.id_mapped.contains(&mount.container_path))
        .map(|mount| Mount {
            uid_mappings: id_mappings(&mapping.uids).collect(),
            gid_mappings: id_mappings(&mapping.gids).collect(),
            ..mount
        });
    replace_mounts(config, mapped.collect())?;
    name_layers(config, devices)
}

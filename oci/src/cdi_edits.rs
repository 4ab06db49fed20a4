//! Applies resolved CDI edits to a `config.json` or to an exec process document.
//!
//! The result is the reference library's, except that applying the same edits again changes
//! nothing: an entry that is already there is replaced, where the reference would repeat it.

mod mounts;
mod nodes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use cri_shim_cdi::{ContainerEdits, Hook, NetDevice};
use oci_spec::runtime as oci;
use serde_json::{Value, json};

pub(crate) use self::mounts::remap;
use crate::json::{Malformed, array_at, object_at};

/// Applies every edit to a whole `config.json`. After an error the document is half edited.
pub(crate) fn apply(config: &mut Value, edits: &ContainerEdits) -> Result<(), Malformed> {
    edit_process(config, &["process"], edits)?;
    nodes::add(config, &edits.device_nodes)?;
    mounts::add(config, &edits.mounts)?;
    add_hooks(config, &edits.hooks)?;
    add_net_devices(config, &edits.net_devices)?;
    if let Some(rdt) = &edits.intel_rdt {
        object_at(config, &["linux"])?.insert("intelRdt".to_owned(), json!(rdt));
    }
    Ok(())
}

/// The same for a comparison with the CDI reference library.
pub fn inject_cdi(config: &mut Value, edits: &ContainerEdits) -> Result<(), String> {
    apply(config, edits).map_err(|malformed| malformed.to_string())
}

/// Gives an exec process the environment and groups that [`apply`] gives the main one.
pub(crate) fn apply_to_process(
    process: &mut Value,
    edits: &ContainerEdits,
) -> Result<(), Malformed> {
    edit_process(process, &[], edits)
}

fn edit_process(
    document: &mut Value,
    at: &[&str],
    edits: &ContainerEdits,
) -> Result<(), Malformed> {
    for entry in &edits.env {
        set_variable(array_at(document, &[at, &["env"]].concat())?, entry);
    }
    // CDI never grants root's group.
    for gid in edits.additional_gids.iter().filter(|&&gid| gid != 0) {
        let gids = array_at(document, &[at, &["user", "additionalGids"]].concat())?;
        if !gids.iter().any(|present| present == gid) {
            gids.push(json!(gid));
        }
    }
    Ok(())
}

fn set_variable(env: &mut Vec<Value>, entry: &str) {
    fn name(entry: &str) -> &str {
        entry.split_once('=').map_or(entry, |(name, _)| name)
    }
    // Of several entries with one name, runtimes keep the last.
    match env
        .iter_mut()
        .rfind(|old| old.as_str().map(name) == Some(name(entry)))
    {
        Some(old) => *old = json!(entry),
        None => env.push(json!(entry)),
    }
}

fn add_hooks(config: &mut Value, hooks: &[Hook]) -> Result<(), Malformed> {
    let mut stages: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for hook in hooks {
        let mut entry = oci::Hook::default();
        entry
            .set_path(hook.path.clone().into())
            .set_args(unless_empty(hook.args.clone()))
            .set_env(unless_empty(hook.env.clone()))
            .set_timeout(hook.timeout);
        stages.entry(hook.hook_name).or_default().push(json!(entry));
    }
    for (stage, entries) in stages {
        put_last(array_at(config, &["hooks", stage.as_str()])?, entries);
    }
    Ok(())
}

fn add_net_devices(config: &mut Value, devices: &[NetDevice]) -> Result<(), Malformed> {
    for device in devices {
        let mut entry = oci::LinuxNetDevice::default();
        entry.set_name(Some(device.name.clone()));
        object_at(config, &["linux", "netDevices"])?
            .insert(device.host_interface_name.clone(), json!(entry));
    }
    Ok(())
}

/// Appends `entries`, in place of any copies that `list` held before.
fn put_last(list: &mut Vec<Value>, entries: Vec<Value>) {
    list.retain(|old| !entries.contains(old));
    list.extend(entries);
}

/// Appends `entry`, in place of any with the same value under `key`.
fn put_last_by(key: &str, list: &mut Vec<Value>, entry: Value) {
    list.retain(|old| old.get(key) != entry.get(key));
    list.push(entry);
}

fn unless_empty(list: Vec<String>) -> Option<Vec<String>> {
    (!list.is_empty()).then_some(list)
}

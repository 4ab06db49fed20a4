//! CDI mounts, their order, and their id mapping under a user namespace.

use cri_shim_agent::plan::MountMapping;
use cri_shim_cdi::Mount;
use oci_spec::runtime as oci;
use serde_json::{Value, json};

use super::{put_last_by, unless_empty};
use crate::json::{Malformed, array_at};

pub(super) fn add(config: &mut Value, mounts: &[Mount]) -> Result<(), Malformed> {
    if mounts.is_empty() {
        return Ok(());
    }
    let maps_ids = maps_ids(config);
    let list = array_at(config, &["mounts"])?;
    for mount in mounts {
        let mut options = mount.options.clone();
        if maps_ids {
            options.extend(id_map_option(mount).map(str::to_owned));
        }
        let mut entry = oci::Mount::default();
        entry
            .set_destination(mount.container_path.clone().into())
            .set_source(Some(mount.host_path.clone().into()))
            .set_typ(mount.kind.clone())
            .set_options(unless_empty(options));
        put_last_by("destination", list, json!(entry));
    }
    // Parents first, or they would hide what is mounted below them. The sort is stable.
    list.sort_by_cached_key(|mount| depth(mount["destination"].as_str().unwrap_or_default()));
    Ok(())
}

/// Makes the devices' mounts in `config` as `planned`, whoever has injected them.
pub(crate) fn remap(
    config: &mut Value,
    mounts: &[Mount],
    planned: &MountMapping,
) -> Result<(), Malformed> {
    for entry in array_at(config, &["mounts"])? {
        // The source must match too, so that no mount of the pod's own choice is taken for it.
        let is_it = |mount: &&Mount| {
            entry["destination"] == mount.container_path && entry["source"] == mount.host_path
        };
        let Some(mount) = mounts.iter().rfind(is_it) else {
            continue;
        };
        // crun 1.21 crashes on a mount without a type, when it joins a pod's user namespace.
        if entry["type"].is_null() {
            entry["type"] = json!("bind");
        }
        let path = &mount.container_path;
        let layer = planned.layered.get(path);
        let options = array_at(entry, &["options"])?;
        if planned.id_mapped.contains(path) {
            let missing = id_map_option(mount).filter(|&name| !options.contains(&json!(name)));
            options.extend(missing.map(Value::from));
        } else if planned.unmapped.contains(path) || layer.is_some() {
            options.retain(|option| option != "idmap" && option != "ridmap");
        }
        if let Some(layer) = layer {
            entry["source"] = json!(layer);
        }
    }
    Ok(())
}

fn maps_ids(config: &Value) -> bool {
    let list = |key: &str| {
        config["linux"][key]
            .as_array()
            .map_or(&[][..], Vec::as_slice)
    };
    list("namespaces")
        .iter()
        .any(|namespace| namespace["type"] == "user")
        && !list("uidMappings").is_empty()
        && !list("gidMappings").is_empty()
}

/// The option that id-maps a bind mount, unless the mount is none or has chosen already.
fn id_map_option(mount: &Mount) -> Option<&'static str> {
    let options = || mount.options.iter().map(String::as_str);
    if options().any(|option| matches!(option, "idmap" | "ridmap")) {
        return None;
    }
    match options().rfind(|&option| matches!(option, "bind" | "rbind")) {
        Some("rbind") => Some("ridmap"),
        Some(_) => Some("idmap"),
        None => (mount.kind.as_deref() == Some("bind")).then_some("idmap"),
    }
}

/// The number of slashes in the shortest spelling of `path`.
fn depth(path: &str) -> usize {
    let mut above_start = 0_usize;
    let mut below = 0_usize;
    for component in path.split('/') {
        match component {
            "" | "." => {}
            ".." if below == 0 => above_start += 1,
            ".." => below -= 1,
            _ => below += 1,
        }
    }
    if path.starts_with('/') {
        below.max(1)
    } else {
        (above_start + below).saturating_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_ignores_spelling() {
        for (path, slashes) in [
            ("/", 1),
            ("/a/", 1),
            ("//a/./b", 2),
            ("/../a/b/../c", 2),
            ("", 0),
            ("a/b", 1),
            ("../a", 1),
        ] {
            assert_eq!(depth(path), slashes, "{path}");
        }
    }
}

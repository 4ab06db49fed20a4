//! Applies a plan to the three documents that an OCI runtime is handed.
//!
//! Each function is idempotent, and leaves alone what the runtime or the request already provides.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use oci_spec::runtime::{LinuxIdMapping, LinuxIdMappingBuilder};
use serde_json::{Value, json};

use crate::json::{Malformed, array_at, object_at};
use crate::plan::{
    CpuRole, Cpus, IdMapping, IdSpan, SWAP_MAX, SwapControl, TRIPWIRE, UserNamespace,
};
use crate::{CpuSet, OciRuntime, Plan, RuntimeId, cdi_edits};

/// Files that containerd binds into every container. Its 2.x maps them; 1.7 does not.
const SANDBOX_FILES: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

/// Whether this `config.json` puts its container into a user namespace of these ids.
pub fn has_user_namespace(config: &Value, mapping: &IdMapping) -> bool {
    let linux = &config["linux"];
    let mut namespaces = linux["namespaces"].as_array().into_iter().flatten();
    let Some(user) = namespaces.find(|namespace| namespace["type"] == "user") else {
        return false;
    };
    let agrees = |key: &str, spans| match &linux[key] {
        // One that is joined has its ids already.
        Value::Null => user["path"].is_string(),
        stated => *stated == json!(oci_mappings(spans)),
    };
    agrees("uidMappings", &mapping.uids) && agrees("gidMappings", &mapping.gids)
}

/// Edits `config.json`.
pub(crate) fn edit_config(
    config: &mut Value,
    plan: &Plan,
    id: &RuntimeId,
    oci_runtime: Option<OciRuntime>,
) -> Result<(), Malformed> {
    if plan.needs_wrapper() {
        array_at(config, &["mounts"])?.retain(|mount| mount["destination"] != TRIPWIRE);
    }
    if let Some(user_namespace) = plan.wrapper_mounts() {
        map_mounts(config, user_namespace, id)?;
    }
    if let Some(user_namespace) = plan
        .user_namespace
        .as_ref()
        .filter(|n| n.unmaps_image_volumes)
    {
        unmap_image_volumes(config, &user_namespace.mapping, id)?;
    }
    if let Some(edits) = plan.wrapper_devices() {
        cdi_edits::apply(config, edits, oci_runtime)?;
    }
    limit_swap(config, &["linux", "resources"], plan)?;
    if let Some(cpus) = plan.imposed_cpus() {
        let cpu = object_at(config, &["linux", "resources", "cpu"])?;
        let kept = unreserved(cpu.get("cpus"), cpus)?;
        let kept = kept.as_ref().unwrap_or(&cpus.allowed);
        cpu.insert("cpus".into(), kept.to_string().into());
    }
    Ok(())
}

/// Edits the resources of an `update`, in which containerd resends its own, older copy.
pub(crate) fn edit_update(resources: &mut Value, plan: &Plan) -> Result<(), Malformed> {
    if plan.wrapper_devices().is_some() {
        // crun would replace the device rules with this list, which lacks ours.
        object_at(resources, &[])?.remove("devices");
    }
    limit_swap(resources, &[], plan)?;
    if let Some(cpus) = plan.imposed_cpus()
        && let Some(sent) = resources.pointer_mut("/cpu/cpus")
        && let Some(kept) = unreserved(Some(sent), cpus)?
    {
        *sent = kept.to_string().into();
    }
    Ok(())
}

/// Edits the process of an `exec`, which the runtime derives from its copy of the spec.
pub(crate) fn edit_process(process: &mut Value, plan: &Plan) -> Result<(), Malformed> {
    match plan.wrapper_devices() {
        Some(edits) => cdi_edits::apply_to_process(process, edits),
        None => Ok(()),
    }
}

fn limit_swap(document: &mut Value, resources: &[&str], plan: &Plan) -> Result<(), Malformed> {
    let Some(swap) = plan.held_swap() else {
        return Ok(());
    };
    let is_ours = plan.imposed_swap().is_some() || swap.is_at_ceiling();
    let memory = object_at(document, resources)?.get_mut("memory");
    let memory = memory.and_then(Value::as_object_mut);
    if swap.control != SwapControl::V2 {
        if let Some(memory) = memory.filter(|_| is_ours)
            && let Some(limit) = memory.get("limit").and_then(Value::as_u64)
            && limit > 0
        {
            memory.insert("swap".into(), limit.into());
        }
        return Ok(());
    }
    // `unified` alone: given `memory.swap` too, systemd would restore that one at a reload.
    if let Some(memory) = memory {
        memory.remove("swap");
    }
    let unified = object_at(document, &[resources, &["unified"]].concat())?;
    if is_ours || !unified.contains_key(SWAP_MAX) {
        unified.insert(SWAP_MAX.into(), swap.text().into());
    }
    Ok(())
}

/// What is left of the document's own set, which an NRI plugin may have chosen after the agent.
fn unreserved(sent: Option<&Value>, cpus: &Cpus) -> Result<Option<CpuSet>, Malformed> {
    if cpus.role != CpuRole::Agent {
        return Ok(Some(cpus.allowed.clone()));
    }
    let Some(sent) = sent.filter(|sent| !sent.is_null()) else {
        return Ok(None);
    };
    let sent: Option<CpuSet> = sent.as_str().and_then(|list| list.parse().ok());
    let sent = sent.ok_or_else(|| Malformed::new(&["cpu", "cpus"], "a list of CPUs"))?;
    Ok(Some(sent.without(&cpus.barred())).filter(|kept| !kept.is_empty()))
}

fn map_mounts(config: &mut Value, plan: &UserNamespace, id: &RuntimeId) -> Result<(), Malformed> {
    for mount in array_at(config, &["mounts"])? {
        let Value::Object(mount) = mount else {
            return Err(Malformed::new(&["mounts"], "a list of objects"));
        };
        let text = |key| mount.get(key).and_then(Value::as_str).unwrap_or_default();
        let destination = Path::new(text("destination"));
        if plan
            .unmapped
            .iter()
            .any(|path| destination == Path::new(path))
        {
            continue;
        }
        let planned = plan
            .mounts
            .iter()
            .find(|m| destination == Path::new(&m.path));
        let source = text("source");
        let made_by_runtime = SANDBOX_FILES.iter().any(|f| destination == Path::new(f))
            || (is_image_volume(source, id) && !is_shifted(source, &plan.mapping.uids));
        let mapping = match planned {
            Some(planned) => &planned.mapping,
            None if made_by_runtime => &plan.mapping,
            None => continue,
        };
        mount.insert("uidMappings".into(), json!(oci_mappings(&mapping.uids)));
        mount.insert("gidMappings".into(), json!(oci_mappings(&mapping.gids)));
    }
    Ok(())
}

fn unmap_image_volumes(
    config: &mut Value,
    mapping: &IdMapping,
    id: &RuntimeId,
) -> Result<(), Malformed> {
    for mount in array_at(config, &["mounts"])?
        .iter_mut()
        .filter_map(Value::as_object_mut)
    {
        let source = mount
            .get("source")
            .and_then(Value::as_str)
            .unwrap_or_default();
        if is_image_volume(source, id) && is_shifted(source, &mapping.uids) {
            mount.retain(|key, _| key != "uidMappings" && key != "gidMappings");
        }
    }
    Ok(())
}

fn is_image_volume(source: &str, id: &RuntimeId) -> bool {
    source.contains(&format!("/containers/{id}/volumes/"))
}

/// Before 2.1.5, containerd fills an image's volume from a shifted view of the image, owners included.
/// Mapped on top of that, the files would belong to nobody.
fn is_shifted(source: &str, uids: &[IdSpan]) -> bool {
    let holds = |span: &IdSpan, uid| span.host <= uid && u64::from(uid) < span.host_end();
    let owner = Path::new(source).metadata().map(|file| file.uid());
    owner.is_ok_and(|uid| uids.iter().any(|span| holds(span, uid)))
}

fn oci_mappings(spans: &[IdSpan]) -> Vec<LinuxIdMapping> {
    let mapping = |span: &IdSpan| {
        LinuxIdMappingBuilder::default()
            .container_id(span.container)
            .host_id(span.host)
            .size(span.count)
            .build()
            .expect("every field is set")
    };
    spans.iter().map(mapping).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(parts: Value) -> Plan {
        let mut plan = json!({"pod": "shop/web", "container": "app", "verifiable": true});
        plan.as_object_mut()
            .unwrap()
            .extend(parts.as_object().unwrap().clone());
        serde_json::from_value(plan).unwrap()
    }

    fn edited(mut config: Value, plan: &Plan) -> Value {
        let id = "c1".parse().unwrap();
        edit_config(&mut config, plan, &id, None).unwrap();
        let once = config.clone();
        edit_config(&mut config, plan, &id, None).unwrap();
        assert_eq!(config, once, "a second pass changed it");
        config
    }

    fn resource_plan(swap_source: &str) -> Plan {
        plan(json!({
            "swap": {"bytes": 4096, "source": swap_source},
            "cpus": {"allowed": "1-3", "reserved": "0"},
        }))
    }

    #[test]
    fn volumes_and_the_runtimes_own_files_are_mapped_and_nothing_else() {
        let ids = json!([{"container": 0, "host": 131072, "count": 65536}]);
        let plan = plan(json!({"user_namespace": {
            "uids": ids, "gids": ids, "assigned": true, "mounts_by_wrapper": true,
            "mounts": [{"path": "/data/", "uids": ids, "gids": ids}],
        }}));
        let config = json!({"future": 1, "mounts": [
            {"destination": "/data", "future": 2},
            {"destination": "/etc/hosts"},
            {"destination": "/cache", "source": "/var/lib/x/containers/c1/volumes/9"},
            {"destination": "/dev/shm"},
            {"destination": TRIPWIRE},
        ]});
        let ids = json!([{"containerID": 0, "hostID": 131072, "size": 65536}]);
        let expected = json!({"future": 1, "mounts": [
            {"destination": "/data", "future": 2, "uidMappings": ids, "gidMappings": ids},
            {"destination": "/etc/hosts", "uidMappings": ids, "gidMappings": ids},
            {"destination": "/cache", "source": "/var/lib/x/containers/c1/volumes/9",
             "uidMappings": ids, "gidMappings": ids},
            {"destination": "/dev/shm"},
        ]});
        assert_eq!(edited(config, &plan), expected);
    }

    #[test]
    fn swap_is_set_in_one_place_and_a_later_choice_of_cpus_is_respected() {
        let config = json!({"linux": {"resources": {
            "memory": {"limit": 9, "swap": 9}, "cpu": {"cpus": "0,2"},
        }}});
        let expected = json!({"linux": {"resources": {
            "memory": {"limit": 9}, "cpu": {"cpus": "2"}, "unified": {SWAP_MAX: "4096"},
        }}});
        assert_eq!(edited(config, &resource_plan("qos_class")), expected);
    }

    #[test]
    fn the_agents_swap_is_restated_but_not_replaced_and_cpus_are_never_empty() {
        let config = |resources| json!({"linux": {"resources": resources}});
        for (sent, swap) in [
            (json!({}), "4096"),
            (
                json!({"cpu": {"cpus": "0"}, "unified": {SWAP_MAX: "7"}}),
                "7",
            ),
        ] {
            let expected = json!({"cpu": {"cpus": "1-3"}, "unified": {SWAP_MAX: swap}});
            assert_eq!(
                edited(config(sent), &resource_plan("agent")),
                config(expected)
            );
        }
    }

    #[test]
    fn under_v1_swap_is_the_memory_limit_and_nothing_is_unified() {
        let plan = plan(json!({"swap": {"bytes": 0, "source": "cgroup_v1", "control": "v1"}}));
        let config = |memory| json!({"linux": {"resources": {"memory": memory}}});
        for (sent, expected) in [
            (
                json!({"limit": 9, "swap": -1}),
                json!({"limit": 9, "swap": 9}),
            ),
            (json!({"limit": -1}), json!({"limit": -1})),
        ] {
            assert_eq!(edited(config(sent), &plan), config(expected));
        }
    }

    #[test]
    fn an_update_cannot_bring_back_a_cpu_that_is_now_anothers() {
        let plan = plan(json!({"cpus": {"allowed": "3", "role": "shared"}}));
        let mut update = json!({"cpu": {"cpus": "2-3"}});
        edit_update(&mut update, &plan).unwrap();
        assert_eq!(update, json!({"cpu": {"cpus": "3"}}));
    }

    #[test]
    fn an_update_keeps_swap_and_device_rules_and_adds_no_cpuset() {
        let mut plan = resource_plan("request_annotation");
        plan.devices = serde_json::from_value(
            json!({"names": ["a.com/b=c"], "injected_by": "wrapper", "edits": {}}),
        )
        .unwrap();
        let mut update = json!({"memory": {"limit": 9, "swap": 9}, "devices": [{"allow": false}]});
        edit_update(&mut update, &plan).unwrap();
        assert_eq!(
            update,
            json!({"memory": {"limit": 9}, "unified": {SWAP_MAX: "4096"}})
        );
    }
}

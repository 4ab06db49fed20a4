//! Applies a plan to the three documents that an OCI runtime is handed.

use cri_shim_agent::plan::{Plan, TRIPWIRE};
use serde_json::Value;

use crate::json::{Malformed, array_at};
use crate::plan::{Target, applied};

pub(crate) fn edit_config(
    config: &mut Value,
    plan: &Plan,
    target: &Target<'_>,
) -> Result<(), Malformed> {
    if plan.needs_wrapper() {
        array_at(config, &["mounts"])?.retain(|mount| mount["destination"] != TRIPWIRE);
    }
    applied(plan)
        .rev()
        .try_for_each(|part| part.edit_config(config, target))
}

pub(crate) fn edit_update(resources: &mut Value, plan: &Plan) -> Result<(), Malformed> {
    applied(plan)
        .rev()
        .try_for_each(|part| part.edit_update(resources))
}

pub(crate) fn edit_process(process: &mut Value, plan: &Plan) -> Result<(), Malformed> {
    applied(plan)
        .rev()
        .try_for_each(|part| part.edit_process(process))
}

#[cfg(test)]
mod tests {
    use cri_shim_agent::swap::SWAP_MAX;
    use serde_json::json;

    use super::*;

    fn plan(parts: Value) -> Plan {
        let mut plan = json!({"pod": "shop/web", "container": "app", "verifiable": true});
        plan.as_object_mut()
            .unwrap()
            .extend(parts.as_object().unwrap().clone());
        serde_json::from_value(plan).unwrap()
    }

    fn edited(mut config: Value, plan: &Plan) -> Value {
        let target = Target {
            id: &"c1".parse().unwrap(),
        };
        edit_config(&mut config, plan, &target).unwrap();
        let once = config.clone();
        edit_config(&mut config, plan, &target).unwrap();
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
    fn the_kubelets_swap_is_written_again_but_not_replaced_and_cpus_are_never_empty() {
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

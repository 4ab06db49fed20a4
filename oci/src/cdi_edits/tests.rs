//! Each kind of CDI edit, applied to a small document.

use super::*;

/// Applies `edits`, and checks on the way that a second application changes nothing.
fn edited(mut config: Value, edits: Value) -> Value {
    let edits = serde_json::from_value(edits).unwrap();
    apply(&mut config, &edits).unwrap();
    let mut again = config.clone();
    apply(&mut again, &edits).unwrap();
    assert_eq!(again, config);
    config
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|entry| entry[key].clone())
        .collect()
}

#[test]
fn no_edits_leave_no_trace() {
    assert_eq!(edited(json!({}), json!({})), json!({}));
}

#[test]
fn main_and_exec_processes_get_the_same_environment_and_groups() {
    let process = json!({"env": ["A=1", "AB=1", "A=2"], "user": {"additionalGids": [5]}});
    let edits = json!({"env": ["A=x=y", "B=1", "B="], "additionalGids": [0, 44, 5, 44]});
    let expected =
        json!({"env": ["A=1", "AB=1", "A=x=y", "B="], "user": {"additionalGids": [5, 44]}});
    assert_eq!(
        edited(json!({"process": process}), edits.clone())["process"],
        expected
    );

    let mut exec = process;
    apply_to_process(&mut exec, &serde_json::from_value(edits).unwrap()).unwrap();
    assert_eq!(exec, expected);
}

#[test]
fn a_node_replaces_its_namesake_and_belongs_to_the_process_user() {
    let config = edited(
        json!({
            "process": {"user": {"uid": 1000, "gid": 0}},
            "linux": {"devices": [{"path": "/dev/a", "type": "b", "major": 8, "minor": 0}]},
        }),
        json!({"deviceNodes": [
            {"path": "/dev/a", "hostPath": "/dev/zero", "type": "c", "major": 1, "minor": 5, "fileMode": 438},
            {"path": "/dev/b", "type": "p", "uid": 0, "gid": 7},
        ]}),
    );
    assert_eq!(
        config["linux"]["devices"],
        json!([
            {"path": "/dev/a", "type": "c", "major": 1, "minor": 5, "fileMode": 438, "uid": 1000},
            {"path": "/dev/b", "type": "p", "major": 0, "minor": 0, "uid": 0, "gid": 7},
        ])
    );
}

#[test]
fn allow_rules_follow_the_denial() {
    let deny = json!({"allow": false, "access": "rwm"});
    let allow = json!({"allow": true, "type": "c", "major": 1, "minor": 0, "access": "rwm"});
    let config = edited(
        json!({"linux": {"resources": {"devices": [allow, deny]}}}),
        json!({"deviceNodes": [
            {"path": "/dev/a", "type": "c", "major": 1},
            {"path": "/dev/b", "type": "b", "major": 8, "minor": 1, "permissions": "r"},
            {"path": "/dev/c", "type": "c", "major": 2, "permissions": "none"},
            {"path": "/dev/d", "type": "p"},
        ]}),
    );
    let read_only = json!({"allow": true, "type": "b", "major": 8, "minor": 1, "access": "r"});
    assert_eq!(
        config["linux"]["resources"]["devices"],
        json!([deny, allow, read_only])
    );
}

#[test]
fn mounts_replace_by_destination_and_parents_come_first() {
    let config = edited(
        json!({"mounts": [
            {"destination": "/opt/lib/x", "future": true},
            {"destination": "/opt/lib", "source": "/old"},
            {"destination": "/opt/lib", "source": "/older"},
            {"destination": "/proc"},
        ]}),
        json!({"mounts": [
            {"hostPath": "/new", "containerPath": "/opt/lib", "options": ["ro", "rbind"]},
            {"hostPath": "tmpfs", "containerPath": "/opt", "type": "tmpfs"},
        ]}),
    );
    assert_eq!(
        config["mounts"],
        json!([
            {"destination": "/proc"},
            {"destination": "/opt", "source": "tmpfs", "type": "tmpfs"},
            {"destination": "/opt/lib", "source": "/new", "options": ["ro", "rbind"]},
            {"destination": "/opt/lib/x", "future": true},
        ])
    );
}

#[test]
fn bind_mounts_are_id_mapped_under_a_user_namespace_only() {
    let edits = json!({"mounts": [
        {"hostPath": "/h", "containerPath": "/a", "options": ["bind"]},
        {"hostPath": "/h", "containerPath": "/b", "options": ["rbind"], "type": "bind"},
        {"hostPath": "/h", "containerPath": "/c", "type": "bind"},
        {"hostPath": "/h", "containerPath": "/d", "options": ["idmap", "rbind"]},
        {"hostPath": "tmpfs", "containerPath": "/e", "type": "tmpfs"},
    ]});
    let options_under = |namespace: &str| {
        let map = json!([{"containerID": 0, "hostID": 65536, "size": 65536}]);
        let linux =
            json!({"namespaces": [{"type": namespace}], "uidMappings": map, "gidMappings": map});
        column(
            &edited(json!({"linux": linux}), edits.clone())["mounts"],
            "options",
        )
    };
    assert_eq!(
        options_under("user"),
        json!([
            ["bind", "idmap"],
            ["rbind", "ridmap"],
            ["idmap"],
            ["idmap", "rbind"],
            null
        ])
    );
    assert_eq!(options_under("pid"), column(&edits["mounts"], "options"));
}

#[test]
fn hooks_join_their_stage_as_often_as_the_specs_list_them() {
    let hook = |path| json!({"hookName": "createContainer", "path": path});
    let config = edited(
        json!({"hooks": {"createContainer": [{"path": "/theirs"}, {"path": "/links"}]}}),
        json!({"hooks": [
            hook("/ldconfig"),
            hook("/links"),
            {"hookName": "poststop", "path": "/p", "args": ["p", "-v"], "env": ["A=1"], "timeout": 3},
            hook("/ldconfig"),
        ]}),
    );
    assert_eq!(
        column(&config["hooks"]["createContainer"], "path"),
        json!(["/theirs", "/ldconfig", "/links", "/ldconfig"])
    );
    assert_eq!(
        config["hooks"]["poststop"],
        json!([{"path": "/p", "args": ["p", "-v"], "env": ["A=1"], "timeout": 3}])
    );
}

#[test]
fn rdt_is_replaced_whole_and_net_devices_are_added() {
    let rdt = json!({"closID": "gold", "l3CacheSchema": "L3:0=f", "schemata": ["MB:0=20"], "enableMonitoring": true});
    let config = edited(
        json!({"linux": {"intelRdt": {"memBwSchema": "MB:0=70"}, "netDevices": {"ib0": {}}, "future": 1}}),
        json!({"intelRdt": rdt, "netDevices": [{"hostInterfaceName": "eth7", "name": "net1"}]}),
    );
    assert_eq!(
        config["linux"],
        json!({"intelRdt": rdt, "netDevices": {"ib0": {}, "eth7": {"name": "net1"}}, "future": 1})
    );
}

#[test]
fn a_document_of_the_wrong_shape_is_an_error() {
    let edits = serde_json::from_value(json!({
        "env": ["A=1"],
        "additionalGids": [44],
        "deviceNodes": [{"path": "/dev/a", "type": "c", "major": 1}],
        "mounts": [{"hostPath": "/h", "containerPath": "/c"}],
        "hooks": [{"hookName": "prestart", "path": "/p"}],
    }))
    .unwrap();
    for (mut config, message) in [
        (json!([]), "the document is not an object"),
        (
            json!({"process": {"env": "A=1"}}),
            "`process.env` is not an array",
        ),
        (
            json!({"process": {"user": 0}}),
            "`process.user` is not an object",
        ),
        (
            json!({"linux": {"resources": []}}),
            "`linux.resources` is not an object",
        ),
        (json!({"mounts": {}}), "`mounts` is not an array"),
        (
            json!({"hooks": {"prestart": 1}}),
            "`hooks.prestart` is not an array",
        ),
    ] {
        assert_eq!(apply(&mut config, &edits).unwrap_err().to_string(), message);
    }
}

#[test]
fn a_node_that_was_never_resolved_is_an_error() {
    let edits = serde_json::from_value(json!({"deviceNodes": [{"path": "/dev/a"}]})).unwrap();
    let error = apply(&mut json!({}), &edits).unwrap_err();
    assert_eq!(
        error.to_string(),
        "`/dev/a` is not a device node of a known type"
    );
}

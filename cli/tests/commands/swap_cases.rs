//! The kubelet's swap rules in 22 worked cases, from a manifest through the daemon's own planning.

use serde_json::{Value, json};

use crate::Desk;

const NODE: &str = "--memory 16Gi --swap 4Gi --cgroup v2";

fn sized(request: &str, limit: Option<&str>) -> Value {
    let resources = json!({"requests": {"memory": request}, "limits": {"memory": limit}});
    json!({"containers": [{"name": "app", "resources": resources}]})
}

fn with(mut spec: Value, key: &str, value: Value) -> Value {
    spec[key] = value;
    spec
}

fn explain(config: &str, node: &str, metadata: &Value, spec: &Value) -> Vec<Value> {
    let pod = json!({"kind": "Pod", "metadata": metadata, "spec": spec}).to_string();
    let desk = Desk::new(&[("config.toml", config), ("stdin", &pod)]);
    let explanation = desk.run(&format!("explain -f - -o json {node}")).json();
    explanation["containers"].as_array().unwrap().clone()
}

fn swap(config: &str, node: &str, metadata: &Value, spec: &Value) -> Vec<u64> {
    let bytes = |container: &Value| container["swap_max_bytes"].as_u64().unwrap();
    explain(config, node, metadata, spec)
        .iter()
        .map(bytes)
        .collect()
}

#[test]
fn the_share_is_rounded_as_the_kubelet_rounds_it() {
    for (case, request, limit, memory, all_swap, expected) in [
        (1, "2Gi", Some("4Gi"), "16Gi", "4Gi", 536_870_912),
        (2, "512Mi", None, "16Gi", "4Gi", 134_217_728),
        (3, "100Mi", None, "16Gi", "4Gi", 26_214_400),
        (4, "16Mi", None, "16Gi", "4Gi", 4_194_304),
        (5, "7", None, "16Gi", "4Gi", 1),
        (7, "1Gi", Some("1Gi"), "16Gi", "4Gi", 0),
        (8, "16Gi", None, "16Gi", "4Gi", 4_294_967_296),
        (9, "17Gi", None, "16Gi", "4Gi", 0),
        (10, "1Gi", None, "3Gi", "1Gi", 357_913_941),
        (11, "256Mi", None, "8232370176", "2147479552", 70_023_533),
        (12, "2Gi", None, "8Gi", "32Gi", 8_589_934_592),
        (13, "1Gi", None, "49Gi", "49Gi", 1_073_741_823),
        (14, "1Gi", None, "16Gi", "0", 0),
    ] {
        let node = format!("--memory {memory} --swap {all_swap} --cgroup v2");
        let found = swap("", &node, &json!({}), &sized(request, limit));
        assert_eq!(found, [expected], "case {case}");
    }
}

#[test]
fn class_and_priority_decide_who_gets_any() {
    let app = |resources: Value| json!({"containers": [{"name": "app", "resources": resources}]});
    let class = |name: &str| with(sized("2Gi", None), "priorityClassName", name.into());
    let mut sidecar = sized("64Mi", None)["containers"].take();
    (sidecar[0]["name"], sidecar[0]["restartPolicy"]) = ("proxy".into(), "Always".into());
    let pod_level = json!({
        "resources": {"requests": {"memory": "4Gi"}},
        "containers": [{"name": "a"}, {"name": "b"}],
    });
    let cases: [(u8, Value, &[u64]); _] = [
        (6, app(json!({"requests": {"cpu": "100m"}})), &[0]),
        (
            15,
            app(json!({"limits": {"cpu": 1, "memory": "1Gi"}})),
            &[0],
        ),
        (16, app(json!({})), &[0]),
        (17, class("system-cluster-critical"), &[0]),
        (
            17,
            with(sized("2Gi", None), "priority", 2_000_000_000.into()),
            &[0],
        ),
        (18, class("system-node-critical"), &[0]),
        (
            19,
            with(sized("2Gi", None), "initContainers", sidecar),
            &[16_777_216, 536_870_912],
        ),
        (20, pod_level, &[0, 0]),
    ];
    for (case, spec, expected) in cases {
        assert_eq!(swap("", NODE, &json!({}), &spec), expected, "case {case}");
    }
    let from_file = json!({"annotations": {"kubernetes.io/config.source": "file"}});
    assert_eq!(
        swap("", NODE, &from_file, &sized("2Gi", None)),
        [0],
        "case 17"
    );
}

#[test]
fn no_swap_and_cgroup_v1_grant_none() {
    let (spec, no_swap) = (sized("2Gi", Some("4Gi")), "[swap]\nbehavior = 'NoSwap'");
    assert_eq!(swap(no_swap, NODE, &json!({}), &spec), [0], "case 21");

    // Under v1 the one value is memory and swap together, so it is the memory limit.
    let explained = explain("", &NODE.replace("v2", "v1"), &json!({}), &spec);
    let planned = &explained[0]["plan"]["swap"];
    assert_eq!(
        (&planned["control"], &planned["bytes"]),
        (&json!("v1"), &json!(0)),
        "case 22"
    );
    assert_eq!(
        planned["facts"]["memory_limit"], 4_294_967_296_u64,
        "case 22"
    );
}

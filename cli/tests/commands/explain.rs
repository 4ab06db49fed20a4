//! `cri-shim explain`. The host tests compare its plans with the live daemon's.

use serde_json::{Value, json};

use crate::{Desk, Ran};

const POD: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
  - name: app
    image: app:1
    resources:
      requests:
        memory: 2Gi
";
const SHARE: u64 = 512 << 20;

fn explain(config: &str, input: &str, flags: &str) -> Ran {
    let desk = Desk::new(&[("config.toml", config), ("stdin", input)]);
    desk.run(&format!(
        "explain -f - --memory 16Gi --swap 4Gi --cgroup v2{flags}"
    ))
}

/// Pod, name and swap of each container.
fn summary(ran: &Ran) -> Value {
    let row = |c: &Value| json!([c["pod"], c["name"], c["swap_max_bytes"]]);
    ran.json()["containers"]
        .as_array()
        .unwrap()
        .iter()
        .map(row)
        .collect()
}

fn annotated(annotation: &str) -> String {
    POD.replace(
        "  name: web\n",
        &format!("  name: web\n  annotations:\n    {annotation}\n"),
    )
}

#[test]
fn the_charts_values_stand_for_a_configuration_and_no_policy_is_said_so() {
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        std::fs::write(dir.path().join(name), text).unwrap();
        dir.path().join(name).display().to_string()
    };
    let pod = "{kind: Pod, metadata: {name: a, namespace: shop}, spec: {containers: [{name: app, securityContext: {runAsUser: 70000}}]}}";
    let pod = file("pod.yaml", pod);
    let label = file(
        "namespace.yaml",
        "{kind: Namespace, metadata: {name: shop, labels: {cri-shim/userns: audit}}}",
    );
    let values = file(
        "values.yaml",
        "pools: [{name: big, nodeSelector: {}, config: {userns: {ids_per_pod: 131072}}}]",
    );
    let config = file("config.toml", "");
    for (args, code, words) in [
        (
            &["--config", &config][..],
            0,
            "there is no isolation policy",
        ),
        (&["--values", &values], 0, "covers no namespace here"),
        (&["--values", &values, "-f", &label], 3, "runAsUser 70000"),
        (
            &["--values", &values, "-f", &label, "--pool=big"],
            0,
            "Forecast, if made anew: 1 isolated",
        ),
        (
            &["--values", &values, "--pool=small"],
            1,
            "no pool \"small\"",
        ),
    ] {
        let mut explain = std::process::Command::new(env!("CARGO_BIN_EXE_cri-shim"));
        let output = explain
            .args(["explain", "-f", &pod])
            .args(args)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{text}");
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn the_text_shows_the_arithmetic() {
    let lines = ["Pod default/web, container app", "2Gi / 16Gi × 4Gi = 512Mi"];
    explain("", POD, "").assert(0, &lines);
}

#[test]
fn a_manifest_as_people_save_it_reads_like_a_clean_one() {
    let clean = explain("", POD, " -o json");
    assert_eq!(summary(&clean), json!([["web", "app", SHARE]]));
    for saved in [
        format!("\u{feff}{}", POD.replace('\n', "\r\n")),
        format!("\u{feff}# Ours.\n---\n---\n{POD}---\n# The end.\n...\n"),
        POD.replace("2Gi", "2147483648 # bytes"),
        POD.replace("2Gi", "2.147483648e9"),
        POD.replace("2Gi", "'2048Mi'"),
        format!("{POD}      limits:\n    env:\n"),
    ] {
        assert_eq!(
            explain("", &saved, " -o json").json(),
            clean.json(),
            "{saved}"
        );
    }
    let bare = explain("", &annotated("cri-shim/swap-max: 0"), " -o json");
    assert_eq!(summary(&bare), json!([["web", "app", 0]]));
}

#[test]
fn pods_are_found_in_templates_and_lists_and_the_rest_is_named() {
    let containers = json!([{"name": "app", "resources": {"requests": {"memory": "2Gi"}}}]);
    let spec = json!({"template": {"spec": {"containers": containers}}});
    let object = |kind: &str, spec: &Value| json!({"kind": kind, "metadata": {"name": kind.to_lowercase()}, "spec": spec});
    let cron = object("CronJob", &json!({"jobTemplate": {"spec": spec}}));
    let list = json!({"kind": "List", "items": [object("StatefulSet", &spec), cron]});
    let deployment = object("Deployment", &spec);
    let service = object("Service", &json!({}));
    let ran = explain(
        "",
        &format!("{deployment}\n---\n{service}\n---\n{list}"),
        " -o json",
    );
    let expected = ["deployment", "statefulset", "cronjob"].map(|pod| json!([pod, "app", SHARE]));
    assert_eq!(summary(&ran), json!(expected));
    assert_eq!(ran.json()["skipped"], json!(["Service service"]));
}

#[test]
fn crictls_files_pair_up_in_either_order() {
    let pod = "metadata: {name: web, namespace: shop, uid: 7}\n\
               linux: {cgroup_parent: /kubepods/burstable/pod7}";
    let container = json!({
        "metadata": {"name": "app"},
        "image": {"image": "app:1"},
        "envs": [{"key": "A", "value": "1"}],
        "annotations": {"cri-shim/memory-request": "2Gi"},
    });
    let desk = Desk::new(&[("pod.yaml", pod), ("app.json", &container.to_string())]);
    for files in ["-f pod.yaml -f app.json", "-f app.json pod.yaml"] {
        let ran = desk.run(&format!(
            "explain {files} --memory 16Gi --swap 4Gi --cgroup v2 -o json"
        ));
        assert_eq!(summary(&ran), json!([["web", "app", SHARE]]));
    }
}

#[test]
fn a_refusal_has_an_exit_code_of_its_own() {
    let (pod, pool) = (
        annotated("cri-shim/userns: auto"),
        "[userns]\npool = '2000000000:65536'",
    );
    explain("", &pod, "").assert(3, &["refused: ", "pool"]);
    explain(pool, &pod, "").assert(0, &["2000000000"]);
    let on_the_nodes_network = format!("{pod}  hostNetwork: true\n");
    explain(pool, &on_the_nodes_network, " --runtime=containerd://2.2").assert(3, &["network"]);
    let audit = format!("mode = 'audit'\n{pool}");
    explain(&audit, &pod, "").assert(0, &["2000000000", "under audit"]);
}

#[test]
fn input_without_a_usable_pod_is_an_error_that_says_what_was_found() {
    let mut aliases = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        let earlier = vec![format!("*a{}", level - 1); 8].join(", ");
        aliases += &format!("a{level}: &a{level} [{earlier}]\n");
    }
    for (input, cause) in [
        ("# Nothing.\n---\n", "the input is empty"),
        ("kind: Service\nmetadata: {name: db}", "only Service db"),
        ("kind: List\nitems: []", "an empty List"),
        ("hello", "plain text"),
        (&POD.replace("2Gi", "2GB"), "\"2GB\""),
        (
            &POD.replace("spec:\n  containers", "spec:\ncontainers"),
            "spec.containers",
        ),
        (&POD.replace("  name: web", "\tname: web"), "line 4"),
        (&"[".repeat(10_000), "cannot use standard input"),
        (&aliases, "cannot use standard input"),
    ] {
        explain("", input, "").assert(1, &[cause]);
    }
}

#[test]
fn a_policy_pods_host_paths_are_judged() {
    let config = "[userns]\npool = '1048576:65536'\nauto_namespaces = ['default']";
    for (path, options, code, verdict) in [
        ("/etc", "", 3, "write to the node's /etc;"),
        ("/etc", ", subPath: cron.d", 3, "/etc/cron.d"),
        ("/etc", ", readOnly: true", 0, "unmapped /data"),
        (
            "/opt/local-path-provisioner/pvc-1_default_db",
            ", subPath: a",
            0,
            "id-mapped /data",
        ),
        ("/opt/local-path-provisioner/..", "", 3, "host_paths"),
        (
            "/opt/local-path-provisioner/pvc-1_bank_db",
            ", readOnly: true",
            3,
            "use a claim",
        ),
        (
            "/var/snap/microk8s/common/default-storage/default-a-db-pvc-1",
            "",
            3,
            "use a claim",
        ),
        (
            "/var/lib/kubelet/pods",
            ", readOnly: true",
            3,
            "another pod's files",
        ),
        (
            "/etc",
            ", readOnly: true, mountPropagation: HostToContainer",
            3,
            "mountPropagation",
        ),
        (
            "/etc",
            ", readOnly: true",
            0,
            "only if all users of the node",
        ),
        ("/dev/net/tun", "", 3, "host_paths"),
        ("/sys/fs/cgroup", "", 3, "sysfs cannot be id-mapped"),
    ] {
        let pod = format!(
            "{POD}    volumeMounts: [{{name: v, mountPath: /data{options}}}]\n  \
             volumes: [{{name: v, hostPath: {{path: {path}}}}}]\n"
        );
        explain(config, &pod, "").assert(code, &[verdict]);
    }
}

const TENANTS: &str = "[userns]\npool = '1048576:7208960'\nauto_namespaces = ['tenant-*']";

fn pod_in(namespace: &str, name: &str, spec: &str) -> String {
    format!(
        "---\n{{kind: Pod, metadata: {{name: {name}, namespace: '{namespace}'}}, spec: {{containers: [{{name: a}}, {{name: b}}], {spec}}}}}\n"
    )
}

#[test]
fn the_summary_counts_pods_by_namespace_and_reason() {
    let pods = [
        ("tenant-a", "web", ""),
        ("tenant-a", "x", "hostPID: true"),
        ("tenant-a", "w", "hostPID: true"),
        ("ops", "z", "hostPID: true"),
    ];
    let input = pods
        .map(|(namespace, name, spec)| pod_in(namespace, name, spec))
        .concat()
        + &"---\n{kind: Secret, metadata: {name: s}}\n".repeat(3);
    let desk = Desk::new(&[("config.toml", TENANTS), ("stdin", &input)]);
    let text = desk.run("explain -f -");
    text.assert(
        3,
        &[
            "make no pod: Secret (3)\n",
            "Forecast, if made anew: 1 isolated, 1 untouched, 2 refused",
            "2 refused in tenant-a (x, w): it cannot",
        ],
    );
    assert!(text.stdout.ends_with("[userns] exempt_namespaces\n"));
    let summary = &desk.run("explain -f - -o json").json()["summary"];
    assert_eq!(
        summary["namespaces"]["tenant-a"],
        json!({"isolated": 1, "untouched": 0, "refused": 2})
    );
    assert_eq!(summary["refusals"][0]["pods"], json!(["x", "w"]));
}

#[test]
fn a_missing_namespace_is_given_or_said_to_be_assumed() {
    let desk = Desk::new(&[
        ("config.toml", TENANTS),
        (
            "stdin",
            &(pod_in("", "x", "hostPID: true") + &pod_in("ops", "w", "")),
        ),
    ]);
    desk.run("explain -f -")
        .assert(0, &["the namespace default is assumed for 1 without one"]);
    let given = desk.run("explain -f - -n tenant-a");
    given.assert(3, &["Pod tenant-a/x", "Pod ops/w"]);
    assert!(!given.stdout.contains("assumed"));
}

#[test]
fn the_last_of_a_repeated_key_counts() {
    for (spec, code) in [
        ("hostPID: false, hostPID: true", 3),
        ("hostPID: true, hostPID: false", 0),
    ] {
        let desk = Desk::new(&[
            ("config.toml", TENANTS),
            ("stdin", &pod_in("tenant-a", "x", spec)),
        ]);
        desk.run("explain -f -")
            .assert(code, &["repeats a key", "hostPID"]);
    }
}

#[test]
fn each_volume_is_shown_as_the_daemon_would_serve_it() {
    let mounts = ["share", "scratch", "rows"]
        .map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let volumes =
        json!([{"name": "share", "nfs": {"server": "s"}}, {"name": "scratch", "emptyDir": {}}]);
    let set = json!({"kind": "StatefulSet", "metadata": {"name": "db"}, "spec": {
        "template": {"spec": {"containers": [{"name": "db", "volumeMounts": mounts}], "volumes": volumes}},
        "volumeClaimTemplates": [{"metadata": {"name": "rows"}}],
    }});
    let ran = Desk::new(&[("config.toml", TENANTS), ("stdin", &set.to_string())])
        .run("explain -n tenant-a -f -");
    ran.assert(
        0,
        &[
            "through a FUSE layer /share, id-mapped /scratch, /rows",
            "note: /rows is on the filesystem behind the claim rows",
        ],
    );
    assert_eq!(ran.stdout.matches("only the node knows").count(), 1);
}

#[test]
fn the_runtime_is_named_and_can_be_chosen() {
    let policy = "[userns]\npool = '1048576:65536'\nauto_namespaces = ['default']";
    explain(policy, POD, "").assert(0, &["and containerd 2.4.3:", "1 isolated"]);
    for (flag, code, name) in [
        ("containerd://1.6.20", 3, "containerd 1.6.20"),
        ("containerd://1.7.24-k3s1", 0, "containerd 1.7.24-k3s1"),
        ("containerd-v2.1.0", 0, "containerd 2.1.0"),
        ("CRI-O:1.36", 0, "cri-o 1.36"),
        ("crio1.24", 3, "cri-o 1.24"),
    ] {
        let ran = explain(policy, POD, &format!(" -o json --runtime={flag}"));
        assert_eq!(ran.json()["node"]["runtime"], name);
        ran.assert(code, &[]);
        if code == 3 {
            ran.assert(3, &[&format!("{name} would run it as host root")]);
        }
    }
    for flag in ["docker://27.0", "containerd", "containerd://2", "1.7"] {
        explain(policy, POD, &format!(" --runtime={flag}")).assert(2, &["containerd://1.7.24"]);
    }
}

#[test]
fn an_isolated_pod_that_counts_on_a_meshs_cni_plugin_gets_a_note() {
    let policy = "[userns]\npool = '1048576:65536'\nauto_namespaces = ['default']";
    for (config, init, is_noted) in [
        (policy, "linkerd-network-validator", true),
        (policy, "istio-validation", true),
        (policy, "istio-init", false),
        ("", "istio-validation", false),
    ] {
        let pod = format!("{POD}  initContainers:\n  - {{name: {init}, image: proxy}}\n");
        let text = explain(config, &pod, "").stdout;
        assert_eq!(text.contains("iptables rules"), is_noted, "{text}");
    }
}

#[test]
fn a_writable_volume_of_mountpoint_for_s3_is_refused() {
    for (is_read_only, code, words) in [
        (false, 3, "is on Mountpoint for Amazon S3"),
        (true, 0, "/bucket"),
    ] {
        let csi = json!({"driver": "s3.csi.aws.com", "readOnly": is_read_only});
        let pod = json!({"kind": "Pod", "metadata": {"name": "job"}, "spec": {
            "containers": [{"name": "job", "volumeMounts": [{"name": "b", "mountPath": "/bucket"}]}],
            "volumes": [{"name": "b", "csi": csi}],
        }});
        Desk::new(&[("config.toml", TENANTS), ("stdin", &pod.to_string())])
            .run("explain -n tenant-a -f -")
            .assert(code, &[words]);
    }
}

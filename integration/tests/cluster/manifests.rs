//! The chart's admission policy and the node's own rules, on the same manifests.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::cluster::Cluster;
use serde_json::{Value, json};

use crate::{RELEASE, is_denied, mentions, namespace, pod, soon};

fn with_context(context: Value) -> Value {
    json!({"containers": [{"name": "app", "image": "app", "securityContext": context}]})
}

/// `more` are further fields of the mount.
fn with_host_path(path: &str, mut more: Value) -> Value {
    more["name"] = "node".into();
    more["mountPath"] = "/node".into();
    json!({
        "volumes": [{"name": "node", "hostPath": {"path": path}}],
        "containers": [{"name": "app", "image": "app", "volumeMounts": [more]}],
    })
}

fn asking_the_kubelet(mut spec: Value) -> Value {
    spec["hostUsers"] = false.into();
    spec
}

/// Each has the words of admission's answer, if the pod must be refused.
fn cases() -> Vec<(Value, Option<&'static str>)> {
    let writable = |path| with_host_path(path, json!({}));
    let read_only = |path| with_host_path(path, json!({"readOnly": true}));
    let privileged = || with_context(json!({"privileged": true}));
    let write = Some("cannot write to the hostPath");
    let others = Some("holds the volumes of other pods");
    vec![
        (json!({}), None),
        (
            json!({"hostNetwork": true}),
            Some("cannot have hostNetwork"),
        ),
        (json!({"hostPID": true}), Some("cannot have hostPID")),
        (json!({"hostIPC": true}), Some("cannot have hostIPC")),
        (
            json!({"hostPID": false, "shareProcessNamespace": true}),
            None,
        ),
        (privileged(), Some("the container app cannot be privileged")),
        (
            asking_the_kubelet(privileged()),
            Some("privileged_namespaces"),
        ),
        (
            json!({"initContainers": [{"name": "setup", "image": "app", "securityContext": {"privileged": true}}]}),
            Some("the container setup cannot be privileged"),
        ),
        (
            with_context(json!({"privileged": false, "capabilities": {"add": ["SYS_ADMIN"]}})),
            None,
        ),
        (
            with_context(json!({"runAsUser": 131_071, "runAsGroup": 131_071})),
            None,
        ),
        (
            with_context(json!({"runAsUser": 131_072})),
            Some("user or group 131072"),
        ),
        (
            with_context(json!({"runAsUser": 1, "runAsGroup": 131_072})),
            Some("user or group 131072"),
        ),
        (
            json!({"securityContext": {"runAsUser": 1_000_660_000}}),
            Some("user or group 1000660000"),
        ),
        (
            json!({"securityContext": {"fsGroup": 200_000}}),
            Some("user or group 200000"),
        ),
        (
            json!({"securityContext": {"supplementalGroups": [5, 200_000]}}),
            Some("user or group 200000"),
        ),
        (writable("/etc"), write),
        (asking_the_kubelet(writable("/etc")), write),
        (asking_the_kubelet(json!({})), None),
        (read_only("/etc/ssl"), None),
        (
            with_host_path(
                "/etc/ssl",
                json!({"readOnly": true, "mountPropagation": "HostToContainer"}),
            ),
            write,
        ),
        (
            json!({"volumes": [{"name": "unused", "hostPath": {"path": "/etc"}}]}),
            None,
        ),
        (read_only("/"), others),
        (read_only("/opt"), others),
        (read_only("/var/lib/kubelet/pods"), others),
        (writable("/srv/shop/data"), None),
        (writable("/srv/shop/data/"), None),
        (writable("/srv/other/data"), write),
        (writable("/srv/shop/data/deeper"), write),
        (
            with_host_path("/srv/shop/data", json!({"subPath": "deeper"})),
            None,
        ),
        (with_host_path("/etc", json!({"subPath": "ssl"})), write),
        (writable("/cache/a/b/c"), None),
        (writable("/disk1.d"), None),
        (writable("/disk1xd"), write),
        (writable("/disk12.d"), write),
    ]
}

/// The same for a namespace of `privileged_namespaces`.
fn cases_where_privileged() -> Vec<(Value, Option<&'static str>)> {
    let privileged = |mut spec: Value| {
        spec["containers"][0]["securityContext"] = json!({"privileged": true});
        spec
    };
    let cgroups = || {
        let mut spec = with_host_path("/sys/fs/cgroup", json!({}));
        spec["containers"][0]["volumeMounts"][0]["mountPath"] = "/sys/fs/cgroup".into();
        spec
    };
    let shared = json!({"mountPropagation": "Bidirectional"});
    let write = Some("cannot write to the hostPath");
    vec![
        (privileged(with_context(json!({}))), None),
        (
            asking_the_kubelet(privileged(with_context(json!({})))),
            None,
        ),
        (privileged(cgroups()), None),
        (cgroups(), write),
        (privileged(with_host_path("/etc", json!({}))), write),
        (
            privileged(with_host_path("/sys", json!({"readOnly": true}))),
            Some("the cgroups of the node"),
        ),
        (
            privileged(with_host_path("/cache/a", shared)),
            Some("a Bidirectional mount"),
        ),
        (json!({"hostPID": true}), Some("cannot have hostPID")),
        (with_context(json!({"runAsUser": 262_143})), None),
        (
            with_context(json!({"runAsUser": 262_144})),
            Some("raise privileged_ids_per_pod"),
        ),
    ]
}

pub(crate) fn get_the_same_answers_from_admission_as_from_the_node(
    cluster: &mut Cluster,
) -> Result<()> {
    let host_paths = ["/srv/{namespace}/*", "/cache/**", "/disk[0-9].d"];
    let userns = json!({"mode": "enforce", "ids_per_pod": 131_072, "host_paths": host_paths, "privileged_namespaces": ["ci-*"]});
    let values = json!({"config": {"userns": userns}});
    cluster.release(RELEASE, &values)?;
    let shop = namespace("shop", Some("enforce"));
    cluster.create(&shop)?;
    cluster.create(&namespace("ci-a", None))?;
    cluster.create(&namespace("trial", Some("audit")))?;
    let apply = |object: &Value| {
        let mut create = cluster.kubectl_command();
        create.args([
            "create",
            "--validate=false",
            "--dry-run=server",
            "--filename",
            &cluster.file(object)?,
        ]);
        let output = create.output()?;
        let said = String::from_utf8(output.stderr)?;
        ensure!(output.status.success(), said);
        Ok(said)
    };
    let bad = json!({"hostPID": true});
    soon("the policy", || {
        is_denied(apply(&pod("shop", "a", &bad)), "hostPID")
    })?;
    soon("the warnings", || {
        mentions(apply(&pod("trial", "a", &bad))?, "Warning")
    })?;

    let mut opting_out = pod("shop", "a", &json!({}));
    opting_out["metadata"]["annotations"] = json!({"cri-shim/userns": "host"});
    let pods = cases()
        .into_iter()
        .map(|(spec, words)| (pod("shop", "a", &spec), words));
    let listed = cases_where_privileged().into_iter();
    let pods = pods.chain(listed.map(|(spec, words)| (pod("ci-a", "a", &spec), words)));
    let values = cluster.file(values)?;
    let shop = cluster.file(shop)?;
    for (pod, words) in pods.chain([(opting_out, Some("cannot take this one out"))]) {
        let (code, forecast) = cluster.cri_shim(&[
            "explain",
            "--values",
            &values,
            "-f",
            &shop,
            "-f",
            &cluster.file(&pod)?,
        ])?;
        let in_pod = "privileged in the pod only";
        let checked = match words {
            Some(words) => is_denied(apply(&pod), words),
            None if pod["spec"]["containers"][0]["securityContext"]["privileged"] == true => {
                ensure!(forecast.contains(in_pod), "{forecast}");
                apply(&pod).and_then(|said| mentions(said, in_pod))
            }
            None => apply(&pod).and_then(|said| (said.is_empty().then_some(())).context(said)),
        };
        checked.with_context(|| pod.to_string())?;
        ensure!(
            code == if words.is_some() { 3 } else { 0 },
            "the node differs on {pod}: {forecast}"
        );
    }

    ensure!(
        apply(&pod("default", "a", &bad))?.is_empty(),
        "a pod outside the policy is warned of"
    );
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod("", "", &bad)["spec"]});
    let mut job = template.clone();
    job["spec"]["restartPolicy"] = "Never".into();
    for (version, kind, spec) in [
        (
            "apps/v1",
            "Deployment",
            json!({"selector": {"matchLabels": {"a": "b"}}, "template": template}),
        ),
        (
            "batch/v1",
            "CronJob",
            json!({"schedule": "@daily", "jobTemplate": {"spec": {"template": job}}}),
        ),
    ] {
        let workload = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "a", "namespace": "shop"}, "spec": spec});
        mentions(apply(&workload)?, "cannot have hostPID; remove that field")?;
    }
    cluster.create(&pod("shop", "running", &json!({})))?;
    let debug = |profile| {
        cluster.kubectl(&[
            "debug",
            "--namespace=shop",
            "running",
            "--image=app",
            "--profile",
            profile,
        ])
    };
    is_denied(debug("sysadmin"), "cannot be privileged")?;
    debug("general").map(drop)
}

//! `cluster status`, and who can set the condition that it goes by. The host and guest tiers show
//! that the shim sets it as the kernel has it.

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::{Cluster, NodeSetup};
use cri_shim_integration::control_plane::TENANT;
use serde_json::{Value, json};

use crate::{RELEASE, is_denied, let_kubelets_use_kubectl, mentions, namespace, pod, soon};

fn status_with(condition: Option<&str>) -> String {
    let conditions = Vec::from_iter(condition.map(
        |status| json!({"type": "cri-shim/Isolated", "status": status, "message": "so it is"}),
    ));
    let app = json!({"name": "app", "image": "app", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}});
    json!({"status": {"phase": "Running", "conditions": conditions, "containerStatuses": [app]}})
        .to_string()
}

pub(crate) fn names_each_pod_that_is_not_isolated(cluster: &mut Cluster) -> Result<()> {
    cluster.add_nodes([
        NodeSetup::default(),
        NodeSetup::default().label("kubernetes.io/os", "other"),
    ])?;
    let_kubelets_use_kubectl(cluster)?;
    cluster.create(&namespace("shop", None))?;
    // The shim would take a condition off a pod that it does not run.
    cluster.release(RELEASE, &json!({"config": {"pods": {"conditions": false}}}))?;
    cluster.await_states(&["ready", "unmanaged"])?;
    let report = |token: &str, name: &str, condition| {
        let patch = status_with(condition);
        cluster.kubectl(&[
            "--token",
            token,
            "patch",
            "pod",
            "--namespace=shop",
            name,
            "--subresource=status",
            "--patch",
            &patch,
        ])
    };
    for (name, node, has_host_pid, condition) in [
        ("good", "node-0", false, Some("True")),
        ("old", "node-0", true, Some("False")),
        ("silent", "node-0", false, None),
        ("astray", "node-1", false, None),
    ] {
        cluster.create(&pod(
            "shop",
            name,
            &json!({"nodeName": node, "hostPID": has_host_pid}),
        ))?;
        report(node, name, condition)?;
    }
    // More than a page of pods, of which none runs.
    let pending = (0..300).map(|number| {
        pod(
            "shop",
            &format!("pending-{number}"),
            &json!({"schedulerName": "none"}),
        )
    });
    cluster
        .create(&json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(pending)}))?;
    ensure!(
        cluster.cri_shim(&["cluster", "status"])?.0 == 0,
        "nothing is covered yet"
    );

    cluster.kubectl(&[
        "label",
        "namespace",
        "shop",
        "kube-system",
        "cri-shim/userns=enforce",
    ])?;
    let status = cluster.status()?;
    let counts = json!({"covered": 304, "isolated": 1, "host_root": 2, "unproven": 1, "not_running": 300, "would_be_refused": 1});
    ensure!(status["summary"] == counts, "{status:#}");
    let pods = status["pods"].as_array().into_iter().flatten();
    let listed = Value::from_iter(
        pods.map(|pod| json!([pod["name"], pod["state"], pod["refusal"].is_string()])),
    );
    ensure!(
        listed
            == json!([
                ["astray", "host_root", false],
                ["old", "host_root", true],
                ["silent", "unproven", false]
            ]),
        "{listed}"
    );
    let (code, text) = cluster.cri_shim(&["cluster", "status"])?;
    ensure!(code == 3, "{text}");
    for words in [
        "shop/astray on node-1: no shim",
        "shares the node's PID",
        "have no effect on kube-system",
        "door    closed",
        env!("CARGO_PKG_VERSION"),
    ] {
        mentions(&text, words)?;
    }

    cluster.kubectl(&[
        "create",
        "role",
        "status",
        "--namespace=shop",
        "--verb=get,patch",
        "--resource=pods,pods/status",
    ])?;
    cluster.kubectl(&[
        "create",
        "rolebinding",
        "status",
        "--namespace=shop",
        "--role=status",
        "--user",
        TENANT,
    ])?;
    soon("the tenant's right", || report(TENANT, "silent", None))?;
    for name in ["silent", "old"] {
        is_denied(
            report(TENANT, name, Some("True")),
            "only the pod's node may set",
        )?;
    }
    is_denied(report("node-0", "astray", Some("True")), "forbidden")?;

    cluster.kubectl(&[
        "delete",
        "pods",
        "--namespace=shop",
        "--force",
        "old",
        "silent",
        "astray",
    ])?;
    ensure!(
        cluster.cri_shim(&["cluster", "status"])?.0 == 3,
        "a label has no effect"
    );
    cluster.kubectl(&["label", "namespace", "kube-system", "cri-shim/userns-"])?;
    let (code, text) = cluster.cri_shim(&["cluster", "status"])?;
    ensure!(code == 0, "{text}");
    mentions(text, "1 isolated, 0 host root")
}

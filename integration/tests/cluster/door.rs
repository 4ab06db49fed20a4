//! Where covered pods can be put, and who can change the marks that decide it.

use anyhow::{Context, Result, ensure};
use cri_shim_integration::cluster::{Cluster, NodeSetup};
use serde_json::{Value, json};

use crate::{
    NOT_VERIFIED, RELEASE, VERIFIED, await_mark, enforcing, is_denied, let_kubelets_use_kubectl,
    mentions, namespace, plain_nodes, pod, put, soon,
};

pub(crate) fn is_closed_and_starves_nobody(cluster: &mut Cluster) -> Result<()> {
    let_kubelets_use_kubectl(cluster)?;
    cluster.add_nodes(plain_nodes(2))?;
    cluster.add_nodes([
        NodeSetup::default().label("pool", "audited"),
        NodeSetup::default().edited_by("echo ID=cos >etc/os-release"),
        NodeSetup::default().label("kubernetes.io/os", "other"),
    ])?;
    for (name, label) in [
        ("shop", Some("enforce")),
        ("trial", Some("audit")),
        ("tenant-a", None),
        ("tenant-free", Some("enforce")),
    ] {
        cluster.create(&namespace(name, label))?;
    }
    let mut values = enforcing(&["tenant-*"]);
    values["config"]["userns"]["exempt_namespaces"] = json!(["kube-system", "*-free"]);
    // The door opens only if the chart and the managers put these into the same digest.
    values["config"]["userns"]["privileged_namespaces"] = json!(["ci-*"]);
    values["pools"] =
        json!([{"name": "audited", "nodeSelector": {"pool": "audited"}, "mode": "audit"}]);
    values["rollout"] = json!({"batch": "100%"});
    cluster.release(RELEASE, &values)?;
    cluster.await_states(&["ready", "ready", "ready", "unsupported", "unmanaged"])?;

    denies_each_way_onto_a_node(cluster)?;
    steers(cluster)?;
    guards_the_marks(cluster)?;

    // While no manager runs, a pattern that the nodes lack is closed, and the others stay open.
    values["nodeSelector"] = json!({"no": "node"});
    cluster.release(RELEASE, &values)?;
    cluster.wait_for(
        "pods --namespace=cri-shim --selector=app.kubernetes.io/name=cri-shim",
        |pods| pods["items"] == json!([]),
    )?;
    values["config"]["userns"]["auto_namespaces"] = json!(["tenant-*", "default"]);
    cluster.release(RELEASE, &values)?;
    soon("the door to close", || {
        is_denied(put(cluster, "default", "node-0"), NOT_VERIFIED)
    })?;
    put(cluster, "tenant-a", "node-0")?;
    // Marks that nobody keeps true do not stay for ever.
    values["rollout"]["timeoutSeconds"] = 1.into();
    cluster.release(RELEASE, &values)?;
    await_mark(cluster, 0, VERIFIED, false)?;

    values["door"] = json!({"enabled": false});
    cluster.release(RELEASE, &values)?;
    soon("the door to open", || put(cluster, "shop", "node-4"))?;
    await_mark(cluster, 4, "cri-shim/closed", false)?;
    mentions(
        cluster.cri_shim(&["cluster", "status"])?.1,
        "open, so a covered pod",
    )
}

fn denies_each_way_onto_a_node(cluster: &Cluster) -> Result<()> {
    soon("the door", || {
        is_denied(put(cluster, "shop", "node-4"), NOT_VERIFIED)
    })?;
    for (namespace, node, is_open) in [
        ("shop", "node-0", true),
        ("shop", "node-2", true),
        ("shop", "node-3", false),
        ("shop", "node-to-come", false),
        ("tenant-a", "node-0", true),
        ("tenant-a", "node-2", false),
        ("tenant-a", "node-4", false),
        ("tenant-a", "node-to-come", false),
        ("tenant-free", "node-4", true),
        ("trial", "node-4", true),
        ("default", "node-to-come", true),
    ] {
        let outcome = put(cluster, namespace, node);
        let checked = if is_open {
            outcome.map(drop)
        } else {
            is_denied(outcome, NOT_VERIFIED)
        };
        checked.with_context(|| format!("{namespace} on {node}"))?;
    }
    cluster.create(&pod(
        "shop",
        "unbound",
        &json!({"schedulerName": "by-hand"}),
    ))?;
    let binding = cluster.file(json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": "unbound"},
        "target": {"kind": "Node", "name": "node-4"},
    }))?;
    for path in ["bindings", "pods/unbound/binding"] {
        let path = format!("/api/v1/namespaces/shop/{path}");
        is_denied(
            cluster.kubectl(&["create", "--raw", &path, "--filename", &binding]),
            NOT_VERIFIED,
        )?;
    }
    is_denied(
        cluster.create(&namespace("typo", Some("enforced"))),
        "must be enforce or audit",
    )?;

    cluster.kubectl(&[
        "patch",
        "clusterrole/cri-shim-memory",
        "--patch={\"rules\":null}",
    ])?;
    soon("the list of nodes to be put back", || {
        put(cluster, "shop", "node-1")
    })?;

    // The chart and the manager must agree on the digest, or the door would judge every node.
    let digest = cluster.get("node/node-0")?["metadata"]["labels"][VERIFIED].take();
    let binding = cluster.get("validatingadmissionpolicybinding/cri-shim-door-by-label")?;
    ensure!(
        binding["spec"]["paramRef"]["selector"]["matchExpressions"][0]["values"][0] == digest,
        "{binding:#}"
    );
    Ok(())
}

fn steers(cluster: &Cluster) -> Result<()> {
    for number in 2..5 {
        await_mark(cluster, number, "PreferNoSchedule", true)?;
    }
    let asking = |cpus: &str| json!({"containers": [{"name": "app", "image": "app", "resources": {"requests": {"cpu": cpus}}}]});
    let is_placed = |pod: &Value| {
        ["node-0", "node-1"]
            .iter()
            .any(|node| pod["spec"]["nodeName"] == *node)
    };

    // The autoscaler must hear of a pod for which only a closed node has room.
    let mut picky = asking("1");
    let other_system = json!({"key": "kubernetes.io/os", "operator": "In", "values": ["other"]});
    let required = json!({"nodeSelectorTerms": [{"matchExpressions": [other_system]}]});
    picky["affinity"] =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    cluster.create(&pod("shop", "picky", &picky))?;
    cluster.wait_for("pod/picky --namespace=shop", |pod| {
        pod["status"]["conditions"][0]["reason"] == "Unschedulable"
    })?;
    cluster.create(&pod("shop", "plain", &json!({})))?;
    mentions(
        &cluster.get("pod/plain --namespace=shop")?["spec"]["affinity"],
        "cri-shim/closed",
    )?;
    cluster.create(&pod("default", "picky", &picky))?;
    cluster.wait_for("pod/picky --namespace=default", |pod| {
        pod["spec"]["nodeName"] == "node-4"
    })?;

    // Before Kubernetes 1.36 there is only the taint, although the closed nodes are the emptiest.
    cluster.kubectl(&["delete", "mutatingadmissionpolicybinding/cri-shim-steering"])?;
    soon("the steering to end", || {
        let file = cluster.file(pod("tenant-a", "probe", &json!({})))?;
        let made = cluster.kubectl(&[
            "create",
            "--validate=false",
            "--dry-run=server",
            "--output=json",
            "--filename",
            &file,
        ])?;
        ensure!(!made.contains("cri-shim/closed"));
        Ok(())
    })?;
    for number in 0..6 {
        cluster.create(&pod("tenant-a", &format!("pod-{number}"), &asking("1")))?;
    }
    let are_placed = |pods: &Value| {
        pods["items"]
            .as_array()
            .is_some_and(|pods| pods.iter().all(is_placed))
    };
    cluster
        .wait_for("pods --namespace=tenant-a", are_placed)
        .map(drop)
}

fn guards_the_marks(cluster: &Cluster) -> Result<()> {
    let patch = |token: &str, node: &str, subresource: Option<&str>, patch: Value| {
        let mut args = vec!["--token", token, "patch", "node", node, "--type=merge"];
        args.extend(subresource);
        let patch = patch.to_string();
        cluster.kubectl(&[&args[..], &["--patch", &patch]].concat())
    };
    let label = |key: &str| json!({"metadata": {"labels": {key: "enforce"}}});
    let annotation = |key: &str| json!({"metadata": {"annotations": {key: "*"}}});
    for subresource in [None, Some("--subresource=status")] {
        let as_kubelet = |change| patch("node-4", "node-4", subresource, change);
        is_denied(
            as_kubelet(label(VERIFIED)),
            "is not allowed to modify labels",
        )?;
        for change in [
            label("cri-shim/mode"),
            annotation("cri-shim/enforced-namespaces"),
        ] {
            is_denied(
                as_kubelet(change),
                "a kubelet may not change cri-shim's marks",
            )?;
        }
        as_kubelet(label("example.com/own"))?;
    }

    cluster.kubectl(&["taint", "node", "node-0", "dedicated=a:PreferNoSchedule"])?;
    let token = cluster
        .node(0)
        .sh("cat $(dirname /run/pods/*/state/ready)/../account/token")?;
    for (node, change, why) in [
        ("node-4", label(VERIFIED), "only the node that it runs on"),
        (
            "node-0",
            label("node-restriction.kubernetes.io/trusted"),
            "only their own labels",
        ),
        (
            "node-0",
            json!({"metadata": {"labels": {"kubernetes.io/os": null}}}),
            "only their own labels",
        ),
        (
            "node-0",
            annotation("cri-shim/turn"),
            "only their own labels",
        ),
        (
            "node-0",
            json!({"spec": {"taints": []}}),
            "only their own taints",
        ),
        (
            "node-0",
            json!({"spec": {"unschedulable": true}}),
            "nothing of a node but",
        ),
        (
            "node-0",
            json!({"metadata": {"finalizers": ["example.com/a"]}}),
            "nothing of a node but",
        ),
    ] {
        is_denied(patch(&token, node, None, change), why)?;
    }
    let controllers = cluster.kubectl(&[
        "create",
        "token",
        "--namespace",
        RELEASE,
        "cri-shim-controller",
    ])?;
    is_denied(
        patch(&controllers, "node-4", None, label(VERIFIED)),
        "only their own labels",
    )
}

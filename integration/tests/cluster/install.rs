//! A first install on a fleet with every kind of trouble, and the nodes that join later.

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::{Cluster, NodeSetup, entry_of};
use serde_json::json;

use crate::{
    CONFIG, RELEASE, ROLLOUT, VERIFIED, await_mark, await_metric, enforcing, mentions, with_metrics,
};

const OWN_TAINT: &str = "cri-shim/not-ready";
const AUTOSCALERS_TAINT: &str = "startup-taint.cluster-autoscaler.kubernetes.io/cri-shim";

pub(crate) fn no_node_stops_another_and_new_ones_are_served_at_once(
    cluster: &mut Cluster,
) -> Result<()> {
    let plain = NodeSetup::default;
    cluster.add_nodes([
        plain().edited_by("sed -i s/=process/=mixed/ etc/systemd/system/containerd.service"),
        plain().edited_by("echo ID=cos >etc/os-release"),
        plain().edited_by("sed -i 's/--kubeconfig=.*//' etc/systemd/system/kubelet.service"),
        plain(),
        plain().with_containerd_1_6(),
        plain().edited_by("echo 'maxPods: 250' >>etc/kubernetes/kubelet.yaml"),
        plain().label("kubernetes.io/os", "windows"),
    ])?;
    cluster.kill_node(3)?;
    let mut values = with_metrics(enforcing(&["tenant-*"]));
    cluster.release(RELEASE, &values)?;
    let mut states = vec![
        "failed",
        "unsupported",
        "failed",
        "down",
        "unfit",
        "ready",
        "unmanaged",
    ];
    let status = cluster.await_states(&states)?;
    for (number, why, event) in [
        (0, "KillMode=mixed", "NodeFailed"),
        (1, "Container-Optimized OS", "NodeUnsupported"),
        (2, "the kubelet has no --kubeconfig", "NodeFailed"),
        (4, "has no user namespaces", "NodeUnfit"),
    ] {
        let node = entry_of(&status, number);
        mentions(&node["reason"], why)?;
        ensure!(node["verified"] == false, "{node}");
        mentions(cluster.await_events(RELEASE, RELEASE, event)?.concat(), why)?;
        await_mark(cluster, number, "cri-shim/mode", false)?;
    }
    ensure!(
        cluster.node(0).read(CONFIG).is_empty(),
        "the failed node has kept a part"
    );
    ensure!(entry_of(&status, 5)["verified"] == true);
    mentions(cluster.node(5).read(CONFIG), "pool = \"1048576:16384000\"")?;
    let (code, text) = cluster.cri_shim(&["cluster", "status"])?;
    ensure!(code == 3, "{text}");
    mentions(text, "KillMode=mixed")?;
    cluster.wait_for("daemonset/cri-shim --namespace=cri-shim", |set| {
        set["status"]["numberReady"] == 1
    })?;
    await_metric("cri_shim_nodes{state=\"failed\"} 2")?;
    await_metric("cri_shim_node_without_metrics{node=\"node-1\"} 1")?;

    // A repaired node tries again with its next pod.
    cluster
        .node(0)
        .sh("sed -i s/=mixed/=process/ /etc/systemd/system/containerd.service")?;
    let manager = [
        "--selector=app.kubernetes.io/name=cri-shim",
        "--field-selector=spec.nodeName=node-0",
    ];
    cluster.kubectl(&[&["delete", "pods", "--namespace", RELEASE], &manager[..]].concat())?;
    states[0] = "ready";
    cluster.await_states(&states)?;

    // This revision's canary never ends, and new nodes wait for neither it nor each other.
    values["config"]["drain_seconds"] = 3.into();
    values["rollout"] = json!({"canarySeconds": 3600, "batch": 1});
    cluster.release(RELEASE, &values)?;
    states[4..6].fill("waiting");
    cluster.await_states(&states)?;
    cluster.create(&as_on_aks())?;
    cluster.create(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingAdmissionPolicyBinding",
        "metadata": {"name": "aks"},
        "spec": {"policyName": "aks", "validationActions": ["Deny"]},
    }))?;
    cluster.add_nodes([
        plain().taint(OWN_TAINT),
        plain().taint(AUTOSCALERS_TAINT),
        plain(),
        plain().taint(OWN_TAINT).label("agentpool", "a"),
    ])?;
    states.extend(["ready"; 4]);
    cluster.await_states(&states)?;
    await_mark(cluster, 7, OWN_TAINT, false)?;
    await_mark(cluster, 8, AUTOSCALERS_TAINT, false)?;
    await_mark(cluster, 10, VERIFIED, true)?;
    cluster.node(10).await_text(
        "/var/log/cri-shim-manager",
        "cannot lift the start-up taint",
    )?;
    ensure!(
        cluster.node(5).times_of(ROLLOUT).len() == 1,
        "an old node has not waited"
    );
    Ok(())
}

/// AKS refuses any patch that removes a pool's taint.
fn as_on_aks() -> serde_json::Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingAdmissionPolicy",
        "metadata": {"name": "aks"},
        "spec": {
            "matchConstraints": {
                "objectSelector": {"matchLabels": {"agentpool": "a"}},
                "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]}],
            },
            "validations": [{"expression": "has(object.spec.taints)"}],
        },
    })
}

//! What a node's marks outlast, and what they must not.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::Cluster;
use serde_json::json;

use crate::{RELEASE, ROLLOUT, VERIFIED, await_mark, enforcing, plain_nodes};

/// It is longer than a node stays verified while its kubelet does not call the shim.
const OUTAGE: Duration = Duration::from_secs(55);
const BYPASS: &str = "rm /etc/systemd/system/kubelet.service.d/*
    sed -i s,cri-shim/cri-shim,containerd/containerd, /etc/kubernetes/kubelet.yaml
    systemctl restart kubelet.service";

pub(crate) fn costs_no_node_its_marks_but_a_bypass_does(cluster: &mut Cluster) -> Result<()> {
    cluster.add_nodes(plain_nodes(3))?;
    cluster.release(RELEASE, &json!({"rollout": {"batch": "100%"}}))?;
    cluster.await_states(&["ready"; 3])?;
    cluster.release(RELEASE, &enforcing(&["tenant-*"]))?;
    cluster.await_states(&["ready"; 3])?;

    cluster.node(1).sh("systemctl stop kubelet.service")?;
    cluster.node(2).sh(BYPASS)?;
    cluster.await_states(&["ready", "unfit", "unfit"])?;
    cluster.stop_api_server()?;
    let earlier = cluster.requests()?.len();
    sleep(OUTAGE);
    cluster.start_api_server()?;
    await_mark(cluster, 2, VERIFIED, false)?;
    cluster.node(1).sh("systemctl start kubelet.service")?;
    cluster.await_states(&["ready", "ready", "unfit"])?;
    let patches_of = |node: &str| {
        let requests = cluster.requests()?.split_off(earlier);
        let is_it = |request: &&serde_json::Value| {
            request["verb"] == "patch" && request["objectRef"]["name"] == node
        };
        anyhow::Ok(requests.iter().filter(is_it).count())
    };
    ensure!(
        patches_of("node-0")? == 0,
        "the outage has changed a sound node's marks"
    );
    ensure!(
        patches_of("node-1")? == 1,
        "a stopped kubelet has changed more than its node's report"
    );
    await_mark(cluster, 2, "PreferNoSchedule", true)?;
    let labels = cluster.get("node/node-2")?["metadata"]["labels"].take();
    ensure!(
        labels.get("cri-shim/closed").is_none(),
        "its kubelet would end its pods at a restart"
    );

    // The next pod repairs the node, in a turn that is not used twice.
    let manager = [
        "--selector=app.kubernetes.io/name=cri-shim",
        "--field-selector=spec.nodeName=node-2",
    ];
    cluster.kubectl(&[&["delete", "pods", "--namespace", RELEASE], &manager[..]].concat())?;
    cluster.await_states(&["ready"; 3])?;
    await_mark(cluster, 2, VERIFIED, true)?;
    await_mark(cluster, 2, "cri-shim/turn", false)?;
    let rollouts = Vec::from_iter(cluster.nodes().map(|node| node.times_of(ROLLOUT).len()));
    ensure!(rollouts == [1, 1, 2], "{rollouts:?}");
    Ok(())
}

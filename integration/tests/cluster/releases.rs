//! Two releases in one cluster, and the ways to remove one.

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::{Cluster, NodeSetup, entry_of};
use serde_json::{Value, json};

use crate::{CONFIG, RELEASE, ROLLOUT, VERIFIED, await_mark, enforcing, mentions, namespace, pod};

const OTHER: &str = "other";
const KINDS: &str = "clusterroles,clusterrolebindings,configmaps,daemonsets,deployments,mutatingadmissionpolicies,\
    resourcequotas,validatingadmissionpolicies,validatingadmissionpolicybindings";

pub(crate) fn share_a_cluster_and_leave_it_clean(cluster: &mut Cluster) -> Result<()> {
    let in_pools = |pools: &[&str]| {
        pools
            .iter()
            .fold(NodeSetup::default(), |node, pool| node.label(pool, "yes"))
    };
    cluster.add_nodes([&["a"][..], &["a"], &["a"], &["a", "b"], &["b"]].map(in_pools))?;
    let mut first = enforcing(&["tenant-*"]);
    first["nodeSelector"] = json!({"a": "yes"});
    first["rollout"] = json!({"batch": 2});
    cluster.release(RELEASE, &first)?;
    cluster.await_states(&["ready", "ready", "ready", "ready", "unmanaged"])?;
    let mut second = json!({"nodeSelector": {"b": "yes"}});
    cluster.release(OTHER, &second)?;
    let status = cluster.await_states(&["ready"; 5])?;
    mentions(
        &cluster.await_events(OTHER, OTHER, "NodeOwnedElsewhere")?[0],
        "node-3: the release cri-shim owns it",
    )?;
    cluster.node(3).await_text(
        "/var/log/other-manager",
        "the release cri-shim owns this node",
    )?;
    ensure!(entry_of(&status, 3)["release"] == RELEASE && entry_of(&status, 4)["release"] == OTHER);
    mentions(cluster.node(3).read(CONFIG), "tenant-*")?;
    await_mark(cluster, 4, "PreferNoSchedule", true)?;
    // Neither release's door shuts the other's nodes to a labelled namespace.
    cluster.create(&namespace("shop", Some("enforce")))?;
    for node in ["node-0", "node-4"] {
        cluster.create(&pod("shop", node, &json!({"nodeName": node})))?;
    }

    second["uninstall"] = json!({"enabled": true});
    cluster.release(OTHER, &second)?;
    cluster.await_states(&["ready", "ready", "ready", "ready", "unmanaged"])?;
    cluster.kubectl(&[
        "rollout",
        "status",
        "--namespace",
        OTHER,
        "--timeout=240s",
        "daemonset/other",
    ])?;
    cluster.helm(&["uninstall", "--namespace", OTHER, OTHER])?;
    ensure!(
        (0..4).all(|number| cluster.node(number).times_of(ROLLOUT).len() == 1),
        "another release's node was touched"
    );

    // After `helm uninstall` alone, the marks stay true and a new node is still served.
    cluster.helm(&["uninstall", RELEASE])?;
    cluster.add_nodes([in_pools(&["a"]).taint("cri-shim/not-ready")])?;
    await_mark(cluster, 5, VERIFIED, true)?;
    await_mark(cluster, 5, "cri-shim/not-ready", false)?;

    cluster.kill_node(5)?;
    first["uninstall"] = json!({"enabled": true});
    cluster.release(RELEASE, &first)?;
    cluster.await_states(&["unmanaged"; 6])?;
    for number in 0..6 {
        await_mark(cluster, number, "cri-shim", false)?;
    }
    let last = |number, job| cluster.node(number).times_of(job).pop().unwrap_or_default();
    let spans = Vec::from_iter(
        (0..4).map(|number| last(number, ROLLOUT)..=last(number, "stop cri-shim.service")),
    );
    for span in &spans {
        let at_once = spans
            .iter()
            .filter(|other| other.contains(span.start()))
            .count();
        ensure!(
            (1..=2).contains(&at_once),
            "the removal did not go in batches: {spans:?}"
        );
    }
    for number in 0..5 {
        cluster.node(number).sh("! grep -r cri-shim /etc/kubernetes /etc/containerd /etc/systemd && test ! -e /opt/cri-shim/bin")?;
    }
    cluster.helm(&["uninstall", RELEASE])?;
    let ours = format!("{KINDS} --all-namespaces --selector=app.kubernetes.io/name=cri-shim");
    // A node that has missed the removal still needs the right to read namespaces.
    let is_that_right = |object: &Value| {
        object["metadata"]["name"]
            .as_str()
            .is_some_and(|name| name.ends_with("-labels"))
    };
    let left = cluster.wait_for(&ours, |left| {
        left["items"]
            .as_array()
            .is_some_and(|left| left.iter().all(is_that_right))
    })?;
    mentions(left, "cri-shim-labels")?;
    let (code, text) = cluster.cri_shim(&["cluster", "status"])?;
    ensure!(code == 1, "{text}");
    mentions(text, "no release of the chart")
}

//! Upgrades, good and bad, on a fleet with a dead node.

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::{BAD_IMAGE, Cluster, GOOD_IMAGES, entry_of, node_name};
use serde_json::{Value, json};

use crate::{
    CONFIG, RELEASE, ROLLOUT, await_metric, enforcing, mentions, plain_nodes, require_quiet, soon,
    with_metrics,
};

fn values(tag: &str) -> Value {
    let mut values = with_metrics(enforcing(&["tenant-*"]));
    values["image"] = json!({"tag": tag});
    values["rollout"] = json!({"batch": 2, "timeoutSeconds": 120});
    values
}

fn rollouts(cluster: &Cluster) -> Vec<usize> {
    cluster
        .nodes()
        .map(|node| node.times_of(ROLLOUT).len())
        .collect()
}

pub(crate) fn a_bad_release_stops_at_its_canary_and_a_good_one_goes_in_batches(
    cluster: &mut Cluster,
) -> Result<()> {
    let [first, next] = GOOD_IMAGES;
    cluster.add_nodes(plain_nodes(6))?;
    cluster.release(RELEASE, &values(first))?;
    cluster.await_states(&["ready"; 6])?;
    cluster.await_events(RELEASE, RELEASE, "RolloutComplete")?;
    cluster.kill_node(0)?;

    cluster.release(RELEASE, &values(BAD_IMAGE))?;
    let halt = cluster.await_events(RELEASE, RELEASE, "RolloutHalted")?;
    mentions(&halt[0], "it is broken")?;
    mentions(&halt[0], "rolled back")?;
    await_metric("cri_shim_rollout_halted 1")?;
    let canary = rollouts(cluster)
        .iter()
        .position(|&count| count == 2)
        .unwrap_or_default();
    let mut states = [
        "down", "waiting", "waiting", "waiting", "waiting", "waiting",
    ];
    states[canary] = "failed";
    let status = cluster.await_states(&states)?;
    ensure!(
        (1..6).all(|number| entry_of(&status, number)["verified"] == true),
        "{status:#}"
    );
    // A new controller comes to the same conclusion.
    cluster.kubectl(&[
        "rollout",
        "restart",
        "--namespace",
        RELEASE,
        "deployment/cri-shim-controller",
    ])?;
    cluster.kubectl(&[
        "rollout",
        "status",
        "--namespace",
        RELEASE,
        "deployment/cri-shim-controller",
    ])?;
    ensure!(
        rollouts(cluster).iter().sum::<usize>() == 7,
        "{:?}",
        rollouts(cluster)
    );

    // The way back to audit is open all the same.
    let mut audit = values(BAD_IMAGE);
    audit["mode"] = "audit".into();
    cluster.release(RELEASE, &audit)?;
    for number in 1..6 {
        cluster
            .node(number)
            .await_text(CONFIG, "mode = \"audit\"")?;
    }
    cluster.await_states(&states)?;
    ensure!(
        rollouts(cluster).iter().sum::<usize>() == 7,
        "the bad release has run again"
    );

    // The halt outlasts the canary's Node, which the release may have broken. Nobody polls meanwhile.
    let name = node_name(canary);
    let mut replacement = cluster.get(&format!("node/{name}"))?;
    let labels = json!({"kubernetes.io/os": "linux"});
    replacement["metadata"] = json!({"name": name, "labels": labels});
    cluster.kubectl(&["delete", "node", &name])?;
    require_quiet(cluster)?;
    ensure!(
        rollouts(cluster).iter().sum::<usize>() == 7,
        "the next node has got the bad release"
    );
    await_metric("cri_shim_rollout_halted 1")?;
    cluster.create(&replacement)?;

    cluster.release(RELEASE, &values("missing"))?;
    let status = cluster.await_states(&[
        "down", "lagging", "lagging", "lagging", "lagging", "lagging",
    ])?;
    ensure!(entry_of(&status, canary % 5 + 1)["verified"] == true);
    await_metric("cri_shim_nodes{state=\"lagging\"} 5")?;

    cluster.release(RELEASE, &values(next))?;
    cluster.await_states(&["down", "ready", "ready", "ready", "ready", "ready"])?;
    await_metric("cri_shim_rollout_halted 0")?;
    require_one_canary_and_batches(cluster)?;
    for number in 1..6 {
        let node = cluster.node(number);
        node.sh("cmp /images/next/cri-shim-oci /opt/cri-shim/bin/cri-shim-oci")?;
        ensure!(
            node.times_of("restart containerd.service").len() == 1,
            "the runtime was restarted again"
        );
    }

    // Values with which no tenant could start are not taken.
    let mut without_pool = values(next);
    without_pool["config"]["userns"]["pool"] = "".into();
    cluster.release(RELEASE, &without_pool)?;
    let status =
        cluster.await_states(&["down", "failed", "failed", "failed", "failed", "failed"])?;
    mentions(&entry_of(&status, 1)["reason"], "has no pool")?;
    soon("the earlier pool", || {
        mentions(cluster.node(1).read(CONFIG), "1048576:7208960")
    })
}

/// Each node's last rollout lasts at least from its start to the restart of its shim.
fn require_one_canary_and_batches(cluster: &Cluster) -> Result<()> {
    let last = |number, job| cluster.node(number).times_of(job).pop().unwrap_or_default();
    let mut spans = Vec::from_iter(
        (1..6).map(|number| last(number, ROLLOUT)..=last(number, "restart cri-shim.service")),
    );
    spans.sort_by_key(|span| *span.start());
    ensure!(spans.iter().all(|span| !span.is_empty()), "{spans:?}");
    ensure!(
        spans[0].end() + 1000 < *spans[1].start(),
        "the canary was not watched: {spans:?}"
    );
    for span in &spans {
        let at_once = spans
            .iter()
            .filter(|other| other.contains(span.start()))
            .count();
        ensure!(at_once <= 2, "a batch was too large: {spans:?}");
    }
    Ok(())
}

//! The Helm chart on a real control plane. Each test has a cluster of its own, with stand-in nodes.

mod door;
mod install;
mod manifests;
mod old_chart;
mod outage;
mod policy;
mod proof;
mod releases;
mod upgrade;
mod values;

use std::process::ExitCode;
use std::thread;

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::{self, Cluster, Node, NodeSetup, PATIENCE};
use cri_shim_integration::wait;
use libtest_mimic::{Arguments, Trial};
use serde_json::{Value, json};

const RELEASE: &str = "cri-shim";
const VERIFIED: &str = "cri-shim.node-restriction.kubernetes.io/verified";
const NOT_VERIFIED: &str = "not verified to isolate the pods of";
const CONFIG: &str = "/etc/cri-shim/config.toml";
const ROLLOUT: &str = "run cri-shim-rollout.service";

fn main() -> ExitCode {
    cluster::take_over_if_kubelet();
    let trials = vec![
        trial(outage::costs_no_node_its_marks_but_a_bypass_does),
        trial(old_chart::can_be_left_and_gone_back_to),
        trial(install::no_node_stops_another_and_new_ones_are_served_at_once),
        trial(upgrade::a_bad_release_stops_at_its_canary_and_a_good_one_goes_in_batches),
        trial(policy::reaches_every_node_without_a_restart_and_stays),
        trial(door::is_closed_and_starves_nobody),
        trial(releases::share_a_cluster_and_leave_it_clean),
        trial(manifests::get_the_same_answers_from_admission_as_from_the_node),
        trial(proof::names_each_pod_that_is_not_isolated),
        Trial::test("values::are_checked_by_helm", || {
            Ok(values::are_checked_by_helm().map_err(|error| format!("{error:?}"))?)
        }),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial<F>(test: F) -> Trial
where
    F: FnOnce(&mut Cluster) -> Result<()> + Send + 'static,
{
    let name = std::any::type_name::<F>().trim_start_matches("cluster::");
    let run = || {
        let mut cluster = Cluster::start(16).map_err(|error| format!("{error:?}"))?;
        test(&mut cluster).map_err(|error| format!("{error:?}\n{}", cluster.logs()))
    };
    // The cluster takes over its thread's namespaces, and ends with that thread.
    Trial::test(name, move || {
        Ok(thread::spawn(run).join().map_err(|_| "it has panicked")??)
    })
}

fn plain_nodes(count: usize) -> Vec<NodeSetup> {
    vec![NodeSetup::default(); count]
}

fn enforcing(patterns: &[&str]) -> Value {
    json!({"mode": "enforce", "config": {"userns": {"auto_namespaces": patterns}}})
}

fn namespace(name: &str, label: Option<&str>) -> Value {
    let labels = label.map(|label| json!({"cri-shim/userns": label}));
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

/// `more` are further fields of its spec.
fn pod(namespace: &str, name: &str, more: &Value) -> Value {
    let mut spec = json!({"containers": [{"name": "app", "image": "app"}]});
    for (key, value) in more.as_object().into_iter().flatten() {
        spec[key] = value.clone();
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": namespace}, "spec": spec})
}

/// Asks whether a pod may name this node.
fn put(cluster: &Cluster, namespace: &str, node: &str) -> Result<String> {
    let file = cluster.file(pod(namespace, "pinned", &json!({"nodeName": node})))?;
    cluster.kubectl(&[
        "create",
        "--validate=false",
        "--dry-run=server",
        "--filename",
        &file,
    ])
}

/// A node with the policy refuses this pod before it needs an image or a network.
fn run_with_host_pid(node: &Node, namespace: &str, name: &str) -> Result<String> {
    let pod = json!({
        "metadata": {"name": name, "namespace": namespace, "uid": name},
        "linux": {"security_context": {"namespace_options": {"pid": 2}}},
    });
    node.sh(&format!(
        "echo '{pod}' >/tmp/pod.json; crictl --timeout=60s runp /tmp/pod.json"
    ))
}

fn mentions(text: impl ToString, words: &str) -> Result<()> {
    let text = text.to_string();
    ensure!(text.contains(words), "{words:?} is not in: {text}");
    Ok(())
}

/// It succeeds if `outcome` is a failure with these words.
fn is_denied<T>(outcome: Result<T>, words: &str) -> Result<()> {
    match outcome {
        Ok(_) => anyhow::bail!("it was allowed, and not denied with {words:?}"),
        Err(error) => mentions(format!("{error:#}"), words),
    }
}

/// kubectl reads a status before it patches it, which a kubelet never does and so may not.
fn let_kubelets_use_kubectl(cluster: &Cluster) -> Result<()> {
    let resources = "--resource=nodes/status,pods/status";
    cluster.kubectl(&["create", "clusterrole", "status", "--verb=get", resources])?;
    let binding = [
        "create",
        "clusterrolebinding",
        "status",
        "--clusterrole=status",
        "--group=system:nodes",
    ];
    cluster.kubectl(&binding).map(drop)
}

fn soon<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    wait::until(what, PATIENCE, attempt)
}

/// Waits until the Node's labels, annotations and taints have these words, or until they do not.
fn await_mark(cluster: &Cluster, number: usize, words: &str, is_there: bool) -> Result<()> {
    let has_it = |node: &Value| {
        let marks = json!([
            node["metadata"]["labels"],
            node["metadata"]["annotations"],
            node["spec"]
        ]);
        marks.to_string().contains(words)
    };
    let node = format!("node/{}", cluster::node_name(number));
    cluster
        .wait_for(&node, |node| has_it(node) == is_there)
        .map(drop)
}

/// Nothing of ours may ask the API server for anything while nothing changes, but to renew a watch.
fn require_quiet(cluster: &Cluster) -> Result<()> {
    let count = || {
        let requests = cluster.requests()?;
        anyhow::Ok(
            requests
                .iter()
                .filter(|request| request["verb"] != "watch")
                .count(),
        )
    };
    soon("a quiet spell", || {
        let before = count()?;
        // It is longer than two of the manager's rounds.
        thread::sleep(std::time::Duration::from_secs(12));
        let after = count()?;
        ensure!(after == before, "{} requests were made", after - before);
        Ok(())
    })
}

/// The controller has the port after the shim's, since all stand-ins share one network.
fn with_metrics(mut values: Value) -> Value {
    values["metrics"] = json!({"enabled": true});
    values["controller"] = json!({"hostNetwork": true});
    values
}

fn await_metric(line: &str) -> Result<()> {
    use std::io::{Read, Write};
    soon(line, || {
        let mut stream = std::net::TcpStream::connect("127.0.0.1:9747")?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut text = String::new();
        stream.read_to_string(&mut text)?;
        mentions(text, line)
    })
}

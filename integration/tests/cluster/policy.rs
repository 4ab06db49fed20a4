//! Labels and values that a reload can apply, on nodes that reach the API server in different ways.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use cri_shim_integration::cluster::{Cluster, NodeSetup, entry_of};
use serde_json::json;

use crate::{
    CONFIG, RELEASE, ROLLOUT, VERIFIED, await_mark, enforcing, is_denied, mentions, namespace,
    require_quiet, run_with_host_pid, soon,
};

const LABELS: &str = "/var/lib/cri-shim/namespace-labels.json";
/// It gives the kubelet's token through a credential plugin, which counts its runs.
const WITH_PLUGIN: &str = r#"cat >etc/kubernetes/plugin <<'END'
echo >>/var/log/plugin
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "node-2"}}'
END
sed -i 's|"token":"node-2"|"exec":{"apiVersion":"client.authentication.k8s.io/v1","command":"sh","args":["/etc/kubernetes/plugin"]}|' etc/kubernetes/kubeconfig"#;

pub(crate) fn reaches_every_node_without_a_restart_and_stays(cluster: &mut Cluster) -> Result<()> {
    let tunnels = start_proxy()?;
    let plain = NodeSetup::default;
    cluster.add_nodes([
        plain().edited_by(
            "printf 'HTTPS_PROXY=http://127.0.0.1:1\\nNO_PROXY=127.0.0.0/8\\n' >etc/environment",
        ),
        plain().edited_by("echo HTTPS_PROXY=http://127.0.0.1:3128 >etc/environment"),
        plain().edited_by(WITH_PLUGIN),
        plain().label("size", "big"),
        plain(),
    ])?;
    cluster.release(RELEASE, &json!({"rollout": {"batch": "100%"}}))?;
    cluster.await_states(&["ready"; 5])?;
    ensure!(
        tunnels.load(Ordering::Relaxed) > 0,
        "the proxy was not used"
    );
    let restarts = || {
        Vec::from_iter(cluster.nodes().map(|node| {
            node.read("/var/log/systemctl").matches("start").count() + node.times_of(ROLLOUT).len()
        }))
    };
    let at_first = restarts();

    cluster.create(&namespace("shop", Some("enforce")))?;
    for (number, node) in cluster.nodes().enumerate() {
        let name = format!("pod-{number}");
        is_denied(
            run_with_host_pid(node, "shop", &name),
            "shares the node's PID namespace",
        )?;
        cluster.await_events("shop", &name, "Refused")?;
        node.await_text(LABELS, "\"shop\": \"enforce\"")?;
    }
    let runs = cluster.node(2).read("/var/log/plugin").len();
    is_denied(
        run_with_host_pid(cluster.node(2), "shop", "another"),
        "PID namespace",
    )?;
    cluster.await_events("shop", "another", "Refused")?;
    ensure!(
        cluster.node(2).read("/var/log/plugin").len() == runs,
        "an Event has run the plugin"
    );
    cluster.kubectl(&[
        "label",
        "--overwrite",
        "namespace/shop",
        "cri-shim/userns=audit",
    ])?;
    for node in cluster.nodes() {
        node.await_text(LABELS, "\"shop\": \"audit\"")?;
    }

    let mut values = enforcing(&["tenant-*"]);
    values["pools"] = json!([{"name": "big", "nodeSelector": {"size": "big"}, "config": {"userns": {"ids_per_pod": 131_072}}}]);
    cluster.release(RELEASE, &values)?;
    let status = cluster.await_states(&["ready"; 5])?;
    for (number, node) in cluster.nodes().enumerate() {
        is_denied(run_with_host_pid(node, "tenant-a", "pod"), "PID namespace")?;
        mentions(
            &entry_of(&status, number)["policy"],
            "enforce, for tenant-*",
        )?;
        ensure!(node.read(CONFIG).contains("ids_per_pod = 131072") == (number == 3));
    }
    ensure!(entry_of(&status, 3)["pool"] == "big");
    cluster.kubectl(&["label", "node/node-4", "size=big"])?;
    cluster.node(4).await_text(CONFIG, "ids_per_pod = 131072")?;

    let node = cluster.node(0);
    let file = node.read(CONFIG);
    let empty = format!("sed -i 's/^auto_namespaces.*/auto_namespaces = []/' {CONFIG}");
    for by_hand in [
        format!("{empty}; systemctl reload cri-shim.service"),
        format!(
            "cp {CONFIG} /tmp; {empty}; systemctl reload cri-shim.service; sleep 1; cp /tmp/config.toml {CONFIG}"
        ),
        format!("rm {CONFIG}"),
    ] {
        node.sh(&by_hand)?;
        soon("the file to be put back", || {
            ensure!(node.read(CONFIG) == file);
            mentions(node.sh("cri-shim status")?, "enforce, for tenant-*")
        })?;
    }
    cluster.kubectl(&["label", "node/node-0", &format!("{VERIFIED}-")])?;
    await_mark(cluster, 0, VERIFIED, true)?;

    values["mode"] = "audit".into();
    cluster.release(RELEASE, &values)?;
    cluster.await_states(&["ready"; 5])?;
    for node in cluster.nodes() {
        mentions(node.sh("cri-shim status")?, "audit, for tenant-*")?;
    }
    ensure!(
        restarts() == at_first,
        "a change of policy has restarted something"
    );
    require_quiet(cluster)
}

/// An HTTP proxy that leads only to the API server. Returns its count of tunnels.
fn start_proxy() -> Result<Arc<AtomicUsize>> {
    let listener = TcpListener::bind("127.0.0.1:3128")?;
    let tunnels = Arc::<AtomicUsize>::default();
    let counted = Arc::clone(&tunnels);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            counted.fetch_add(1, Ordering::Relaxed);
            thread::spawn(move || tunnel(client));
        }
    });
    Ok(tunnels)
}

fn tunnel(mut client: TcpStream) -> io::Result<u64> {
    let head = BufReader::new(&client).lines().map_while(Result::ok);
    head.take_while(|line| !line.is_empty()).for_each(drop);
    let mut server = TcpStream::connect("127.0.0.1:6443")?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    let mut from_client = client.try_clone()?;
    let mut to_server = server.try_clone()?;
    thread::spawn(move || io::copy(&mut from_client, &mut to_server));
    io::copy(&mut server, &mut client)
}

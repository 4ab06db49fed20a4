//! A real API server in the node, with claims that the test allocates in a scheduler's place.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Node, Service};
use crate::tools::{kubernetes, on_path};
use crate::wait;

pub const DRIVER: &str = "gpu.example.com";
const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";

/// Returns etcd and the API server once claims can be made. `kubeconfig` is in the node's directory.
pub fn start(node: &Node) -> Result<[Service; 2]> {
    let server = json!({"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true});
    let kubeconfig = json!({
        "clusters": [{"name": "node", "cluster": server}],
        "users": [{"name": "node", "user": {"token": "node"}}],
        "contexts": [{"name": "node", "context": {"cluster": "node", "user": "node"}}],
        "current-context": "node",
    });
    fs::write(node.path("kubeconfig"), kubeconfig.to_string())?;
    fs::write(node.path("tokens"), "node,node,1,system:masters")?;
    let openssl = on_path("openssl").context("openssl is not on PATH: install it")?;
    node.run(&openssl, &["genrsa", "-out", "signing.key", "2048"])?;

    // Its default addresses are on the node's own loopback.
    let etcd = node.spawn(&kubernetes::etcd()?, &["--data-dir=etcd"])?;
    let args = [
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certificates",
        "--token-auth-file=tokens",
        "--disable-admission-plugins=ServiceAccount",
        "--service-account-issuer=https://node.test",
        "--service-account-key-file=signing.key",
        "--service-account-signing-key-file=signing.key",
    ];
    let server = node.spawn(&kubernetes::api_server()?, &args)?;
    let ready = wait::until("the API server", Duration::from_secs(300), || {
        kubectl(node, &["get", "--raw=/api/v1/namespaces/default"])?;
        kubectl(node, &["get", "--raw", CLAIMS])
    });
    ready.with_context(|| server.output())?;
    Ok([etcd, server])
}

/// Allocates one device to each request. Returns the claim as `cri-shim/claims` names it.
pub fn allocate(node: &Node, name: &str, devices: &[(&str, &str)]) -> Result<String> {
    let (mut requests, mut results) = (Vec::new(), Vec::new());
    for (request, device) in devices {
        requests.push(json!({"name": request, "exactly": {"deviceClassName": "gpu"}}));
        results
            .push(json!({"request": request, "driver": DRIVER, "pool": "node", "device": device}));
    }
    let claim = json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": requests}},
    });
    let mut claim = send(node, "create", CLAIMS, &claim)?;
    claim["status"] = json!({"allocation": {"devices": {"results": results}}});
    send(node, "replace", &format!("{CLAIMS}/{name}/status"), &claim)?;
    let uid = claim["metadata"]["uid"].as_str().context("no UID")?;
    Ok(format!("{DRIVER}/{name}/{uid}"))
}

/// `verb` is `create` or `replace`. Returns the object as it is afterwards.
pub fn send(node: &Node, verb: &str, path: &str, object: &Value) -> Result<Value> {
    fs::write(node.path("object.json"), object.to_string())?;
    let args = [
        verb,
        "--raw",
        path,
        "--validate=false",
        "--filename=object.json",
    ];
    Ok(kubectl(node, &args)?.parse()?)
}

pub fn kubectl(node: &Node, args: &[&str]) -> Result<String> {
    let common = ["--kubeconfig=kubeconfig", "--cache-dir=kubectl"];
    node.run(&kubernetes::kubectl()?, &[&common, args].concat())
}

//! A one-node cluster: etcd and the API server beside QEMU, the kubelet in the guest.
//!
//! Unless a check starts them, there is no scheduler and no controller, so a pod names its node.

use std::ops::Deref;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::machine::{GUEST_ADDRESS, OUTSIDE_ADDRESS};
use super::node::IMAGE;
use super::{Guest, Handler, PATIENCE};
use crate::confine;
use crate::control_plane::{ControlPlane, kubeconfig};

const NODE: &str = "guest";

/// A running control plane that the guest's kubelet has joined.
pub struct Cluster(ControlPlane);

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.0
    }
}

impl Cluster {
    /// Call it on the thread that booted `guest`, which has `kubelet` among its extra programs.
    pub fn start(guest: &Guest) -> Result<Self> {
        // The API server dials the node's address, and so reaches the port that QEMU forwards.
        let route = ["route", "add", "local", GUEST_ADDRESS, "dev", "lo"];
        confine::ip(&[&route[..], &["src", "127.0.0.1"]].concat())?;
        let dir = guest.scratch().join("cluster");
        let cluster = Self(ControlPlane::start(dir, OUTSIDE_ADDRESS, &[NODE.into()])?);
        let joined = cluster.join(guest);
        joined.with_context(|| format!("cannot start the cluster\n{}", cluster.logs()))?;
        Ok(cluster)
    }

    fn join(&self, guest: &Guest) -> Result<()> {
        for handler in Handler::ALL {
            self.create(&json!({
                "apiVersion": "node.k8s.io/v1",
                "kind": "RuntimeClass",
                "metadata": {"name": handler.name()},
                "handler": handler.name(),
            }))?;
        }
        guest.write("/etc/kubernetes/ca.crt", &self.authority()?)?;
        guest.write(
            "/etc/kubernetes/kubeconfig",
            &kubeconfig(OUTSIDE_ADDRESS, "ca.crt", NODE).to_string(),
        )?;
        guest.run(&["systemctl", "start", "kubelet"])?;
        self.wait_for_node(Self::is_ready).map(drop)
    }

    /// Whether a node or pod has the condition Ready.
    pub fn is_ready(object: &Value) -> bool {
        let conditions = object["status"]["conditions"].as_array();
        let ready = |c: &Value| c["type"] == "Ready" && c["status"] == "True";
        conditions.is_some_and(|all| all.iter().any(ready))
    }

    /// The manifest of a pod on the guest, with one idle container called `app`.
    pub fn pod(name: &str, handler: Handler) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "nodeName": NODE,
                "runtimeClassName": handler.name(),
                "dnsPolicy": "Default",
                "containers": [{"name": "app", "image": IMAGE}],
            },
        })
    }

    /// Makes a claim and the volume with this `spec`, and binds them as a controller would.
    pub fn bind_claim(&self, name: &str, mut spec: Value) -> Result<()> {
        let create = |kind: &str, spec: Value| {
            self.create(&json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}))
        };
        let (size, modes) = (json!({"storage": "1Mi"}), json!(["ReadWriteOnce"]));
        create(
            "PersistentVolumeClaim",
            json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name}),
        )?;
        // Without a capacity here, the kubelet tries for ever to grow the volume.
        let bound = json!({"status": {"phase": "Bound", "accessModes": modes, "capacity": size}});
        let uid = self.kubectl(&[
            "patch",
            &format!("pvc/{name}"),
            "--subresource=status",
            &format!("--patch={bound}"),
            "--output=jsonpath={.metadata.uid}",
        ])?;
        (spec["accessModes"], spec["capacity"]) = (modes, size);
        spec["claimRef"] = json!({"namespace": "default", "name": name, "uid": uid});
        create("PersistentVolume", spec)
    }

    /// Returns the node once it is as `wanted`.
    pub fn wait_for_node(&self, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        self.wait_for(&format!("node/{NODE}"), wanted)
    }

    /// Returns when the kubelet has confirmed that the pod's containers are gone.
    pub fn delete_pod(&self, name: &str) -> Result<()> {
        let timeout = format!("--timeout={}s", PATIENCE.as_secs());
        self.kubectl(&["delete", "pod", &timeout, name]).map(drop)
    }
}

//! A one-node cluster: etcd and the API server beside QEMU, the kubelet in the guest.
//!
//! Unless a check starts them, there is no scheduler and no controller, so a pod names its node.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::confine::{self, Daemon, tethered};
use super::machine::{GUEST_ADDRESS, OUTSIDE_ADDRESS};
use super::node::IMAGE;
use super::{Guest, Handler, PATIENCE};
use crate::process::Run;
use crate::tools::{kubernetes, on_path};
use crate::wait;

const NODE: &str = "guest";
/// No secret: the API server listens in the test's own network namespace.
const TOKEN: &str = "test";
/// The API server makes it, and puts the authority that signed it in the same file.
const AUTHORITY: &str = "certificates/apiserver.crt";

/// A running control plane that the guest's kubelet has joined.
pub struct Cluster {
    dir: PathBuf,
    kubectl: PathBuf,
    api_server: Daemon,
    etcd: Daemon,
}

impl Cluster {
    /// Call it on the thread that booted `guest`, which has `kubelet` among its extra programs.
    pub fn start(guest: &Guest) -> Result<Self> {
        let dir = guest.scratch().join("cluster");
        fs::create_dir(&dir)?;
        fs::write(dir.join("kubeconfig"), kubeconfig("127.0.0.1", AUTHORITY))?;
        // The API server dials the node's address, and so reaches the port that QEMU forwards.
        let route = ["route", "add", "local", GUEST_ADDRESS, "dev", "lo"];
        confine::ip(&[&route[..], &["src", "127.0.0.1"]].concat())?;
        let cluster = Self {
            kubectl: kubernetes::kubectl()?,
            etcd: start_etcd(&dir)?,
            api_server: start_api_server(&dir)?,
            dir,
        };
        let joined = cluster.join(guest);
        joined.with_context(|| format!("cannot start the cluster\n{}", cluster.logs()))?;
        Ok(cluster)
    }

    fn join(&self, guest: &Guest) -> Result<()> {
        wait::until("the API server", PATIENCE, || {
            self.kubectl(&["get", "--raw", "/readyz"])?;
            self.kubectl(&["get", "namespace", "default"])
        })?;
        for handler in Handler::ALL {
            self.create(&json!({
                "apiVersion": "node.k8s.io/v1",
                "kind": "RuntimeClass",
                "metadata": {"name": handler.name()},
                "handler": handler.name(),
            }))?;
        }
        let authority = fs::read_to_string(self.dir.join(AUTHORITY))?;
        guest.write("/etc/kubernetes/ca.crt", &authority)?;
        guest.write(
            "/etc/kubernetes/kubeconfig",
            &kubeconfig(OUTSIDE_ADDRESS, "ca.crt"),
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

    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        Command::new(&self.kubectl)
            .args(["--kubeconfig=kubeconfig", "--cache-dir=cache"])
            .args(args)
            .current_dir(&self.dir)
            .read()
    }

    /// Runs helm on the release `cri-shim`, in the namespace of that name.
    pub fn helm(&self, args: &[&str]) -> Result<String> {
        let mut helm = Command::new(kubernetes::helm()?);
        helm.args(["--kubeconfig=kubeconfig", "--namespace=cri-shim"])
            .args(args);
        helm.env("HOME", &self.dir).current_dir(&self.dir).read()
    }

    /// What a DaemonSet needs. They run until the result is dropped.
    pub fn start_controllers(&self) -> Result<impl Sized + use<>> {
        let [manager, scheduler] = kubernetes::controllers()?;
        let start = |program: PathBuf, args: &[&str]| {
            let log = self
                .dir
                .join(program.file_name().unwrap_or_default())
                .with_extension("log");
            let common = [
                "--kubeconfig=kubeconfig",
                "--leader-elect=false",
                "--secure-port=0",
            ];
            Daemon::spawn_quiet(
                tethered(program)
                    .args(common)
                    .args(args)
                    .current_dir(&self.dir),
                log,
            )
        };
        let controllers = "--controllers=daemonset-controller,garbage-collector-controller,root-ca-certificate-publisher-controller";
        Ok([
            start(
                manager,
                &[controllers, &format!("--root-ca-file={AUTHORITY}")],
            )?,
            start(scheduler, &[])?,
        ])
    }

    pub fn create(&self, object: &Value) -> Result<()> {
        fs::write(self.dir.join("object.json"), object.to_string())?;
        // Validation would download the whole API schema each time.
        self.kubectl(&["create", "--validate=false", "--filename=object.json"])
            .map(drop)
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

    /// Returns `kind/name` once it is as `wanted`. After a timeout, the error shows its status.
    pub fn wait_for(&self, object: &str, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        wait::until(object, PATIENCE, || {
            let found: Value = self.kubectl(&["get", "--output=json", object])?.parse()?;
            ensure!(wanted(&found), "its status is {:#}", found["status"]);
            Ok(found)
        })
    }

    /// The messages of a pod's Events with this reason, once there is one.
    pub fn await_events(&self, namespace: &str, pod: &str, reason: &str) -> Result<Vec<String>> {
        let selector = format!("--field-selector=involvedObject.name={pod},reason={reason}");
        wait::until(reason, PATIENCE, || {
            let messages = self.kubectl(&[
                "get",
                "events",
                "--namespace",
                namespace,
                &selector,
                r#"--output=jsonpath={range .items[*]}{.message}{"\n"}{end}"#,
            ])?;
            ensure!(!messages.is_empty(), "there is no such Event");
            Ok(messages.lines().map(Into::into).collect())
        })
    }

    /// Returns when the kubelet has confirmed that the pod's containers are gone.
    pub fn delete_pod(&self, name: &str) -> Result<()> {
        let timeout = format!("--timeout={}s", PATIENCE.as_secs());
        self.kubectl(&["delete", "pod", &timeout, name]).map(drop)
    }

    fn logs(&self) -> String {
        self.etcd.log_tail() + &self.api_server.log_tail()
    }
}

fn start_etcd(dir: &Path) -> Result<Daemon> {
    let mut etcd = tethered(kubernetes::etcd()?);
    etcd.args([
        "--data-dir=etcd",
        "--listen-client-urls=http://127.0.0.1:2379",
        "--advertise-client-urls=http://127.0.0.1:2379",
    ]);
    Daemon::spawn_quiet(etcd.current_dir(dir), dir.join("etcd.log"))
}

fn start_api_server(dir: &Path) -> Result<Daemon> {
    fs::write(dir.join("tokens"), format!("{TOKEN},test,1,system:masters"))?;
    Command::new(on_path("openssl").context("openssl is not on PATH: install it")?)
        .args(["genrsa", "-out", "accounts.key", "2048"])
        .current_dir(dir)
        .read()?;
    let mut server = tethered(kubernetes::api_server()?);
    server.args([
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        &format!("--advertise-address={OUTSIDE_ADDRESS}"),
        "--cert-dir=certificates",
        "--token-auth-file=tokens",
        "--authorization-mode=RBAC",
        "--allow-privileged",
        "--service-account-issuer=https://cluster.test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--kubelet-preferred-address-types=InternalIP",
        // No controller would create the service account that it demands.
        "--disable-admission-plugins=ServiceAccount",
    ]);
    Daemon::spawn_quiet(server.current_dir(dir), dir.join("kube-apiserver.log"))
}

/// `authority` is relative to the kubeconfig's directory.
fn kubeconfig(host: &str, authority: &str) -> String {
    let server =
        json!({"server": format!("https://{host}:6443"), "certificate-authority": authority});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    })
    .to_string()
}

//! A real control plane in the calling thread's own network namespace, with kubectl and helm.
//!
//! As in a real cluster, each kubelet has an identity of its own, and NodeRestriction is on.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::confine::{Daemon, tethered};
use crate::process::Run;
use crate::tools::{kubernetes, on_path};
use crate::wait;

/// Each user's token is its name. That is no secret, since only the test can reach the server.
pub const ADMIN: &str = "admin";
/// It has no right until a test grants one.
pub const TENANT: &str = "tenant";
/// The API server makes it, and puts the authority that signed it in the same file.
const AUTHORITY: &str = "certificates/apiserver.crt";
const PATIENCE: Duration = Duration::from_secs(300);
/// Those that the chart's objects need.
const CONTROLLERS: [&str; 7] = [
    "daemonset-controller",
    "deployment-controller",
    "garbage-collector-controller",
    "namespace-controller",
    "replicaset-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
];

pub struct ControlPlane {
    dir: PathBuf,
    address: String,
    kubectl: PathBuf,
    files_written: AtomicU32,
    api_server: Mutex<Option<Daemon>>,
    etcd: Daemon,
}

impl ControlPlane {
    /// Others reach it at `address`. The kubelets of `nodes` may join.
    pub(crate) fn start(dir: PathBuf, address: &str, nodes: &[String]) -> Result<Self> {
        fs::create_dir(&dir)?;
        let mut tokens = format!("{ADMIN},{ADMIN},0,system:masters\n{TENANT},{TENANT},1\n");
        for node in nodes {
            tokens += &format!("{node},system:node:{node},{node},system:nodes\n");
        }
        fs::write(dir.join("tokens"), tokens)?;
        let requests = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["ResponseStarted", "ResponseComplete"],
            "rules": [{"level": "Metadata", "userGroups": ["system:nodes", "system:serviceaccounts"]}],
        });
        fs::write(dir.join("audit.json"), requests.to_string())?;
        fs::write(
            dir.join("kubeconfig"),
            kubeconfig("127.0.0.1", AUTHORITY, ADMIN).to_string(),
        )?;
        Command::new(on_path("openssl").context("openssl is not on PATH: install it")?)
            .args(["genrsa", "-out", "accounts.key", "2048"])
            .current_dir(&dir)
            .read()?;
        let mut etcd = tethered(kubernetes::etcd()?);
        etcd.args([
            "--data-dir=etcd",
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
        ]);
        let plane = Self {
            address: address.into(),
            kubectl: kubernetes::kubectl()?,
            files_written: AtomicU32::new(0),
            api_server: Mutex::default(),
            etcd: Daemon::spawn_quiet(etcd.current_dir(&dir), dir.join("etcd.log"))?,
            dir,
        };
        plane.start_api_server()?;
        Ok(plane)
    }

    pub fn start_api_server(&self) -> Result<()> {
        let mut server = tethered(kubernetes::api_server()?);
        server.args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            &format!("--advertise-address={}", self.address),
            "--endpoint-reconciler-type=none",
            "--cert-dir=certificates",
            "--token-auth-file=tokens",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            "--service-account-issuer=https://cluster.test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-admission-plugins=NodeRestriction",
            // No controller runs that would make each namespace's service account, or lift the
            // taint of a node that has become Ready.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            "--audit-policy-file=audit.json",
            "--audit-log-path=requests.log",
        ]);
        let log = self.dir.join("kube-apiserver.log");
        self.replace_api_server(Some(Daemon::spawn_quiet(
            server.current_dir(&self.dir),
            log,
        )?))?;
        let ready = wait::until("the API server", PATIENCE, || {
            self.kubectl(&["get", "--raw", "/readyz"])?;
            self.kubectl(&["get", "--raw", "/api/v1/namespaces/default"])
        });
        ready.map(drop).with_context(|| self.logs())
    }

    /// `kill -9`.
    pub fn stop_api_server(&self) -> Result<()> {
        self.replace_api_server(None)
    }

    fn replace_api_server(&self, server: Option<Daemon>) -> Result<()> {
        *self
            .api_server
            .lock()
            .map_err(|_| anyhow!("a thread has panicked"))? = server;
        Ok(())
    }

    /// The controller manager and the scheduler run until the result is dropped.
    pub fn start_controllers(&self) -> Result<Controllers> {
        let [manager, scheduler] = kubernetes::controllers()?;
        let start = |program: PathBuf, args: &[&str]| {
            let log = self.dir.join(program.file_name().unwrap_or_default());
            let common = [
                "--kubeconfig=kubeconfig",
                "--leader-elect=false",
                "--secure-port=0",
            ];
            let mut command = tethered(program);
            command.args(common).args(args).current_dir(&self.dir);
            Daemon::spawn_quiet(&mut command, log.with_extension("log"))
        };
        let controllers = format!("--controllers={}", CONTROLLERS.join(","));
        Ok(Controllers {
            _manager: start(
                manager,
                &[&controllers, &format!("--root-ca-file={AUTHORITY}")],
            )?,
            _scheduler: start(scheduler, &[])?,
        })
    }

    /// That of [`ADMIN`].
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    pub fn authority(&self) -> Result<String> {
        Ok(fs::read_to_string(self.dir.join(AUTHORITY))?)
    }

    pub fn kubectl_command(&self) -> Command {
        let mut kubectl = Command::new(&self.kubectl);
        kubectl.args(["--kubeconfig=kubeconfig", "--cache-dir=cache"]);
        kubectl.current_dir(&self.dir);
        kubectl
    }

    pub fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.kubectl_command().args(args).read()
    }

    /// It runs in the namespace `cri-shim`, unless `args` name another.
    pub fn helm(&self, args: &[&str]) -> Result<String> {
        let mut helm = Command::new(kubernetes::helm()?);
        helm.args(["--kubeconfig=kubeconfig", "--namespace=cri-shim"]);
        helm.args(args)
            .env("HOME", &self.dir)
            .current_dir(&self.dir)
            .read()
    }

    /// Returns the path of a new file with this content.
    pub fn file(&self, content: impl ToString) -> Result<String> {
        let number = self.files_written.fetch_add(1, Ordering::Relaxed);
        let file = self.dir.join(format!("file-{number}"));
        fs::write(&file, content.to_string())?;
        Ok(file.display().to_string())
    }

    pub fn create(&self, object: &Value) -> Result<()> {
        // Validation would download the whole API schema each time.
        let args = [
            "create",
            "--validate=false",
            "--filename",
            &self.file(object)?,
        ];
        self.kubectl(&args).map(drop)
    }

    /// `object` is as in `node/a`, and may be followed by flags.
    pub fn get(&self, object: &str) -> Result<Value> {
        let mut get = self.kubectl_command();
        Ok(get
            .args(["get", "--output=json"])
            .args(object.split(' '))
            .read()?
            .parse()?)
    }

    /// Returns the object once it is as `wanted`. After a timeout, the error shows it.
    pub fn wait_for(&self, object: &str, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        wait::until(object, PATIENCE, || {
            let found = self.get(object)?;
            ensure!(wanted(&found), "it is {found:#}");
            Ok(found)
        })
    }

    /// The messages of an object's Events with this reason, once there is one.
    pub fn await_events(&self, namespace: &str, name: &str, reason: &str) -> Result<Vec<String>> {
        let selector = format!("--field-selector=involvedObject.name={name},reason={reason}");
        let messages = |events: &Value| {
            let events = events["items"].as_array().into_iter().flatten();
            Vec::from_iter(events.filter_map(|event| event["message"].as_str().map(String::from)))
        };
        let events = format!("events --namespace={namespace} {selector}");
        Ok(messages(&self.wait_for(&events, |events| {
            !messages(events).is_empty()
        })?))
    }

    /// Every request of a kubelet's or a service account's so far, as the audit log has it.
    pub fn requests(&self) -> Result<Vec<Value>> {
        let log = fs::read_to_string(self.dir.join("requests.log"))?;
        // The last line may be unfinished.
        Ok(log.lines().filter_map(|line| line.parse().ok()).collect())
    }

    pub(crate) fn logs(&self) -> String {
        self.etcd.log_tail() + &crate::confine::tail(&self.dir.join("kube-apiserver.log"))
    }
}

pub struct Controllers {
    _manager: Daemon,
    _scheduler: Daemon,
}

/// `authority` is relative to the kubeconfig's directory.
pub fn kubeconfig(host: &str, authority: &str, token: &str) -> Value {
    let server =
        json!({"server": format!("https://{host}:6443"), "certificate-authority": authority});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    })
}

/// The chart of this source tree.
pub fn chart() -> String {
    crate::workspace::root()
        .join("packaging/helm/cri-shim")
        .display()
        .to_string()
}

//! One stand-in node: its files, its namespaces, and its Node object.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::PATIENCE;
use crate::confine::{self, Daemon, tethered};
use crate::control_plane::{ControlPlane, kubeconfig};
use crate::process::Run;
use crate::tools::{self, Containerd};
use crate::{wait, workspace};

const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin";
const FILES: [(&str, &str); 6] = [
    ("etc/os-release", "ID=debian\n"),
    ("etc/environment", ""),
    (
        "etc/containerd/config.toml",
        "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\ndisable_apparmor = true\n\
         [plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc]\nruntime_type = \"io.containerd.runc.v2\"\n",
    ),
    (
        "etc/systemd/system/containerd.service",
        "[Service]\nExecStart=/usr/local/bin/containerd\nKillMode=process\n",
    ),
    (
        "etc/systemd/system/kubelet.service",
        "[Service]\nExecStart=/usr/local/bin/kubelet --config=/etc/kubernetes/kubelet.yaml --kubeconfig=/etc/kubernetes/kubeconfig\n",
    ),
    (
        "etc/kubernetes/kubelet.yaml",
        "containerRuntimeEndpoint: unix:///run/containerd/containerd.sock\n",
    ),
];

/// How a node differs from a plain one.
#[derive(Clone, Default)]
pub struct NodeSetup {
    labels: BTreeMap<String, String>,
    taints: Vec<String>,
    has_containerd_1_6: bool,
    /// It runs in the node's root directory before the boot.
    script: String,
}

impl NodeSetup {
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    pub fn taint(mut self, key: &str) -> Self {
        self.taints.push(key.into());
        self
    }

    pub fn with_containerd_1_6(mut self) -> Self {
        self.has_containerd_1_6 = true;
        self
    }

    /// The script's paths must be relative.
    pub fn edited_by(mut self, script: &str) -> Self {
        self.script = script.into();
        self
    }
}

pub struct Node {
    entrance: Entrance,
    /// Its end is that of every process of the node.
    first_process: Option<Daemon>,
}

/// The way into a node, for any thread.
#[derive(Clone)]
pub(super) struct Entrance {
    pub(super) root: PathBuf,
    init_pid: u32,
}

impl Entrance {
    /// The command dies with the process that is started for it.
    pub(super) fn command(&self) -> Command {
        let mut command = tethered("nsenter");
        command.env_clear().env("PATH", PATH);
        command.arg(format!("--target={}", self.init_pid));
        command.args([
            "--mount",
            "--pid",
            "--root",
            "--wd",
            "setpriv",
            "--pdeathsig=KILL",
        ]);
        command
    }
}

impl Node {
    pub(super) fn boot(
        scratch: &Path,
        name: &str,
        setup: &NodeSetup,
        plane: &ControlPlane,
    ) -> Result<Self> {
        let root = scratch.join(name);
        lay_out(&root, name, plane)?;
        Command::new("sh")
            .args(["-ec", &setup.script])
            .current_dir(&root)
            .read()?;
        let line = if setup.has_containerd_1_6 {
            Containerd::V1_6
        } else {
            Containerd::V2
        };
        let programs = [
            ("containerd", line.bin_dir()?.join("containerd")),
            ("runc", tools::oci_runtime()?),
            ("crictl", tools::crictl()?),
            ("kubelet", kubelet_program(scratch)?),
        ];
        let mut boot = tethered("unshare");
        boot.args(["--mount", "--pid", "--fork", "--kill-child"]);
        boot.arg(scripts().join("boot.sh"))
            .arg(&root)
            .arg(scratch.join("images"));
        boot.args(programs.map(|(name, path)| format!("{name}={}", path.display())));
        boot.env_clear().env("PATH", PATH);
        let first_process = Daemon::spawn_quiet(&mut boot, root.join("boot.log"))?;
        let booted = wait::until("the boot", PATIENCE, || {
            Ok(root.join("run/booted").metadata()?)
        });
        booted.with_context(|| first_process.log_tail())?;
        let parent = first_process.id();
        let child = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))?;
        Ok(Self {
            entrance: Entrance {
                root,
                init_pid: child.trim().parse()?,
            },
            first_process: Some(first_process),
        })
    }

    pub(super) fn entrance(&self) -> Entrance {
        self.entrance.clone()
    }

    pub(super) fn power_off(&mut self) {
        self.first_process = None;
    }

    /// Runs a script as the node's root, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.entrance.command().args(["sh", "-ec", script]).read()
    }

    /// It is empty if there is no such file.
    pub fn read(&self, path: &str) -> String {
        let path = self.entrance.root.join(path.trim_start_matches('/'));
        fs::read_to_string(path).unwrap_or_default()
    }

    pub fn await_text(&self, path: &str, words: &str) -> Result<()> {
        wait::until(words, PATIENCE, || {
            let text = self.read(path);
            ensure!(text.contains(words), "{path} has {text}");
            Ok(())
        })
    }

    /// When systemd was asked for `job`, as in "restart kubelet.service", in milliseconds.
    pub fn times_of(&self, job: &str) -> Vec<u64> {
        let log = self.read("/var/log/systemctl");
        let times = log
            .lines()
            .filter_map(|line| line.strip_suffix(job)?.trim().parse().ok());
        times.collect()
    }

    pub(super) fn logs(&self) -> String {
        let root = &self.entrance.root;
        let logs = fs::read_dir(root.join("var/log"))
            .into_iter()
            .flatten()
            .flatten();
        let ours = logs.filter(|log| !log.path().ends_with("containerd.service"));
        let tails: String = ours.map(|log| confine::tail(&log.path())).collect();
        format!(
            "=== {}\n{tails}",
            root.file_name().unwrap_or_default().display()
        )
    }
}

fn scripts() -> PathBuf {
    workspace::root().join("integration/cluster")
}

/// A copy of this program, since a build may replace its file.
fn kubelet_program(scratch: &Path) -> Result<PathBuf> {
    let copy = scratch.join("kubelet");
    if !copy.exists() {
        Command::new("cp")
            .arg(workspace::this_program())
            .arg(&copy)
            .read()?;
    }
    Ok(copy)
}

fn lay_out(root: &Path, name: &str, plane: &ControlPlane) -> Result<()> {
    let credentials = kubeconfig("127.0.0.1", "ca.crt", name).to_string();
    let authority = plane.authority()?;
    let own = [
        ("etc/kubernetes/kubeconfig", credentials.as_str()),
        ("etc/kubernetes/ca.crt", authority.as_str()),
    ];
    for (path, text) in FILES.into_iter().chain(own) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().context("it has no directory")?)?;
        fs::write(path, text)?;
    }
    let bin = root.join("stand-in/local/bin");
    fs::create_dir_all(&bin)?;
    for script in ["systemctl", "systemd-run", "run-pod"] {
        fs::copy(scripts().join(script), bin.join(script))?;
    }
    Ok(())
}

pub(super) fn object(name: &str, setup: &NodeSetup) -> Value {
    let mut labels = setup.labels.clone();
    labels.insert("kubernetes.io/hostname".into(), name.into());
    labels
        .entry("kubernetes.io/os".into())
        .or_insert("linux".into());
    let taints = setup
        .taints
        .iter()
        .map(|key| json!({"key": key, "effect": "NoSchedule"}));
    let room = json!({"cpu": "4", "memory": "8Gi", "pods": "110"});
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": Vec::from_iter(taints)},
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    })
}

//! A real control plane with stand-in nodes, for the chart. See `docs/dev/testing.md`.
//!
//! A stand-in node is a private root directory with a real containerd. The chart's pods, `install`
//! and the shim on it are the real programs too. Only systemd and the kubelet are stand-ins, so no
//! container runs.

mod kubelet;
mod node;
mod pods;

use std::collections::BTreeMap;
use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub use self::kubelet::take_over_if_kubelet;
pub use self::node::{Node, NodeSetup};
use self::pods::PodRunner;
use crate::control_plane::{ControlPlane, Controllers, chart};
use crate::package::PROGRAMS;
use crate::tools::old_releases::OldRelease;
use crate::tools::{self, Containerd, kubernetes};
use crate::{confine, wait, workspace};

/// The limit of every wait. Speed is not tested.
pub const PATIENCE: Duration = Duration::from_secs(240);
/// These tags hold the programs under test, but for one byte. So they take a rollout.
pub const GOOD_IMAGES: [&str; 2] = [env!("CARGO_PKG_VERSION"), "next"];
/// This tag's wrapper starts no container.
pub const BAD_IMAGE: &str = "bad";

pub struct Cluster {
    pods: PodRunner,
    nodes: BTreeMap<String, Node>,
    _controllers: Controllers,
    plane: ControlPlane,
    scratch: PathBuf,
}

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

pub fn provision() -> Result<()> {
    kubernetes::provision_control_plane()?;
    kubernetes::controllers()?;
    kubernetes::helm()?;
    OldRelease::Format2.bin_dir()?;
    OldRelease::Format2.chart()?;
    Containerd::V2.bin_dir()?;
    Containerd::V1_6.bin_dir()?;
    [tools::oci_runtime, tools::crictl, tools::busybox]
        .into_iter()
        .try_for_each(|part| part().map(drop))
}

/// The name of each node that may join.
pub fn node_name(number: usize) -> String {
    format!("node-{number}")
}

impl Cluster {
    /// It moves the calling thread into namespaces of its own, and nothing outlives that thread.
    pub fn start(most_nodes: usize) -> Result<Self> {
        let scratch = confine::private_scratch()?;
        confine::private_network()?;
        make_images(&scratch.join("images"))?;
        let names = Vec::from_iter((0..most_nodes).map(node_name));
        let plane = ControlPlane::start(scratch.join("plane"), "10.0.0.1", &names)?;
        Ok(Self {
            pods: PodRunner::start(&plane)?,
            nodes: BTreeMap::new(),
            _controllers: plane.start_controllers()?,
            plane,
            scratch,
        })
    }

    /// Boots them, with the next free names, and then registers them all at once.
    pub fn add_nodes(&mut self, setups: impl IntoIterator<Item = NodeSetup>) -> Result<()> {
        let mut objects = Vec::new();
        for setup in setups {
            let name = node_name(self.nodes.len());
            let node = Node::boot(&self.scratch, &name, &setup, &self.plane)?;
            self.pods.add_node(&name, node.entrance());
            objects.push(node::object(&name, &setup));
            self.nodes.insert(name, node);
        }
        self.create(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))
    }

    /// Lets the nodes pull the two programs in `dir` under this tag.
    pub fn add_image(&self, tag: &str, dir: &Path) -> Result<()> {
        let image = self.scratch.join("images").join(tag);
        fs::create_dir(&image)?;
        for name in PROGRAMS {
            fs::copy(dir.join(name), image.join(name))?;
        }
        Ok(())
    }

    pub fn node(&self, number: usize) -> &Node {
        &self.nodes[&node_name(number)]
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    /// Pulls its plug, and says of it what the node controller would.
    pub fn kill_node(&mut self, number: usize) -> Result<()> {
        let name = node_name(number);
        self.pods.remove_node(&name);
        self.nodes
            .get_mut(&name)
            .context("there is no such node")?
            .power_off();
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        self.kubectl(&[
            "patch",
            "node",
            &name,
            "--subresource=status",
            "--patch",
            &status.to_string(),
        ])?;
        self.kubectl(&[
            "taint",
            "node",
            &name,
            "node.kubernetes.io/unreachable:NoSchedule",
        ])?;
        // It would do this only after the pod's toleration has run out.
        let selectors = [
            "--selector=app.kubernetes.io/name=cri-shim-controller",
            &format!("--field-selector=spec.nodeName={name}"),
        ];
        self.kubectl(
            &[
                &["delete", "pods", "--all-namespaces", "--wait=false"],
                &selectors[..],
            ]
            .concat(),
        )
        .map(drop)
    }

    /// Installs or upgrades a release, in the namespace of its name, with just these values.
    pub fn release(&self, name: &str, values: &Value) -> Result<()> {
        let quick = self.file(json!({"rollout": {"canarySeconds": 1}}))?;
        let files = ["--values", &quick, "--values", &self.file(values)?];
        let upgrade = [
            "upgrade",
            "--install",
            "--create-namespace",
            "--reset-values",
            "--namespace",
            name,
            name,
            &chart(),
        ];
        self.helm(&[&upgrade[..], &files].concat()).map(drop)
    }

    /// Runs `cri-shim` as an operator would on a laptop. Returns its exit code and its output.
    pub fn cri_shim(&self, args: &[&str]) -> Result<(i32, String)> {
        let mut command = Command::new(workspace::product("cri-shim")?);
        command.env_clear().env("KUBECONFIG", self.kubeconfig());
        let output = command.args(args).output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        Ok((output.status.code().context("it was killed")?, text))
    }

    /// The JSON of `cluster status`.
    pub fn status(&self) -> Result<Value> {
        let (_, text) = self.cri_shim(&["cluster", "status", "--output=json"])?;
        text.parse().context(text)
    }

    /// Waits until the nodes, by their numbers, have these states with the release that owns them.
    pub fn await_states(&self, states: &[&str]) -> Result<Value> {
        wait::until("the nodes' states", PATIENCE, || {
            let status = self.status()?;
            let found =
                Vec::from_iter((0..states.len()).map(|number| &entry_of(&status, number)["state"]));
            ensure!(
                found == states,
                "expected {states:?}: {:#}",
                status["nodes"]
            );
            Ok(status)
        })
    }

    /// The ends of the logs of the chart's pods and of the nodes' units.
    pub fn logs(&self) -> String {
        self.nodes().map(Node::logs).collect::<String>() + &self.pods.faults()
    }
}

/// What the JSON of `cluster status` says of a node, with the release that owns it.
pub fn entry_of(status: &Value, number: usize) -> &Value {
    let mut nodes = status["nodes"].as_array().into_iter().flatten();
    let is_it = |node: &&Value| node["name"] == node_name(number) && node["state"] != "foreign";
    nodes.find(is_it).unwrap_or(&Value::Null)
}

/// An image is a directory with the two programs, and has its tag for a name.
fn make_images(dir: &Path) -> Result<()> {
    let [first, next] = GOOD_IMAGES;
    let wrapper = fs::read(workspace::product("cri-shim-oci")?)?;
    let changed = [&wrapper[..], b"\0"].concat();
    let broken = b"#!/bin/sh\necho it is broken >&2; exit 1\n".to_vec();
    for (tag, wrapper) in [(first, wrapper), (next, changed), (BAD_IMAGE, broken)] {
        fs::create_dir_all(dir.join(tag))?;
        let shim = dir.join(tag).join("cri-shim");
        if tag == first {
            fs::copy(workspace::product("cri-shim")?, shim)?;
        } else {
            fs::hard_link(dir.join(first).join("cri-shim"), shim)?;
        }
        fs::write(dir.join(tag).join("cri-shim-oci"), wrapper)?;
    }
    Ok(())
}

//! Drives a node with the real crictl.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{BUSYBOX, Node, Service};
use crate::spec::{Container, Pod};
use crate::wait;

/// crictl, bound to the runtime's socket or to the shim's.
pub struct Crictl<'a> {
    node: &'a Node,
    socket: PathBuf,
}

/// A running pod sandbox.
pub struct Sandbox {
    pub id: String,
    /// The file with its config, which every CreateContainer repeats.
    pub config: String,
}

impl<'a> Crictl<'a> {
    pub(super) fn new(node: &'a Node, socket: PathBuf) -> Self {
        Self { node, socket }
    }

    fn command(&self, args: &[&str]) -> Command {
        let endpoint = format!("unix://{}", self.socket.display());
        let mut crictl = self.node.command(&self.node.crictl);
        crictl.arg("--config").arg(self.node.path("crictl.yaml"));
        crictl.args(["--runtime-endpoint", &endpoint]);
        crictl.args(["--image-endpoint", &endpoint]);
        crictl.args(["--timeout=60s", "--max-retries=0"]).args(args);
        crictl
    }

    /// Returns crictl's output. An error holds only what it printed, for tests to search.
    pub fn run(&self, args: &[&str]) -> Result<String> {
        let mut crictl = self.command(args);
        crictl.stdin(Stdio::null());
        let output = self.node.enclosure.enter(|| Ok(crictl.output()?))?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|o| String::from_utf8_lossy(o));
        ensure!(output.status.success(), "{stdout}{}", stderr.trim_end());
        Ok(stdout.trim().to_owned())
    }

    pub fn json(&self, args: &[&str]) -> Result<Value> {
        let output = self.run(args)?;
        serde_json::from_str(&output).with_context(|| format!("crictl printed {output:?}"))
    }

    /// Leaves crictl running.
    pub fn spawn(&self, args: &[&str]) -> Result<Service> {
        self.node.leave_running(self.command(args))
    }

    /// Runs `pod` in the Burstable class, under a new uid.
    pub fn run_pod(&self, pod: &Pod) -> Result<Sandbox> {
        let uid = format!("00000000-0000-4000-8000-{:012}", self.node.serial());
        let cgroup = format!("{}/kubepods/burstable/pod{uid}", self.node.cgroup_parent());
        let logs = self.node.path("logs").join(&uid);
        fs::create_dir_all(&logs)?;
        let config = self.write(&pod.json(&uid, &cgroup, &logs))?;
        let id = self.run(&["runp", "--runtime", &pod.handler, &config])?;
        Ok(Sandbox { id, config })
    }

    /// As a kubelet does it: the old sandbox stays until garbage is collected.
    pub fn run_pod_again(&self, old: &Sandbox, edit: impl FnOnce(&mut Value)) -> Result<Sandbox> {
        let mut pod: Value = fs::read_to_string(&old.config)?.parse()?;
        pod["metadata"]["attempt"] = self.node.serial().into();
        edit(&mut pod);
        let config = self.write(&pod)?;
        let id = self.run(&["runp", &config])?;
        Ok(Sandbox { id, config })
    }

    /// Creates a busybox container and returns its id.
    pub fn create(&self, sandbox: &Sandbox, container: &Container) -> Result<String> {
        let config = self.write(&container.json(BUSYBOX))?;
        self.run(&["create", "--no-pull", &sandbox.id, &config, &sandbox.config])
    }

    pub fn start(&self, id: &str) -> Result<()> {
        self.run(&["start", id]).map(drop)
    }

    /// Creates and starts a container, and returns its id.
    pub fn launch_in(&self, sandbox: &Sandbox, container: &Container) -> Result<String> {
        let id = self.create(sandbox, container)?;
        self.start(&id)?;
        Ok(id)
    }

    /// The same, in a new pod.
    pub fn launch(&self, pod: &Pod, container: &Container) -> Result<String> {
        self.launch_in(&self.run_pod(pod)?, container)
    }

    /// Runs a shell script in a container, over the streaming connection.
    pub fn exec(&self, id: &str, script: &str) -> Result<String> {
        self.run(&["exec", id, "/bin/sh", "-c", script])
    }

    /// A container's `ContainerStatus`.
    pub fn status(&self, id: &str) -> Result<Value> {
        Ok(self.json(&["inspect", id])?["status"].take())
    }

    /// Waits until a container has exited, and returns its exit code.
    pub fn await_exit(&self, id: &str) -> Result<i64> {
        wait::until("the container to exit", Duration::from_secs(30), || {
            let status = self.status(id)?;
            ensure!(status["state"] == "CONTAINER_EXITED", "{}", status["state"]);
            status["exitCode"].as_i64().context("no exit code")
        })
    }

    /// A container's main process, as the node numbers it.
    pub fn pid(&self, id: &str) -> Result<u32> {
        let pid = self.json(&["inspect", id])?["info"]["pid"].as_u64();
        Ok(pid
            .filter(|pid| *pid != 0)
            .context("no main process")?
            .try_into()?)
    }

    /// The kernel's file `/proc/<pid>/<name>` for that process, read from outside.
    pub fn proc_file(&self, id: &str, name: &str) -> Result<String> {
        self.node.read(&format!("/proc/{}/{name}", self.pid(id)?))
    }

    /// The CPUs that the kernel lets that process use, as in `0-3`.
    pub fn cpus(&self, id: &str) -> Result<String> {
        self.node.cpus_of(self.pid(id)?)
    }

    /// The host uid of a container's root, and the number of uids that it has.
    pub fn uid_range(&self, id: &str) -> Result<(u32, u32)> {
        let map = self.proc_file(id, "uid_map")?;
        match map.split_whitespace().collect::<Vec<_>>()[..] {
            ["0", first, count] => Ok((first.parse()?, count.parse()?)),
            _ => anyhow::bail!("the uid map is not one range from 0: {map:?}"),
        }
    }

    /// The file with the plan that a container's label names, if it has the label.
    pub fn plan_file(&self, id: &str) -> Result<Option<PathBuf>> {
        let status = self.status(id)?;
        let token = status["labels"]["cri-shim/plan"].as_str();
        Ok(token.map(|token| self.node.run_dir().join(format!("plans/{token}.json"))))
    }

    fn write(&self, config: &Value) -> Result<String> {
        let file = self
            .node
            .path(&format!("requests/{}.json", self.node.serial()));
        fs::write(&file, config.to_string())?;
        Ok(file.display().to_string())
    }
}

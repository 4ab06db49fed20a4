//! A container that crictl runs in the guest, and its limits as the kernel holds them.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use serde_json::Value;

use super::node::IMAGE;
use super::{Guest, Via};
use crate::spec::{Container, Pod};

/// The runtime handlers in the guest's containerd configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handler {
    /// runc itself.
    Plain,
    /// runc behind `cri-shim-oci`.
    Wrapped,
    /// crun behind `cri-shim-oci`.
    WrappedCrun,
}

impl Handler {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Wrapped, Self::WrappedCrun];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "runc",
            Self::Wrapped => "wrapped",
            Self::WrappedCrun => "wrapped-crun",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qos {
    Guaranteed,
    Burstable,
    BestEffort,
}

impl Qos {
    /// As a kubelet with the systemd cgroup driver names it.
    fn cgroup_parent(self, uid: &str) -> String {
        let class = match self {
            Self::Guaranteed => return format!("/kubepods.slice/kubepods-pod{uid}.slice"),
            Self::Burstable => "kubepods-burstable",
            Self::BestEffort => "kubepods-besteffort",
        };
        format!("/kubepods.slice/{class}.slice/{class}-pod{uid}.slice")
    }
}

/// What the kernel enforces on a process, in the kernel's own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// `memory.max`: bytes, or `max`.
    pub memory: String,
    /// `memory.swap.max`: bytes, or `max`.
    pub swap: String,
    /// `Cpus_allowed_list`, such as `2-3`.
    pub cpus: String,
}

impl Limits {
    pub fn of(guest: &Guest, pid: u64) -> Result<Self> {
        let process = ["cgroup", "status"].map(|file| format!("/proc/{pid}/{file}"));
        let process = guest.run(&["cat", &process[0], &process[1]])?;
        let field = |name: &str| {
            let value = process.lines().find_map(|line| line.strip_prefix(name));
            value.with_context(|| format!("no {name} in {process}"))
        };
        let cgroup = format!("/sys/fs/cgroup{}", field("0::")?);
        Ok(Self {
            memory: guest.read(&format!("{cgroup}/memory.max"))?,
            swap: guest.read(&format!("{cgroup}/memory.swap.max"))?,
            cpus: field("Cpus_allowed_list:")?.trim().to_owned(),
        })
    }
}

/// A pod with one running container. Dropping it removes the pod.
pub struct Workload<'a> {
    guest: &'a Guest,
    via: Via,
    pod: String,
    /// The container's id.
    pub id: String,
    /// The container's main process, as the guest numbers it.
    pub pid: u64,
}

impl<'a> Workload<'a> {
    pub fn start(
        guest: &'a Guest,
        via: Via,
        qos: Qos,
        pod: &Pod,
        container: &Container,
    ) -> Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(1);
        let uid = SERIAL.fetch_add(1, Ordering::Relaxed).to_string();
        let dir = format!("/run/workloads/{uid}");
        let [pod_file, file] = ["pod", "container"].map(|name| format!("{dir}/{name}.json"));
        let config = pod.json(&uid, &qos.cgroup_parent(&uid), Path::new(&dir));
        guest.write(&pod_file, &config.to_string())?;
        guest.write(&file, &container.json(IMAGE).to_string())?;

        let mut workload = Self {
            guest,
            via,
            pod: guest.crictl(via, &["runp", "--runtime", &pod.handler, &pod_file])?,
            id: String::new(),
            pid: 0,
        };
        workload.id = guest.crictl(via, &["create", &workload.pod, &file, &pod_file])?;
        guest.crictl(via, &["start", &workload.id])?;
        workload.pid = guest.pid_of(&workload.id)?;
        Ok(workload)
    }

    /// Runs `crictl update` with `flags`, on the socket that created the container.
    pub fn update(&self, flags: &[&str]) -> Result<()> {
        let args = [&["update"], flags, &[&self.id]].concat();
        self.guest.crictl(self.via, &args).map(drop)
    }

    /// Runs a shell script in the container, past the shim.
    pub fn exec(&self, script: &str) -> Result<String> {
        let args = ["exec", "--sync", &self.id, "sh", "-c", script];
        self.guest.crictl(Via::Direct, &args)
    }

    pub fn limits(&self) -> Result<Limits> {
        Limits::of(self.guest, self.pid)
    }
}

impl Drop for Workload<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.guest.crictl(self.via, &["rmp", "--force", &self.pod]) {
            eprintln!("{error:#}");
        }
    }
}

impl Guest {
    /// The main process of a running container, according to the runtime itself.
    pub fn pid_of(&self, container: &str) -> Result<u64> {
        let status: Value = self.crictl(Via::Direct, &["inspect", container])?.parse()?;
        let pid = status["info"]["pid"].as_u64().filter(|pid| *pid > 0);
        pid.with_context(|| format!("the container does not run: {:#}", status["status"]))
    }
}

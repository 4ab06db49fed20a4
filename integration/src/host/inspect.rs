//! Looks into a node: its files, processes and logs.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Node;
use crate::wait;

impl Node {
    /// Runs `work` among the node's mounts. It cannot start threads.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.enclosure.enter(work)
    }

    /// Reads a file as the node sees it. Its `/proc` has the PIDs that the runtime reports.
    pub fn read(&self, path: &str) -> Result<String> {
        let text = self.enclosure.enter(|| Ok(fs::read_to_string(path)?));
        text.with_context(|| format!("cannot read {path} in the node"))
    }

    /// The PIDs of the processes in a container's cgroups, whatever the runtime says of it.
    pub fn processes_of(&self, container_id: &str) -> Result<Vec<u32>> {
        self.enclosure.enter(|| {
            let names = fs::read_dir("/proc")?.flatten().map(|e| e.file_name());
            let pids = names.filter_map(|name| name.to_str()?.parse().ok());
            let belongs = |pid: &u32| {
                fs::read_to_string(format!("/proc/{pid}/cgroup"))
                    .is_ok_and(|cgroups| cgroups.contains(container_id))
            };
            Ok(pids.filter(belongs).collect())
        })
    }

    /// The CPUs that the kernel lets a process use, as in `0-3`.
    pub fn cpus_of(&self, pid: u32) -> Result<String> {
        let status = self.read(&format!("/proc/{pid}/status"))?;
        let mut lines = status.lines();
        let cpus = lines.find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Ok(cpus.context("no Cpus_allowed_list")?.trim().to_owned())
    }

    /// All that the shim has logged.
    pub fn shim_log(&self) -> String {
        fs::read_to_string(self.path("shim.log")).unwrap_or_default()
    }

    /// Waits until the shim has logged `text` this many `times`, over all of its lives.
    pub fn await_log(&self, text: &str, times: usize) -> Result<()> {
        wait::until(text, Duration::from_secs(90), || {
            let seen = self.shim_log().matches(text).count();
            ensure!(seen >= times, "it was logged {seen} times, not {times}");
            Ok(())
        })
    }

    /// The ends of the runtime's and the shim's logs.
    pub fn logs(&self) -> String {
        let tail = |name: &str| {
            let log = fs::read_to_string(self.path(name)).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(15)..];
            format!("--- {name}\n{}\n", tail.join("\n"))
        };
        ["runtime.log", "shim.log"].map(tail).concat()
    }
}

//! The booted guest as a node: swap, network, containerd and the shim under systemd.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use super::agent::Job;
use super::machine::{GUEST_ADDRESS, Hardware, Machine, OUTSIDE_ADDRESS};
use super::{Kernel, PATIENCE, payload};
use crate::confine;
use crate::registry::Registry;
use crate::tools::Containerd;
use crate::wait;

/// Where the packaged socket unit listens.
pub const SHIM_SOCKET: &str = "/run/cri-shim/cri-shim.sock";
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

/// The image that the guest's registry serves for containers.
pub(super) const IMAGE: &str = "registry.test/busybox:1";

const JOURNAL_MARK: &str = "--cursor-file=/run/journal-mark";

/// Which socket a call goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Direct,
    Shim,
}

/// A running node. It ends when it is dropped, or when the thread that booted it does.
pub struct Guest {
    machine: Machine,
    containerd: Mutex<Option<Containerd>>,
    scratch: PathBuf,
    _registry: Registry,
}

impl Guest {
    /// Boots with `extra` programs on the guest's PATH. No runtime is started yet.
    ///
    /// The calling thread moves into mount and network namespaces of its own, for good.
    pub fn boot(extra: &[PathBuf]) -> Result<Self> {
        Self::boot_on(Kernel::default(), extra)
    }

    /// [`Guest::boot`] with a choice of kernel.
    pub fn boot_on(kernel: Kernel, extra: &[PathBuf]) -> Result<Self> {
        super::supported()?;
        let scratch = confine::private_scratch()?;
        let payload = payload::build(extra, &scratch)?;
        let hardware = Hardware::fetch(kernel, &scratch)?;
        confine::private_network()?;
        let registry = Registry::start()?;
        let port = registry.address().port();
        let guest = Self {
            machine: Machine::boot(&hardware, &payload, &scratch)?,
            containerd: Mutex::new(None),
            scratch,
            _registry: registry,
        };
        let set_up = guest.set_up(port);
        set_up.with_context(|| format!("cannot set the guest up\n{}", guest.journal()))?;
        Ok(guest)
    }

    /// What every boot needs. Nothing in the guest starts containerd or the kubelet by itself.
    fn bring_up(&self) -> Result<()> {
        let address = format!("{GUEST_ADDRESS}/24");
        let steps: [&[&str]; _] = [
            &["mount", "-o", "ro", "/dev/vdb", "/usr/local"],
            &["mkswap", "/dev/vdc"],
            &["swapon", "/dev/vdc"],
            &["modprobe", "--all", "virtio_net", "overlay"],
            &["ip", "address", "add", &address, "dev", "eth0"],
            &["ip", "link", "set", "eth0", "up"],
            &["ip", "route", "add", "default", "via", OUTSIDE_ADDRESS],
        ];
        steps
            .into_iter()
            .try_for_each(|step| self.run(step).map(drop))
    }

    /// The root filesystem keeps its files.
    pub fn reboot(&self) -> Result<()> {
        self.machine.agent().reboot()?;
        self.bring_up()
    }

    fn set_up(&self, registry_port: u16) -> Result<()> {
        self.bring_up()?;
        let steps: [&[&str]; _] = [
            &["cp", "-R", "/usr/local/overlay/.", "/"],
            &["useradd", "--system", "kubelet"],
            &["systemctl", "daemon-reload"],
            &["systemctl", "start", "cri-shim.socket"],
        ];
        for step in steps {
            self.run(step)?;
        }
        let registry = format!("\"http://{OUTSIDE_ADDRESS}:{registry_port}\"");
        self.write(
            "/etc/containerd/certs.d/registry.test/hosts.toml",
            &format!("server = {registry}\n[host.{registry}]\n"),
        )
    }

    /// Makes `line` the running containerd. Each line has images and pods of its own.
    pub fn use_containerd(&self, line: Containerd) -> Result<()> {
        let mut running = self
            .containerd
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if *running == Some(line) {
            return Ok(());
        }
        *running = None;
        let directory = payload::directory(line);
        let path = format!("/usr/local/{directory}:/usr/local/bin:/usr/sbin:/usr/bin");
        let settings = format!("LINE={directory}\nPATH={path}\n");
        self.write("/etc/default/containerd", &settings)?;
        self.run(&["systemctl", "restart", "containerd"])?;
        wait::until("containerd to serve CRI", PATIENCE, || {
            self.crictl(Via::Direct, &["version"])
        })?;
        self.crictl(Via::Direct, &["pull", IMAGE])?;
        *running = Some(line);
        Ok(())
    }

    /// Runs a program as root and returns stdout, trimmed. On failure the error holds all output.
    pub fn run(&self, argv: &[&str]) -> Result<String> {
        self.finish(self.start(argv)?)
    }

    /// For a program that goes on until [`Guest::finish`].
    pub fn start(&self, argv: &[&str]) -> Result<Job> {
        self.machine.agent().start(argv, "")
    }

    /// Waits for a job, and returns what [`Guest::run`] would.
    pub fn finish(&self, job: Job) -> Result<String> {
        self.machine.agent().finish(job, PATIENCE)
    }

    /// [`Guest::run`] for a whole test suite or benchmark.
    pub fn run_long(&self, argv: &[&str]) -> Result<String> {
        let job = self.start(argv)?;
        self.machine.agent().finish(job, 6 * PATIENCE)
    }

    pub fn read(&self, path: &str) -> Result<String> {
        self.run(&["cat", path])
    }

    /// Creates a file that only root can read, and the directories above it.
    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        let install = ["install", "-D", "--mode=0400", "/dev/stdin", path];
        let job = self.machine.agent().start(&install, text)?;
        self.finish(job).map(drop)
    }

    /// Tries again only where crictl [`tired_of_waiting`].
    pub fn crictl(&self, via: Via, args: &[&str]) -> Result<String> {
        wait::until("crictl's connection", PATIENCE, || {
            let job = self.start_crictl(via, args);
            match job.and_then(|job| self.finish(job)) {
                Err(error) if tired_of_waiting(&error) => Err(error),
                settled => Ok(settled),
            }
        })?
    }

    /// For a call that goes on until [`Guest::finish`].
    pub fn start_crictl(&self, via: Via, args: &[&str]) -> Result<Job> {
        let socket = match via {
            Via::Direct => CONTAINERD_SOCKET,
            Via::Shim => SHIM_SOCKET,
        };
        let endpoint = format!("--runtime-endpoint=unix://{socket}");
        let timeout = format!("--timeout={}s", PATIENCE.as_secs() / 2);
        self.start(&[&["crictl", &endpoint, &timeout], args].concat())
    }

    /// Makes [`Guest::journal`] begin here.
    pub fn mark_journal(&self) -> Result<()> {
        self.run(&["journalctl", "--sync"])?;
        self.run(&["rm", "-f", "/run/journal-mark"])?;
        self.run(&["journalctl", "--lines=1", JOURNAL_MARK])
            .map(drop)
    }

    /// The journal since the mark, or the console if the guest does not answer.
    pub fn journal(&self) -> String {
        match self.run(&["journalctl", "--no-hostname", JOURNAL_MARK]) {
            Ok(journal) => format!("--- journal\n{journal}\n"),
            Err(error) => format!("--- no journal: {error:#}\n{}", self.machine.logs()),
        }
    }

    /// A directory outside the guest that vanishes with it.
    pub(super) fn scratch(&self) -> &Path {
        &self.scratch
    }
}

/// Whether crictl itself hung up on a connection that was neither refused nor dropped, before it
/// sent its call. It does so after 5 s whatever its `--timeout`, and an emulated service may take
/// longer to start.
pub fn tired_of_waiting(error: &anyhow::Error) -> bool {
    let text = error.to_string();
    text.contains("validate service connection")
        && text.contains("use of closed network connection")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The causes are crictl 1.37's, for a socket that is silent, hangs up, or is closed.
    #[test]
    fn only_a_silent_socket_is_excused() {
        let preface = "error reading server preface";
        let silent = "raw-read unix @->/s.sock: use of closed network connection";
        let dial = "transport: Error while dialing: dial unix /s.sock";
        let connecting = "validate service connection: validate CRI v1 runtime API";
        for (stage, step, cause, excused) in [
            (connecting, preface, silent, true),
            (connecting, preface, "connection reset by peer", false),
            (connecting, dial, "connect: connection refused", false),
            ("creating container", preface, silent, false),
        ] {
            let error = anyhow::anyhow!("{stage}: code = Unavailable desc = {step}: {cause}");
            assert_eq!(tired_of_waiting(&error), excused, "{error}");
        }
    }
}

//! Lays a node out, and starts and stops its runtime and its shim.

use std::ffi::OsStr;
use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::daemon::{Daemon, Slot};
use super::enclosure::Enclosure;
use super::setup::{BUSYBOX, REGISTRY, Runtime, RuntimePaths, Setup, UNTRUSTED_REGISTRY, quoted};
use super::{Crictl, containerd, crio, fixtures, keeper};
use crate::process::Run;
use crate::registry::Registry;
use crate::{tools, wait, workspace};

const STARTUP: Duration = Duration::from_secs(60);

/// A running node. Dropping it removes every trace; during a panic it prints its logs first.
pub struct Node {
    setup: Setup,
    policy: String,
    /// Where another release than the one under test is.
    release: Option<PathBuf>,
    oci_runtime: PathBuf,
    pub(super) crictl: PathBuf,
    serial: AtomicU32,
    // Dropped in this order.
    shim: Slot,
    runtime: Slot,
    _registries: [Registry; 2],
    pub(super) enclosure: Enclosure,
}

impl Node {
    /// Returns once the runtime has the busybox image and the shim listens, with no policy.
    pub fn start(setup: Setup) -> Result<Self> {
        let oci_runtime = if setup.crun {
            tools::crun()?
        } else {
            tools::oci_runtime()?
        };
        let (crictl, busybox) = (tools::crictl()?, tools::busybox()?);
        let enclosure = Enclosure::create()?;
        let oci_runtime = match setup.runtime {
            Runtime::Crio => crio::without_oom_score(&oci_runtime, &enclosure.dir.join("oci"))?,
            Runtime::Containerd(_) => oci_runtime,
        };
        let (plain, untrusted) = enclosure.enter(|| {
            let loopback_up = ["ip", "link", "set", "lo", "up"];
            Command::new(busybox).args(loopback_up).read()?;
            Ok((
                TcpListener::bind(REGISTRY)?,
                TcpListener::bind(UNTRUSTED_REGISTRY)?,
            ))
        })?;
        let node = Self {
            setup,
            policy: String::new(),
            release: None,
            oci_runtime,
            crictl,
            serial: AtomicU32::new(1),
            shim: Slot::default(),
            runtime: Slot::default(),
            _registries: [Registry::serve(plain)?, Registry::serve(untrusted)?],
            enclosure,
        };
        node.lay_out()?;
        node.start_runtime()?;
        node.direct().run(&["pull", BUSYBOX])?;
        node.start_shim()?;
        Ok(node)
    }

    fn lay_out(&self) -> Result<()> {
        for dir in ["bin", "cdi", "cni", "handlers", "requests", "runtime"] {
            fs::create_dir(self.path(dir))?;
        }
        fs::write(self.path("crictl.yaml"), "")?;
        symlink(&self.oci_runtime, self.path("bin/runc"))?;

        fixtures::install_devices(self)?;

        let bridge = json!({
            "type": "bridge",
            "bridge": "pods0",
            "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"},
        });
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
        fs::write(self.path("cni/pods.conflist"), network.to_string())?;

        symlink(workspace::product("cri-shim-oci")?, self.wrapper_link())?;
        let link_config = json!({"runtime": self.oci_runtime, "run_dir": self.run_dir()});
        let link_config_file = self.wrapper_link().with_extension("json");
        Ok(fs::write(link_config_file, link_config.to_string())?)
    }

    /// crictl, talking to the runtime itself.
    pub fn direct(&self) -> Crictl<'_> {
        Crictl::new(self, self.runtime_socket())
    }

    /// crictl, talking to the shim.
    pub fn shim(&self) -> Crictl<'_> {
        Crictl::new(self, self.path("shim.sock"))
    }

    pub fn setup(&self) -> Setup {
        self.setup
    }

    /// A path in the node's directory, valid inside and outside the node.
    pub fn path(&self, name: &str) -> PathBuf {
        self.enclosure.dir.join(name)
    }

    pub fn runtime_socket(&self) -> PathBuf {
        self.path("runtime.sock")
    }

    /// The shim's `run_dir`.
    pub fn run_dir(&self) -> PathBuf {
        self.path("shim-run")
    }

    /// The shim's `state_dir`.
    pub fn state_dir(&self) -> PathBuf {
        self.path("shim-state")
    }

    /// The link through which the default handler calls the wrapper.
    pub fn wrapper_link(&self) -> PathBuf {
        self.path("handlers/runc")
    }

    /// The real runc or crun.
    pub fn oci_runtime(&self) -> &Path {
        &self.oci_runtime
    }

    /// The cgroup that holds all of the node's, as a runtime names it.
    pub fn cgroup_parent(&self) -> String {
        self.enclosure.cgroup_parent()
    }

    /// The directories of that cgroup that exist now.
    pub fn cgroup_dirs(&self) -> Vec<PathBuf> {
        keeper::cgroups(&self.enclosure.dir)
    }

    /// A number that the node has not given out before.
    pub fn serial(&self) -> u32 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    /// Starts the runtime, first killing one that runs, and waits until it can run pods.
    pub fn start_runtime(&self) -> Result<()> {
        self.kill_runtime();
        let paths = RuntimePaths {
            home: self.path("runtime"),
            socket: self.runtime_socket(),
            handler: if self.setup.wrapper {
                self.wrapper_link()
            } else {
                self.oci_runtime.clone()
            },
            bin: self.path("bin"),
            cdi_specs: self.path("cdi"),
            cni_config: self.path("cni"),
            cni_plugins: tools::cni_plugins()?,
        };
        let line = match self.setup.runtime {
            Runtime::Containerd(line) => containerd::prepare(line, &paths)?,
            Runtime::Crio => crio::prepare(&paths)?,
        };
        let mut command = self.command(&line[0]);
        command.args(&line[1..]);
        let log = self.path("runtime.log");
        self.runtime
            .fill(Daemon::spawn(&self.enclosure, command, &log)?);
        self.await_ready(&self.direct())
    }

    /// With SIGTERM, as for an upgrade.
    pub fn restart_runtime(&mut self) -> Result<()> {
        self.change_to(self.setup)
    }

    /// `kill -9`. Containers keep running.
    pub fn kill_runtime(&self) {
        drop(self.runtime.take());
    }

    /// Whether the runtime has ended by itself. It is true once for each such end.
    pub fn reap_runtime(&self) -> bool {
        self.runtime.take_exited().is_some()
    }

    /// Such as SIGSTOP, after which the runtime's socket accepts and nothing answers.
    pub fn signal_runtime(&self, signal: Signal) -> Result<()> {
        self.runtime.signal(signal)
    }

    /// Points the default handler at the wrapper and restarts the runtime, as an operator would.
    pub fn install_wrapper(&mut self) -> Result<()> {
        self.change_to(self.setup.with_wrapper())
    }

    /// Restarts the runtime as another release, or with another handler, over the same data.
    pub fn change_to(&mut self, setup: Setup) -> Result<()> {
        self.setup = setup;
        self.runtime.take().map(Daemon::terminate).transpose()?;
        self.start_runtime()?;
        self.await_ready(&self.shim())
    }

    /// Starts the shim, first killing one that runs, and waits until it listens.
    pub fn start_shim(&self) -> Result<()> {
        self.kill_shim();
        let socket = self.path("shim.sock");
        let endpoint = format!("unix://{}", self.runtime_socket().display());
        let config = format!(
            "listen = {}\nruntime_endpoint = {}\nstate_dir = {}\nrun_dir = {}\n{}\n\
             [cdi]\nspec_dirs = [{}]\n",
            quoted(&socket),
            quoted(endpoint.as_ref()),
            quoted(&self.state_dir()),
            quoted(&self.run_dir()),
            self.policy,
            quoted(&self.path("cdi")),
        );
        let file = self.path("shim.toml");
        fs::write(&file, config)?;
        let mut command = self.command(self.product("cri-shim")?);
        command.args(["serve", "--config"]).arg(file);
        let log = self.path("shim.log");
        self.shim
            .fill(Daemon::spawn(&self.enclosure, command, &log)?);
        wait::until("the shim to listen", STARTUP, || {
            Ok(std::os::unix::net::UnixStream::connect(&socket).map(drop)?)
        })
        .with_context(|| self.logs())
    }

    /// Whether the shim has ended by itself. Only one caller is told.
    pub fn reap_shim(&self) -> bool {
        self.shim.take_exited().is_some()
    }

    /// `kill -9`.
    pub fn kill_shim(&self) {
        drop(self.shim.take());
    }

    fn product(&self, name: &str) -> Result<PathBuf> {
        self.release
            .as_ref()
            .map_or_else(|| workspace::product(name), |dir| Ok(dir.join(name)))
    }

    /// Puts the shim and the wrapper in `dir` in place, or with `None` those under test.
    pub fn install_release(&mut self, dir: Option<&Path>) -> Result<()> {
        self.release = dir.map(Into::into);
        let link = self.path("handlers/new");
        symlink(self.product("cri-shim-oci")?, &link)?;
        fs::rename(link, self.wrapper_link())?;
        self.set_policy(&self.policy.clone())
    }

    /// Restarts the shim with `policy` in its config file: any TOML but the paths and `[cdi]`.
    pub fn set_policy(&mut self, policy: &str) -> Result<()> {
        self.shim.take().map(Daemon::terminate).transpose()?;
        if !self.policy.is_empty() && self.policy != policy {
            // The keys that `policy` leaves out are meant to go, so the shim must not know of them.
            let name = "last-good-config.json";
            let beside = self.path(".shim.toml.last-good");
            for copy in [
                self.state_dir().join(name),
                self.run_dir().join(name),
                beside,
            ] {
                let _ = fs::remove_file(copy);
            }
        }
        self.policy = policy.to_owned();
        self.start_shim()
    }

    /// Waits until the runtime, seen through `crictl`, reports itself and its network ready.
    pub fn await_ready(&self, crictl: &Crictl) -> Result<()> {
        wait::until("the runtime", STARTUP, || {
            let info = crictl.json(&["info"])?;
            let conditions = info["status"]["conditions"].as_array();
            for wanted in ["RuntimeReady", "NetworkReady"] {
                let met = |c: &Value| c["type"] == wanted && c["status"] == true;
                ensure!(conditions.into_iter().flatten().any(met), "not {wanted}");
            }
            Ok(())
        })
        .with_context(|| self.logs())
    }

    /// `program` with none of the caller's environment, such as its proxies and CRI endpoints.
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut path = self.path("bin").into_os_string();
        path.push(":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        let mut command = Command::new(program);
        command.env_clear().env("PATH", path);
        command
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.logs());
        }
    }
}

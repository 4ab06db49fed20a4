//! Further programs in a node, such as a device plugin, an API server or `ctr`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::daemon::Daemon;
use super::{BUSYBOX, Node};
use crate::image::Image;
use crate::process::Run;
use crate::tools::plugins;
use crate::wait;

/// Dropping it is `kill -9`. It must go before its node.
pub struct Service {
    _daemon: Daemon,
    log: PathBuf,
}

impl Service {
    /// All that it has printed.
    pub fn output(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Node {
    /// Leaves `program` running, in the node's directory.
    pub(super) fn spawn(&self, program: &Path, args: &[&str]) -> Result<Service> {
        let mut command = self.command(program);
        command.args(args).current_dir(self.path(""));
        self.leave_running(command)
    }

    pub(super) fn leave_running(&self, command: Command) -> Result<Service> {
        let log = self.path(&format!("service-{}.log", self.serial()));
        let _daemon = Daemon::spawn(&self.enclosure, command, &log)?;
        Ok(Service { _daemon, log })
    }

    /// Runs `program` to its end, in the node's directory, and returns its output.
    pub fn run(&self, program: &Path, args: &[&str]) -> Result<String> {
        let mut command = self.command(program);
        command.args(args).current_dir(self.path(""));
        self.enclosure.enter(|| command.read())
    }

    /// Starts the test plugin on the directories `plugins` and `gpu`, and waits until it is hosted.
    pub fn start_device_plugin(&self) -> Result<Service> {
        let [dir, control] = ["plugins", "gpu"].map(|dir| self.path(dir).display().to_string());
        let args = ["-dir", &dir, "-control", &control, "-cdi-dir=cdi"];
        self.host(
            &plugins::device_plugin()?,
            &args,
            "a device plugin registered",
        )
    }

    /// The same for the test DRA driver, on `registry` and `driver`. `api` is `v1` or `v1beta1`.
    pub fn start_dra_driver(&self, api: &str) -> Result<Service> {
        let [registry, data] =
            ["registry", "driver"].map(|dir| self.path(dir).display().to_string());
        let dirs = ["-registry-dir", &registry, "-data-dir", &data];
        let rest = ["-cdi-dir=cdi", "-kubeconfig=kubeconfig", "-api", api];
        let args = [dirs, rest].concat();
        self.host(&plugins::dra_driver()?, &args, "a DRA driver registered")
    }

    fn host(&self, program: &Path, args: &[&str], registered: &str) -> Result<Service> {
        let before = self.shim_log().matches(registered).count();
        let service = self.spawn(program, args)?;
        self.await_log(registered, before + 1)?;
        Ok(service)
    }

    /// Runs containerd's own client against the node's containerd.
    pub fn ctr(&self, args: &[&str]) -> Result<String> {
        let mut ctr = self.command(self.path("bin/ctr"));
        ctr.arg("--address").arg(self.runtime_socket());
        ctr.args(["--namespace", "k8s.io"]).args(args);
        self.enclosure.enter(|| ctr.read())
    }

    /// Makes `image` the one that containerd has under the name [`BUSYBOX`].
    pub fn replace_busybox(&self, image: &Image) -> Result<()> {
        let archive = self.path("image.tar");
        image.write_archive(BUSYBOX, &archive)?;
        self.ctr(&["images", "import", &archive.to_string_lossy()])?;
        fs::remove_file(archive)?;
        wait::until("CRI to know the image", Duration::from_secs(60), || {
            let known = self.direct().json(&["inspecti", BUSYBOX])?;
            ensure!(known["status"]["id"] == *image.config.digest);
            Ok(())
        })
    }

    /// Runs the `ctr` command that an error of the shim's advises; `None` if it advises none.
    pub fn follow_advice(&self, error: &str) -> Option<Result<String>> {
        let (command, _) = error.split_once("`ctr -n k8s.io ")?.1.split_once('`')?;
        Some(self.ctr(&Vec::from_iter(command.split(' '))))
    }
}

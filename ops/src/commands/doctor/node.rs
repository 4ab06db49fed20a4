//! The facts that several checks share, gathered once.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_agent::policy::Mode;
use cri_shim_agent::runtime::Profile;
use cri_shim_daemon::config::{Config, ConfigFile};
use cri_shim_daemon::machine::Machine;
use cri_shim_daemon::node::runtime::maps_mounts;
use cri_shim_daemon::state::namespace_labels::{self, LabelWatch};
use cri_shim_oci::wrapper::Settings;

use super::Findings;
use crate::install::clients::Kubelet;
use crate::install::tree::Tree;
use crate::install::unit::Unit;
use crate::install::{self, links, live};

const VERSION_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Node {
    pub(super) tree: Tree,
    pub(super) config: Config,
    /// What is wrong with the file, and what `config` is instead.
    pub(super) config_fault: Option<(String, &'static str)>,
    /// Connections to the shim before `doctor` made its own.
    pub(super) connections: Result<usize>,
    pub(super) runtime: Result<Runtime>,
    pub(super) machine: Machine,
    /// The command line of the kubelet, if one runs.
    pub(super) kubelet_args: Option<Vec<String>>,
}

pub(super) struct Runtime {
    pub(super) socket: PathBuf,
    pub(super) profile: Arc<Profile>,
    /// Those that call runc or crun, with or without the wrapper.
    pub(super) handlers: Vec<Handler>,
}

pub(super) struct Handler {
    pub(super) name: String,
    pub(super) is_default: bool,
    /// What the runtime calls.
    pub(super) binary: PathBuf,
    /// `None` if that is not the wrapper.
    pub(super) wrapper: Option<Result<Settings>>,
    /// runc or crun, if it can be found.
    pub(super) oci_runtime: Option<PathBuf>,
    /// The first line of `--version`, asked the way that the runtime would.
    pub(super) version: Result<String>,
    pub(super) maps_mounts: bool,
}

impl Node {
    pub(super) fn inspect(file: &ConfigFile) -> Self {
        let tree = Tree::at("/");
        let (mut config, config_fault) = match file.load_or_last_good() {
            Ok(loaded) => (
                loaded.config,
                loaded.error.map(|why| (why, "the last good one")),
            ),
            Err(error) => (
                Config::default(),
                Some((format!("{error:#}"), "the defaults")),
            ),
        };
        // The daemon replaces a damaged file as soon as it reaches the API server.
        let _ = namespace_labels::add_stored(&mut config);
        Self {
            connections: live::connections(|path| install::is_shim_socket(&tree, &config, path)),
            runtime: Runtime::ask(&tree, &config),
            machine: Machine::detect(),
            kubelet_args: live::kubelet_args(),
            tree,
            config,
            config_fault,
        }
    }

    pub(super) fn is_on(&self, own: Option<Mode>) -> bool {
        self.config.mode_of(own) != Mode::Off
    }

    /// Whether the operator counts on user namespaces, as opposed to leaving them to pods.
    pub(super) fn assigns_ids(&self) -> bool {
        let userns = &self.config.userns;
        self.is_on(userns.mode) && userns.is_set()
    }

    /// The running one, else the one on disk.
    pub(super) fn kubelet(&self) -> Result<Option<Kubelet>> {
        match self.kubelet_args.clone() {
            Some(args) => Kubelet::running(&self.tree, args).map(Some),
            None => Kubelet::on_disk(&self.tree),
        }
    }
}

pub(super) fn config(node: &Node) -> Result<Findings> {
    let mut findings = Findings::new("valid");
    if let Some((fault, instead)) = &node.config_fault {
        findings.fail(
            fault,
            format!("correct it; the checks below assume {instead}"),
        );
    }
    let daemon = live::ask_daemon(&node.config.listen).unwrap_or_default();
    if let (Some(fault), None) = (daemon.config_error, &node.config_fault) {
        findings.fail(
            format!("the daemon has an earlier configuration: {fault}"),
            "reload it",
        );
    }
    if let Some(fault) = daemon.config_copy_error {
        let detail = format!("no last good copy is kept: {fault}");
        findings.fail(detail, "make room in state_dir; the daemon keeps trying");
    }
    Ok(findings)
}

pub(super) fn api_server(node: &Node) -> Result<Findings> {
    let Some(kubeconfig) = &node.config.pods.kubeconfig else {
        return Ok(Findings::new("not used"));
    };
    let mut findings = Findings::new(format!("reached with {}", kubeconfig.display()));
    let Ok(daemon) = live::ask_daemon(&node.config.listen) else {
        return Ok(Findings::new("not asked, since the shim does not answer"));
    };
    if let Some(LabelWatch::Failing(reason)) = daemon.label_watch {
        findings.fail(
            format!("namespaces' labels cannot be read, so new pods are refused: {reason}"),
            "let that kubeconfig get, list and watch namespaces, or set [userns] namespace_labels = false; if the Helm chart is gone, run `cri-shim uninstall`",
        );
    } else if daemon.pod_watch_is_failing {
        findings.warn(
            "pods cannot be watched, and no Event may arrive",
            "see `journalctl -u cri-shim`",
        );
    }
    Ok(findings)
}

impl Runtime {
    pub(super) fn ask(tree: &Tree, config: &Config) -> Result<Self> {
        let kubelet = Kubelet::on_disk(tree).ok().flatten();
        let socket = install::runtime_socket(tree, config, kubelet.as_ref())?;
        let profile = live::profile(&socket, config)?;
        let unit = install::runtime_environment(tree, profile.family).unwrap_or_default();
        let mut handlers = Vec::new();
        live::block_on(async {
            for (name, binary) in profile.plain_handlers() {
                handlers.push(Handler::examine(tree, &unit, &profile, name, binary).await);
            }
            Ok(())
        })?;
        Ok(Self {
            socket,
            profile,
            handlers,
        })
    }
}

impl Handler {
    async fn examine(
        tree: &Tree,
        unit: &Unit,
        profile: &Profile,
        name: &str,
        binary: &Path,
    ) -> Self {
        let find = |program: &Path| unit.which(tree, program).or(which::which(program).ok());
        let binary = find(binary).unwrap_or(binary.into());
        let wrapper = links::is_wrapper(tree, &binary).then(|| Ok(Settings::of_link(&binary)?));
        let oci_runtime = match &wrapper {
            Some(settings) => settings.as_ref().ok().and_then(|s| find(&s.runtime)),
            None => find(&binary),
        };
        Self {
            name: name.into(),
            is_default: name == profile.default_handler,
            version: version_of(&binary).await,
            maps_mounts: maps_mounts(&binary).await == Some(true),
            binary,
            wrapper,
            oci_runtime,
        }
    }
}

async fn version_of(program: &Path) -> Result<String> {
    let mut command = tokio::process::Command::new(program);
    command.arg("--version").stdin(Stdio::null());
    let output = tokio::time::timeout(VERSION_LIMIT, command.kill_on_drop(true).output()).await;
    let cannot = || format!("cannot run {}", program.display());
    let output = output.with_context(cannot)?.with_context(cannot)?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.trim().trim_start_matches("cri-shim: ");
    ensure!(output.status.success(), "{}: {complaint}", cannot());
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.lines().next().unwrap_or_default().into())
}

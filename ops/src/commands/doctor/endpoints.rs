//! Checks that the shim answers, will do so after a reboot, and is what the node's clients call.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use cri_shim_agent::runtime::Family;
use cri_shim_daemon::config::Endpoint;

use super::Findings;
use super::node::Node;
use crate::install::clients::{self, CRICTL_FILE, INSTANCE_FILE, Kubelet, Service};
use crate::install::kinds::{self, Found};
use crate::install::{self, CRI_O_NAMED_SOCKET, ENABLING_LINKS, SOCKET_UNIT, guard, live, unit};

const INSTALL: &str = "run `cri-shim install`";

impl Node {
    fn is_shim(&self, socket: &Path) -> bool {
        install::is_shim_socket(&self.tree, &self.config, socket)
    }

    /// The one of the shim's sockets that the kubelet uses, else the configured one.
    fn shim_socket(&self) -> PathBuf {
        let kubelet = self.kubelet().ok().flatten();
        let used = kubelet.and_then(|k| k.endpoint(&self.tree, Service::Runtime).ok());
        let used = used.filter(|endpoint| self.is_shim(endpoint.path()));
        used.as_ref().unwrap_or(&self.config.listen).path().into()
    }
}

pub(super) fn shim_answers(node: &Node) -> Result<Findings> {
    let Ok(runtime) = &node.runtime else {
        return Ok(Findings::skipped());
    };
    let socket = node.shim_socket();
    let mut findings = Findings::new(format!("answers at {}", socket.display()));
    match live::profile(&socket, &node.config) {
        Ok(profile) if profile.name == runtime.profile.name => {}
        Ok(profile) => findings.fail(
            format!("it leads to {}, not {}", profile.name, runtime.profile.name),
            "run `systemctl restart cri-shim`, so that it reads runtime_endpoint",
        ),
        Err(error) => findings.fail(
            format!("{error:#}").replace(
                &format!("the runtime at {}", socket.display()),
                &socket.display().to_string(),
            ),
            "run `systemctl start cri-shim`, and see `journalctl -u cri-shim`",
        ),
    }
    Ok(findings)
}

pub(super) fn units(node: &Node) -> Result<Findings> {
    let (tree, [(link, _), _]) = (&node.tree, ENABLING_LINKS);
    if unit::find(tree, SOCKET_UNIT).is_none() {
        return Ok(Findings::new("none; something else starts the shim"));
    }
    let mut findings = Findings::new("enabled");
    if !tree.exists(link) {
        findings.fail(
            format!("{SOCKET_UNIT} is not enabled, so a reboot leaves the node without the socket"),
            "run `systemctl enable cri-shim`",
        );
    }
    Ok(findings)
}

pub(super) fn agreement(node: &Node) -> Result<Findings> {
    let tree = &node.tree;
    let socket = node.shim_socket();
    let fix = match kinds::detect(tree) {
        Ok(Found::Refused(way)) => way,
        _ => INSTALL.into(),
    };
    let kubelet = node.kubelet()?;
    let mut findings = Findings::new(if kubelet.is_some() {
        format!("the kubelet and crictl use {}", socket.display())
    } else {
        format!("found no kubelet; crictl uses {}", socket.display())
    });

    if let Some(kubelet) = kubelet {
        let endpoint = kubelet.endpoint(tree, Service::Runtime)?;
        let images = kubelet.endpoint(tree, Service::Image)?;
        let connections = node.connections.as_ref().map_err(|e| anyhow!("{e:#}"))?;
        // Others may be connected, and k3s's kubelet is no process of its own.
        let is_gone_round = || {
            live::kubelet_is_active(tree)
                && live::ask_daemon(&Endpoint::at(&socket))
                    .is_ok_and(|state| state.kubelet_connections == 0)
        };
        let is_cri_o = (node.runtime.as_ref()).is_ok_and(|r| r.profile.family == Family::CriO);
        if !node.is_shim(endpoint.path()) {
            let detail = format!("the kubelet uses {endpoint}, and bypasses the shim");
            findings.fail(
                detail,
                format!("{fix}; then restart the kubelet if it has not"),
            );
        } else if node.kubelet_args.is_some() && *connections == 0 || is_gone_round() {
            findings.fail(
                "the kubelet's files name the shim, but it is not connected",
                "run `systemctl restart kubelet`",
            );
        } else if is_cri_o != endpoint.path().ends_with("run/crio/crio.sock") {
            findings.fail(
                format!("by the name {endpoint}, the kubelet picks the wrong source of statistics"),
                format!("use {CRI_O_NAMED_SOCKET} with CRI-O, and only with it"),
            );
        } else if !node.is_shim(images.path()) && node.is_on(node.config.pulls.mode) {
            findings.warn(
                format!("the kubelet pulls through {images}, so pull errors are left as they are"),
                "make that the shim's image_endpoint, and unset the kubelet's image endpoint",
            );
        }
    }
    // Where the kubelet itself is at fault, its files are no news.
    if let Some(kubelet) = Kubelet::on_disk(tree)?.filter(|_| findings.faults.is_empty()) {
        let next = kubelet.endpoint(tree, Service::Runtime)?;
        if !node.is_shim(next.path()) {
            findings.fail(format!("after a restart the kubelet will use {next}"), &fix);
        }
        for mention in kubelet.mentions(tree)? {
            if mention.service == Service::Runtime && !node.is_shim(mention.socket.path()) {
                let file = mention.file.display();
                let name = mention.name;
                let socket = mention.socket;
                let undoes = mention.file == Path::new(INSTANCE_FILE);
                let effect = if undoes {
                    ", which a kubeadm upgrade will apply"
                } else {
                    ""
                };
                findings.lack(
                    undoes,
                    format!("{name} in {file} is {socket}{effect}"),
                    &fix,
                );
            }
        }
    }
    if let Ok(Found::Supported(kind)) = kinds::detect(tree)
        && let Some(when) = kind
            .rewritten
            .filter(|_| findings.faults.is_empty() && !guard::is_in_place(tree).unwrap_or(true))
    {
        findings.warn(
            format!(
                "{} writes the kubelet's files anew {when}, and nothing puts the edits back",
                kind.name
            ),
            INSTALL,
        );
    }
    let mentions = clients::crictl_mentions(tree)?;
    match mentions.iter().find(|m| m.service == Service::Runtime) {
        Some(mention) if node.is_shim(mention.socket.path()) => {}
        _ => findings.warn(
            format!("{CRICTL_FILE} does not name the shim, so crictl's containers get no edits"),
            fix,
        ),
    }
    Ok(findings)
}

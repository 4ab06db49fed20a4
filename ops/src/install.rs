//! Putting the shim on a node and taking it off: what `install`, `uninstall` and `doctor` share.
//!
//! A command first stages all of its changes in a [`tree::Tree`], so that a dry run, a rendered
//! root and a live node get the same ones. Only [`steps`] touches the node.

pub(crate) mod clients;
pub(crate) mod dependents;
pub(crate) mod guard;
mod handlers;
pub(crate) mod kinds;
pub(crate) mod links;
pub(crate) mod live;
pub(crate) mod planner;
pub(crate) mod reapply;
pub(crate) mod record;
pub(crate) mod steps;
mod text;
pub(crate) mod tree;
pub(crate) mod uninstall;
pub(crate) mod unit;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cri_shim_agent::runtime::Family;
use cri_shim_daemon::config::{self, Config};
use cri_shim_daemon::proxy::USUAL_SOCKETS;

use self::clients::{Kubelet, Service};
use self::kinds::rancher::Rancher;
use self::tree::Tree;
use self::unit::Unit;

pub(crate) const SOCKET_UNIT: &str = "cri-shim.socket";
pub(crate) const SERVICE_UNIT: &str = "cri-shim.service";
/// The links that `systemctl enable` would make, with their units.
pub(crate) const ENABLING_LINKS: [(&str, &str); 2] = [
    (
        "/etc/systemd/system/sockets.target.wants/cri-shim.socket",
        SOCKET_UNIT,
    ),
    (
        "/etc/systemd/system/multi-user.target.wants/cri-shim.service",
        SERVICE_UNIT,
    ),
];

/// The two sockets of `cri-shim.socket`.
const SOCKET: &str = config::DEFAULT_SOCKET;
pub(crate) const CRI_O_NAMED_SOCKET: &str = "/run/cri-shim/run/crio/crio.sock";

const CONFIG_DIR: &str = "/etc/cri-shim";
const CONFIG_FILE: &str = config::DEFAULT_FILE;

pub(crate) fn is_shim_socket(tree: &Tree, config: &Config, socket: &Path) -> bool {
    let own = [SOCKET, CRI_O_NAMED_SOCKET].map(Path::new);
    (own.into_iter().chain([config.listen.path()])).any(|own| tree.same(own, socket))
}

/// The configuration that the service reads.
fn service_config(tree: &Tree) -> Result<Config> {
    let text = tree.read(CONFIG_FILE)?.unwrap_or_default();
    config::parse(&text).with_context(|| format!("cannot use {CONFIG_FILE}"))
}

/// The runtime's socket: by the shim's configuration, else the kubelet's, else the only one.
pub(crate) fn runtime_socket(
    tree: &Tree,
    config: &Config,
    kubelet: Option<&Kubelet>,
) -> Result<PathBuf> {
    if let Some(endpoint) = &config.runtime_endpoint {
        return Ok(endpoint.path().into());
    }
    if let Some(kubelet) = kubelet {
        let endpoint = kubelet.endpoint(tree, Service::Runtime)?;
        if !is_shim_socket(tree, config, endpoint.path()) {
            return Ok(endpoint.path().into());
        }
    }
    if let Some(rancher) = Rancher::find(tree)? {
        return Ok(rancher
            .own_endpoint(tree)?
            .parse::<config::Endpoint>()?
            .path()
            .into());
    }
    let mut found = Vec::from_iter(USUAL_SOCKETS.into_iter().filter(|path| tree.exists(path)));
    if found.is_empty() {
        // In a root where nothing runs, only its files show a runtime.
        let [containerd, cri_o, _k3s] = USUAL_SOCKETS;
        found.extend(tree.exists(handlers::CONTAINERD_FILE).then_some(containerd));
        found.extend(tree.exists(handlers::CRI_O_DIR).then_some(cri_o));
    }
    match found[..] {
        [socket] => Ok(socket.into()),
        [] => bail!("found neither containerd nor CRI-O; set runtime_endpoint in {CONFIG_FILE}"),
        _ => bail!(
            "found several runtimes ({}); set runtime_endpoint in {CONFIG_FILE}",
            found.join(", ")
        ),
    }
}

/// Guesses the family of a runtime that cannot be asked from its socket's name.
fn family_by_name(socket: &Path) -> Family {
    match socket.file_name().and_then(|name| name.to_str()) {
        Some("containerd.sock") => Family::Containerd,
        Some("crio.sock") => Family::CriO,
        _ => Family::Other,
    }
}

/// What the runtime looks for its programs in.
pub(crate) fn runtime_environment(tree: &Tree, family: Family) -> Result<Unit> {
    match Rancher::find(tree)?.filter(|rancher| {
        rancher
            .containerd_file(tree)
            .is_ok_and(|file| file.is_some())
    }) {
        Some(rancher) => Ok(Unit::default().with_path_before(&rancher.bin_dir())),
        None => Unit::read(tree, runtime_unit(family)),
    }
}

fn runtime_unit(family: Family) -> &'static str {
    match family {
        Family::CriO => "crio.service",
        _ => "containerd.service",
    }
}

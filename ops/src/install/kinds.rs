//! The kinds of node. Each module knows one: how to tell it, and who writes its files.

mod aks;
mod eks;
mod gke;
mod immutable;
mod k0s;
mod kops;
mod kubeadm;
mod kubespray;
mod microk8s;
mod plain;
pub(super) mod rancher;

use anyhow::Result;

use self::rancher::Rancher;
use super::clients::KUBELET_UNIT;
use super::tree::Tree;
use super::unit;

pub(crate) struct Kind {
    pub(crate) name: &'static str,
    /// When something else writes the kubelet's or the runtime's files anew.
    pub(crate) rewritten: Option<&'static str>,
    /// For k3s and RKE2, whose one unit runs both the kubelet and containerd.
    pub(super) rancher: Option<Rancher>,
}

pub(crate) enum Found {
    Supported(Kind),
    /// With the system's name, and the way by hand if there is one.
    Refused(String),
}

type Detect = fn(&Tree) -> Result<Option<Found>>;

/// The first that knows the node decides. Several also have the files of a later one.
const KINDS: [Detect; 11] = [
    immutable::detect,
    k0s::detect,
    microk8s::detect,
    rancher::detect,
    eks::detect,
    kops::detect,
    aks::detect,
    gke::detect,
    kubespray::detect,
    kubeadm::detect,
    plain::detect,
];

pub(crate) fn detect(tree: &Tree) -> Result<Found> {
    let found = KINDS
        .iter()
        .find_map(|detect| detect(tree).transpose())
        .transpose()?;
    Ok(found.unwrap_or_else(|| {
        let system = os_release(tree, "PRETTY_NAME").or_else(|| os_release(tree, "NAME"));
        Found::Refused(format!(
            "this node{} is of no kind that install knows, so an edit might not last; see docs/install.md#by-hand",
            system.map(|name| format!(", which runs {name},")).unwrap_or_default()
        ))
    }))
}

/// The units that may run this node's kubelet.
pub(super) fn kubelet_units(tree: &Tree) -> Result<Vec<&'static str>> {
    Ok(Rancher::find(tree)?.map_or(vec![KUBELET_UNIT], |rancher| rancher.units))
}

/// A kind whose kubelet is `kubelet.service`, if the node has one of its `files`.
fn with_kubelet_unit(
    tree: &Tree,
    name: &'static str,
    files: &[&str],
    rewritten: &'static str,
) -> Option<Found> {
    let is_it = files.iter().any(|file| {
        tree.exists(file) || file.ends_with(".service") && unit::find(tree, file).is_some()
    });
    is_it.then_some(Found::Supported(Kind {
        name,
        rewritten: Some(rewritten),
        rancher: None,
    }))
}

fn os_release(tree: &Tree, key: &str) -> Option<String> {
    let text = ["/etc/os-release", "/usr/lib/os-release"]
        .into_iter()
        .find_map(|file| tree.read(file).ok()?)?;
    unit::variables(&text)
        .into_iter()
        .find_map(|(name, value)| (name == key).then_some(value))
}

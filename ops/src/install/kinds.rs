//! The kinds of node: how each is told, and who writes its files.

mod plain;
pub(super) mod rancher;
mod table;

use anyhow::Result;

use self::rancher::Rancher;
use super::clients::KUBELET_UNIT;
use super::tree::Tree;
use super::unit;

pub(crate) struct Kind {
    pub(crate) name: &'static str,
    /// When something else writes the kubelet's or the runtime's files anew.
    pub(crate) rewritten: Option<&'static str>,
    /// k3s and RKE2 have it. Their one unit runs both the kubelet and containerd.
    pub(super) rancher: Option<Rancher>,
}

pub(crate) enum Found {
    Supported(Kind),
    /// The text names the system, and the way by hand if there is one.
    Refused(String),
}

type Detect = fn(&Tree) -> Result<Option<Found>>;

/// The first that knows the node decides. Several kinds also have the files of a later one.
const IN_ORDER: [Detect; 4] = [
    |tree| Ok(table::detect(tree, table::REFUSED)),
    rancher::detect,
    |tree| Ok(table::detect(tree, table::WITH_KUBELET_UNIT)),
    plain::detect,
];

pub(crate) fn detect(tree: &Tree) -> Result<Found> {
    for detect in IN_ORDER {
        if let Some(found) = detect(tree)? {
            return Ok(found);
        }
    }
    let system = os_release(tree, "PRETTY_NAME").or_else(|| os_release(tree, "NAME"));
    let system = system.map(|name| format!(", which runs {name},"));
    Ok(Found::Refused(format!(
        "this node{} is of no kind that install knows, so an edit might not last; see docs/install.md#by-hand",
        system.unwrap_or_default()
    )))
}

/// The units that may run this node's kubelet.
pub(super) fn kubelet_units(tree: &Tree) -> Result<Vec<&'static str>> {
    Ok(Rancher::find(tree)?.map_or(vec![KUBELET_UNIT], |rancher| rancher.units))
}

fn os_release(tree: &Tree, key: &str) -> Option<String> {
    let text = ["/etc/os-release", "/usr/lib/os-release"]
        .into_iter()
        .find_map(|file| tree.read(file).ok()?)?;
    unit::variables(&text)
        .into_iter()
        .find_map(|(name, value)| (name == key).then_some(value))
}

//! Where a node stands with one release, for the controller and for `cluster status`.

use serde::Serialize;

use super::marks::{MarkedNode, Report, State};
use super::values::Release;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Standing {
    Ready,
    Waiting,
    Working,
    Failed,
    Unfit,
    Unsupported,
    /// Its manager has not spoken of the present values.
    Lagging,
    /// It is not Ready, and not as the values want it.
    Down,
    /// Another release owns it.
    Foreign,
    /// It has no manager, or the shim has been taken off.
    Unmanaged,
}

impl Standing {
    pub(crate) const ALL: [Self; 10] = [
        Self::Ready,
        Self::Waiting,
        Self::Working,
        Self::Failed,
        Self::Unfit,
        Self::Unsupported,
        Self::Lagging,
        Self::Down,
        Self::Foreign,
        Self::Unmanaged,
    ];

    /// `has_manager` is whether the release's DaemonSet has a pod for the node.
    pub(crate) fn of(node: &MarkedNode, release: &Release, has_manager: bool) -> Self {
        match node.owner() {
            Some(owner) if owner != release.name && has_manager => return Self::Foreign,
            Some(owner) if owner != release.name => return Self::Unmanaged,
            None if !has_manager || release.values.uninstall.enabled => return Self::Unmanaged,
            _ => {}
        }
        match current_report(node, release).map(|report| report.state) {
            Some(State::Ready) if has_manager => Self::Ready,
            _ if !node.is_up => Self::Down,
            Some(State::Waiting) => Self::Waiting,
            Some(State::Working) => Self::Working,
            Some(State::Failed) => Self::Failed,
            Some(State::Unfit) => Self::Unfit,
            Some(State::Unsupported) => Self::Unsupported,
            Some(State::Ready) | None => Self::Lagging,
        }
    }

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether nothing is left for this release to do or to repair.
    pub(crate) fn is_settled(self) -> bool {
        matches!(self, Self::Ready | Self::Foreign | Self::Unmanaged)
    }

    pub(crate) fn reason(self, node: &MarkedNode) -> String {
        match self {
            Self::Lagging => {
                "its manager has not reported on the present values; see that pod".into()
            }
            Self::Down => "the node is not Ready".into(),
            Self::Foreign => format!(
                "the release {} owns it, and so it is left alone",
                node.owner().unwrap_or_default()
            ),
            Self::Unmanaged => "it has no manager".into(),
            _ => (node.report.as_ref()).map_or(String::new(), |report| report.reason.clone()),
        }
    }
}

/// The node's report, if it is on the release's present values.
pub(super) fn current_report<'a>(node: &'a MarkedNode, release: &Release) -> Option<&'a Report> {
    let report = node.report.as_ref();
    report.filter(|report| report.values_id == release.values_id)
}

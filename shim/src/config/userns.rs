//! The checks of the section `[userns]`, and its summary.

use std::fmt;

use cri_shim_agent::policy::Userns;
use cri_shim_agent::userns::id_range::{IDS_PER_POD, IdRange};
use cri_shim_agent::userns::namespaces::{check_glob, is_within};
use serde::{Deserialize, Serialize};

use super::{Config, Fault};

/// The section as it is in force, for `status`, the log and the metrics.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IsolationPolicy {
    pub mode: String,
    pub auto_namespaces: Vec<String>,
    pub exempt_namespaces: Vec<String>,
    pub host_paths: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub namespace_labels: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub privileged_namespaces: Vec<String>,
}

pub(super) fn check(userns: &Userns) -> Result<(), Fault> {
    check_size("ids_per_pod", userns.ids_per_pod, userns.pool)?;
    let is_used = !userns.privileged_namespaces.is_empty();
    check_size(
        "privileged_ids_per_pod",
        userns.privileged_ids_per_pod,
        userns.pool.filter(|_| is_used),
    )?;
    for (key, globs) in [
        ("auto_namespaces", &userns.auto_namespaces),
        ("exempt_namespaces", &userns.exempt_namespaces),
        ("privileged_namespaces", &userns.privileged_namespaces),
    ] {
        let checked = globs.iter().try_for_each(|glob| check_glob(glob));
        checked.map_err(|message| Fault { key, message })?;
    }
    let mut listed = userns.privileged_namespaces.iter();
    match listed.find(|glob| is_within(glob, &userns.exempt_namespaces)) {
        Some(glob) => Err(Fault {
            key: "privileged_namespaces",
            message: format!(
                "{glob:?} is exempt, so its privileged pods would be root on the node; take it out \
                 of exempt_namespaces, or out of this list"
            ),
        }),
        None => Ok(()),
    }
}

fn check_size(key: &'static str, count: u32, pool: Option<IdRange>) -> Result<(), Fault> {
    if count == 0 || !count.is_multiple_of(IDS_PER_POD) {
        let next = u64::from(count.max(1)).next_multiple_of(IDS_PER_POD.into());
        return Err(Fault {
            key,
            message: format!("{count} is not a multiple of {IDS_PER_POD}; the next is {next}"),
        });
    }
    match pool {
        Some(pool) if pool.capacity(count) == 0 => Err(Fault {
            key,
            message: format!("the pool {pool} has no room for one pod of {count} ids; enlarge it"),
        }),
        _ => Ok(()),
    }
}

impl IsolationPolicy {
    pub fn of(config: &Config) -> Self {
        let userns = &config.userns;
        Self {
            mode: config.mode_of(userns.mode).name().into(),
            auto_namespaces: userns.auto_namespaces.clone(),
            exempt_namespaces: userns.exempt_namespaces.clone(),
            host_paths: userns.host_paths.clone().into(),
            namespace_labels: userns.namespace_labels,
            privileged_namespaces: userns.privileged_namespaces.clone(),
        }
    }

    /// Those of the namespaces that it covers, in the order in which the chart has them.
    pub fn patterns(&self) -> Vec<String> {
        [&self.auto_namespaces[..], &self.privileged_namespaces].concat()
    }
}

impl fmt::Display for IsolationPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let patterns = self.patterns().join(", ");
        match (patterns.as_str(), self.namespace_labels) {
            ("", false) => return write!(f, "{}, for no namespace", self.mode),
            ("", true) if self.mode == "off" => return f.write_str("off"),
            ("", true) => f.write_str("as each namespace's label says")?,
            (_, false) => write!(f, "{}, for {patterns}", self.mode)?,
            (_, true) => write!(f, "{}, for {patterns}, and as labels say", self.mode)?,
        }
        if !self.exempt_namespaces.is_empty() {
            write!(f, " except {}", self.exempt_namespaces.join(", "))?;
        }
        if !self.privileged_namespaces.is_empty() {
            let listed = self.privileged_namespaces.join(", ");
            write!(f, "; privileged in the pod only for {listed}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::config::parse;

    #[test]
    fn a_privileged_namespace_needs_room_and_must_not_be_exempt() {
        let small = "pool = '65536:65536'";
        let listed = "privileged_namespaces = ['ci-*']";
        for (keys, fault) in [
            (vec![small], None),
            (vec![small, listed], Some("one pod of 262144 ids")),
            (vec![small, listed, "privileged_ids_per_pod = 65536"], None),
            (vec!["privileged_ids_per_pod = 70000"], Some("the next is")),
            (vec!["privileged_namespaces = ['CI']"], Some("can match")),
            (vec![listed, "exempt_namespaces = ['ci-ops', 'ci-?']"], None),
            (
                vec![listed, "exempt_namespaces = ['c*']"],
                Some("is exempt"),
            ),
        ] {
            let found = parse(&format!("[userns]\n{}", keys.join("\n"))).err();
            let found = found.map(|error| format!("{error:#}"));
            match (&found, fault) {
                (None, None) => {}
                (Some(found), Some(fault)) if found.contains(fault) => {}
                _ => panic!("{keys:?}: {found:?}"),
            }
        }
    }
}

//! The checks of the section `[userns]`, and its summary.

use std::fmt;

use cri_shim_agent::policy::Userns;
use cri_shim_agent::userns::id_range::IDS_PER_POD;
use cri_shim_agent::userns::namespaces::check_glob;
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
}

pub(super) fn check(userns: &Userns) -> Result<(), Fault> {
    let key = "ids_per_pod";
    let count = userns.ids_per_pod;
    if count == 0 || !count.is_multiple_of(IDS_PER_POD) {
        let next = u64::from(count.max(1)).next_multiple_of(IDS_PER_POD.into());
        return Err(Fault {
            key,
            message: format!("{count} is not a multiple of {IDS_PER_POD}; the next is {next}"),
        });
    }
    if let (Some(pool), Some(0)) = (userns.pool, userns.capacity()) {
        return Err(Fault {
            key,
            message: format!("the pool {pool} has no room for one pod of {count} ids; enlarge it"),
        });
    }
    for (key, globs) in [
        ("auto_namespaces", &userns.auto_namespaces),
        ("exempt_namespaces", &userns.exempt_namespaces),
    ] {
        let checked = globs.iter().try_for_each(|glob| check_glob(glob));
        checked.map_err(|message| Fault { key, message })?;
    }
    Ok(())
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
        }
    }
}

impl fmt::Display for IsolationPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let patterns = self.auto_namespaces.join(", ");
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
        Ok(())
    }
}

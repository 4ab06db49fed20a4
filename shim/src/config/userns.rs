//! The section `[userns]`: whose pods are isolated, with which ids, and on which paths they are root.

use std::fmt;

use cri_shim_agent::userns::host_paths::HostPaths;
use cri_shim_agent::userns::id_range::{IDS_PER_POD, IdRange};
use cri_shim_agent::userns::namespaces::{check_glob, matches_any};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Config, Fault, Mode};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Userns {
    pub mode: Option<Mode>,
    #[serde(deserialize_with = "pool_unless_empty")]
    pub pool: Option<IdRange>,
    pub ids_per_pod: u32,
    pub auto_namespaces: Vec<String>,
    pub exempt_namespaces: Vec<String>,
    pub host_paths: HostPaths,
}

impl Default for Userns {
    fn default() -> Self {
        Self {
            mode: None,
            pool: None,
            ids_per_pod: IDS_PER_POD,
            auto_namespaces: Vec::new(),
            exempt_namespaces: Vec::new(),
            host_paths: HostPaths::default(),
        }
    }
}

/// The section as it is in force, for `status`, the log and the metrics.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct IsolationPolicy {
    pub mode: String,
    pub auto_namespaces: Vec<String>,
    pub exempt_namespaces: Vec<String>,
    pub host_paths: Vec<String>,
}

fn pool_unless_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Option<IdRange>, D::Error> {
    let text = String::deserialize(input)?;
    let pool = (!text.trim().is_empty()).then(|| text.parse());
    pool.transpose().map_err(D::Error::custom)
}

impl Userns {
    /// Whether the pods of this Kubernetes namespace are under the policy.
    pub fn covers(&self, namespace: &str) -> bool {
        matches_any(&self.auto_namespaces, namespace)
            && !matches_any(&self.exempt_namespaces, namespace)
    }

    pub fn is_set(&self) -> bool {
        self.pool.is_some() || !self.auto_namespaces.is_empty()
    }

    /// How many pods the pool has room for.
    pub fn capacity(&self) -> Option<u32> {
        Some(self.pool?.capacity(self.ids_per_pod))
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        let (key, count) = ("ids_per_pod", self.ids_per_pod);
        if count == 0 || !count.is_multiple_of(IDS_PER_POD) {
            let next = u64::from(count.max(1)).next_multiple_of(IDS_PER_POD.into());
            return Err(Fault {
                key,
                message: format!("{count} is not a multiple of {IDS_PER_POD}; the next is {next}"),
            });
        }
        if let (Some(pool), Some(0)) = (self.pool, self.capacity()) {
            return Err(Fault {
                key,
                message: format!(
                    "the pool {pool} has no room for one pod of {count} ids; enlarge it"
                ),
            });
        }
        for (key, globs) in [
            ("auto_namespaces", &self.auto_namespaces),
            ("exempt_namespaces", &self.exempt_namespaces),
        ] {
            let checked = globs.iter().try_for_each(|glob| check_glob(glob));
            checked.map_err(|message| Fault { key, message })?;
        }
        Ok(())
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
        }
    }
}

impl fmt::Display for IsolationPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.auto_namespaces.is_empty() {
            return write!(f, "{}, for no namespace", self.mode);
        }
        write!(f, "{}, for {}", self.mode, self.auto_namespaces.join(", "))?;
        if !self.exempt_namespaces.is_empty() {
            write!(f, " except {}", self.exempt_namespaces.join(", "))?;
        }
        Ok(())
    }
}

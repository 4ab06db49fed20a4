//! The section `[userns]`: whose pods are isolated, with which ids, and on which paths they are root.

use std::fmt;

use cri_shim_agent::host_paths::HostPaths;
use cri_shim_agent::id_range::IdRange;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use wildmatch::WildMatch;

use super::{Config, Fault, Mode};

const LONGEST_NAMESPACE: usize = 63;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Userns {
    pub(crate) mode: Option<Mode>,
    #[serde(deserialize_with = "pool_unless_empty")]
    pub(crate) pool: Option<IdRange>,
    pub(crate) auto_namespaces: Vec<String>,
    pub(crate) exempt_namespaces: Vec<String>,
    pub(crate) host_paths: HostPaths,
}

/// The section as it is in force, for `status`, the log and the metrics.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct IsolationPolicy {
    pub(crate) mode: String,
    pub(crate) auto_namespaces: Vec<String>,
    pub(crate) exempt_namespaces: Vec<String>,
    pub(crate) host_paths: Vec<String>,
}

fn pool_unless_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Option<IdRange>, D::Error> {
    let text = String::deserialize(input)?;
    let pool = (!text.trim().is_empty()).then(|| text.parse());
    pool.transpose().map_err(D::Error::custom)
}

impl Userns {
    /// Whether the pods of this Kubernetes namespace are under the policy.
    pub(crate) fn covers(&self, namespace: &str) -> bool {
        let any = |globs: &[String]| globs.iter().any(|g| WildMatch::new(g).matches(namespace));
        any(&self.auto_namespaces) && !any(&self.exempt_namespaces)
    }

    pub(crate) fn is_set(&self) -> bool {
        self.pool.is_some() || !self.auto_namespaces.is_empty()
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        for (key, globs) in [
            ("auto_namespaces", &self.auto_namespaces),
            ("exempt_namespaces", &self.exempt_namespaces),
        ] {
            if let Some(glob) = globs.iter().find(|glob| !can_match(glob)) {
                let meant = likely_meaning(glob).map(|meant| format!("; did you mean {meant}?"));
                let message = format!(
                    "no namespace can match {glob:?}: a name has up to {LONGEST_NAMESPACE} of a-z, \
                     0-9 and inner dashes, and the wildcards are * and ?{}",
                    meant.unwrap_or_default()
                );
                return Err(Fault { key, message });
            }
        }
        Ok(())
    }
}

fn can_match(glob: &str) -> bool {
    let is_allowed = |c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '*' | '?');
    !glob.is_empty()
        && glob.chars().all(is_allowed)
        && glob.trim_matches('-') == glob
        && glob.replace('*', "").len() <= LONGEST_NAMESPACE
}

/// Reads it as a regular expression, a list, or a name in another style.
fn likely_meaning(glob: &str) -> Option<String> {
    let plain = glob.to_lowercase().replace(".*", "*").replace(".+", "?*");
    let plain = plain.replace(['_', '.'], "-").replace('%', "*");
    let plain = plain.replace(['^', '$', '(', ')', '"', '\''], "");
    let parts = plain
        .split([',', ';', '|', ' ', '\t', '\n'])
        .filter(|part| !part.is_empty());
    let complete = |part: &str| match part.ends_with('-') {
        true => format!("{part}*"),
        false => part.to_owned(),
    };
    let globs = Vec::from_iter(parts.map(complete));
    let quoted = Vec::from_iter(globs.iter().map(|glob| format!("{glob:?}")));
    (!globs.is_empty() && globs.iter().all(|glob| can_match(glob))).then(|| quoted.join(", "))
}

impl IsolationPolicy {
    pub(crate) fn of(config: &Config) -> Self {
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

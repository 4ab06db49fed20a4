//! The root-only directory through which the shim and the wrapper talk.
//!
//! | Path | Holds | Written by |
//! |---|---|---|
//! | `plans/<token>.json` | a [`Plan`] | the shim, before it forwards the create |
//! | `bindings/<container id>` | a link to the plan | whoever first knows the id |
//! | `receipts/<id>.json` | a [`Receipt`] | the wrapper; the shim after its own verification |

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

use cri_shim_agent::plan::Plan;
use serde::{Deserialize, Serialize};

use crate::Report;
use crate::state_file::{self, Lifetime, StateError, StateFile, if_present};
use crate::wrapper::DeviceNode;

pub const DEFAULT_RUN_DIR: &str = "/run/cri-shim";

/// The name of a plan: 128 random bits, so that nobody can claim another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlanToken(u128);

/// A whole container or sandbox id, safe to use as a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuntimeId(String);

#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct BadName {
    text: String,
    expected: &'static str,
}

/// Proof that the wrapper created a sandbox or container, or that a container was verified.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    /// Where the OCI runtime writes the process id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid_file: Option<PathBuf>,
    #[serde(default)]
    pub cgroups_path: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<Report>,
    /// Those that the wrapper is to make at the start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<DeviceNode>,
    /// The SELinux label that they are to have, as the container's own `/dev` does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_label: Option<String>,
    /// The process that holds the pod's namespaces, where the runtime has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox_pid: Option<u32>,
}

impl StateFile for Receipt {
    const VERSION: u32 = 1;
    const LIFETIME: Lifetime = Lifetime::UntilReboot;
}

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("the container's plan {0} is missing; remove the container and create it again")]
    Missing(PathBuf),
    #[error(transparent)]
    State(#[from] StateError),
}

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    fn directories(&self) -> [PathBuf; 3] {
        ["plans", "bindings", "receipts"].map(|name| self.0.join(name))
    }

    /// Makes the directories. Only the shim does, so a wrapper without a shim leaves nothing behind.
    pub fn prepare(&self) -> Result<(), StateError> {
        self.directories()
            .iter()
            .try_for_each(|dir| state_file::create_dir(dir))
    }

    /// Every file. Each one's stem is the token or id that it belongs to.
    pub fn files(&self) -> Result<Vec<PathBuf>, StateError> {
        let [plans, bindings, receipts] = self.directories().map(|dir| state_file::list(&dir));
        Ok([plans?, bindings?, receipts?].concat())
    }

    /// The paths among [`Self::files`] that a token or an id may have.
    pub fn files_of(&self, stem: &RuntimeId) -> [PathBuf; 3] {
        let plan = self.plans_dir().join(format!("{stem}.json"));
        [self.receipt_path(stem), self.binding_path(stem), plan]
    }

    /// The containers that have been tied to a plan.
    pub fn bound_ids(&self) -> Result<Vec<RuntimeId>, StateError> {
        let links = state_file::list(&self.0.join("bindings"))?;
        let id = |link: &PathBuf| link.file_name()?.to_str()?.parse().ok();
        Ok(links.iter().filter_map(id).collect())
    }

    pub fn plans_dir(&self) -> PathBuf {
        self.0.join("plans")
    }

    fn plan_path(&self, token: PlanToken) -> PathBuf {
        self.plans_dir().join(format!("{token}.json"))
    }

    fn binding_path(&self, id: &RuntimeId) -> PathBuf {
        self.0.join(format!("bindings/{id}"))
    }

    fn receipt_path(&self, id: &RuntimeId) -> PathBuf {
        self.0.join(format!("receipts/{id}.json"))
    }

    pub fn write_plan(&self, token: PlanToken, plan: &Plan) -> Result<(), StateError> {
        state_file::write(&self.plan_path(token), plan)
    }

    pub fn plan(&self, token: PlanToken) -> Result<Plan, PlanError> {
        let path = self.plan_path(token);
        crate::plan::read(&path)?.ok_or(PlanError::Missing(path))
    }

    /// Records that container `id` is to get the plan. A container's plan never changes its name.
    pub fn bind(&self, id: &RuntimeId, token: PlanToken) -> Result<(), StateError> {
        let link = self.binding_path(id);
        match symlink(format!("../plans/{token}.json"), &link) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                if self.binding(id)? == Some(token) {
                    return Ok(());
                }
                Err(StateError::io("create", &link)(error))
            }
            other => other.map_err(StateError::io("create", &link)),
        }
    }

    pub fn binding(&self, id: &RuntimeId) -> Result<Option<PlanToken>, StateError> {
        let link = self.binding_path(id);
        let token = fs::read_link(&link).and_then(|target| {
            let stem = target.file_stem().unwrap_or_default().to_string_lossy();
            stem.parse().map_err(io::Error::other)
        });
        match if_present(token) {
            // A file in place of one of our directories: then nothing can have been bound.
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(None),
            other => other.map_err(StateError::io("read", &link)),
        }
    }

    pub fn write_receipt(&self, id: &RuntimeId, receipt: &Receipt) -> Result<(), StateError> {
        state_file::write(&self.receipt_path(id), receipt)
    }

    pub fn receipt(&self, id: &RuntimeId) -> Result<Option<Receipt>, StateError> {
        state_file::read(&self.receipt_path(id))
    }
}

impl PlanToken {
    pub fn random() -> io::Result<Self> {
        let mut bits = [0; 16];
        getrandom::fill(&mut bits).map_err(io::Error::other)?;
        Ok(Self(u128::from_ne_bytes(bits)))
    }
}

impl BadName {
    fn new(text: &str, expected: &'static str) -> Self {
        let text = text.chars().take(80).collect();
        Self { text, expected }
    }
}

impl FromStr for PlanToken {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let token = u128::from_str_radix(text, 16).ok().map(Self);
        let canonical = token.filter(|token| token.to_string() == text);
        canonical.ok_or_else(|| BadName::new(text, "a plan's name (32 hex digits)"))
    }
}

impl fmt::Display for PlanToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for RuntimeId {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if (1..=200).contains(&text.len()) && text.bytes().all(plain) {
            return Ok(Self(text.to_owned()));
        }
        Err(BadName::new(
            text,
            "a container or sandbox id (up to 200 letters, digits, - and _)",
        ))
    }
}

impl RuntimeId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RuntimeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_leave_its_directory() {
        for text in ["", ".", "..", "../x", "a/b", "a\0", "a\n"] {
            assert!(text.parse::<RuntimeId>().is_err(), "{text:?}");
            assert!(text.parse::<PlanToken>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_container_is_bound_once() {
        let dir = tempfile::tempdir().unwrap();
        let run_dir = RunDir::new(dir.path());
        let id = "c1".parse().unwrap();
        let [first, second] = [(); 2].map(|()| PlanToken::random().unwrap());
        assert_eq!(run_dir.binding(&id).unwrap(), None);

        run_dir.prepare().unwrap();
        run_dir.bind(&id, first).unwrap();
        run_dir.bind(&id, first).unwrap();
        run_dir.bind(&id, second).unwrap_err();
        assert_eq!(run_dir.binding(&id).unwrap(), Some(first));
        assert!(matches!(run_dir.plan(first), Err(PlanError::Missing(_))));
    }
}

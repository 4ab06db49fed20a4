//! What a container needs so that it works in a user namespace as it does without one.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fmt, io};

use cri_shim_agent::text::joined;
use cri_shim_agent::userns::IdMapping;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Report;
use crate::json::{Malformed, array_at};
use crate::verify::Process;

/// The device through which a VPN makes its interface.
pub const TUN: &str = "/dev/net/tun";

/// Who puts [`TUN`] into a container that could make it by itself without a user namespace. Neither
/// adds a device rule, so it opens where the container's own would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tun {
    ByWrapper,
    /// The request gets a mount of the node's file.
    Mounted,
}

/// Each list holds paths in the container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parity {
    /// runc could only bind the node's own files, so the wrapper makes these anew.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    /// The same for all devices that the runtime lists below these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_directories: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tun: Option<Tun>,
    /// The volumes that have filesystems mounted below them, which the wrapper has id-mapped too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub with_submounts: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub image_volumes: Vec<String>,
    /// The pod's sysctl `kernel.domainname`, which CRI-O skips for every pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain_name: Option<String>,
    /// They stand in for capabilities.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rlimits: BTreeMap<String, u64>,
    /// What it cannot do in a user namespace, though it has asked to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<String>,
}

impl Parity {
    pub(super) fn needs_wrapper(&self) -> bool {
        !(self.devices.is_empty()
            && self.device_directories.is_empty()
            && self.tun != Some(Tun::ByWrapper)
            && self.with_submounts.is_empty()
            && self.rlimits.is_empty()
            && self.domain_name.is_none())
    }

    pub(super) fn edit_config(&self, config: &mut Value) -> Result<(), Malformed> {
        for path in &self.with_submounts {
            let is_it = |mount: &&mut Value| {
                mount["destination"].as_str().map(Path::new) == Some(Path::new(path))
            };
            for mount in array_at(config, &["mounts"])?.iter_mut().filter(is_it) {
                let options = array_at(mount, &["options"])?;
                options.retain(|option| option != "idmap" && option != "ridmap");
                options.push("ridmap".into());
            }
        }
        if self.tun == Some(Tun::ByWrapper) {
            let devices = array_at(config, &["linux", "devices"])?;
            if !devices.iter().any(|device| device["path"] == TUN) {
                devices.push(json!({
                    "path": TUN, "type": "c", "major": 10, "minor": 200,
                    "fileMode": 0o666, "uid": 0, "gid": 0,
                }));
            }
        }
        if let Some(name) = &self.domain_name {
            config["domainname"] = json!(name);
        }
        self.edit_process(config, &["process"])
    }

    pub(super) fn edit_process(&self, document: &mut Value, at: &[&str]) -> Result<(), Malformed> {
        for (name, value) in &self.rlimits {
            let rlimits = array_at(document, &[at, &["rlimits"]].concat())?;
            rlimits.retain(|limit| limit["type"] != *name);
            rlimits.push(json!({"type": name, "soft": value, "hard": value}));
        }
        Ok(())
    }

    pub(super) fn verify(
        &self,
        process: &Process,
        mapping: &IdMapping,
        report: &mut Report,
    ) -> io::Result<()> {
        let is_pods = |uid| mapping.uids.iter().any(|span| span.has_host_id(uid));
        for (kind, paths) in [
            ("device", &self.devices),
            ("image volume", &self.image_volumes),
        ] {
            for path in paths {
                let found = process
                    .find(path)?
                    .map(|file| file.metadata())
                    .transpose()?;
                if !found.is_some_and(|found| is_pods(found.uid())) {
                    report.lacking.push(format!(
                        "its {kind} {path} does not belong to its user namespace"
                    ));
                }
            }
        }
        if self.tun.is_some() && process.find(TUN)?.is_none() {
            report.lacking.push(format!("it has no device {TUN}"));
        }
        Ok(())
    }
}

/// Each part begins with a comma, since it follows those of the user namespace.
impl fmt::Display for Parity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, list) in [
            ("own device nodes", joined(&self.devices, ", ")),
            (
                "own device nodes below",
                joined(&self.device_directories, ", "),
            ),
            ("ready-made", joined(self.tun.map(|_| TUN), "")),
            ("id-mapped mounts below", joined(&self.with_submounts, ", ")),
            ("id-mapped image volumes", joined(&self.image_volumes, ", ")),
            ("raised", joined(self.rlimits.keys(), ", ")),
            (
                "loses",
                joined(self.losses.iter().map(|loss| format!("[{loss}]")), " "),
            ),
        ] {
            if !list.is_empty() {
                write!(f, ", {what} {list}")?;
            }
        }
        Ok(())
    }
}

//! Whether tenants' pods can start on this node, by the installed `doctor` and the running daemon.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use cri_shim_daemon::config::{DEFAULT_SOCKET, Endpoint};
use cri_shim_daemon::daemon::state::DaemonState;
use cri_shim_daemon::state::namespace_labels::LabelWatch;
use serde::Deserialize;

use super::rollout;
use crate::install::live;

/// The checks of `doctor` whose failure keeps an isolated pod from starting, now or after a reboot.
const DECISIVE: [&str; 8] = [
    "runtime",
    "shim",
    "units",
    "endpoint",
    "wrapper",
    "oci_runtime",
    "kernel",
    "id_pools",
];

#[derive(Deserialize)]
struct Diagnosis {
    features: Vec<Feature>,
    checks: Vec<Check>,
}

#[derive(Deserialize)]
struct Feature {
    name: String,
    mode: String,
    by: String,
    #[serde(default)]
    note: String,
}

#[derive(Deserialize)]
struct Check {
    name: String,
    status: String,
    detail: String,
    fix: Option<String>,
}

/// It runs the node's own program, which may be of an earlier release than this one.
pub(super) fn examine(config_file: &Path) -> Result<()> {
    let mut doctor = rollout::shim();
    doctor
        .args(["doctor", "--output=json", "--config"])
        .arg(config_file);
    let output = doctor
        .stdin(Stdio::null())
        .output()
        .context("cannot run doctor")?;
    let diagnosis: Diagnosis = serde_json::from_slice(&output.stdout)
        .with_context(|| format!("doctor says: {}", String::from_utf8_lossy(&output.stderr)))?;
    for check in diagnosis.checks {
        if check.status == "fail" && DECISIVE.contains(&check.name.as_str()) {
            let fix = check.fix.map(|fix| format!("; {fix}"));
            bail!("{}{}", check.detail, fix.unwrap_or_default());
        }
    }
    for feature in diagnosis.features {
        let is_lacking = feature.mode != "off" && feature.by == "none";
        ensure!(
            feature.name != "user_namespaces" || !is_lacking,
            "no pod can get a user namespace: {}",
            feature.note
        );
    }
    Ok(())
}

pub(super) fn ask_daemon() -> Result<DaemonState> {
    live::ask_daemon(&Endpoint::at(DEFAULT_SOCKET))
}

pub(super) fn require_kubelet(daemon: &DaemonState) -> Result<()> {
    ensure!(
        daemon.kubelet_connections > 0,
        "no kubelet is connected to the shim; see the kubelet's journal"
    );
    Ok(())
}

pub(super) fn require_labels(daemon: &DaemonState) -> Result<()> {
    match &daemon.label_watch {
        None | Some(LabelWatch::Watching) => Ok(()),
        Some(LabelWatch::Starting) => bail!("the shim has not read namespaces' labels yet"),
        Some(LabelWatch::Failing(reason)) => {
            bail!("the shim cannot read namespaces' labels: {reason}")
        }
    }
}

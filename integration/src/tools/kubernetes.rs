//! The kubelet, and the programs of its control plane.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Version, cached, conda, fitting, on_path};

/// All parts are of one minor release, which keeps them within Kubernetes' version skew.
const MINOR: u32 = 34;

pub fn kubelet() -> Result<PathBuf> {
    fitting("kubelet", is_pinned).map_or_else(|| fetched("kubelet"), Ok)
}

pub fn api_server() -> Result<PathBuf> {
    fitting("kube-apiserver", is_pinned).map_or_else(|| fetched("kube-apiserver"), Ok)
}

/// The controller manager and the scheduler.
pub fn controllers() -> Result<[PathBuf; 2]> {
    let [manager, scheduler] = ["kube-controller-manager", "kube-scheduler"]
        .map(|name| fitting(name, is_pinned).map_or_else(|| fetched(name), Ok));
    Ok([manager?, scheduler?])
}

pub fn helm() -> Result<PathBuf> {
    if let Some(helm) = on_path("helm") {
        return Ok(helm);
    }
    let installed = cached("helm", |dir| conda::install(&["kubernetes-helm"], dir));
    Ok(installed
        .context("cannot get helm: put it on PATH")?
        .join("env/bin/helm"))
}

pub fn kubectl() -> Result<PathBuf> {
    on_path("kubectl").map_or_else(|| fetched("kubectl"), Ok)
}

pub fn etcd() -> Result<PathBuf> {
    fitting("etcd", |version| version >= Version(3, 4, 0)).map_or_else(|| fetched("etcd"), Ok)
}

/// Gets etcd, the API server and kubectl.
pub fn provision_control_plane() -> Result<()> {
    [etcd, api_server, kubectl]
        .into_iter()
        .try_for_each(|part| part().map(drop))
}

fn is_pinned(version: Version) -> bool {
    matches!(version, Version(1, MINOR, _))
}

fn fetched(program: &str) -> Result<PathBuf> {
    let installed = cached(&format!("kubernetes-1.{MINOR}"), |dir| {
        let [node, server, client] =
            ["node", "server", "client"].map(|part| format!("kubernetes-{part}=1.{MINOR}"));
        conda::install(&[&node, &server, &client, "etcd"], dir)
    });
    let dir = installed.with_context(|| {
        format!(
            "cannot get {program}: install micromamba, or put etcd and the kubelet, \
             kube-apiserver and kubectl of Kubernetes 1.{MINOR} on PATH"
        )
    })?;
    Ok(dir.join("env/bin").join(program))
}

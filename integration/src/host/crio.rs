//! Configures a CRI-O found on PATH for a node. pinns is on PATH too; it finds conmon by itself.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::setup::{CLOSED_REGISTRY, PAUSE, REGISTRY, RuntimePaths, UNKNOWN_HANDLER, quoted};
use crate::tools;

/// Writes the configuration and returns the command line.
pub(super) fn prepare(paths: &RuntimePaths) -> Result<Vec<PathBuf>> {
    let crio = tools::crio().context("crio is not on PATH")?;
    let pinns = tools::on_path("pinns").context("CRI-O's pinns is not on PATH")?;
    let accept_all = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;
    fs::write(paths.home.join("policy.json"), accept_all)?;

    // A script, since the shim would look through a link.
    let other = paths.bin.join(UNKNOWN_HANDLER);
    fs::write(&other, "#!/bin/sh\nexec \"${0%/*}/runc\" \"$@\"\n")?;
    fs::set_permissions(&other, fs::Permissions::from_mode(0o755))?;

    let plain_http = |registry| format!("[[registry]]\nlocation = '{registry}'\ninsecure = true\n");
    let registries = [REGISTRY, CLOSED_REGISTRY].map(plain_http).concat();
    let mut line = vec![crio];
    // Each has a directory of drop-ins, in place of the machine's. A test may add to it.
    for (flag, name, text) in [
        ("--config", "crio.conf", config(paths, &pinns, &other)),
        ("--registries-conf", "registries.conf", registries),
    ] {
        let file = paths.home.join(name);
        let drop_ins = file.with_added_extension("d");
        fs::write(&file, text)?;
        fs::create_dir_all(&drop_ins)?;
        line.extend([flag.into(), file, format!("{flag}-dir").into(), drop_ins]);
    }
    Ok(line)
}

fn config(paths: &RuntimePaths, pinns: &Path, other: &Path) -> String {
    let [pinns, other] = [pinns, other].map(quoted);
    // NRI is on once a test has made this directory.
    let has_nri = paths.home.join("nri").exists();
    let [nri_socket, nri_plugins] =
        ["nri/nri.sock", "nri/plugins"].map(|name| quoted(&paths.home.join(name)));
    let [root, state, logs, policy] =
        ["root", "state", "logs", "policy.json"].map(|name| quoted(&paths.home.join(name)));
    let [socket, handler, cdi_specs, cni_config, cni_plugins] = [
        &paths.socket,
        &paths.handler,
        &paths.cdi_specs,
        &paths.cni_config,
        &paths.cni_plugins,
    ]
    .map(|path| quoted(path));
    format!(
        r#"[crio]
root = {root}
runroot = {state}
log_dir = {logs}
storage_driver = "overlay"

[crio.api]
listen = {socket}

[crio.runtime]
default_runtime = "runc"
cgroup_manager = "cgroupfs"
apparmor_profile = "unconfined"
cdi_spec_dirs = [{cdi_specs}]
enable_pod_events = true
pinns_path = {pinns}
# It would rewrite the machine's.
irqbalance_config_restore_file = "disable"

[crio.runtime.runtimes.runc]
runtime_path = {handler}
runtime_root = "/run/runc"
monitor_cgroup = "pod"

[crio.runtime.runtimes.{UNKNOWN_HANDLER}]
runtime_path = {other}
runtime_root = "/run/other"
monitor_cgroup = "pod"

[crio.image]
pause_image = "{PAUSE}"
pause_command = ""
signature_policy = {policy}

[crio.network]
network_dir = {cni_config}
plugin_dirs = [{cni_plugins}]

[crio.nri]
enable_nri = {has_nri}
nri_listen = {nri_socket}
nri_plugin_dir = {nri_plugins}
nri_plugin_config_dir = {nri_plugins}
nri_plugin_request_timeout = "10s"
"#
    )
}

/// Puts a script of the same name in front of `oci_runtime`. CRI-O gives a pause container an
/// `oomScoreAdj` of -998, which takes CAP_SYS_RESOURCE, and it has no setting to leave that out.
pub(super) fn without_oom_score(oci_runtime: &Path, dir: &Path) -> Result<PathBuf> {
    let edit = r#"sed -i 's/"oomScoreAdj": *-998/"oomScoreAdj": 0/' "$word/config.json""#;
    let script = format!(
        "#!/bin/sh\nfor word; do [ \"$last\" = --bundle ] && {edit}; last=$word; done\nexec {} \"$@\"\n",
        quoted(oci_runtime)
    );
    let path = dir.join(oci_runtime.file_name().context("it has no name")?);
    fs::create_dir(dir)?;
    fs::write(&path, script)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
    Ok(path)
}

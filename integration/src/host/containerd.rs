//! Configures containerd for a node. Beyond paths, only what the machine forces differs from
//! the defaults; in particular CDI is on or off as the release has it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;

use super::setup::{
    CLOSED_REGISTRY, PAUSE, REGISTRY, RuntimePaths, UNKNOWN_HANDLER, UNTRUSTED_REGISTRY, quoted,
};
use crate::tools::Containerd;

/// Writes the configuration and returns the command line.
pub(super) fn prepare(line: Containerd, paths: &RuntimePaths) -> Result<Vec<PathBuf>> {
    let programs = line.bin_dir()?;
    let other_shim = format!("containerd-shim-{UNKNOWN_HANDLER}-v2");
    for (name, program) in [
        ("ctr", "ctr"),
        ("containerd-shim-runc-v2", "containerd-shim-runc-v2"),
        (&other_shim, "containerd-shim-runc-v2"),
    ] {
        // By rename, since another release's link may be there, and in use.
        let link = paths.bin.join("new");
        symlink(programs.join(program), &link)?;
        fs::rename(link, paths.bin.join(name))?;
    }
    for (scheme, registry) in [
        ("http", REGISTRY),
        ("http", CLOSED_REGISTRY),
        ("https", UNTRUSTED_REGISTRY),
    ] {
        let dir = paths.home.join("registries").join(registry);
        fs::create_dir_all(&dir)?;
        let hosts =
            format!("server = \"{scheme}://{registry}\"\n[host.\"{scheme}://{registry}\"]\n");
        fs::write(dir.join("hosts.toml"), hosts)?;
    }
    let file = paths.home.join("config.toml");
    fs::write(&file, config(paths))?;
    Ok(vec![programs.join("containerd"), "--config".into(), file])
}

/// Version 2 of the format, which every line reads.
fn config(paths: &RuntimePaths) -> String {
    let [root, state, opt, registries] =
        ["root", "state", "opt", "registries"].map(|name| quoted(&paths.home.join(name)));
    let [socket, handler, cdi_specs, cni_config, cni_plugins] = [
        &paths.socket,
        &paths.handler,
        &paths.cdi_specs,
        &paths.cni_config,
        &paths.cni_plugins,
    ]
    .map(|path| quoted(path));
    // A test may leave further settings of the CRI plugin here, and restart the runtime.
    let extra = fs::read_to_string(paths.home.join("cri.toml")).unwrap_or_default();
    // NRI is on once a test has made this directory.
    let no_nri = !paths.home.join("nri").exists();
    let [nri_socket, nri_plugins] =
        ["nri/nri.sock", "nri/plugins"].map(|name| quoted(&paths.home.join(name)));
    format!(
        r#"version = 2
root = {root}
state = {state}

[grpc]
address = {socket}

[plugins."io.containerd.internal.v1.opt"]
path = {opt}

[plugins."io.containerd.nri.v1.nri"]
disable = {no_nri}
socket_path = {nri_socket}
plugin_path = {nri_plugins}
plugin_config_path = {nri_plugins}
# critest stalls a plugin for two seconds, which is just when the default gives it up.
plugin_request_timeout = "10s"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
cdi_spec_dirs = [{cdi_specs}]
# Lowering the score takes CAP_SYS_RESOURCE, and a profile would outlive the node.
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = {cni_plugins}, conf_dir = {cni_config} }}
registry = {{ config_path = {registries} }}
{extra}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = {handler}, SystemdCgroup = false }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{UNKNOWN_HANDLER}]
runtime_type = "io.containerd.{UNKNOWN_HANDLER}.v2"
"#
    )
}

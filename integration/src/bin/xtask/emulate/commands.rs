//! The commands that need no node must answer under emulation as they do natively.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use cri_shim_integration::workspace;

use super::passed;

const POLICY: &str = r#"[userns]
pool = "1048576:7208960"
auto_namespaces = ["tenant-*"]
"#;

/// The first pod gets a user namespace and a swap limit, and the second is refused.
const PODS: [&str; 2] = [
    "{apiVersion: v1, kind: Pod, metadata: {name: web, namespace: tenant-a}, spec: {containers: [
        {name: app, image: app, resources: {requests: {memory: 300Mi}, limits: {memory: 1Gi}}}]}}",
    "{apiVersion: v1, kind: Pod, metadata: {name: root, namespace: tenant-a}, spec: {containers: [
        {name: app, image: app, securityContext: {privileged: true}}]}}",
];

const EXPLAIN: &str = "explain -o json --config policy.toml --memory 16Gi --swap 4Gi --cgroup v2";

/// `native` and `emulated` are the directories of the two `cri-shim` programs.
pub(super) fn compare(native: &Path, emulated: &Path, scratch: &Path) -> Result<()> {
    let shipped = fs::read_to_string(workspace::root().join("packaging/config.toml"))?;
    for (name, text) in [
        ("shipped.toml", &*shipped),
        ("policy.toml", POLICY),
        ("typo.toml", &POLICY.replace("pool", "poll")),
        ("web.yaml", PODS[0]),
        ("root.yaml", PODS[1]),
    ] {
        fs::write(scratch.join(name), text)?;
    }
    // The exit code and the text keep two programs that fail alike from passing.
    for (line, code, text) in [
        ("--version", 0, env!("CARGO_PKG_VERSION")),
        ("config check --any-node shipped.toml", 0, "shipped.toml"),
        ("config check --any-node typo.toml", 1, "poll"),
        // That is 300 MiB of 16 GiB, as a share of the 4 GiB of swap.
        (&format!("{EXPLAIN} -f web.yaml"), 0, "78643200"),
        (&format!("{EXPLAIN} -f root.yaml"), 3, "privileged"),
    ] {
        let answer = |dir: &Path| {
            let mut shim = Command::new(dir.join("cri-shim"));
            shim.args(line.split(' ')).env_clear().current_dir(scratch);
            let output = shim.output().context("cannot start cri-shim");
            output.map(|output| (output.status.code(), printed(&output)))
        };
        let ((expected_code, expected), (got_code, got)) = (answer(native)?, answer(emulated)?);
        ensure!(
            got_code == Some(code) && got.contains(text),
            "`cri-shim {line}` should exit with {code} and print {text:?}, but gave:\n{got}"
        );
        ensure!(
            (got_code, &got) == (expected_code, &expected),
            "`cri-shim {line}` differs. Natively:\n{expected}\nUnder emulation:\n{got}"
        );
        passed(&format!("`cri-shim {line}` answers as the native program"));
    }
    Ok(())
}

fn printed(output: &Output) -> String {
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|o| String::from_utf8_lossy(o));
    format!("{stdout}{stderr}({})", output.status)
}

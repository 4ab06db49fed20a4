//! `cri-shim doctor` on nodes that are broken one way at a time. The guest has the other ways.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use cri_shim_integration::doctor::Diagnosis;
use cri_shim_integration::host::Node;
use cri_shim_integration::workspace;
use serde_json::json;

use crate::{Suite, V1_6, V1_7, V2};

const POOL: &str = "[userns]\npool = '3000000000:1048576'";

pub(crate) fn register(suite: &mut Suite) {
    let wrapped = V1_7.with_wrapper();
    suite.add(names_who_provides_what, &[V1_6, V1_7, wrapped, V2]);
    suite.add(finds_a_broken_wrapper, &[wrapped]);
    suite.add(checks_what_privileged_containers_need, &[V2, wrapped]);
    suite.add(finds_a_broken_node, &[V2]);
    suite.add(warns_of_a_meshs_cni_plugin, &[V1_7, V2]);
}

/// With `prefix` before the command, and `policy` added to a copy of the shim's configuration.
fn diagnose_under(node: &Node, prefix: &[&str], policy: &str) -> Result<Diagnosis> {
    let config = fs::read_to_string(node.path("shim.toml"))?;
    fs::write(node.path("doctor.toml"), format!("{config}\n{policy}\n"))?;
    let program = workspace::product("cri-shim")?.display().to_string();
    let command = [
        "sh",
        "-c",
        Diagnosis::SCRIPT,
        &program,
        "--config=doctor.toml",
    ];
    Diagnosis::parse(&node.run("env".as_ref(), &[prefix, &command].concat())?)
}

fn diagnose(node: &Node, policy: &str) -> Result<Diagnosis> {
    diagnose_under(node, &[], policy)
}

fn names_who_provides_what(node: &mut Node) -> Result<()> {
    let found = diagnose(node, POOL)?;
    let (wanted, (check, status, words)) = match node.setup() {
        V1_6 => (["shim", "none", "shim"], ("runtime", "fail", "no user nam")),
        V1_7 => (["shim", "none", "shim"], ("wrapper", "fail", "lacks it")),
        V2 => (
            ["runtime", "runtime", "shim"],
            ("wrapper", "ok", "no handler"),
        ),
        _ => (["wrapper"; 3], ("wrapper", "ok", "called by runc")),
    };
    let features = ["devices", "user_namespaces", "read_back"];
    assert_eq!(features.map(|name| found.provider(name)), wanted);
    assert!(found.0["untested"].to_string().contains("handler other"));
    found.expect(check, status, words)
}

fn finds_a_broken_wrapper(node: &mut Node) -> Result<()> {
    let sound = diagnose(node, "")?;
    sound.expect("wrapper", "ok", "")?;
    sound.expect("oci_runtime", "ok", "version")?;

    // It stands in for runc 1.0, which has no `features`.
    let old = node.path("bin/runc-1.0");
    let script = "#!/bin/sh\n[ \"$1\" = --version ] && echo runc version 1.0.3\n";
    fs::write(&old, script)?;
    fs::set_permissions(&old, Permissions::from_mode(0o755))?;
    let (runc, run_dir) = (node.oci_runtime(), node.run_dir());
    let settings = |runtime, run_dir| json!({"runtime": runtime, "run_dir": run_dir}).to_string();
    let (itself, absent) = (node.wrapper_link(), node.path("bin/crun"));
    for (text, check, words) in [
        ("{".to_owned(), "wrapper", "runc.json"),
        (settings(runc, &absent), "wrapper", "looks for plans in"),
        (settings(&itself, &run_dir), "wrapper", "wrapper itself"),
        (settings(&absent, &run_dir), "oci_runtime", "cannot run"),
        (
            settings(&old, &run_dir),
            "oci_runtime",
            "1.0.3 cannot id-map",
        ),
    ] {
        fs::write(node.wrapper_link().with_extension("json"), text)?;
        diagnose(node, POOL)?.expect(check, "fail", words)?;
    }
    fs::remove_file(node.wrapper_link())?;
    diagnose(node, "")?.expect("oci_runtime", "fail", "No such file")
}

fn checks_what_privileged_containers_need(node: &mut Node) -> Result<()> {
    diagnose(node, POOL)?.expect("privileged", "ok", "no namespace")?;
    let policy = format!("{POOL}\nprivileged_namespaces = ['ci']");
    let found = diagnose(node, &policy)?;
    found.expect("id_pools", "ok", "room for 4 pods of privileged_namespaces")?;
    let lacks_wrapper = found.expect("privileged", "fail", "lacks the wrapper");
    assert_eq!(lacks_wrapper.is_ok(), !node.setup().wrapper);
    let has_v1 = !fs::exists("/sys/fs/cgroup/cgroup.controllers")?;
    assert_eq!(
        found.expect("privileged", "warn", "cgroup v1").is_ok(),
        has_v1
    );
    let old_kernel = diagnose_under(node, &["setarch", "--uname-2.6"], &policy)?;
    old_kernel.expect("privileged", "fail", "cannot mount its layers")
}

fn finds_a_broken_node(node: &mut Node) -> Result<()> {
    let sound = diagnose(node, "[cpu]\nreserved = '0'")?;
    for check in [
        "config", "runtime", "shim", "kernel", "cpus", "cdi", "id_pools",
    ] {
        sound.expect(check, "ok", "")?;
    }
    // It then assumes the default sockets, in the node's own empty /run.
    diagnose(node, "[swap]\nbehaviour = 1")?.expect("config", "fail", "did you mean")?;
    let present = fs::read_to_string("/sys/devices/system/cpu/present")?;
    let all_reserved = format!("[cpu]\nreserved = '{}'", present.trim());
    for (policy, check, words) in [
        (&*all_reserved, "cpus", "leaves none"),
        ("[userns]\nauto_namespaces = ['*']", "id_pools", "no pool"),
    ] {
        diagnose(node, policy)?.expect(check, "fail", words)?;
    }
    let with_backport = diagnose_under(node, &["setarch", "--uname-2.6"], POOL)?;
    with_backport.expect("kernel", "ok", "Linux 2.6")?;
    // No kernel id-maps a ramfs, so it stands in for an old kernel's tmpfs.
    let script = "mount -t ramfs test /dev/shm && exec setarch --uname-2.6 \"$@\"";
    let launcher = ["unshare", "--mount", "sh", "-c", script, "sh"];
    let old_kernel = diagnose_under(node, &launcher, POOL)?;
    old_kernel.expect("kernel", "fail", "Linux 2.6")?;
    assert_eq!(old_kernel.provider("user_namespaces"), "none");

    fs::write(node.path("cdi/broken.yaml"), "kind: [")?;
    diagnose(node, "")?.expect("cdi", "fail", "broken.yaml")?;
    let config = fs::read_to_string(node.path("shim.toml"))?;
    fs::write(node.path("shim.toml"), config.replace("/cdi\"", "/cni\""))?;
    diagnose(node, "")?.expect("cdi", "warn", "the runtime reads specs from")?;

    node.kill_shim();
    diagnose(node, "")?.expect("shim", "fail", "shim.sock")?;
    node.kill_runtime();
    let down = diagnose(node, "")?;
    down.expect("runtime", "fail", "runtime.sock")?;
    down.expect("wrapper", "skipped", "")
}

fn warns_of_a_meshs_cni_plugin(node: &mut Node) -> Result<()> {
    let chain = |kind| json!({"name": "z", "plugins": [{"type": "bridge"}, {"type": kind}]});
    // An installer's backup is not read.
    let backup = node.path("cni/z.conflist.bak");
    fs::write(backup, chain("istio-cni").to_string())?;
    diagnose(node, POOL)?.expect("mesh", "ok", "no mesh")?;
    for (network, words) in [
        (chain("linkerd-cni"), "z.conflist: linkerd-cni cannot"),
        (json!({"type": "istio-cni"}), "before Istio 1.30"),
    ] {
        fs::write(node.path("cni/z.conflist"), network.to_string())?;
        diagnose(node, POOL)?.expect("mesh", "warn", words)?;
    }
    diagnose(node, "")?.expect("mesh", "ok", "isolates no pod")
}

//! The state files that commit a92e97a wrote, in `fixtures/format-2`, open whole.
//!
//! Its plans have version 2 only where the release before it would misread them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use cri_shim_oci::RunDir;
use cri_shim_proto::cri::{ListPodSandboxResponse, PodSandbox, PodSandboxMetadata};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::edits::{answer_plain_sandbox, containerd};
use crate::rig::Rig;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-2");

fn copy(fixture: &str, dir: &Path) {
    let mut copy = Command::new("cp");
    copy.arg("-R").arg(format!("{FIXTURES}/{fixture}")).arg(dir);
    assert!(copy.status().unwrap().success());
}

fn without_version(file: &Path) -> Value {
    let mut stored: Value = fs::read_to_string(file).unwrap().parse().unwrap();
    stored.as_object_mut().unwrap().remove("version");
    stored
}

fn entries(dir: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("{FIXTURES}/{dir}")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[tokio::test]
async fn plans_ranges_cpus_and_pulls_are_shown() {
    // While no runtime answers, nothing is freed.
    let mut rig = Rig::without_runtime("").await;
    copy("run", &rig.path(""));
    copy("state", &rig.path(""));
    rig.kill_and_restart_shim().await;
    let status: Value = rig.status("json").await.parse().unwrap();

    let held = |name: &str| {
        let mut pools = status["pools"].as_array().unwrap().iter();
        let holders = &pools.find(|pool| pool["name"] == name).unwrap()["holders"];
        let holders = holders.as_array().unwrap().iter();
        let mut held = Vec::from_iter(holders.map(|holder| holder["has"].as_str().unwrap()));
        held.sort_unstable();
        held
    };
    assert_eq!(
        held("id_ranges"),
        ["1048576:65536", "1114112:65536", "1179648:65536"]
    );
    assert_eq!(held("exclusive_cpus"), ["0"]);
    assert_eq!(status["pulls"]["images"][0]["cause"], "RegistryUnavailable");

    let containers = status["containers"].as_array().unwrap();
    let plans = entries("run/plans");
    assert_eq!(containers.len(), 4);
    assert_eq!(plans.len(), 4);
    for file in plans {
        let stored = without_version(&file);
        let is_shown = containers.iter().any(|shown| shown["plan"] == stored);
        assert!(is_shown, "{stored} is not among {containers:?}");
    }
}

#[test]
fn receipts_lose_nothing() {
    let run_dir = RunDir::new(format!("{FIXTURES}/run"));
    let files = entries("run/receipts");
    assert_eq!(files.len(), 8);
    for file in files {
        let id = file.file_stem().unwrap().to_str().unwrap().parse().unwrap();
        let receipt = run_dir.receipt(&id).unwrap().unwrap();
        assert_eq!(json!(receipt), without_version(&file));
    }
}

#[tokio::test]
async fn the_pod_of_its_layer_is_named() {
    let mut rig = containerd("").await;
    // This process stands in for the layer's, which a daemon might end.
    rig.signal(Signal::SIGKILL);
    rig.shim_exit().await;
    copy("run-volumes", &rig.path(""));
    let name = entries("run-volumes")[0].file_name().unwrap().to_owned();
    let layer = rig.path("run-volumes").join(name);
    let lock = File::create(layer.join("lock")).unwrap();
    let whole_file = libc::flock {
        l_type: libc::F_WRLCK.try_into().unwrap(),
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(&lock, FcntlArg::F_SETLK(&whole_file)).unwrap();

    let spec = without_version(&layer.join("layer.json"));
    let items = vec![PodSandbox {
        id: spec["sandbox_id"].as_str().unwrap().into(),
        metadata: Some(PodSandboxMetadata {
            name: "layered".into(),
            namespace: "default".into(),
            ..PodSandboxMetadata::default()
        }),
        ..PodSandbox::default()
    }];
    rig.answer("ListPodSandbox", &ListPodSandboxResponse { items });
    rig.answer("ListContainers", &());
    answer_plain_sandbox(&rig);
    let output = rig.try_status("json").await;
    let status: Value = serde_json::from_slice(&output.stdout).unwrap();
    let named = &status["pods_to_recreate"][0];
    assert_eq!(named["pod"], "default/layered", "{status}");
    assert!(named["reason"].to_string().contains("earlier release"));
}

#[test]
fn its_install_is_undone() {
    let root = tempfile::tempdir().unwrap();
    copy("installed/.", root.path());
    let mut uninstall = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
    uninstall.args(["uninstall", "--root"]).arg(root.path());
    let output = uninstall.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let read = |path| fs::read_to_string(root.path().join(path)).unwrap();
    assert_eq!(read("etc/containerd/config.toml"), "version = 2 # ours\n");
    assert_eq!(
        read("var/lib/kubelet/config.yaml"),
        "containerRuntimeEndpoint: unix:///run/containerd/containerd.sock\n"
    );
    let drop_in = "etc/systemd/system/kubelet.service.d/90-cri-shim.conf";
    assert!(!root.path().join(drop_in).exists());
}

//! The state files that the first release wrote, in `fixtures/format-1`, open whole.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::rig::{Rig, until};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

/// While no runtime answers, nothing is freed.
async fn upgraded() -> Rig {
    let hosting = "[hosting]\ndevice_plugin_dir = 'DIR/plugins'\ndra_registry_dir = 'DIR/registry'";
    let rig = Rig::without_runtime(hosting).await;
    let mut copy = Command::new("cp");
    copy.arg("-R")
        .args(["run", "state"].map(|dir| format!("{FIXTURES}/{dir}")));
    assert!(copy.arg(rig.path("")).status().unwrap().success());
    rig
}

#[tokio::test]
async fn plans_ranges_cpus_devices_and_pulls_are_shown() {
    let mut rig = upgraded().await;
    rig.kill_and_restart_shim().await;
    let status: Value = rig.status("json").await.parse().unwrap();
    let pools = status["pools"].as_array().unwrap().iter();
    let held = Vec::from_iter(pools.map(|pool| json!([pool["name"], pool["holders"][0]["has"]])));
    assert_eq!(
        held,
        [
            json!(["id_ranges", "1048576:65536"]),
            json!(["exclusive_cpus", "0"]),
            json!(["example.com/gpu", "gpu1, gpu2, gpu3"])
        ]
    );
    assert_eq!(status["pulls"]["images"][0]["cause"], "RegistryUnavailable");

    let shown = Vec::from_iter(
        status["containers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|c| &c["plan"]),
    );
    let files = Vec::from_iter(fs::read_dir(format!("{FIXTURES}/run/plans")).unwrap());
    assert_eq!((shown.len(), files.len()), (4, 4));
    for file in files {
        let mut stored: Value = fs::read_to_string(file.unwrap().path())
            .unwrap()
            .parse()
            .unwrap();
        stored.as_object_mut().unwrap().remove("version");
        assert!(shown.contains(&&stored), "{stored} is not among {shown:?}");
    }
}

#[tokio::test]
async fn a_claim_is_unprepared_once_its_pod_is_gone() {
    let mut rig = upgraded().await;
    rig.answer("ListPodSandbox", &());
    rig.answer("ListContainers", &());
    rig.start_runtime();
    rig.kill_and_restart_shim().await;
    until(|| {
        rig.log()
            .contains("no DRA driver has registered as gpu.example.com")
    })
    .await;
    assert!(rig.log().contains("freed its claim"), "{}", rig.log());
}

#[test]
fn its_install_is_undone() {
    let root = tempfile::tempdir().unwrap();
    let mut copy = Command::new("cp");
    copy.arg("-R")
        .arg(format!("{FIXTURES}/installed/."))
        .arg(root.path());
    assert!(copy.status().unwrap().success());
    let mut uninstall = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
    let output = uninstall
        .args(["uninstall", "--root"])
        .arg(root.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let read = |path| fs::read_to_string(root.path().join(path)).unwrap();
    assert_eq!(read("etc/containerd/config.toml"), "version = 2 # ours\n");
    assert_eq!(
        read("var/lib/kubelet/config.yaml"),
        "containerRuntimeEndpoint: unix:///run/containerd/containerd.sock\n"
    );
}

//! What user namespaces change on the wire, and what they must not.

use std::fs;
use std::os::unix::fs::symlink;

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use serde_json::json;
use tonic::{Code, Status};

use crate::rig::{Rig, outcome, until};

const STATUS: &str = "/runtime.v1.RuntimeService/Status";
const RUN: &str = "/runtime.v1.RuntimeService/RunPodSandbox";
const POOL: &str = "[userns]\npool = '2000000000:131072'\n";

fn answer_version(rig: &Rig, release: &str) {
    let version = VersionResponse {
        runtime_name: "containerd".into(),
        runtime_version: release.into(),
    };
    rig.answer("Version", &version);
}

fn agents_pod() -> Vec<u8> {
    let ids = vec![IdMapping {
        host_id: 2_000_000_000,
        container_id: 0,
        length: 65_536,
    }];
    let mut request = RunPodSandboxRequest::default();
    let linux = request
        .config
        .get_or_insert_default()
        .linux
        .get_or_insert_default();
    let context = linux.security_context.get_or_insert_default();
    context
        .namespace_options
        .get_or_insert_default()
        .userns_options = Some(UserNamespace {
        mode: NamespaceMode::Pod.into(),
        uids: ids.clone(),
        gids: ids,
    });
    request.encode_to_vec()
}

#[tokio::test]
async fn the_agents_pod_arrives_unchanged_even_with_unusable_state() {
    let mut rig = Rig::start(POOL).await;
    answer_version(&rig, "v2.1.0");
    rig.answer("ListPodSandbox", &ListPodSandboxResponse::default());
    assert_eq!(rig.relay(RUN, &agents_pod(), b"").await, agents_pod());
    assert!(rig.path("state/id-ranges/2000000000+65536.json").exists());

    fs::remove_dir_all(rig.path("state")).unwrap();
    fs::write(rig.path("state"), "a file in the directory's place").unwrap();
    rig.kill_and_restart_shim().await;
    assert_eq!(rig.relay(RUN, &agents_pod(), b"").await, agents_pod());
}

#[tokio::test]
async fn a_sandbox_that_never_ran_anything_is_not_asked_about() {
    let ready = PodSandboxState::SandboxReady;
    let stopped = PodSandboxState::SandboxNotready;
    for (state, inhabited, questions) in [(stopped, "b", 0), (stopped, "a", 1), (ready, "b", 1)] {
        let mut rig = Rig::start(POOL).await;
        answer_version(&rig, "v2.1.0");
        let items = vec![PodSandbox {
            id: "a".into(),
            state: state.into(),
            ..PodSandbox::default()
        }];
        let containers = vec![Container {
            pod_sandbox_id: inhabited.into(),
            ..Container::default()
        }];
        rig.answer("ListContainers", &ListContainersResponse { containers });
        rig.answer("ListPodSandbox", &ListPodSandboxResponse { items });
        rig.relay(RUN, &agents_pod(), b"").await;
        let asked = rig.times_asked("PodSandboxStatus");
        assert_eq!(asked.min(1), questions, "{state:?}, {inhabited}");
    }
}

#[tokio::test]
async fn status_does_not_wait_for_an_oci_runtime_that_hangs() {
    let mut rig = Rig::without_runtime("").await;
    // The OCI runtime behind the wrapper waits until the rig's directory is gone.
    let link = rig.path("runc");
    let asked = rig.path("asked");
    symlink(env!("CARGO_BIN_EXE_cri-shim-oci"), &link).unwrap();
    let hang = rig.path("crun");
    let script = "#!/bin/sh\nf=$(dirname \"$0\")/asked; : > \"$f\"\nwhile [ -e \"$f\" ]; do sleep 0.1; done\n";
    fs::write(&hang, script).unwrap();
    fs::set_permissions(&hang, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let settings = json!({"runtime": hang, "run_dir": rig.path("run")});
    fs::write(rig.path("runc.json"), settings.to_string()).unwrap();
    let handler = json!({"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": link}});
    let config = json!({"containerd": {"runtimes": {"runc": handler}}});
    let verbose = StatusResponse {
        info: [("config".into(), config.to_string())].into(),
        ..StatusResponse::default()
    };
    rig.answer("Status", &verbose);
    answer_version(&rig, "v1.7.24");
    rig.start_runtime();

    rig.relay(STATUS, b"", b"\x0a\x00").await;
    until(|| asked.exists()).await;
    rig.relay(STATUS, b"", b"not even a message").await;
    let response = rig.caller().await.send(STATUS, b"").await;
    rig.arrival().await.fail(Status::aborted("its own"));
    assert_eq!(outcome(response).await.unwrap_err().code(), Code::Aborted);
    let log = fs::read_to_string(rig.path("log")).unwrap();
    assert!(
        !log.contains("advertising"),
        "the survey ended first: {log}"
    );
}

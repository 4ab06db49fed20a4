//! What hangs stalls those who need it, and nobody else.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Stdio;

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use serde_json::Value;

use crate::edits::{CREATE, POLICY, START, containerd, create, field, planned_container};
use crate::rig::{Rig, promptly, serve_command, until};
use crate::verification::{run_with_plan, unisolated_plan};

/// Whoever reads the file waits for as long as the result lives. Returns once somebody does.
async fn hang_on(file: &Path, provoke: impl Future) -> File {
    let _ = fs::remove_file(file);
    mkfifo(file, Mode::S_IRWXU).unwrap();
    let _provoked = provoke.await;
    let mut writer = None;
    until(|| {
        let mut options = File::options();
        options.write(true).custom_flags(OFlag::O_NONBLOCK.bits());
        writer = options.open(file).ok();
        writer.is_some()
    })
    .await;
    writer.unwrap()
}

async fn assert_serves(rig: &mut Rig) {
    for method in [
        "ListContainers",
        "Status",
        "StopPodSandbox",
        "RemoveContainer",
    ] {
        let path = format!("/runtime.v1.RuntimeService/{method}");
        rig.relay(&path, b"", b"").await;
    }
    rig.relay("/runtime.v1.ImageService/PullImage", b"", b"")
        .await;
    rig.relay(CREATE, &create("0-1", b""), b"").await;
}

#[tokio::test]
async fn a_log_reader_that_stalls() {
    let mut rig = containerd(POLICY).await;
    let mut command = serve_command(&rig.path(""));
    rig.restart_shim_as(command.stderr(Stdio::piped())).await;
    // More than the pipe and the shim's queue hold.
    let name = field(1, &field(1, &[b'x'; 100_000]));
    for _ in 0..20 {
        rig.relay(CREATE, &create("0-1", &name), b"").await;
    }
    assert_serves(&mut rig).await;
}

#[tokio::test]
async fn a_plan_that_cannot_be_read() {
    let mut rig = containerd(POLICY).await;
    let token = planned_container(&mut rig).await;
    let caller = rig.caller().await;
    let request = field(1, b"c1");
    let plan = rig.path(&format!("run/plans/{token}.json"));
    let _hang = hang_on(&plan, caller.send(START, &request)).await;

    assert_serves(&mut rig).await;
    let status: Value = rig.status("json").await.parse().unwrap();
    let call = &status["daemon"]["calls_in_flight"][0];
    assert_eq!(
        [&call["method"], &call["waits_for"]],
        ["StartContainer", "the disk"]
    );
}

#[tokio::test]
async fn a_file_that_hangs_while_the_shim_starts() {
    let mut rig = containerd(POLICY).await;
    let history = rig.path("run/pulls.json");
    let _hang = hang_on(&history, rig.kill_and_restart_shim()).await;
    assert_serves(&mut rig).await;
}

#[tokio::test]
async fn a_container_whose_status_never_comes() {
    let mut rig = containerd("").await;
    let ids = ["hung", "other"];
    let containers = ids.map(|id| run_with_plan(&rig, id, &unisolated_plan()));
    let listed = containers
        .each_ref()
        .map(|(listed, _)| listed.clone())
        .into();
    rig.answer(
        "ListContainers",
        &ListContainersResponse { containers: listed },
    );
    let [_, (_, other)] = containers;
    rig.answer_with("ContainerStatus", move |request| {
        let request = ContainerStatusRequest::decode(request).unwrap();
        (request.container_id == "other").then(|| Ok(other.encode_to_vec()))
    });
    rig.kill_and_restart_shim().await;
    promptly(|| rig.log().contains("id=other")).await;
}

//! What becomes of a hosted device once the layer in front of a create has handed the call on.

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use cri_shim_proto::device_plugin::{self as plugin, RegisterRequest};
use tonic::{Code, Status};

use crate::edits::{CREATE, answer_plain_sandbox, containerd, pod};
use crate::rig::{Caller, Rig, outcome, soon, until};

/// Its plugin has one device, and its runtime lists `pod1` and never a container.
async fn node_with_one_device() -> Rig {
    let rig = containerd("[hosting]\ndevice_plugin_dir = 'DIR/plugins'").await;
    answer_plain_sandbox(&rig);
    let items = vec![PodSandbox {
        id: "pod1".into(),
        ..PodSandbox::default()
    }];
    rig.answer("ListPodSandbox", &ListPodSandboxResponse { items });
    rig.answer("ListContainers", &ListContainersResponse::default());

    let devices = vec![plugin::Device {
        id: "0".into(),
        health: "Healthy".into(),
    }];
    let container_responses = vec![plugin::ContainerAllocateResponse::default()];
    rig.answer("GetDevicePluginOptions", &());
    rig.answer("ListAndWatch", &plugin::ListAndWatchResponse { devices });
    rig.answer(
        "Allocate",
        &plugin::AllocateResponse {
            container_responses,
        },
    );
    until(|| rig.log().contains("hosting device plugins")).await;
    rig.start_plugin("plugins/a.sock");
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: "a.sock".into(),
        resource_name: "a.io/gpu".into(),
    };
    let caller = Caller::connect(&rig.path("plugins/kubelet.sock")).await;
    let path = "/v1beta1.Registration/Register";
    outcome(caller.send(path, &request.encode_to_vec()).await)
        .await
        .unwrap();
    rig
}

fn container(name: &str) -> ContainerConfig {
    let mut config = ContainerConfig {
        annotations: [("cri-shim/devices".into(), "a.io/gpu=1".into())].into(),
        ..ContainerConfig::default()
    };
    config.metadata.get_or_insert_default().name = name.into();
    config
}

fn create(config: ContainerConfig) -> Vec<u8> {
    let request = CreateContainerRequest {
        pod_sandbox_id: "pod1".into(),
        config: Some(config),
        sandbox_config: pod("default", &[]).config,
    };
    request.encode_to_vec()
}

async fn fail_in_the_runtime(rig: &mut Rig, status: Status) {
    let caller = rig.caller().await;
    let response = caller.send(CREATE, &create(container("first"))).await;
    rig.arrival().await.fail(status);
    outcome(response).await.unwrap_err();
}

async fn assert_free(rig: &mut Rig) {
    rig.relay(CREATE, &create(container("second")), b"").await;
}

async fn assert_taken(rig: &Rig) {
    let refusal = rig.refusal(CREATE, &create(container("second"))).await;
    assert_eq!(refusal.code(), Code::ResourceExhausted, "{refusal}");
    assert!(refusal.message().contains("1 in use"), "{refusal}");
}

#[tokio::test]
async fn a_container_that_was_made_keeps_its_device() {
    let mut rig = node_with_one_device().await;
    rig.relay(CREATE, &create(container("first")), b"").await;
    assert_taken(&rig).await;
}

#[tokio::test]
async fn an_unknown_outcome_keeps_the_device() {
    let mut rig = node_with_one_device().await;
    fail_in_the_runtime(&mut rig, Status::deadline_exceeded("slow")).await;
    assert_taken(&rig).await;
}

#[tokio::test]
async fn a_call_that_the_runtime_resets_keeps_the_device() {
    let mut rig = node_with_one_device().await;
    let caller = rig.caller().await;
    let response = caller.send(CREATE, &create(container("first"))).await;
    drop(rig.arrival().await);
    soon(response).await.unwrap_err();
    assert_taken(&rig).await;
}

#[tokio::test]
async fn the_runtimes_refusal_frees_the_device() {
    let mut rig = node_with_one_device().await;
    fail_in_the_runtime(&mut rig, Status::not_found("no such image")).await;
    assert_free(&mut rig).await;
}

#[tokio::test]
async fn the_shims_own_refusal_frees_the_device() {
    let mut rig = node_with_one_device().await;
    let mut misspelt = container("first");
    misspelt
        .annotations
        .insert("cri-shim/claim".into(), "x".into());
    let refusal = rig.refusal(CREATE, &create(misspelt)).await;
    assert!(
        refusal.message().contains("did you mean cri-shim/claims?"),
        "{refusal}"
    );
    assert_eq!(rig.times_asked("Allocate"), 1);
    assert_free(&mut rig).await;
}

#[tokio::test]
async fn a_pod_with_a_hosted_device_is_not_restored() {
    let rig = containerd("").await;
    let request = RestorePodRequest {
        config: pod("default", &[]).config,
        container_configs: vec![ContainerConfig::default(), container("first")],
        ..RestorePodRequest::default()
    };
    let path = "/runtime.v1.RuntimeService/RestorePod";
    assert_eq!(
        rig.refusal(path, &request.encode_to_vec()).await.message(),
        "cri-shim: pod default/web cannot be restored with devices that the shim hosts; \
         run it afresh"
    );
}

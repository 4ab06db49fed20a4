//! Device plugins and DRA drivers that say too much, or nothing.

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;

use cri_shim_proto::device_plugin::{
    AllocateResponse, ContainerAllocateResponse, Device, DevicePluginOptions, ListAndWatchResponse,
    RegisterRequest,
};
use cri_shim_proto::plugin_registration::PluginInfo;
use cri_shim_proto::{Message, dra};
use tokio::net::UnixListener;
use tonic::Status;

use super::{LONG, annotated, assert_alive, assert_brief, capped_shim};
use crate::edits::{CREATE, field};
use crate::rig::{Caller, Rig, outcome, soon, until};

const MESSAGE_LIMIT: usize = 4 << 20;
const TOO_LARGE: &str = "the limit is: 4194304 bytes";

async fn hosting_shim() -> Rig {
    let config = "[hosting]\ndevice_plugin_dir = 'DIR/plugins'\ndra_registry_dir = 'DIR/drivers'";
    let rig = capped_shim(config).await;
    until(|| rig.log().contains("hosting device plugins")).await;
    rig
}

async fn register(rig: &Rig, [version, endpoint, resource]: [&str; 3]) -> Result<Vec<u8>, Status> {
    let request = RegisterRequest {
        version: version.into(),
        endpoint: endpoint.into(),
        resource_name: resource.into(),
    };
    let caller = Caller::connect(&rig.path("plugins/kubelet.sock")).await;
    let path = "/v1beta1.Registration/Register";
    outcome(caller.send(path, &request.encode_to_vec()).await).await
}

/// The refusal of a create with this annotation.
async fn refusal(rig: &Rig, key: &str, value: &str) -> String {
    let request = annotated(key, value.into());
    rig.refusal(CREATE, &request).await.message().into()
}

#[track_caller]
fn assert_logged_briefly(rig: &Rig, cause: &str) {
    let log = rig.log();
    assert!(log.contains(cause), "{cause:?} is not in the log");
    log.lines().for_each(|line| assert_brief(line, ""));
}

#[tokio::test]
async fn a_registration_past_a_limit() {
    let mut rig = hosting_shim().await;
    let long = &*"a".repeat(LONG);
    let huge = &*"a".repeat(MESSAGE_LIMIT);
    for (fields, cause) in [
        ([long, "a.sock", "a.io/gpu"], "is not v1beta1"),
        (["v1beta1", "a.sock", long], "is not a resource name"),
        (["v1beta1", long, "a.io/gpu"], "cannot connect to"),
        (["v1beta1", &format!("/{long}"), "a.io/gpu"], "beside"),
        (["v1beta1", "a.sock", huge], TOO_LARGE),
    ] {
        assert_brief(register(&rig, fields).await.unwrap_err().message(), cause);
    }
    assert_logged_briefly(&rig, "refused a device plugin");
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn a_device_plugins_message_past_its_limit() {
    let mut rig = hosting_shim().await;
    let huge = "a".repeat(MESSAGE_LIMIT);
    let answer = ContainerAllocateResponse {
        envs: [("A".into(), huge.clone())].into(),
        ..ContainerAllocateResponse::default()
    };
    let container_responses = vec![answer];
    rig.answer(
        "Allocate",
        &AllocateResponse {
            container_responses,
        },
    );
    rig.answer("GetDevicePluginOptions", &DevicePluginOptions::default());
    rig.start_plugin("plugins/a.sock");

    for (id, cause) in [(huge, "has disconnected"), ("0".into(), TOO_LARGE)] {
        let health = "Healthy".into();
        let devices = vec![Device { id, health }];
        rig.answer("ListAndWatch", &ListAndWatchResponse { devices });
        register(&rig, ["v1beta1", "a.sock", "a.io/gpu"])
            .await
            .unwrap();
        assert_brief(
            &refusal(&rig, "cri-shim/devices", "a.io/gpu=1").await,
            cause,
        );
    }
    assert_logged_briefly(&rig, "a device plugin disconnected");
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn a_device_plugins_list_of_two_million_empty_devices() {
    let mut rig = hosting_shim().await;
    rig.answer("GetDevicePluginOptions", &DevicePluginOptions::default());
    let list = field(1, b"").repeat(2_000_000);
    rig.answer_with("ListAndWatch", move |_| Some(Ok(list.clone())));
    rig.start_plugin("plugins/a.sock");
    register(&rig, ["v1beta1", "a.sock", "a.io/gpu"])
        .await
        .unwrap();
    let refusal = refusal(&rig, "cri-shim/devices", "a.io/gpu=1").await;
    assert_brief(&refusal, "has disconnected");
    assert_logged_briefly(&rig, "more than 500000 values");
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn a_dra_drivers_message_past_its_limit() {
    let mut rig = hosting_shim().await;
    let result = dra::NodePrepareResourceResponse {
        error: "a".repeat(MESSAGE_LIMIT),
        ..Default::default()
    };
    let claims = [("1".into(), result)].into();
    rig.answer(
        "NodePrepareResources",
        &dra::NodePrepareResourcesResponse { claims },
    );
    rig.answer("NotifyRegistrationStatus", &());

    let long = &*"a".repeat(LONG);
    let drivers = [
        ([long, "d.io", "v1.DRAPlugin"], "(registered: none)"),
        (["DRAPlugin", "d.io", long], "(registered: none)"),
        (["DRAPlugin", long, "v1.DRAPlugin"], "(registered: aaaa"),
        (["DRAPlugin", "d.io", "v1.DRAPlugin"], TOO_LARGE),
    ];
    for (index, ([kind, name, version], cause)) in drivers.into_iter().enumerate() {
        let info = PluginInfo {
            r#type: kind.into(),
            name: name.into(),
            supported_versions: vec![version.into()],
            ..PluginInfo::default()
        };
        rig.answer("GetInfo", &info);
        rig.start_plugin(&format!("drivers/{index}.sock"));
        let verdicts = ["refused a plugin", "a DRA driver registered"];
        until(|| {
            verdicts
                .map(|line| rig.log().matches(line).count())
                .iter()
                .sum::<usize>()
                > index
        })
        .await;
        assert_brief(&refusal(&rig, "cri-shim/claims", "d.io/c/1").await, cause);
    }
    assert_logged_briefly(&rig, "cri-shim speaks");
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn no_dra_driver_waits_until_a_hung_one_is_given_up() {
    let mut rig = hosting_shim().await;
    fs::create_dir(rig.path("staged")).unwrap();
    let hung = ["staged/a", "staged/b"].map(|name| UnixListener::bind(rig.path(name)).unwrap());
    fs::rename(rig.path("staged"), rig.path("drivers")).unwrap();
    let is_open = |mut stream: &UnixStream| stream.read_to_end(&mut Vec::new()).is_err();
    // Each scan greets them again, so a slow machine has more than one try.
    soon(async {
        loop {
            let mut greetings = Vec::new();
            for listener in &hung {
                greetings.push(listener.accept().await.unwrap().0.into_std().unwrap());
            }
            if greetings.iter().all(is_open) {
                break;
            }
        }
    })
    .await;
    assert_alive(&mut rig).await;
}

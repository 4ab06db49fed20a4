//! What an edited request looks like when it arrives, and what is refused before it does.

use std::fs;

use bytes::Bytes;
use cri_shim_oci::{Receipt, Report, RunDir};
use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use tonic::Code;

use crate::rig::{Rig, framed, outcome, until};

pub(crate) const RUN: &str = "/runtime.v1.RuntimeService/RunPodSandbox";
pub(crate) const CREATE: &str = "/runtime.v1.RuntimeService/CreateContainer";
pub(crate) const START: &str = "/runtime.v1.RuntimeService/StartContainer";
pub(crate) const UPDATE: &str = "/runtime.v1.RuntimeService/UpdateContainerResources";
pub(crate) const REMOVE: &str = "/runtime.v1.RuntimeService/RemoveContainer";
pub(crate) const POLICY: &str =
    "[cpu]\nreserved = '0'\n[userns]\npool = '2000000000:131072'\nauto_namespaces = ['tenant-*']\n";

pub(crate) async fn containerd(config: &str) -> Rig {
    let rig = Rig::start(config).await;
    let version = VersionResponse {
        runtime_name: "containerd".into(),
        runtime_version: "v2.1.0".into(),
    };
    rig.answer("Version", &version);
    rig.answer("ListPodSandbox", &ListPodSandboxResponse::default());
    rig
}

/// Makes the runtime know `pod1`, as a sandbox without a user namespace.
pub(crate) fn answer_plain_sandbox(rig: &Rig) {
    let status = PodSandboxStatus {
        id: "pod1".into(),
        ..PodSandboxStatus::default()
    };
    let response = PodSandboxStatusResponse {
        status: Some(status),
        ..Default::default()
    };
    rig.answer("PodSandboxStatus", &response);
}

pub(crate) fn field(number: u8, payload: &[u8]) -> Vec<u8> {
    let key = if number < 16 {
        vec![number << 3 | 2]
    } else {
        vec![number << 3 | 0x82, number >> 4]
    };
    let mut length = Vec::new();
    // An encoded length is the head of a message that is encoded with its length.
    payload.to_vec().encode(&mut length).unwrap();
    let length = length.get(1..length.len() - payload.len()).unwrap_or(&[0]);
    [&key, length, payload].concat()
}

pub(crate) fn entry(number: u8, key: &str, value: &[u8]) -> Vec<u8> {
    field(
        number,
        &[field(1, key.as_bytes()), field(2, value)].concat(),
    )
}

/// A create with a field from the future at every depth, and a value that is not UTF-8.
pub(crate) fn create(cpus: &str, labels: &[u8]) -> Vec<u8> {
    let future = field(99, b"\xff\0future");
    let resources = [future.clone(), field(6, cpus.as_bytes()), future.clone()].concat();
    let linux = [field(1, &resources), future.clone()].concat();
    let config = [
        &entry(6, "RAW", b"\xff\xfe")[..],
        &field(15, &linux),
        &future,
        labels,
    ]
    .concat();
    [
        field(1, b"pod1"),
        future.clone(),
        field(2, &config),
        field(3, &future),
    ]
    .concat()
}

pub(crate) fn pod(namespace: &str, labels: &[(&str, &str)]) -> RunPodSandboxRequest {
    let config = PodSandboxConfig {
        metadata: Some(PodSandboxMetadata {
            name: "web".into(),
            uid: "u".into(),
            namespace: namespace.into(),
        }),
        labels: labels
            .iter()
            .map(|(key, value)| ((*key).into(), (*value).into()))
            .collect(),
        ..PodSandboxConfig::default()
    };
    RunPodSandboxRequest {
        config: Some(config),
        ..RunPodSandboxRequest::default()
    }
}

/// Creates a planned container `c1`, and returns its plan's name.
pub(crate) async fn planned_container(rig: &mut Rig) -> String {
    let arrived = rig.relay(CREATE, &create("0-1", b""), b"").await;
    let labels = CreateContainerRequest::decode(&arrived[..])
        .unwrap()
        .config
        .unwrap()
        .labels;
    let token = labels["cri-shim/plan"].clone();
    let status = ContainerStatus {
        id: "c1".into(),
        labels,
        ..ContainerStatus::default()
    };
    rig.answer(
        "ContainerStatus",
        &ContainerStatusResponse {
            status: Some(status),
            ..Default::default()
        },
    );
    token
}

fn files(rig: &Rig, directory: &str) -> usize {
    fs::read_dir(rig.path(directory)).map_or(0, Iterator::count)
}

#[tokio::test]
async fn an_edit_changes_no_other_byte() {
    let mut rig = containerd(POLICY).await;
    for path in [CREATE, "/runtime.v1alpha2.RuntimeService/CreateContainer"] {
        let forged = entry(9, "cri-shim/plan", b"forged");
        let arrived = rig.relay(path, &create("0-1", &forged), b"").await;
        let labels = CreateContainerRequest::decode(&arrived[..])
            .unwrap()
            .config
            .unwrap()
            .labels;
        let token = &labels["cri-shim/plan"];
        assert_eq!(
            arrived,
            create("1", &entry(9, "cri-shim/plan", token.as_bytes()))
        );
        assert!(rig.path(&format!("run/plans/{token}.json")).exists());
    }
}

#[tokio::test]
async fn variables_pass_unread() {
    let mut rig = containerd(POLICY).await;
    let undecodable = field(6, &field(1, b"\xff"));
    let sent = create("0-1", &undecodable);
    let arrived = rig.relay(CREATE, &sent, b"").await;
    assert_ne!(arrived, sent);
    assert!(
        arrived
            .windows(undecodable.len())
            .any(|part| part == undecodable)
    );
}

#[tokio::test]
async fn a_call_without_a_plan_is_untouched_and_writes_nothing() {
    let (audit, off) = (
        format!("mode = 'audit'\n{POLICY}"),
        format!("mode = 'off'\n{POLICY}"),
    );
    for (config, cpus, namespace) in [
        ("", "", "shop"),
        (&audit, "0", "tenant-a"),
        (&off, "0", "tenant-a"),
    ] {
        let mut rig = containerd(config).await;
        for (path, request) in [
            (RUN, pod(namespace, &[]).encode_to_vec()),
            (CREATE, create(cpus, b"")),
        ] {
            assert_eq!(rig.relay(path, &request, b"").await, request, "{config}");
        }
        assert_eq!(files(&rig, "run/plans") + files(&rig, "state/id-ranges"), 0);
        let log = rig.log();
        for line in ["audit: would assign host ids", "audit: would refuse"] {
            assert_eq!(log.contains(line), config == audit, "{log}");
        }
    }
}

#[tokio::test]
async fn an_author_cannot_choose_a_range() {
    let mut rig = containerd(POLICY).await;
    for (namespace, expected) in [("shop", None), ("tenant-a", Some("2000000000:65536"))] {
        let request = pod(namespace, &[("cri-shim/userns-range", "999999:65536")]);
        let arrived = rig.relay(RUN, &request.encode_to_vec(), b"").await;
        let config = RunPodSandboxRequest::decode(&arrived[..])
            .unwrap()
            .config
            .unwrap();
        assert_eq!(
            config
                .labels
                .get("cri-shim/userns-range")
                .map(String::as_str),
            expected
        );
        let userns = config
            .namespace_options()
            .and_then(|options| options.user_namespace());
        assert_eq!(
            userns.map(|userns| userns.uids[0].host_id),
            expected.map(|_| 2_000_000_000)
        );
    }
}

#[tokio::test]
async fn containers_follow_their_sandbox_with_the_shim_switched_off() {
    let mut rig = containerd("mode = 'off'").await;
    let labels = [("cri-shim/userns-range".into(), "131072:65536".into())].into();
    let status = PodSandboxStatus {
        id: "pod1-whole".into(),
        labels,
        ..PodSandboxStatus::default()
    };
    rig.answer(
        "PodSandboxStatus",
        &PodSandboxStatusResponse {
            status: Some(status),
            ..Default::default()
        },
    );

    let volume = field(7, &[field(1, b"/data"), field(2, b"/srv")].concat());
    let arrived = rig.relay(CREATE, &create("", &volume), b"").await;
    let arrived = CreateContainerRequest::decode(&arrived[..]).unwrap();
    let container = arrived.config.unwrap();
    let sandbox = arrived.sandbox_config.unwrap();
    let ids = [IdMapping {
        host_id: 131_072,
        container_id: 0,
        length: 65_536,
    }];
    assert_eq!(
        container
            .namespace_options()
            .unwrap()
            .user_namespace()
            .unwrap()
            .gids,
        ids
    );
    assert_eq!(container.namespace_options(), sandbox.namespace_options());
    assert_eq!(container.mounts[0].uid_mappings, ids);
}

#[tokio::test]
async fn a_restore_cannot_slip_past_the_policy() {
    let mut rig = containerd(POLICY).await;
    let path = "/runtime.v1.RuntimeService/RestorePod";
    let restore = |namespace, containers| {
        let container_configs = vec![ContainerConfig::default(); containers];
        RestorePodRequest {
            config: pod(namespace, &[]).config,
            container_configs,
            ..Default::default()
        }
        .encode_to_vec()
    };
    assert!(
        rig.refusal(path, &restore("tenant-a", 0))
            .await
            .message()
            .contains("user namespace")
    );
    assert!(
        rig.refusal(path, &restore("shop", 1))
            .await
            .message()
            .contains("reserved")
    );
    assert_eq!(
        rig.relay(path, &restore("shop", 0), b"").await,
        restore("shop", 0)
    );
}

#[tokio::test]
async fn a_plan_survives_a_kill_guides_updates_and_goes_with_its_container() {
    let mut rig = containerd(POLICY).await;
    planned_container(&mut rig).await;
    rig.kill_and_restart_shim().await;
    rig.relay(START, &field(1, b"c"), b"").await;
    assert!(
        rig.path("run/bindings/c1").exists(),
        "the prefix was not resolved"
    );

    let update = |cpus: &str| [field(1, b"c"), field(2, &field(6, cpus.as_bytes()))].concat();
    for (sent, forwarded) in [("0-1", "1"), ("", ""), ("0", "0"), ("1, 0", "1")] {
        assert_eq!(
            rig.relay(UPDATE, &update(sent), b"").await,
            update(forwarded)
        );
    }

    rig.answer("ListContainers", &ListContainersResponse::default());
    planned_container(&mut rig).await;
    rig.relay(REMOVE, &field(1, b"c"), b"").await;
    // The older plan was never seen in a list, so it stays for its five minutes.
    until(|| (files(&rig, "run/plans"), files(&rig, "run/bindings")) == (1, 0)).await;
}

#[tokio::test]
async fn without_its_plan_a_container_does_not_start_but_all_else_works() {
    let mut rig = containerd(POLICY).await;
    answer_plain_sandbox(&rig);
    let token = planned_container(&mut rig).await;
    fs::remove_dir_all(rig.path("run")).unwrap();
    let missing = rig.refusal(START, &field(1, b"c1")).await;
    assert!(
        missing
            .message()
            .contains(&format!("{token}.json is missing")),
        "{missing}"
    );

    fs::remove_dir_all(rig.path("state")).unwrap();
    for directory in ["run", "state"] {
        fs::write(rig.path(directory), "a file in the directory's place").unwrap();
    }
    rig.kill_and_restart_shim().await;
    for (path, request) in [
        (RUN, pod("tenant-a", &[]).encode_to_vec()),
        (CREATE, create("1", b"")),
    ] {
        assert_eq!(rig.refusal(path, &request).await.code(), Code::Internal);
    }
    let request = [field(1, b"c1"), field(2, b"")].concat();
    for method in [
        "StopContainer",
        "RemoveContainer",
        "StopPodSandbox",
        "RemovePodSandbox",
        "ListContainers",
        "ContainerStatus",
        "Status",
        "UpdateContainerResources",
    ] {
        let path = format!("/runtime.v1.RuntimeService/{method}");
        assert_eq!(rig.relay(&path, &request, b"").await, request);
    }
}

#[tokio::test]
async fn a_start_fails_if_a_limit_is_not_held_and_its_repair_cannot_be_tried() {
    let mut rig = containerd(POLICY).await;
    let token = planned_container(&mut rig).await;
    let response = rig.caller().await.send(START, &field(1, b"c1")).await;
    let arrival = rig.arrival().await;

    let report = Report {
        unheld: vec!["it may run on reserved CPUs 0".into()],
        ..Report::default()
    };
    let receipt = Receipt {
        report: Some(report),
        ..Receipt::default()
    };
    let run_dir = RunDir::new(rig.path("run"));
    run_dir
        .write_receipt(&"c1".parse().unwrap(), &receipt)
        .unwrap();
    fs::remove_file(rig.path(&format!("run/plans/{token}.json"))).unwrap();
    rig.answer("StopContainer", &());
    arrival.succeed(b"");

    let status = outcome(response).await.unwrap_err();
    let text = "was stopped: it may run on reserved CPUs 0, and that cannot be repaired";
    assert!(status.message().contains(text), "{status}");
    assert_eq!(rig.times_asked("StopContainer"), 1);
}

#[tokio::test]
async fn a_malformed_request_is_told_why() {
    let rig = containerd(POLICY).await;
    let caller = rig.caller().await;
    let annotated = |key, value: &str| framed(&create("1", &entry(10, key, value.as_bytes())));
    for (body, cause) in [
        (Bytes::new(), "holds no message"),
        (
            Bytes::from_static(b"\0\0\0\0\x09ab"),
            "of 9 bytes and holds 2",
        ),
        (Bytes::from_static(b"\x01\0\0\0\0"), "is compressed"),
        (framed(b"\x12\x05a"), "malformed"),
        (
            framed(&field(2, &field(1, &field(1, b"\xff")))),
            "ContainerMetadata.name",
        ),
        (framed(&create("1-x", b"")), "\"1-x\" is not a CPU"),
        (
            framed(&create("0", b"")),
            "all of its CPUs (0) are reserved",
        ),
        (
            annotated("cri-shim/memory-request", "lots"),
            "\"lots\" is not a size",
        ),
        (annotated("cdi.k8s.io/x", "gpu0"), "gpu0"),
    ] {
        let status = outcome(caller.send_body(CREATE, body).await)
            .await
            .unwrap_err();
        assert!(
            status.message().starts_with("cri-shim: ") && status.message().contains(cause),
            "{status}"
        );
    }
}

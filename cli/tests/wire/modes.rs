//! Off needs nothing, and an audit says all that enforcing would.

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use tonic::Status;

use crate::edits::{CREATE, POLICY, RUN, START, containerd, create, entry, field, pod};

#[tokio::test]
async fn a_runtime_that_answers_no_question_fails_no_call() {
    for (mode, questions) in [
        (
            "off",
            &["Version", "Status", "PodSandboxStatus", "ContainerStatus"][..],
        ),
        ("audit", &["Status"]),
    ] {
        let mut rig = containerd(&format!("mode = '{mode}'\n{POLICY}")).await;
        for method in questions {
            rig.answer_with(method, |_| Some(Err(Status::internal("broken"))));
        }
        rig.kill_and_restart_shim().await;
        let sandbox = pod("tenant-a", &[]).encode_to_vec();
        for (path, request) in [
            (RUN, sandbox),
            (CREATE, create("", b"")),
            (START, field(1, b"c1")),
        ] {
            assert_eq!(rig.relay(path, &request, b"").await, request, "{mode}");
        }
    }
}

#[tokio::test]
async fn an_audit_tells_of_devices_that_nothing_hosts() {
    let mut rig = containerd("mode = 'audit'").await;
    let request = create("", &entry(10, "cri-shim/devices", b"example.com/gpu=1"));
    rig.relay(CREATE, &request, b"").await;
    let log = rig.log();
    assert!(
        log.contains("would refuse") && log.contains("device_plugin_dir"),
        "{log}"
    );
}

#[tokio::test]
async fn an_audit_tells_of_a_shortage_of_cpus() {
    let mut rig = containerd("[cpu]\nmode = 'audit'\npolicy = 'static'").await;
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)
        .unwrap()
        .unwrap();
    let mut containers = Vec::new();
    let status = Some(PodSandboxStatus {
        id: "pod1".into(),
        ..Default::default()
    });
    rig.answer(
        "PodSandboxStatus",
        &PodSandboxStatusResponse {
            status,
            ..Default::default()
        },
    );
    for name in ["first", "second"] {
        rig.answer(
            "ListContainers",
            &ListContainersResponse {
                containers: containers.clone(),
            },
        );
        let mut request = CreateContainerRequest {
            pod_sandbox_id: "pod1".into(),
            ..Default::default()
        };
        request
            .sandbox_config
            .get_or_insert_default()
            .linux
            .get_or_insert_default()
            .cgroup_parent = "/kubepods/pod1".into();
        let config = request.config.get_or_insert_default();
        config.metadata.get_or_insert_default().name = name.into();
        config
            .linux
            .get_or_insert_default()
            .resources
            .get_or_insert_default()
            .cpu_quota = cpus * 100_000;
        containers.push(Container {
            pod_sandbox_id: "pod1".into(),
            metadata: config.metadata.clone(),
            ..Default::default()
        });
        rig.relay(CREATE, &request.encode_to_vec(), b"").await;
    }
    let log = rig.log();
    assert!(log.contains("container second: it asks for"), "{log}");
}

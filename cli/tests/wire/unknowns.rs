//! What the shim cannot find out is refused or reported, and never passed.

use std::fs;

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use tonic::{Code, Status};

use crate::edits::{CREATE, POLICY, RUN, containerd, create, pod};
use crate::observing::get;
use crate::rig::{soon, until};
use crate::verification::{run_with_plan, unisolated_plan};

#[tokio::test]
async fn a_container_is_refused_if_its_sandbox_may_be_isolated_and_has_no_status() {
    let not_found = |_: &[u8]| Some(Err(Status::not_found("no such sandbox")));
    let mut rig = containerd(POLICY).await;
    rig.answer_with("PodSandboxStatus", not_found);
    // No pod has a range yet, so this one is the runtime's to refuse.
    rig.relay(CREATE, &create("1", b""), b"").await;
    let tenants = CreateContainerRequest {
        pod_sandbox_id: "pod1".into(),
        config: Some(ContainerConfig::default()),
        sandbox_config: pod("tenant-a", &[]).config,
    };
    let refusal = rig.refusal(CREATE, &tenants.encode_to_vec()).await;
    assert_eq!(refusal.code(), Code::NotFound);

    let id = RunPodSandboxResponse {
        pod_sandbox_id: "pod1".into(),
    };
    let run = pod("tenant-a", &[]).encode_to_vec();
    rig.relay(RUN, &run, &id.encode_to_vec()).await;
    for mode in ["enforce", "audit", "off"] {
        rig.reload(&format!("mode = '{mode}'\n{POLICY}")).await;
        rig.kill_and_restart_shim().await;
        let refusal = rig.refusal(CREATE, &create("1", b"")).await;
        assert!(refusal.message().contains("no status"), "{mode}: {refusal}");
    }
}

#[tokio::test]
async fn a_container_with_an_unreadable_plan_is_counted_and_held_to_its_sandboxs_ids() {
    let range = [("cri-shim/userns-range".into(), "2000000000:65536".into())];
    for (is_lost, is_isolated) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut rig = containerd("metrics_address = '127.0.0.1:0'").await;
        let (listed, verbose) = run_with_plan(&rig, "0", &unisolated_plan());
        let file = rig.path(&format!(
            "run/plans/{}.json",
            listed.labels["cri-shim/plan"]
        ));
        fs::write(&file, "{").unwrap();
        if is_lost {
            fs::remove_file(&file).unwrap();
        }
        let sandbox = PodSandboxStatus {
            labels: range.iter().filter(|_| is_isolated).cloned().collect(),
            ..PodSandboxStatus::default()
        };
        let status = PodSandboxStatusResponse {
            status: Some(sandbox),
            ..Default::default()
        };
        rig.answer("PodSandboxStatus", &status);
        rig.answer("ContainerStatus", &verbose);
        rig.answer("StopContainer", &());
        let containers = vec![listed];
        rig.answer("ListContainers", &ListContainersResponse { containers });
        rig.kill_and_restart_shim().await;

        until(|| rig.log().matches("serving metrics").count() == 2).await;
        until(|| rig.log().contains("its plan cannot be read")).await;
        let count = "cri_shim_unverified_total{reason=\"unreadable\"} 1";
        soon(async { while !get(&rig, "/metrics").await.contains(count) {} }).await;
        if is_isolated {
            until(|| rig.log().contains("was stopped: its uid_map")).await;
        } else {
            assert_eq!(rig.times_asked("StopContainer"), 0);
        }
    }
}

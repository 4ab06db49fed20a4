//! A node does not run out of host ids below its pod limit. The pool has two ranges.

use std::fs;

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use tonic::Code;

use crate::edits::{POLICY, RUN, containerd, pod};
use crate::observing::get;
use crate::rig::{Rig, promptly};

const RANGE_LABEL: &str = "cri-shim/userns-range";

fn tenants(name: &str) -> Vec<u8> {
    let mut request = pod("tenant-a", &[]);
    request
        .config
        .as_mut()
        .unwrap()
        .metadata
        .as_mut()
        .unwrap()
        .name = name.into();
    request.encode_to_vec()
}

/// Runs a sandbox, and has the runtime list it from then on.
async fn run(
    rig: &mut Rig,
    listed: &mut Vec<PodSandbox>,
    name: &str,
    state: PodSandboxState,
) -> Option<String> {
    let arrived = rig.relay(RUN, &tenants(name), b"").await;
    let config = RunPodSandboxRequest::decode(&arrived[..])
        .unwrap()
        .config
        .unwrap();
    listed.push(PodSandbox {
        id: listed.len().to_string(),
        metadata: config.metadata,
        state: state.into(),
        labels: config.labels.clone(),
    });
    let items = listed.clone();
    rig.answer("ListPodSandbox", &ListPodSandboxResponse { items });
    rig.answer("ListContainers", &ListContainersResponse::default());
    config.labels.get(RANGE_LABEL).cloned()
}

#[tokio::test]
async fn pods_that_have_ended_give_way() {
    let mut rig = containerd(POLICY).await;
    let mut listed = Vec::new();
    let database = run(
        &mut rig,
        &mut listed,
        "database",
        PodSandboxState::SandboxReady,
    )
    .await;
    for job in ["job-1", "job-2", "job-3"] {
        let range = run(&mut rig, &mut listed, job, PodSandboxState::SandboxNotready).await;
        assert!(range.is_some() && range != database);
    }
    let web = run(&mut rig, &mut listed, "web", PodSandboxState::SandboxReady).await;
    rig.kill_and_restart_shim().await;
    assert_eq!(
        rig.refusal(RUN, &tenants("job-3")).await.code(),
        Code::ResourceExhausted
    );
    assert_eq!(
        run(&mut rig, &mut listed, "web", PodSandboxState::SandboxReady).await,
        web
    );
}

#[tokio::test]
async fn a_pod_that_was_refused_holds_nothing_and_blocks_no_other() {
    let mut rig = containerd(POLICY).await;
    let mut listed = Vec::new();
    let own = run(
        &mut rig,
        &mut listed,
        "database",
        PodSandboxState::SandboxReady,
    )
    .await;
    // No file can be renamed over a directory.
    let next = rig.path("state/id-ranges/2000065536+65536.json");
    fs::create_dir(&next).unwrap();
    assert_eq!(
        rig.refusal(RUN, &tenants("refused")).await.code(),
        Code::Internal
    );
    assert_eq!(
        run(
            &mut rig,
            &mut listed,
            "database",
            PodSandboxState::SandboxReady
        )
        .await,
        own
    );

    fs::remove_dir(&next).unwrap();
    assert!(
        run(&mut rig, &mut listed, "next", PodSandboxState::SandboxReady)
            .await
            .is_some()
    );
}

#[tokio::test]
async fn an_audit_tells_of_a_small_pool_and_of_pods_that_stay_unisolated() {
    let metrics = "metrics_address = '127.0.0.1:0'";
    let mut rig = containerd(&format!("{metrics}\nmode = 'audit'\n{POLICY}")).await;
    let mut listed = Vec::new();
    for (name, refusals) in [("a", 0), ("b", 0), ("c", 1)] {
        assert_eq!(
            run(&mut rig, &mut listed, name, PodSandboxState::SandboxReady).await,
            None
        );
        assert_eq!(
            rig.log().matches("2 of 2 ranges are in use").count(),
            refusals
        );
    }
    let asked = rig.times_asked("ListPodSandbox");
    rig.reload(&format!("{metrics}\n{POLICY}")).await;
    promptly(|| rig.times_asked("ListPodSandbox") > asked).await;
    crate::rig::soon(async {
        while !get(&rig, "/metrics")
            .await
            .contains("unisolated_pods{mode=\"enforce\"} 3")
        {}
    })
    .await;
}

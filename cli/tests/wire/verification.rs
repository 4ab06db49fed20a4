//! When the shim compares a container with its plan, and when it stops one.
//!
//! This test's own process stands in for the container, under the id `0`: every `/proc/*/cgroup`
//! holds that text.

use std::fs;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cri_shim_oci::{PlanToken, RunDir};
use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use serde_json::{Value, json};

use crate::edits::{CREATE, START, UPDATE, containerd, create, field, pod};
use crate::observing::get;
use crate::rig::{Rig, promptly, until};

pub(crate) fn unisolated_plan() -> Value {
    let ids = json!([{"container": 0, "host": 4_000_000_000_u32, "count": 1}]);
    json!({"user_namespace": {
        "uids": ids, "gids": ids, "assigned": true, "mounts": [], "mounts_by_wrapper": false,
    }})
}

fn plan_with_absent_device() -> Value {
    let nodes = json!([{"path": "/dev/absent", "type": "c", "major": 1, "minor": 3}]);
    json!({"devices": {"names": [], "injected_by": "runtime", "edits": {"deviceNodes": nodes}}})
}

/// Stores a plan of these parts. Returns its container as running for long: listed, and verbose.
pub(crate) fn run_with_plan(
    rig: &Rig,
    id: &str,
    parts: &Value,
) -> (Container, ContainerStatusResponse) {
    let mut plan = json!({"pod": "shop/web", "container": "app", "verifiable": true});
    plan.as_object_mut()
        .unwrap()
        .extend(parts.as_object().unwrap().clone());
    let token = PlanToken::random().unwrap();
    let plan = serde_json::from_value(plan).unwrap();
    RunDir::new(rig.path("run"))
        .write_plan(token, &plan)
        .unwrap();
    let listed = Container {
        id: id.into(),
        state: ContainerState::ContainerRunning.into(),
        labels: [("cri-shim/plan".into(), token.to_string())].into(),
        ..Container::default()
    };
    let status = ContainerStatus {
        id: id.into(),
        state: listed.state,
        labels: listed.labels.clone(),
        ..ContainerStatus::default()
    };
    let info = json!({"pid": std::process::id(), "runtimeSpec": {"linux": {"cgroupsPath": "/"}}});
    let verbose = ContainerStatusResponse {
        status: Some(status),
        info: [("info".into(), info.to_string())].into(),
    };
    (listed, verbose)
}

#[tokio::test]
async fn a_start_is_verified_though_its_caller_has_hung_up() {
    let mut rig = containerd("").await;
    rig.answer("StopContainer", &());
    let (_, running) = run_with_plan(&rig, "0", &plan_with_absent_device());
    let mut created = running.clone();
    created.status.as_mut().unwrap().state = ContainerState::ContainerCreated.into();
    rig.answer("ContainerStatus", &created);

    let response = rig.caller().await.send(START, &field(1, b"0")).await;
    let mut arrival = rig.arrival().await;
    drop(response);
    let _ = std::future::poll_fn(|context| arrival.respond.poll_reset(context)).await;
    rig.answer("ContainerStatus", &running);
    promptly(|| rig.times_asked("StopContainer") == 1).await;
}

#[tokio::test]
async fn a_running_container_is_stopped_only_for_its_isolation() {
    // No update takes it off the reserved CPU, since this runtime has no such call.
    let on_reserved_cpu = json!({"cpus": {"allowed": "1", "reserved": "0"}});
    let just_now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    for (plan, started, finding, stops) in [
        (on_reserved_cpu, just_now, "reserved CPUs 0", 0),
        (plan_with_absent_device(), Duration::ZERO, "/dev/absent", 0),
        (plan_with_absent_device(), just_now, "/dev/absent", 1),
        (unisolated_plan(), Duration::ZERO, "uid_map", 1),
    ] {
        let mut rig = containerd("").await;
        let (listed, mut verbose) = run_with_plan(&rig, "0", &plan);
        verbose.status.as_mut().unwrap().started_at = started.as_nanos().try_into().unwrap();
        rig.answer("ContainerStatus", &verbose);
        rig.answer("StopContainer", &());
        let containers = vec![listed];
        rig.answer("ListContainers", &ListContainersResponse { containers });
        rig.kill_and_restart_shim().await;
        let is_verdict = |line: &str| line.contains(finding) && !line.contains("repairing");
        until(|| rig.log().lines().any(is_verdict)).await;
        assert_eq!(rig.times_asked("StopContainer").min(1), stops, "{plan}");
    }
}

/// A runtime reports a container as running for a while after its exit, and refuses its updates.
#[tokio::test]
async fn the_limits_of_a_container_that_has_just_exited_are_no_fault() {
    let mut rig = containerd("").await;
    let on_reserved_cpu = json!({"cpus": {"allowed": "1", "reserved": "0"}});
    let (_, mut verbose) = run_with_plan(&rig, "0", &on_reserved_cpu);
    let info = json!({"pid": i32::MAX, "runtimeSpec": {"linux": {"cgroupsPath": "/"}}});
    verbose.info.insert("info".into(), info.to_string());
    rig.answer("ContainerStatus", &verbose);
    rig.relay(START, &field(1, b"0"), b"").await;
    assert!(!rig.log().contains("does not repair"), "{}", rig.log());
}

#[tokio::test]
async fn what_cannot_be_verified_is_counted() {
    let mut rig = containerd("metrics_address = '127.0.0.1:0'").await;
    let (_, verbose) = run_with_plan(&rig, "not-this-process", &plan_with_absent_device());
    rig.answer("ContainerStatus", &verbose);
    rig.relay(START, &field(1, b"not-this-process"), b"").await;
    let scrape = get(&rig, "/metrics").await;
    assert!(
        scrape.contains("cri_shim_unverified_total{reason=\"unreadable\"} 1"),
        "{scrape}"
    );
}

#[tokio::test]
async fn a_plan_that_only_verifies_needs_no_run_dir() {
    let mut rig = containerd("").await;
    let (_, mut verbose) = run_with_plan(&rig, "0", &json!({}));
    verbose.status.as_mut().unwrap().labels.clear();
    rig.answer("ContainerStatus", &verbose);
    fs::remove_dir_all(rig.path("run")).unwrap();
    fs::write(rig.path("run"), "a file in the directory's place").unwrap();

    let request = create("1", b"");
    let id = field(1, b"0");
    assert_eq!(rig.relay(CREATE, &request, &id).await, request);
    rig.relay(START, &id, b"").await;
    assert!(rig.log().contains("in place of 1"), "{}", rig.log());
}

#[tokio::test]
async fn a_restored_pods_containers_get_plans_that_verify() {
    let mut rig = containerd("").await;
    let pinned =
        CreateContainerRequest::decode(&field(2, &field(15, &field(1, &field(6, b"1"))))[..]);
    let request = RestorePodRequest {
        config: pod("shop", &[]).config,
        container_configs: pinned.unwrap().config.into_iter().collect(),
        ..RestorePodRequest::default()
    };
    let path = "/runtime.v1.RuntimeService/RestorePod";
    let arrived = rig.relay(path, &request.encode_to_vec(), b"").await;
    let arrived = RestorePodRequest::decode(&arrived[..]).unwrap();
    let token = arrived.container_configs[0].labels["cri-shim/plan"].parse();
    let plan = RunDir::new(rig.path("run")).plan(token.unwrap()).unwrap();
    assert_eq!(plan.to_string(), "CPUs 1");
}

#[tokio::test]
async fn a_bad_cpuset_does_not_cost_an_update_its_swap_limit() {
    let mut rig = containerd("").await;
    let parts = json!({
        "swap": {"bytes": 0, "source": "ceiling", "facts": {"ceiling": 0}},
        "cpus": {"allowed": "1", "reserved": "0"},
    });
    rig.answer("ContainerStatus", &run_with_plan(&rig, "c1", &parts).1);
    let mut request = UpdateContainerResourcesRequest::default();
    let resources = request.linux.get_or_insert_default();
    resources.cpuset_cpus = "8000".into();
    resources.unified = [("memory.swap.max".into(), "max".into())].into();

    let response = rig
        .caller()
        .await
        .send(UPDATE, &request.encode_to_vec())
        .await;
    let arrived = UpdateContainerResourcesRequest::decode(&rig.arrival().await.message().await[..]);
    let arrived = arrived.unwrap().linux.unwrap();
    assert_eq!(
        (&*arrived.cpuset_cpus, &*arrived.unified["memory.swap.max"]),
        ("8000", "0")
    );
    drop(response);
}

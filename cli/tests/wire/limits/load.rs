//! More connections, calls, data and failures than the daemon holds at once.

use std::fs;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cri_shim_agent::devices::Injector;
use cri_shim_agent::plan::{Devices, Plan};
use cri_shim_agent::text::joined;
use cri_shim_oci::RunDir;
use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use http::HeaderMap;
use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{METRICS, assert_alive, cap, capped_shim};
use crate::edits::{POLICY, REMOVE, START, field, planned_container};
use crate::forwarding::{PATHS, PULL, UNKNOWN, message_of};
use crate::observing::metrics_address;
use crate::pulls::pulls_once;
use crate::rig::{Caller, Rig, outcome, read_all, soon, until};
use crate::transport::fill;

#[tokio::test]
async fn more_connections_than_descriptors() {
    for limit in ["--nofile=64", "--nofile=65"] {
        run_out_of_descriptors(limit).await;
    }
}

async fn run_out_of_descriptors(limit: &str) {
    let mut rig = capped_shim("").await;
    cap(&rig, &[limit]);
    let first = rig.caller().await;
    let in_flight = first.send(UNKNOWN, b"").await;
    let arrival = rig.arrival().await;

    let mut crowd = Vec::new();
    for _ in 0..100 {
        crowd.push(UnixStream::connect(rig.path("shim.sock")).await.unwrap());
    }
    until(|| rig.log().contains("Too many open files")).await;
    arrival.succeed(b"in flight");
    assert_eq!(outcome(in_flight).await.unwrap(), b"in flight");
    // Together these replies overfill the socket, so the shim has to wait for room.
    let mut later = Vec::new();
    let reply = message_of(60_000);
    for _ in 0..100 {
        later.push(first.send(UNKNOWN, b"").await);
    }
    let mut arrivals = Vec::new();
    for _ in &later {
        arrivals.push(rig.arrival().await);
    }
    for arrival in arrivals {
        arrival.succeed(&reply);
    }
    for call in later {
        assert_eq!(outcome(call).await.unwrap(), reply);
    }

    // Each one is greeted in its turn, and none is turned away.
    for mut stream in crowd {
        soon(stream.read_u8()).await.unwrap();
    }
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn a_verification_without_descriptors_is_repeated() {
    let mut rig = capped_shim(POLICY).await;
    let token = planned_container(&mut rig).await;
    let run_dir = RunDir::new(rig.path("run"));
    let plan = Plan {
        devices: Some(Devices {
            names: Vec::new(),
            injected_by: Injector::Runtime,
            edits: Default::default(),
            likely_failure: None,
            mounts: Default::default(),
        }),
        verifiable: true,
        ..Plan::default()
    };
    run_dir.write_plan(token.parse().unwrap(), &plan).unwrap();
    let id = "c1".to_owned();
    let state = ContainerState::ContainerRunning.into();
    let labels = [("cri-shim/plan".into(), token)].into();
    let status = ContainerStatus {
        id: id.clone(),
        labels: Clone::clone(&labels),
        state,
        ..ContainerStatus::default()
    };
    let info = [("info".into(), format!(r#"{{"pid": {}}}"#, rig.shim.id()))].into();
    let status = Some(status);
    rig.answer("ContainerStatus", &ContainerStatusResponse { status, info });

    let response = rig.caller().await.send(START, &field(1, b"c1")).await;
    let arrival = rig.arrival().await;
    // One is enough to write a receipt, and too few to read a process.
    let is_free = |fd: &u32| fs::read_link(format!("/proc/{}/fd/{fd}", rig.shim.id())).is_err();
    let limit = (0..1024).filter(is_free).nth(1).unwrap();
    cap(&rig, &[&format!("--nofile={limit}:")]);
    arrival.succeed(b"");
    outcome(response).await.unwrap();

    cap(&rig, &["--nofile=1024:"]);
    let containers = vec![Container {
        id,
        labels,
        state,
        ..Container::default()
    }];
    rig.answer("ListContainers", &ListContainersResponse { containers });
    rig.signal(Signal::SIGHUP);
    let report = || run_dir.receipt(&"c1".parse().unwrap()).unwrap()?.report;
    until(|| report().is_some()).await;
    let why = joined(report().unwrap().unverified, "; ");
    assert!(!why.contains("Too many open files"), "{why}");
}

#[tokio::test]
async fn five_thousand_calls_at_once() {
    let mut rig = capped_shim("").await;
    let caller = rig.caller().await;
    let mut responses = Vec::new();
    for index in 0..5000 {
        let message = message_of(10 + index % 1000);
        responses.push((caller.send(PATHS[index % 3], &message).await, message));
    }
    let mut arrivals = Vec::new();
    while arrivals.len() < responses.len() {
        arrivals.push(rig.arrival().await);
    }
    for mut arrival in arrivals.into_iter().rev() {
        let message = arrival.message().await;
        arrival.succeed(&message);
    }
    for (response, message) in responses {
        assert_eq!(outcome(response).await.unwrap(), message);
    }
}

#[tokio::test]
async fn a_reader_that_stalls_holds_up_its_sender_and_loses_nothing() {
    let mut rig = capped_shim("").await;
    let (response, mut request) = rig.caller().await.open(UNKNOWN, HeaderMap::new()).await;
    let mut arrival = rig.arrival().await;
    let mut reply = arrival.open_reply();
    let mut response = soon(response).await.unwrap();
    for (sender, reader) in [
        (&mut request, arrival.request.body_mut()),
        (&mut reply, response.body_mut()),
    ] {
        let sent = fill(sender).await;
        assert!(sent < 2 << 20, "the shim took {sent} bytes");
        sender.send_data(Bytes::new(), true).unwrap();
        assert_eq!(read_all(reader).await.unwrap().len(), sent);
    }
}

#[tokio::test]
async fn a_reply_larger_than_the_daemons_memory() {
    const MEBIBYTES: usize = 300;
    let mut rig = capped_shim("").await;
    let response = rig.caller().await.send(UNKNOWN, b"").await;
    let mut reply = rig.arrival().await.open_reply();
    let piece = Bytes::from(vec![0; 1 << 20]);
    for count in 1..=MEBIBYTES {
        reply.send_data(piece.clone(), count == MEBIBYTES).unwrap();
    }
    let mut body = soon(response).await.unwrap().into_body();
    assert_alive(&mut rig).await;

    let mut received = 0;
    while let Some(data) = soon(body.data()).await {
        let length = data.unwrap().len();
        body.flow_control().release_capacity(length).unwrap();
        received += length;
    }
    assert_eq!(received, MEBIBYTES << 20);
}

#[tokio::test]
async fn a_ninth_scrape_waits_for_one_of_eight() {
    let mut rig = capped_shim(METRICS).await;
    let address = metrics_address(&rig).await;
    let mut idle = Vec::new();
    for _ in 0..8 {
        idle.push(TcpStream::connect(&address).await.unwrap());
    }
    let mut ninth = TcpStream::connect(&address).await.unwrap();
    ninth
        .write_all(b"GET /metrics HTTP/1.1\r\n\r\n")
        .await
        .unwrap();
    assert_alive(&mut rig).await;
    let mut status = [0; 12];
    let early = timeout(Duration::from_millis(500), ninth.read_exact(&mut status));
    assert!(early.await.is_err(), "it did not wait");

    idle.pop();
    soon(ninth.read_exact(&mut status)).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
}

fn pull(pod: usize, image: usize) -> Vec<u8> {
    let mut request = PullImageRequest {
        image: Some(ImageSpec {
            image: format!("r.example/a:{image}"),
        }),
        ..PullImageRequest::default()
    };
    let sandbox = request.sandbox_config.get_or_insert_default();
    sandbox.metadata.get_or_insert_default().uid = pod.to_string();
    request.encode_to_vec()
}

async fn fail(rig: &mut Rig, caller: &Caller, request: &[u8]) {
    let response = caller.send(PULL, request).await;
    rig.arrival().await.fail(Status::unknown("denied"));
    outcome(response).await.unwrap_err();
}

#[tokio::test]
async fn more_failed_pulls_than_are_remembered() {
    let mut rig = capped_shim("").await;
    let caller = rig.caller().await;
    // Six failures bring a back-off of five minutes, which outlasts this test.
    let oldest = pull(0, 0);
    let next = pull(1, 0);
    for request in [[&oldest; 6], [&next; 6]].concat() {
        fail(&mut rig, &caller, request).await;
    }
    // 1,025 pods in all, of which the last 128 have an image each.
    for pod in 2..=1024_usize {
        fail(
            &mut rig,
            &caller,
            &pull(pod, pod.saturating_sub(1024 - 128)),
        )
        .await;
    }

    let pulls = pulls_once(&rig, |pulls| {
        pulls["failures_by_cause"]["Unauthorized"] == 12 + 1023
    })
    .await;
    let images = pulls["images"].as_array().unwrap();
    assert_eq!(images.len(), 128);
    assert_eq!(images[127]["image"], "r.example/a:1");

    rig.reload("[pulls]\nbackoff = true").await;
    let withheld = outcome(caller.send(PULL, &next).await).await.unwrap_err();
    assert!(withheld.message().starts_with("Back-off"), "{withheld}");
    rig.relay(PULL, &oldest, b"").await;
}

/// A slow machine only makes the passes rarer.
#[tokio::test]
async fn a_stream_of_removals_brings_one_comparison_a_second() {
    let mut rig = capped_shim("").await;
    // Something to compare: a plan that no list shows is kept for five minutes.
    let plan = rig.path(&format!("run/plans/{}.json", "0".repeat(32)));
    assert_alive(&mut rig).await;
    fs::write(plan, "").unwrap();
    let began = Instant::now();
    let before = rig.times_asked("ListContainers");
    soon(async {
        while rig.times_asked("ListContainers") < before + 3 {
            rig.relay(REMOVE, b"", b"").await;
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    assert!(began.elapsed() >= Duration::from_secs(2));
}

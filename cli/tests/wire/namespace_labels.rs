//! A namespace's label while the watch is behind, with a scripted API server that answers no watch.

use std::fs;
use std::sync::{Arc, Mutex};

use cri_shim_agent::sandbox::assigned_range;
use cri_shim_proto::Message;
use cri_shim_proto::cri::{
    ListContainersResponse, ListPodSandboxResponse, PodSandbox, RunPodSandboxRequest,
};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tonic::Code;

use crate::edits::{RUN, pod};
use crate::pod_watch::with_api_server;
use crate::rig::{Rig, until};

const CONFIG: &str = "[userns]\nmode = 'audit'\npool = '2000000000:655360'\nnamespace_labels = true\n\
    exempt_namespaces = ['kube-system']";

/// The labels of every namespace. While they are null, the server fails.
type Answer = Arc<Mutex<Value>>;

async fn start() -> (Rig, Answer) {
    let (rig, server) = with_api_server(CONFIG).await;
    let answer = Answer::new(json!({}).into());
    let labels = Arc::clone(&answer);
    tokio::spawn(async move {
        while let Ok((stream, _)) = server.accept().await {
            let labels = labels.lock().unwrap().clone();
            tokio::spawn(serve(stream, labels));
        }
    });
    until(|| rig.path("state/namespace-labels.json").exists()).await;
    (rig, answer)
}

async fn serve(stream: TcpStream, labels: Value) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    let reply = if labels.is_null() {
        "500 Internal Server Error\r\n\r\n".to_owned()
    } else if head.contains("watch=true") {
        return std::future::pending().await;
    } else if head.starts_with("GET /api/v1/namespaces/") {
        format!(
            "200 OK\r\n\r\n{}",
            json!({"metadata": {"uid": "1", "labels": labels}})
        )
    } else {
        format!(
            "200 OK\r\n\r\n{}",
            json!({"metadata": {"resourceVersion": "1"}, "items": []})
        )
    };
    stream
        .write_all(format!("HTTP/1.1 {reply}").as_bytes())
        .await
}

async fn is_isolated(rig: &mut Rig, request: &RunPodSandboxRequest) -> bool {
    let arrived = rig.relay(RUN, &request.encode_to_vec(), b"").await;
    let config = RunPodSandboxRequest::decode(&arrived[..]).unwrap().config;
    assigned_range(&config.unwrap().labels).is_some()
}

#[tokio::test]
async fn a_pod_that_is_ahead_of_the_watch_is_isolated_also_after_a_restart_in_an_outage() {
    let (mut rig, answer) = start().await;
    assert!(!is_isolated(&mut rig, &pod("shop", &[])).await);
    *answer.lock().unwrap() = json!({"cri-shim/userns": "enforce"});
    assert!(is_isolated(&mut rig, &pod("shop", &[])).await);
    assert!(!is_isolated(&mut rig, &pod("kube-system", &[])).await);
    *answer.lock().unwrap() = Value::Null;
    rig.kill_and_restart_shim().await;
    assert!(is_isolated(&mut rig, &pod("shop", &[])).await);
}

#[tokio::test]
async fn in_an_outage_only_a_pod_that_nothing_is_known_of_must_wait() {
    let (mut rig, answer) = start().await;
    *answer.lock().unwrap() = Value::Null;
    let new = pod("shop", &[]);
    let refusal = rig.refusal(RUN, &new.encode_to_vec()).await;
    assert_eq!(refusal.code(), Code::Unavailable);
    assert!(
        refusal
            .message()
            .contains("whether the namespace shop is labelled"),
        "{refusal}"
    );

    assert!(!is_isolated(&mut rig, &pod("kube-system", &[])).await);
    let mut from_file = new.clone();
    let annotations = &mut from_file.config.as_mut().unwrap().annotations;
    annotations.insert("kubernetes.io/config.source".into(), "file".into());
    assert!(!is_isolated(&mut rig, &from_file).await);

    let earlier = PodSandbox {
        id: "earlier".into(),
        metadata: new.config.clone().unwrap().metadata,
        state: 1,
        ..PodSandbox::default()
    };
    rig.answer(
        "ListPodSandbox",
        &ListPodSandboxResponse {
            items: vec![earlier],
        },
    );
    rig.answer("ListContainers", &ListContainersResponse::default());
    assert!(!is_isolated(&mut rig, &new).await);
    // Without the file, the earlier sandbox may have been isolated by a label.
    fs::write(rig.path("state/namespace-labels.json"), "{").unwrap();
    rig.kill_and_restart_shim().await;
    let refusal = rig.refusal(RUN, &new.encode_to_vec()).await;
    assert_eq!(refusal.code(), Code::Unavailable);
}

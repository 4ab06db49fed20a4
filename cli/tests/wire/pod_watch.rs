//! Where a memory request comes from, with a scripted API server. The guest tests use a real one.

use std::fs;

use cri_shim_agent::swap::SwapFacts;
use cri_shim_oci::RunDir;
use cri_shim_proto::Message;
use cri_shim_proto::cri::*;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::edits::{CREATE, containerd, pod};
use crate::rig::{Rig, promptly, soon, until};
use crate::verification::run_with_plan;

type Labels = std::collections::BTreeMap<String, String>;

const MIB: u64 = 1 << 20;

async fn start() -> (Rig, TcpListener) {
    with_api_server("").await
}

/// `config` has the sections before `[pods]`. Nothing answers on the listener yet.
pub(crate) async fn with_api_server(config: &str) -> (Rig, TcpListener) {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let rig = containerd(&format!(
        "{config}\n[pods]\nkubeconfig = 'DIR/kubeconfig'\nnode_name = 'n1'"
    ))
    .await;
    let url = format!("http://{}", server.local_addr().unwrap());
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    });
    fs::write(rig.path("kubeconfig"), kubeconfig.to_string()).unwrap();
    (rig, server)
}

/// The next request's connection and head, before any answer.
async fn next_request(server: &TcpListener) -> (TcpStream, String) {
    let mut stream = BufReader::new(soon(server.accept()).await.unwrap().0);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(stream.read_line(&mut head).await.unwrap(), 0);
    }
    (stream.into_inner(), head)
}

/// Answers the list that precedes a watch. It must be one that the server's cache can answer.
async fn list(server: &TcpListener, version: &str, events: &[String]) {
    let (mut stream, head) = next_request(server).await;
    assert!(
        head.contains("resourceVersion=0") && head.contains("spec.nodeName%3Dn1"),
        "{head}"
    );
    assert!(
        !head.contains("watch=") && !head.contains("limit="),
        "{head}"
    );
    let pod = |event: &String| event.parse::<Value>().unwrap()["object"].take();
    let pods = Vec::from_iter(events.iter().map(pod));
    let list = json!({"metadata": {"resourceVersion": version}, "items": pods});
    send(&mut stream, &format!("HTTP/1.1 200 OK\r\n\r\n{list}")).await;
}

/// The first watch, after an empty list.
async fn first_watch(server: &TcpListener) -> TcpStream {
    list(server, "5", &[]).await;
    accept(server, "5").await
}

/// The next watch, which must go on from `version`, before any answer.
async fn accept(server: &TcpListener, version: &str) -> TcpStream {
    let (stream, head) = next_request(server).await;
    assert!(
        head.contains("watch=true") && head.contains("spec.nodeName%3Dn1"),
        "{head}"
    );
    assert!(
        head.contains(&format!("resourceVersion={version}")),
        "{head}"
    );
    assert_eq!(head.contains("Bookmarks=true"), version != "0", "{head}");
    stream
}

async fn send(watch: &mut TcpStream, text: &str) {
    watch.write_all(text.as_bytes()).await.unwrap();
}

fn added(uid: &str, request: &str, priority: i64) -> String {
    let app = json!({"name": "app", "resources": {"requests": {"memory": request}}});
    let spec = json!({"priority": priority, "containers": [app]});
    let object = json!({"metadata": {"uid": uid, "resourceVersion": "7"}, "spec": spec});
    format!("{}\n", json!({"type": "ADDED", "object": object}))
}

/// What the plan says of a container whose annotation requests 1 MiB.
async fn planned(rig: &mut Rig, uid: &str) -> SwapFacts {
    let annotations = [("cri-shim/memory-request".into(), "1Mi".into())].into();
    let labels = create(rig, uid, annotations).await;
    swap_facts(rig, &labels)
}

/// Returns its labels as they arrive.
async fn create(rig: &mut Rig, uid: &str, annotations: Labels) -> Labels {
    let mut sandbox = pod("shop", &[]).config.unwrap();
    sandbox.metadata.as_mut().unwrap().uid = uid.into();
    sandbox.linux.get_or_insert_default().cgroup_parent = format!("/kubepods/burstable/pod{uid}");
    let container = ContainerConfig {
        metadata: Some(ContainerMetadata {
            name: "app".into(),
            attempt: 0,
        }),
        annotations,
        ..ContainerConfig::default()
    };
    let request = CreateContainerRequest {
        pod_sandbox_id: "pod1".into(),
        config: Some(container),
        sandbox_config: Some(sandbox),
    };
    let arrived = rig.relay(CREATE, &request.encode_to_vec(), b"").await;
    CreateContainerRequest::decode(&arrived[..])
        .unwrap()
        .config
        .unwrap()
        .labels
}

fn swap_facts(rig: &Rig, labels: &Labels) -> SwapFacts {
    let plan = RunDir::new(rig.path("run")).plan(labels["cri-shim/plan"].parse().unwrap());
    plan.unwrap().swap.unwrap().facts
}

fn request(facts: SwapFacts) -> (Option<u64>, bool) {
    (facts.memory_request, facts.request_from_api_server)
}

#[tokio::test]
async fn the_manifest_wins_and_outlasts_an_outage() {
    let (mut rig, server) = start().await;
    let mut watch = first_watch(&server).await;
    send(&mut watch, "HTTP/1.1 200 OK\r\n\r\n").await;
    let events = [
        added("bad", "lots", 0),
        added("a", "64Mi", 0),
        added("b", "64Mi", 2_000_000_000),
    ];
    send(&mut watch, &events.concat()).await;
    until(|| rig.log().contains("cannot read a pod")).await;

    let ordinary = planned(&mut rig, "a").await;
    let critical = planned(&mut rig, "b").await;
    assert_eq!(request(ordinary), (Some(64 * MIB), true));
    assert_eq!(
        (ordinary.eligible, critical.eligible),
        (Some(true), Some(false))
    );
    assert_eq!(
        request(planned(&mut rig, "unlisted").await),
        (Some(MIB), false)
    );

    send(
        &mut watch,
        &added("b", "1Gi", 0).replace("ADDED", "MODIFIED"),
    )
    .await;
    drop(watch);
    drop((accept(&server, "7").await, server));
    until(|| {
        rig.log()
            .rsplit("watching pods")
            .next()
            .unwrap()
            .contains("cannot watch")
    })
    .await;
    assert_eq!(
        request(planned(&mut rig, "a").await),
        (Some(64 * MIB), true)
    );
    let status: Value = rig.status("json").await.parse().unwrap();
    assert_eq!(status["daemon"]["pod_watch_is_failing"], true);
}

#[tokio::test]
async fn an_expired_version_is_listed_anew_past_an_odd_pod() {
    let (mut rig, server) = start().await;
    list(&server, "5", &[added("gone", "64Mi", 0)]).await;
    let mut watch = accept(&server, "5").await;
    let expired = json!({"type": "ERROR", "object": {"code": 410, "reason": "Expired"}});
    send(&mut watch, &format!("HTTP/1.1 200 OK\r\n\r\n{expired}\n")).await;
    let pods = [added("bad", "lots", 0), added("a", "64Mi", 0)];
    list(&server, "9", &pods).await;
    let _watch = accept(&server, "9").await;
    assert_eq!(
        request(planned(&mut rig, "a").await),
        (Some(64 * MIB), true)
    );
    assert_eq!(request(planned(&mut rig, "gone").await), (Some(MIB), false));
    let log = rig.log();
    let (_, since_watching) = log.split_once("watching pods").unwrap();
    assert!(!since_watching.contains("cannot watch"), "{log}");
}

#[tokio::test]
async fn a_refused_watch_is_failing_until_one_is_accepted() {
    let (rig, server) = start().await;
    send(&mut first_watch(&server).await, "HTTP/1.1 200 OK\r\n\r\n").await;
    let mut refused = accept(&server, "5").await;
    let forbidden = "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
    send(&mut refused, forbidden).await;
    let mut watch = accept(&server, "5").await;
    let is_failing = async || {
        let mut status: Value = rig.status("json").await.parse().unwrap();
        status["daemon"]["pod_watch_is_failing"].take()
    };
    assert_eq!(is_failing().await, true);
    send(&mut watch, "HTTP/1.1 200 OK\r\n\r\n").await;
    until(|| rig.log().matches("watching pods").count() == 2).await;
    assert_eq!(is_failing().await, false);
}

#[tokio::test]
async fn a_server_that_never_answers_holds_no_create() {
    let (mut rig, server) = start().await;
    let _silent = next_request(&server).await;
    assert_eq!(request(planned(&mut rig, "a").await), (Some(MIB), false));
}

#[tokio::test]
async fn no_quantity_is_too_large() {
    let (mut rig, server) = start().await;
    let mut watch = first_watch(&server).await;
    send(&mut watch, "HTTP/1.1 200 OK\r\n\r\n").await;
    let limits = r#""resources":{"limits":{"cpu":"10P","memory":"1e100"},"#;
    let event = added("a", "64Mi", 0).replace(r#""resources":{"#, limits);
    send(&mut watch, &(event + &added("bad", "lots", 0))).await;
    until(|| rig.log().contains("cannot read a pod")).await;
    assert_eq!(
        request(planned(&mut rig, "a").await),
        (Some(64 * MIB), true)
    );
}

#[tokio::test]
async fn a_container_made_while_the_server_is_away_is_corrected() {
    let (mut rig, server) = start().await;
    let mut watch = first_watch(&server).await;
    let labels = create(&mut rig, "a", Labels::new()).await;
    assert_eq!(request(swap_facts(&rig, &labels)), (None, false));
    let (mut listed, verbose) = run_with_plan(&rig, "0", &json!({}));
    listed.labels.clone_from(&labels);
    rig.answer("ContainerStatus", &verbose);
    let containers = vec![listed];
    rig.answer("ListContainers", &ListContainersResponse { containers });

    send(
        &mut watch,
        &format!("HTTP/1.1 200 OK\r\n\r\n{}", added("a", "64Mi", 0)),
    )
    .await;
    promptly(|| request(swap_facts(&rig, &labels)) == (Some(64 * MIB), true)).await;
}

#[tokio::test]
async fn a_bad_kubeconfig_keeps_its_secrets() {
    let head = "current-context: c\nclusters: [{name: c, cluster: {server: 'http://127.0.0.1:1'}}]\n\
                contexts: [{name: c, context: {cluster: c, user: u}}]\nusers:\n- name: u\n  user:\n";
    let plugin = |script| {
        format!(
            "    exec: {{apiVersion: v1, command: sh, args: [-c, '{script}'], env: [{{name: T, value: hunter2}}]}}"
        )
    };
    for (user, cause) in [
        (
            "    token: hunter2\n   broken: [".to_owned(),
            "malformed at line",
        ),
        ("    exec: hunter2".to_owned(), "malformed"),
        (plugin("echo $T; exit 3"), "exit status: 3"),
        (plugin("echo {$T"), "unusable"),
    ] {
        let mut rig = containerd("").await;
        fs::write(rig.path("kubeconfig"), format!("{head}{user}\n")).unwrap();
        rig.reload("[pods]\nkubeconfig = 'DIR/kubeconfig'").await;
        rig.kill_and_restart_shim().await;
        until(|| rig.log().contains("cannot watch")).await;
        let log = rig.log();
        assert!(!log.contains("hunter2") && log.contains(cause), "{log}");
    }
}

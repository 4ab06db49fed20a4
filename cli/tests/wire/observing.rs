//! What an operator sees of the daemon: its log, its metrics and its calls in flight.

use std::fs;

use cri_shim_proto::Message;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Status;

use crate::edits::{
    CREATE, POLICY, RUN, answer_plain_sandbox, containerd, create, entry, field, pod,
};
use crate::rig::{Rig, outcome, serve_command, until};

const LIST: &str = "/runtime.v1.RuntimeService/ListContainers";

pub(crate) async fn metrics_address(rig: &Rig) -> String {
    until(|| rig.log().contains("serving metrics")).await;
    let log = rig.log();
    let (_, rest) = log.rsplit_once("address=").unwrap();
    rest.lines().next().unwrap().to_owned()
}

pub(crate) async fn get(rig: &Rig, path: &str) -> String {
    let mut stream = TcpStream::connect(metrics_address(rig).await)
        .await
        .unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test]
async fn an_edit_or_a_refusal_is_one_line_and_polling_is_none() {
    let mut rig = containerd(POLICY).await;
    let mut command = serve_command(&rig.path(""));
    rig.restart_shim_as(command.args(["--log-format", "json"]))
        .await;
    rig.relay(LIST, b"", b"").await;
    fs::write(rig.path("log"), "").unwrap();

    for method in [
        "ListContainers",
        "ListPodSandbox",
        "ContainerStatus",
        "Status",
        "Version",
    ] {
        rig.relay(&format!("/runtime.v1.RuntimeService/{method}"), b"", b"")
            .await;
    }
    let name = field(1, &field(1, b"app\nforged line"));
    let named = [name, entry(6, "PASSWORD", b"hunter2")].concat();
    rig.relay(CREATE, &create("0-1", &named), b"").await;
    rig.refusal(CREATE, &create("0", &named)).await;

    let log = rig.log();
    let lines = log.lines().map(|line| line.parse::<Value>().unwrap());
    let lines: Vec<_> = lines
        .filter(|line| line["container"] == "app\nforged line")
        .collect();
    let [planned, refused] = &lines[..] else {
        panic!("{log}")
    };
    assert!(
        planned["plan"]
            .as_str()
            .unwrap()
            .contains("CPUs 1 (0 reserved)"),
        "{log}"
    );
    assert!(
        refused["reason"].as_str().unwrap().contains("are reserved"),
        "{log}"
    );
    assert!(
        !log.contains("hunter2") && !log.contains("ListContainers"),
        "{log}"
    );
}

#[tokio::test]
async fn metrics_count_calls_and_edits_under_bounded_labels() {
    let mut rig = containerd(&format!("metrics_address = '127.0.0.1:0'\n{POLICY}")).await;
    answer_plain_sandbox(&rig);
    for path in [LIST, "/made.Up/One", "/runtime.v1.RuntimeService/MadeUp"] {
        rig.relay(path, b"", b"").await;
    }
    let failing = rig.caller().await.send(LIST, b"").await;
    rig.arrival().await.fail(Status::not_found(""));
    outcome(failing).await.unwrap_err();
    rig.relay(RUN, &pod("tenant-a", &[]).encode_to_vec(), b"")
        .await;
    rig.relay(CREATE, &create("0-1", b""), b"").await;
    rig.refusal(CREATE, &create("0", b"")).await;

    let scrape = get(&rig, "/metrics").await;
    for sample in [
        r#"calls_total{method="ListContainers",code="OK"} 1"#,
        r#"calls_total{method="ListContainers",code="NotFound"} 1"#,
        r#"calls_total{method="other",code="OK"} 2"#,
        r#"call_duration_seconds_count{method="CreateContainer",share="shim"} 2"#,
        r#"call_duration_seconds_count{method="CreateContainer",share="runtime"} 1"#,
        r#"edits_total{feature="cpu",mode="enforce"} 1"#,
        r#"edits_total{feature="userns",mode="enforce"} 1"#,
        r#"refusals_total{method="CreateContainer",mode="enforce"} 1"#,
        r#"pool_size{pool="id_ranges"} 2"#,
        r#"pool_used{pool="id_ranges"} 1"#,
    ] {
        assert!(
            scrape.contains(&format!("\ncri_shim_{sample}\n")),
            "{sample} is not in {scrape}"
        );
    }
    assert!(get(&rig, "/").await.starts_with("HTTP/1.1 404"));

    let manual = include_str!("../../../docs/monitoring.md");
    for family in scrape
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "))
    {
        let name = family.split(' ').next().unwrap();
        assert!(
            manual.contains(&format!("`{name}")),
            "the manual lacks {name}"
        );
    }
    let alerts = include_str!("../../../packaging/alerts.yaml");
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("cri_shim_")) {
        let name = name.trim_end_matches("_bucket");
        assert!(
            manual.contains(&format!("`{name}`")),
            "an alert uses the unknown {name}"
        );
    }
}

/// Prometheus sees an increase only in a series that it has scraped before.
#[tokio::test]
async fn every_counter_and_all_that_the_alerts_select_is_there_from_the_start() {
    let rig = containerd(&format!("metrics_address = '127.0.0.1:0'\n{POLICY}")).await;
    let scrape = get(&rig, "/metrics").await;
    let has_series = |name: &str, labels: &str| {
        let mut series = scrape.lines().filter_map(|line| line.strip_prefix(name));
        series.any(|rest| {
            rest.starts_with(['{', ' ']) && labels.split(',').all(|label| rest.contains(label))
        })
    };
    let types = scrape
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "));
    for name in types.filter_map(|line| line.strip_suffix(" counter")) {
        assert!(has_series(&format!("{name}_total"), ""), "{name}: {scrape}");
    }
    let alerts = include_str!("../../../packaging/alerts.yaml");
    for (start, _) in alerts.match_indices("cri_shim_") {
        let selector = alerts[start..].split([' ', '[', '}']).next().unwrap();
        let (name, labels) = selector.split_once('{').unwrap_or((selector, ""));
        // The cluster tier scrapes the chart's controller.
        let is_controllers =
            name.starts_with("cri_shim_node") || name.starts_with("cri_shim_rollout");
        assert!(
            is_controllers || has_series(name, labels),
            "{selector} is not in {scrape}"
        );
    }
}

#[tokio::test]
async fn status_shows_whom_a_call_waits_for_and_outlives_the_daemon() {
    let mut rig = containerd(POLICY).await;
    let _response = rig
        .caller()
        .await
        .send(RUN, &pod("tenant-a", &[]).encode_to_vec())
        .await;
    let _unanswered = rig.arrival().await;
    let status: Value = rig.status("json").await.parse().unwrap();
    let call = &status["daemon"]["calls_in_flight"][0];
    assert_eq!(
        [&call["method"], &call["pod"], &call["waits_for"]],
        ["RunPodSandbox", "tenant-a/web", "the runtime"]
    );

    rig.shim.kill().unwrap();
    rig.shim_exit().await;
    let text = rig.status("text").await;
    for part in [
        "Daemon: does not answer",
        "Id ranges: 1 used, 1 free",
        "2000000000:65536",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

//! Failed pulls on the wire: codes, texts, details, back-off, and what the commands print.

use std::fs;
use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use cri_shim_proto::Message;
use cri_shim_proto::cri::{
    AuthConfig, ImageSpec, PodSandboxConfig, PodSandboxMetadata, PodSandboxStatusResponse,
    PullImageRequest, VersionResponse,
};
use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::rig::{Rig, framed, outcome, soon};

const PULL: &str = "/runtime.v1.ImageService/PullImage";
const IMAGE_STATUS: &str = "/runtime.v1.ImageService/ImageStatus";
const RUN: &str = "/runtime.v1.RuntimeService/RunPodSandbox";
const CREATE: &str = "/runtime.v1.RuntimeService/CreateContainer";
const IMAGE: &str = "r.example/a:1";
const SIGNED: &str =
    r#"Get "https://cdn.example/b?sig=SECRET": dial tcp 192.0.2.1:443: i/o timeout"#;

/// Also a valid ImageStatusRequest, as long as there is no password.
fn request(pod: &str, password: &str) -> Vec<u8> {
    let metadata = PodSandboxMetadata {
        uid: pod.into(),
        ..Default::default()
    };
    let request = PullImageRequest {
        image: Some(ImageSpec {
            image: IMAGE.into(),
        }),
        auth: (!password.is_empty()).then(|| AuthConfig {
            password: password.into(),
            ..Default::default()
        }),
        sandbox_config: Some(PodSandboxConfig {
            metadata: Some(metadata),
            ..Default::default()
        }),
    };
    request.encode_to_vec()
}

/// What the caller gets when the runtime answers `error`.
async fn failing(rig: &mut Rig, path: &str, request: &[u8], error: Status) -> Status {
    let response = rig.caller().await.send(path, request).await;
    rig.arrival().await.fail(error);
    outcome(response).await.unwrap_err()
}

#[track_caller]
fn assert_error(status: &Status, code: Code, start: &str) {
    let fits = status.code() == code && status.message().starts_with(start);
    assert!(fits, "{status}");
}

fn cri_shim(args: &[&str], input: &[u8]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
    command.args(args).stdin(Stdio::piped());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

/// Asks `cri-shim status` until what it says of pulls is `wanted`, and returns that.
pub(crate) async fn pulls_once(rig: &Rig, wanted: impl Fn(&Value) -> bool) -> Value {
    soon(async {
        loop {
            let mut status: Value = rig.status("json").await.parse().unwrap();
            if wanted(&status["pulls"]) {
                break status["pulls"].take();
            }
        }
    })
    .await
}

#[tokio::test]
async fn the_install_guides_first_configuration_explains_and_redacts() {
    let guide = include_str!("../../../docs/install.md");
    let edit = guide.lines().find(|line| line.starts_with("sudo sed -i "));
    let edit = edit.unwrap().split('\'').nth(1).unwrap();
    let packaged = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/config.toml");
    let edited = Command::new("sed").args([edit, packaged]).output().unwrap();
    let mut config: toml::Table = str::from_utf8(&edited.stdout).unwrap().parse().unwrap();
    config.retain(|key, _| ["mode", "userns", "pulls"].contains(&key));

    let mut rig = Rig::start(&config.to_string()).await;
    assert!(rig.status("text").await.contains("Isolation policy: audit"));
    let error = failing(&mut rig, PULL, &request("pod", ""), Status::unknown(SIGNED)).await;
    assert_error(&error, Code::Unknown, "RegistryUnavailable: ");
    assert!(!error.message().contains("SECRET"), "{error}");
}

#[tokio::test]
async fn no_secret_is_left_in_text_details_metadata_log_or_state() {
    let mut rig = Rig::start("").await;
    rig.answer("Version", &VersionResponse::default());
    rig.answer("PodSandboxStatus", &PodSandboxStatusResponse::default());
    let pull = request("pod", "SECRET-too");
    for (path, request, text, code, start) in [
        (
            PULL,
            &pull[..],
            SIGNED,
            Code::Unknown,
            "RegistryUnavailable: ",
        ),
        (
            PULL,
            &pull,
            "odd SECRET-too",
            Code::Internal,
            "odd REDACTED",
        ),
        (
            PULL,
            &pull,
            "only in the details",
            Code::Internal,
            "only in",
        ),
        (IMAGE_STATUS, b"", SIGNED, Code::Internal, "Get "),
        (RUN, b"", SIGNED, Code::Internal, "Get "),
        (CREATE, b"", SIGNED, Code::Internal, "Get "),
    ] {
        let mut error = Status::with_details(Code::Internal, text, SIGNED.into());
        error.metadata_mut().insert("url", SIGNED.parse().unwrap());
        error.metadata_mut().insert("cost", 1.into());
        let status = failing(&mut rig, path, request, error).await;
        assert_error(&status, code, start);
        assert!(!format!("{status:?}").contains("SECRET"), "{status:?}");
        assert_eq!(status.metadata().get("cost").unwrap(), "1");
    }
    pulls_once(&rig, |pulls| pulls["images"][0]["count"] == 3).await;
    for file in ["log", "run/pulls.json"] {
        let text = fs::read_to_string(rig.path(file)).unwrap();
        assert!(text.contains(IMAGE) && !text.contains("SECRET"), "{text}");
    }
}

#[tokio::test]
async fn a_text_that_is_not_utf8_changes_only_if_it_holds_a_secret() {
    let mut rig = Rig::start("").await;
    for (sent, expected) in [
        ("odd %ff%0a", "odd %ff%0a"),
        ("%ff%20a?sig=SECRET", "%EF%BF%BD%20a%3FREDACTED"),
    ] {
        let response = rig.caller().await.send(PULL, b"").await;
        let mut error = Status::internal("").into_http::<()>();
        (error.headers_mut()).insert(Status::GRPC_MESSAGE, HeaderValue::from_static(sent));
        rig.arrival()
            .await
            .respond
            .send_response(error, true)
            .unwrap();
        let response = soon(response).await.unwrap();
        assert_eq!(response.headers()[Status::GRPC_MESSAGE], expected);
    }
}

#[tokio::test]
async fn a_timeout_is_the_pulls_only_while_the_caller_still_waits() {
    let mut rig = Rig::start("").await;
    for (timeout, code, start) in [
        ("1m", Code::DeadlineExceeded, "context deadline"),
        ("1H", Code::Unknown, "PullTimeout: "),
    ] {
        let mut headers = HeaderMap::new();
        headers.insert("grpc-timeout", HeaderValue::from_static(timeout));
        let (response, mut body) = rig.caller().await.open(PULL, headers).await;
        body.send_data(framed(b""), true).unwrap();
        let arrival = rig.arrival().await;
        tokio::time::sleep(Duration::from_millis(2)).await;
        arrival.fail(Status::deadline_exceeded("context deadline exceeded"));
        assert_error(&outcome(response).await.unwrap_err(), code, start);
    }
}

#[tokio::test]
async fn a_runtime_that_is_down_is_no_registry_and_starts_no_back_off() {
    let mut rig = Rig::without_runtime("[pulls]\nbackoff = true").await;
    assert_eq!(rig.refusal(PULL, b"").await.code(), Code::Unavailable);
    rig.start_runtime();
    let starting = Status::unavailable("server is not initialized yet");
    let status = failing(&mut rig, PULL, b"", starting).await;
    assert_error(&status, Code::Unavailable, "server is not");
    rig.relay(PULL, b"", b"").await;
}

#[tokio::test]
async fn image_status_is_reworded_only_for_a_bad_name() {
    let mut rig = Rig::start("").await;
    for (text, code, start) in [
        (
            "short name mode is enforcing",
            Code::Unknown,
            "InvalidImageName: ",
        ),
        ("context canceled", Code::Internal, "context canceled"),
    ] {
        let status = failing(
            &mut rig,
            IMAGE_STATUS,
            &request("", ""),
            Status::internal(text),
        )
        .await;
        assert_error(&status, code, start);
    }
}

#[tokio::test]
async fn by_default_every_credential_is_tried_and_all_get_one_text() {
    let mut rig = Rig::start("").await;
    let mut texts = Vec::new();
    for (id, password) in ["first-one", "first-one", "second-one"].iter().enumerate() {
        let error = Status::unknown(format!("unauthorized: request {id}"));
        let status = failing(&mut rig, PULL, &request("pod", password), error).await;
        texts.push(status.message().to_owned());
    }
    assert!(texts[0].starts_with("Unauthorized: ") && texts.iter().all(|t| *t == texts[0]));
}

#[tokio::test]
async fn back_off_withholds_a_pods_next_pull_and_says_why() {
    let mut rig = Rig::start("[pulls]\nbackoff = true").await;
    let pull = request("pod", "");
    let first = failing(&mut rig, PULL, &pull, Status::unknown("denied")).await;
    let withheld = outcome(rig.caller().await.send(PULL, &pull).await).await;
    let expected = format!("Back-off pulling image \"{IMAGE}\": {}", first.message());
    assert_error(&withheld.unwrap_err(), Code::Unknown, &expected);

    for request in [request("other", ""), request("pod", "password"), pull] {
        assert_eq!(rig.relay(PULL, &request, b"").await, request);
    }
}

#[tokio::test]
async fn audit_and_off_change_and_withhold_nothing() {
    for (mode, logs) in [("audit", true), ("off", false)] {
        let mut rig = Rig::start(&format!("[pulls]\nbackoff = true\nmode = '{mode}'")).await;
        for _ in 0..2 {
            let status = failing(&mut rig, PULL, b"", Status::internal(SIGNED)).await;
            assert_error(&status, Code::Internal, SIGNED);
        }
        let log = fs::read_to_string(rig.path("log")).unwrap();
        assert_eq!(log.contains("RegistryUnavailable"), logs, "{log}");
        assert!(!log.contains("SECRET"), "{log}");
    }
}

#[tokio::test]
async fn status_outlives_the_daemon_and_drops_an_image_once_it_is_pulled() {
    let mut rig = Rig::start("").await;
    assert_eq!(
        pulls_once(&rig, |_| true).await,
        json!({"in_progress": [], "failures_by_cause": {}, "images": []})
    );
    for count in 1..=2 {
        failing(
            &mut rig,
            PULL,
            &request("pod", ""),
            Status::unknown("denied"),
        )
        .await;
        pulls_once(&rig, |pulls| pulls["images"][0]["count"] == count).await;
        rig.kill_and_restart_shim().await;
    }
    let text = rig.status("text").await;
    assert!(
        text.contains("Unauthorized 2") && text.contains(IMAGE),
        "{text}"
    );

    rig.relay(PULL, &request("pod", ""), b"").await;
    let expected =
        json!({"in_progress": [], "failures_by_cause": {"Unauthorized": 2}, "images": []});
    pulls_once(&rig, |pulls| *pulls == expected).await;
}

#[tokio::test]
async fn a_newer_record_is_left_alone_and_a_damaged_one_replaced() {
    let mut rig = Rig::start("").await;
    rig.relay(PULL, b"", b"").await;
    for (content, replaced) in [(r#"{"version": 2}"#, false), ("{", true)] {
        fs::write(rig.path("run/pulls.json"), content).unwrap();
        rig.kill_and_restart_shim().await;
        assert!(!rig.try_status("text").await.status.success());
        let error = failing(&mut rig, PULL, b"", Status::unknown("denied")).await;
        assert_error(&error, Code::Unknown, "Unauthorized: ");
        soon(async { while rig.try_status("text").await.status.success() != replaced {} }).await;
    }
}

#[tokio::test]
async fn the_whole_image_service_goes_to_the_image_endpoint() {
    let mut images = Rig::start("").await;
    let socket = images.path("runtime.sock");
    let mut rig = Rig::start(&format!("image_endpoint = '{}'", socket.display())).await;
    for path in [
        PULL,
        IMAGE_STATUS,
        "/runtime.v1alpha2.ImageService/ListImages",
    ] {
        let response = rig.caller().await.send(path, b"").await;
        images.arrival().await.succeed(b"from there");
        assert_eq!(outcome(response).await.unwrap(), b"from there");
    }
    images.crash_runtime().await;
    let down = rig.refusal(PULL, b"").await;
    assert!(down.message().contains(socket.to_str().unwrap()), "{down}");
    rig.relay("/runtime.v1.RuntimeService/ListContainers", b"", b"")
        .await;
}

#[test]
fn explain_error_reads_its_argument_or_its_input() {
    let by_argument = cri_shim(&["explain-error", SIGNED], b"").stdout;
    let text = String::from_utf8_lossy(&by_argument);
    assert!(text.starts_with("RegistryUnavailable: ") && !text.contains("SECRET"));
    let line = format!("{SIGNED}\r\n");
    assert_eq!(
        cri_shim(&["explain-error"], line.as_bytes()).stdout,
        by_argument
    );

    for (input, expected) in [
        (&b""[..], "Unknown:\n"),
        (b"\xff\x1b[2J", "Unknown: \u{fffd} [2J\n"),
    ] {
        let output = cri_shim(&["explain-error"], input);
        assert!(output.status.success());
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }
}

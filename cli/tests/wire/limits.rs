//! The limits in docs/limits.md, tried on a process whose memory and CPU time are capped. Input past
//! one is refused in few words, and the daemon serves the next call.

mod load;
mod plugins;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Command;

use cri_shim_proto::Message;
use cri_shim_proto::cri::*;

use crate::edits::{CREATE, REMOVE, RUN, START, UPDATE, entry, field};
use crate::forwarding::UNKNOWN;
use crate::observing::metrics_address;
use crate::rig::{Rig, framed, outcome, until};

/// For util-linux's prlimit. They leave room for a debug build.
const CAPS: [&str; 2] = ["--data=268435456", "--cpu=20"];
/// What the API server lets an object's annotations add up to.
const LONG: usize = 256 << 10;
const METRICS: &str = "metrics_address = '127.0.0.1:0'";

#[track_caller]
fn assert_brief(text: &str, cause: &str) {
    let start: String = text.chars().take(400).collect();
    assert!(text.len() < 2048, "{} bytes: {start}", text.len());
    assert!(text.contains(cause), "{cause:?} is not in: {start}");
}

fn cap(rig: &Rig, limits: &[&str]) {
    let pid = format!("--pid={}", rig.shim.id());
    let capped = Command::new("prlimit").arg(pid).args(limits).status();
    assert!(capped.unwrap().success());
}

async fn assert_alive(rig: &mut Rig) {
    rig.relay(UNKNOWN, b"alive", b"").await;
}

async fn capped_shim(config: &str) -> Rig {
    let rig = Rig::start(config).await;
    cap(&rig, &CAPS);
    let version = VersionResponse {
        runtime_name: "containerd".into(),
        runtime_version: "v1.7.24".into(),
    };
    rig.answer("Version", &version);
    let mut sandbox = PodSandboxStatusResponse::default();
    sandbox.status.get_or_insert_default().id = "pod1".into();
    rig.answer("PodSandboxStatus", &sandbox);
    rig.answer("ListPodSandbox", &ListPodSandboxResponse::default());
    rig.answer("ListContainers", &ListContainersResponse::default());
    rig
}

fn create(edit: impl FnOnce(&mut ContainerConfig)) -> Vec<u8> {
    let mut request = CreateContainerRequest::default();
    let pod = request.sandbox_config.get_or_insert_default();
    pod.metadata.get_or_insert_default().namespace = "default".into();
    edit(request.config.get_or_insert_default());
    request.encode_to_vec()
}

fn annotated(key: &str, value: String) -> Vec<u8> {
    create(|config| config.annotations = [(key.into(), value)].into())
}

#[tokio::test]
async fn a_request_past_a_limit() {
    let mut rig = capped_shim("[cpu]\nreserved = '0'\n[cdi]\nspec_dirs = ['DIR/cdi']").await;
    let cpus = create(|config| {
        let resources = &mut config.linux.get_or_insert_default().resources;
        resources.get_or_insert_default().cpuset_cpus = "0-8191,".repeat(LONG / 7) + "8192";
    });
    let devices = Vec::from_iter((0..LONG / 16).map(|n| format!("a.b/c=d{n}"))).join(",");
    // Each byte opens a group of field 15.
    let nested = vec![0x7b; 1 << 20];
    let long = || "9".repeat(LONG);
    for (request, cause) in [
        (vec![0; 300 << 20], "larger than 33554432 bytes"),
        (nested, "recursion limit"),
        (cpus, "\"8192\" is not a CPU"),
        (
            annotated("cri-shim/memory-request", long()),
            "memory-request",
        ),
        (annotated("cri-shim/devices", "a.b/c=65536".into()), "COUNT"),
        (annotated("cri-shim/devices", long()), "COUNT"),
        (annotated("cri-shim/claims", long()), "DRIVER/CLAIM/UID"),
        (annotated("cdi.k8s.io/a", long()), "9999"),
        (
            annotated("cdi.k8s.io/a", format!("a.b/c={}", long())),
            "a.b/c=9999",
        ),
        (annotated("cdi.k8s.io/a", devices), "a.b/c=d0"),
    ] {
        let call = rig.caller().await.send_body(CREATE, framed(&request)).await;
        assert_brief(outcome(call).await.unwrap_err().message(), cause);
    }
    assert_alive(&mut rig).await;
}

/// Each is a few MB on the wire, and would be hundreds in memory.
#[tokio::test]
async fn a_request_of_very_many_small_parts() {
    const MANY: usize = 2_000_000;
    let mut rig = capped_shim("[cpu]\nreserved = '0'\n[cdi]\nspec_dirs = ['DIR/cdi']").await;
    let empty = |number| field(number, b"").repeat(MANY);
    let config = |fields: &[u8]| field(2, fields);
    let security = |fields: &[u8]| config(&field(15, &field(2, fields)));
    let entries = |number| {
        let keys = (0..250_000).map(|key: u32| entry(number, &key.to_string(), b""));
        Vec::from_iter(keys.flatten())
    };
    let unknown = [field(14, b""), field(13, b"")].concat().repeat(MANY);
    let devices = "a.b/c=d,".repeat(MANY);
    let method = |name| format!("/runtime.v1.{name}");
    let [restore, pull] = ["RuntimeService/RestorePod", "ImageService/PullImage"].map(method);
    for (path, request, cause) in [
        (CREATE, config(&empty(7)), "4096 mounts"),
        (CREATE, config(&field(7, b"")).repeat(MANY), "4096 mounts"),
        (CREATE, config(&empty(8)), "4096 devices"),
        (CREATE, config(&empty(17)), "4096 CDI_devices"),
        (CREATE, config(&field(7, &empty(6))), "4096 uidMappings"),
        (CREATE, config(&empty(6)), "500000 environment variables"),
        (CREATE, config(&entries(9)), "200000 values"),
        (CREATE, config(&unknown), "200000 values"),
        (CREATE, security(&field(1, &empty(1))), "200000 values"),
        (CREATE, security(&field(8, &[0; MANY])), "200000 values"),
        (CREATE, annotated("cdi.k8s.io/a", devices), "4194304 bytes"),
        (RUN, field(1, &entries(7)), "200000 values"),
        (UPDATE, entries(4), "200000 values"),
        (&restore, empty(5), "4096 container_configs"),
        (&pull, field(3, &entries(6)), "200000 values"),
    ] {
        assert_brief(rig.refusal(path, &request).await.message(), cause);
    }

    // The most that it takes of each, all at once.
    let mut most = field(7, b"").repeat(4096);
    most.extend(field(6, b"").repeat(500_000));
    most.extend(field(
        15,
        &field(2, &field(1, &field(1, b"").repeat(190_000))),
    ));
    rig.relay(CREATE, &config(&most), b"").await;
    let devices = "a.b/c=d,".repeat(500_000) + "a.b/c=d";
    let request = annotated("cdi.k8s.io/a", devices);
    assert_brief(rig.refusal(CREATE, &request).await.message(), "a.b/c=d");
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn a_refusal_quotes_little_of_a_long_text() {
    let mut rig = capped_shim("[userns]\npool = '2000000000:131072'").await;
    let mut sandbox = PodSandboxStatusResponse::default();
    let status = sandbox.status.get_or_insert_default();
    status.id = "pod1".into();
    status.labels = [("cri-shim/userns-range".into(), "2000000000:65536".into())].into();
    rig.answer("PodSandboxStatus", &sandbox);
    for long in ["a".repeat(1 << 20), "a ".repeat(1 << 19)] {
        let request = create(|config| {
            config.metadata.get_or_insert_default().name = long.clone();
            config.mounts.push(Mount {
                container_path: format!("/{long}"),
                propagation: MountPropagation::PropagationBidirectional.into(),
                ..Mount::default()
            });
        });
        let refusal = rig.refusal(CREATE, &request).await;
        assert_brief(refusal.message(), " is bidirectional; change that, or ");
    }
    until(|| rig.log().matches("refused").count() == 2).await;
    assert!(rig.log().len() < 16 << 10);
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn an_id_past_its_limit() {
    let mut rig = capped_shim("").await;
    for (length, cause) in [
        (200, "json is missing"),
        (201, "is not a container or sandbox id"),
        (LONG, "is not a container or sandbox id"),
    ] {
        let id = "a".repeat(length);
        let start = field(1, id.as_bytes());
        let mut found = ContainerStatusResponse::default();
        found.status.get_or_insert_default().id = id;
        rig.answer("ContainerStatus", &found);
        assert!(rig.relay(START, &start, b"").await == start);

        let labels = &mut found.status.get_or_insert_default().labels;
        labels.insert("cri-shim/plan".into(), "0".repeat(32));
        rig.answer("ContainerStatus", &found);
        assert_brief(rig.refusal(START, &start).await.message(), cause);
        rig.relay(REMOVE, &start, b"").await;
    }
}

#[tokio::test]
async fn headers_without_end() {
    let mut rig = capped_shim("").await;
    let mut stream = UnixStream::connect(rig.path("shim.sock")).unwrap();
    let settings_and_headers = b"\0\0\0\x04\0\0\0\0\0\0\0\0\x01\0\0\0\0\x01";
    stream
        .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        .unwrap();
    stream.write_all(settings_and_headers).unwrap();
    let continuation = [&b"\0\x40\0\x09\0\0\0\0\x01"[..], &[0x82; 16 << 10]].concat();
    let twice_the_limit = 2048;
    let mut writes = (0..twice_the_limit).map(|_| stream.write_all(&continuation));
    assert!(writes.any(|write| write.is_err()));
    assert_alive(&mut rig).await;
}

#[tokio::test]
async fn a_scrape_without_end() {
    let mut rig = capped_shim(METRICS).await;
    let mut stream = TcpStream::connect(metrics_address(&rig).await).unwrap();
    let request = format!("GET /metrics HTTP/1.1\r\na: {}", "a".repeat(17 << 10));
    stream.write_all(request.as_bytes()).unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
    assert_alive(&mut rig).await;
}

#[test]
fn a_file_past_a_limit() {
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str, text: String| {
        let path = dir.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    let config = file("empty.toml", String::new());
    let deep_config = file("deep.toml", format!("a = {}", "[\n".repeat(LONG)));
    let spec = |name, rest: String| file(name, format!("cdiVersion: 0.5.0\nkind: a.b/c\n{rest}"));
    let large = spec("large.yaml", "#".repeat(4 << 20));
    let merges = format!("{}{}", "{<<: ".repeat(100), "}".repeat(100));
    let deep = spec("deep.yaml", format!("containerEdits: {merges}"));
    let aliased = |name, env: String| {
        let device = "- {name: d, containerEdits: *e}\n".repeat(20_000);
        spec(
            name,
            format!("containerEdits: &e {{env: [{env}]}}\ndevices:\n{device}"),
        )
    };
    let many = aliased("many.yaml", "A=1,".repeat(20_000));
    let long = aliased("long.yaml", "A".repeat(1 << 20));

    let deep_pod = file("deep-pod.yaml", format!("{}1", "- ".repeat(LONG)));
    let aliases = format!("- &a [{}]\n{}", "[],".repeat(1000), "- *a\n".repeat(20_000));
    let aliased_pod = file("aliased-pod.yaml", aliases);

    let explain = |pod| vec!["explain", "--config", &config, "-f", pod];
    let validate = |spec| vec!["cdi", "validate", "--config", &config, spec];
    for (args, cause) in [
        (vec!["cdi", "list", "--config=/dev/zero"], "1048576 bytes"),
        (vec!["cdi", "list", "--config", &deep_config], "recurs"),
        (vec!["explain-error"], "16777216 bytes"),
        (explain("-"), "33554432 bytes"),
        (explain(&deep_pod), "64 levels"),
        (explain(&aliased_pod), "> 1000000"),
        (validate(&large), "4194304"),
        (validate(&deep), "16 levels"),
        (validate(&many), "500000 values"),
        (validate(&long), "8388608 bytes"),
    ] {
        let mut command = Command::new("prlimit");
        command.args(CAPS).arg(env!("CARGO_BIN_EXE_cri-shim"));
        command.args(&args).stdin(File::open("/dev/zero").unwrap());
        let output = command.output().unwrap();
        let printed = [output.stdout, output.stderr].concat();
        assert_brief(&String::from_utf8_lossy(&printed), cause);
        assert_eq!(output.status.code(), Some(1), "{args:?}");
    }
}

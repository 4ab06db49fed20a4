//! The shim as a process: its socket, a runtime that comes and goes, and shutdown.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use nix::sys::signal::Signal;
use tonic::{Code, Status};

use crate::rig::{Rig, outcome, read_all, serve_command, soon, until};

const VERSION: &str = "/runtime.v1.RuntimeService/Version";
const CREATE: &str = "/runtime.v1.RuntimeService/CreateContainer";

fn assert_names_runtime(rig: &Rig, status: &Status) {
    assert_eq!(status.code(), Code::Unavailable, "{status}");
    assert!(
        status
            .message()
            .contains(rig.path("runtime.sock").to_str().unwrap()),
        "{status}"
    );
}

#[tokio::test]
async fn only_its_owner_can_open_the_socket_and_it_keeps_few_capabilities() {
    let rig = Rig::start("").await;
    assert_eq!(
        rig.path("shim.sock")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    let status = fs::read_to_string(format!("/proc/{}/status", rig.shim.id())).unwrap();
    let set = |name| {
        let bits = status.lines().find_map(|line| line.strip_prefix(name));
        u64::from_str_radix(bits.unwrap(), 16).unwrap()
    };
    let dac_override = 1 << 1;
    let dac_read_search = 1 << 2;
    let sys_ptrace = 1 << 19;
    let sys_admin = 1 << 21;
    let setfcap = 1 << 31;
    let own = dac_override | dac_read_search | sys_ptrace;
    assert_eq!(set("CapEff:\t") & !own, 0);
    let chown = 1 << 0;
    let fowner = 1 << 3;
    let fsetid = 1 << 4;
    let setgid = 1 << 6;
    let setuid = 1 << 7;
    let for_layers = chown | fowner | fsetid | setgid | setuid;
    assert_eq!(
        set("CapPrm:\t") & !(own | sys_admin | setfcap | for_layers),
        0
    );
}

#[tokio::test]
async fn it_starts_without_the_runtime_and_outlives_it() {
    let mut rig = Rig::without_runtime("").await;
    for _ in 0..2 {
        for path in [VERSION, CREATE] {
            assert_names_runtime(&rig, &rig.refusal(path, b"").await);
        }
        rig.start_runtime();
        rig.relay(VERSION, b"", b"up").await;
        rig.crash_runtime().await;
    }
}

#[tokio::test]
async fn calls_that_the_runtime_dies_under_fail_and_are_not_replayed() {
    let mut rig = Rig::start("").await;
    let caller = rig.caller().await;
    let waiting = caller.send(CREATE, b"").await;
    let _unanswered = rig.arrival().await;
    let streaming = caller
        .send("/runtime.v1.RuntimeService/GetContainerEvents", b"")
        .await;
    let _events = rig.arrival().await.open_reply();
    let mut events = soon(streaming).await.unwrap().into_body();

    rig.crash_runtime().await;
    rig.start_runtime();
    assert_names_runtime(&rig, &outcome(waiting).await.unwrap_err());
    read_all(&mut events).await.unwrap();
    let trailers = events.trailers().await.unwrap().unwrap();
    assert_names_runtime(&rig, &Status::from_header_map(&trailers).unwrap());
    rig.relay(VERSION, b"", b"the first call to arrive").await;
}

#[tokio::test]
async fn it_never_dials_itself() {
    let rig = Rig::without_runtime("").await;
    symlink("shim.sock", rig.path("runtime.sock")).unwrap();
    assert!(
        rig.refusal(VERSION, b"")
            .await
            .message()
            .contains("own socket")
    );
}

#[tokio::test]
async fn a_socket_that_it_must_not_use_is_refused_at_start() {
    let rig = Rig::start("").await;
    symlink("new.sock", rig.path("alias.sock")).unwrap();
    for (listen, runtime, cause) in [
        ("new.sock", "new.sock", "is cri-shim's own socket"),
        ("new.sock", "alias.sock", "is cri-shim's own socket"),
        (
            "runtime.sock",
            "other.sock",
            "another process is listening there",
        ),
        (
            "config.toml",
            "other.sock",
            "a file that is not a socket is there",
        ),
    ] {
        let mut command = serve_command(&rig.path(""));
        command
            .arg("--listen")
            .arg(rig.path(listen))
            .arg("--runtime-endpoint")
            .arg(rig.path(runtime));
        let output = command
            .stderr(std::process::Stdio::piped())
            .output()
            .unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && error.contains(cause),
            "{error}"
        );
    }
    assert!(rig.path("config.toml").is_file() && !rig.path("new.sock").exists());
}

#[tokio::test]
async fn sigterm_lets_calls_finish_but_not_for_ever() {
    let mut rig = Rig::start("drain_seconds = 3").await;
    let caller = rig.caller().await;
    let finishing = caller.send(VERSION, b"").await;
    let arrival = rig.arrival().await;
    let _hung = (caller.send(VERSION, b"").await, rig.arrival().await);

    rig.signal(Signal::SIGTERM);
    until(|| !rig.path("shim.sock").exists()).await;
    arrival.succeed(b"in time");
    assert_eq!(outcome(finishing).await.unwrap(), b"in time");
    assert!(rig.shim_exit().await.success());
}

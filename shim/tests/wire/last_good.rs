//! The policy never ends by accident.

use std::fs;
use std::process::{Command, Output};

use cri_shim_proto::Message;
use nix::sys::signal::Signal;

use crate::edits::{POLICY, RUN, containerd, pod};
use crate::observing::get;
use crate::rig::{Rig, until};

async fn isolates(rig: &mut Rig) -> bool {
    let request = pod("tenant-a", &[]).encode_to_vec();
    rig.relay(RUN, &request, b"").await != request
}

fn check(rig: &Rig) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
    command
        .args(["config", "check"])
        .arg(rig.path("config.toml"));
    command.output().unwrap()
}

#[tokio::test]
async fn a_file_that_is_missing_or_sets_no_key() {
    for text in [Some(""), Some("# {{ template }}\n[userns]\n"), None] {
        let mut rig = containerd(&format!("metrics_address = '127.0.0.1:0'\n{POLICY}")).await;
        let file = rig.path("config.toml");
        text.map_or_else(|| fs::remove_file(&file), |text| fs::write(&file, text))
            .unwrap();
        let checked = check(&rig);
        assert_eq!(checked.status.code(), Some(1), "{text:?}");
        assert!(String::from_utf8_lossy(&checked.stderr).contains("auto_namespaces = []"));

        rig.signal(Signal::SIGHUP);
        for _ in ["reloaded", "restarted", "restarted again"] {
            until(|| rig.log().contains("stays in force")).await;
            assert!(isolates(&mut rig).await, "{text:?}");
            assert!(get(&rig, "/metrics").await.contains("config_is_stale 1"));
            fs::write(rig.path("log"), "").unwrap();
            rig.kill_and_restart_shim().await;
        }
        rig.reload("[userns]\nauto_namespaces = []").await;
        assert!(!isolates(&mut rig).await);
        fs::write(&file, "").unwrap();
        assert!(check(&rig).status.success());
    }
}

#[tokio::test]
async fn a_copy_that_could_not_be_replaced_does_not_come_back() {
    let mut rig = containerd("metrics_address = '127.0.0.1:0'").await;
    let (state, aside) = (rig.path("state"), rig.path("aside"));
    fs::rename(&state, &aside).unwrap();
    fs::write(&state, "a file in the directory's place").unwrap();
    rig.reload(POLICY).await;
    let scrape = get(&rig, "/metrics").await;

    rig.shim.kill().unwrap();
    fs::remove_file(&state).unwrap();
    fs::rename(&aside, &state).unwrap();
    let file = rig.path("config.toml");
    fs::write(&file, fs::read_to_string(&file).unwrap() + "typo").unwrap();
    rig.kill_and_restart_shim().await;
    assert!(isolates(&mut rig).await);
    assert!(scrape.contains("config_copy_is_missing 1"), "{scrape}");
}

#[tokio::test]
async fn the_policy_in_force_is_shown() {
    let rig = containerd("metrics_address = '127.0.0.1:0'").await;
    rig.reload(
        "[userns]\nmode = 'audit'\nauto_namespaces = ['a-*', 'b']\nexempt_namespaces = ['a-ops']",
    )
    .await;
    for text in [rig.log(), rig.status("text").await] {
        assert!(text.contains("audit, for a-*, b except a-ops"), "{text}");
    }
    let sample =
        r#"isolation_policy{mode="audit",auto_namespaces="a-*,b",exempt_namespaces="a-ops"} 1"#;
    assert!(get(&rig, "/metrics").await.contains(sample));
}

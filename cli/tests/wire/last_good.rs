//! The policy never ends by accident.

use std::fs;
use std::os::unix::fs::PermissionsExt;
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
        rig.reload("[userns]\nauto_namespaces = []\n[cpu]\nreserved = ''")
            .await;
        assert!(!isolates(&mut rig).await);
        fs::write(&file, "").unwrap();
        assert!(check(&rig).status.success());
    }
}

#[tokio::test]
async fn a_file_that_is_cut_off_at_any_line() {
    let packaged = include_str!("../../../packaging/config.toml");
    let sections = &packaged[packaged.find("\n[runtime]").unwrap()..];
    let whole = sections
        .replace("pool = \"\"", "pool = '2000000000:131072'")
        .replace("auto_namespaces = []", "auto_namespaces = ['tenant-*']");
    let mut rig = containerd(&whole).await;
    let policy_ends = whole.find("['tenant-*']").unwrap();
    for (end, _) in whole.match_indices('\n').rev() {
        rig.reload(&whole[..end]).await;
        let checked = check(&rig);
        let is_harmless = end > policy_ends && whole[..end].parse::<toml::Table>().is_ok();
        assert_eq!(checked.status.success(), is_harmless, "{checked:?}");
    }
    assert!(isolates(&mut rig).await);
    rig.kill_and_restart_shim().await;
    assert!(isolates(&mut rig).await);

    // A file that is to take its place is judged in the same way.
    fs::write(rig.path("new.toml"), "drain_seconds = 1").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
    command.args(["config", "check", "new.toml", "--config=config.toml"]);
    let checked = command.current_dir(rig.path("")).output().unwrap();
    let complaint = String::from_utf8_lossy(&checked.stderr);
    assert!(complaint.contains("`auto_namespaces = []` under [userns]"));
}

#[tokio::test]
async fn without_the_program_the_kubelet_starts_only_if_no_isolation_is_enforced() {
    let rig = containerd("").await;
    let root = rig.path("root");
    let write = |path: &str, text: &str| {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), text).unwrap();
    };
    let endpoint = "unix:///run/containerd/containerd.sock";
    let unit = format!("[Service]\nExecStart=/bin/kubelet --container-runtime-endpoint={endpoint}");
    write("etc/systemd/system/kubelet.service", &unit);
    let config = format!("state_dir = {:?}", rig.path("state"));
    write("etc/cri-shim/config.toml", &config);
    let mut install = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
    install
        .args(["install", "--no-wrapper", "--root"])
        .arg(&root);
    let installed = install.output().unwrap();
    assert!(installed.status.success(), "{installed:?}");

    let drop_in = root.join("etc/systemd/system/kubelet.service.d/90-cri-shim.conf");
    let drop_in = fs::read_to_string(drop_in).unwrap();
    let program = rig.path("gone");
    let script = drop_in.split('\'').nth(1).unwrap();
    let script = script.replace("/usr/bin/cri-shim", program.to_str().unwrap());
    let kubelet_starts = || {
        let ran = Command::new("sh").args(["-c", &script]).output().unwrap();
        let complaint = String::from_utf8_lossy(&ran.stderr);
        assert_eq!(complaint.contains("must not start"), !ran.status.success());
        ran.status.success()
    };
    assert!(kubelet_starts());
    for (mode, starts) in [("enforce", false), ("audit", true), ("enforce", false)] {
        rig.reload(&format!("{POLICY}mode = '{mode}'")).await;
        assert_eq!(kubelet_starts(), starts, "{mode}");
    }
    // As a crash can leave it.
    fs::write(&program, "").unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(!kubelet_starts());
}

#[tokio::test]
async fn a_copy_that_could_not_be_replaced_does_not_come_back() {
    let mut rig = containerd("metrics_address = '127.0.0.1:0'").await;
    let state = rig.path("state");
    let aside = rig.path("aside");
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
    let sample = r#"isolation_policy{mode="audit",auto_namespaces="a-*,b",exempt_namespaces="a-ops",privileged_namespaces=""} 1"#;
    assert!(get(&rig, "/metrics").await.contains(sample));
}

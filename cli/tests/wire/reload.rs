//! SIGHUP, a bad configuration file, and what systemd is told.

use std::fs;

use cri_shim_proto::Message;
use cri_shim_proto::cri::CreateContainerRequest;
use nix::sys::signal::Signal;
use tokio::net::UnixDatagram;

use crate::edits::{CREATE, POLICY, containerd, create};
use crate::rig::{Rig, serve_command, soon};

async fn edits_cpus(rig: &mut Rig) -> bool {
    let arrived = rig.relay(CREATE, &create("0-1", b""), b"").await;
    let container = CreateContainerRequest::decode(&arrived[..])
        .unwrap()
        .config
        .unwrap();
    container.resources().unwrap().cpuset_cpus == "1"
}

#[tokio::test]
async fn a_reload_switches_one_feature_and_names_what_needs_a_restart() {
    let mut rig = containerd("[swap]\nmode = 'off'").await;
    for (mode, edits) in [
        ("enforce", true),
        ("audit", false),
        ("enforce", true),
        ("off", false),
    ] {
        rig.reload(&format!(
            "[swap]\nmode = 'off'\n[cpu]\nmode = '{mode}'\nreserved = '0'"
        ))
        .await;
        assert_eq!(edits_cpus(&mut rig).await, edits, "{mode}");
    }
    assert_eq!(rig.log().matches("audit: would plan").count(), 1);
    assert!(!rig.log().contains("need a restart"));

    let enforced = POLICY.replace("[cpu]", "[cpu]\nmode = 'enforce'");
    rig.reload(&format!("drain_seconds = 1\n{enforced}")).await;
    assert!(edits_cpus(&mut rig).await);
    assert!(
        rig.log().contains("need a restart keys=\"drain_seconds\""),
        "{}",
        rig.log()
    );
    assert!(
        rig.status("text")
            .await
            .contains("need a restart: drain_seconds")
    );
}

#[tokio::test]
async fn the_last_good_file_stays_in_force_also_across_a_restart() {
    let mut rig = containerd("").await;
    rig.reload(POLICY).await;
    rig.reload("[cpu]\nreserve = '0'").await;
    for _ in 0..2 {
        assert!(edits_cpus(&mut rig).await);
        for report in [rig.log(), rig.status("text").await] {
            assert!(
                report.contains("line 6") && report.contains("`reserve`"),
                "{report}"
            );
        }
        fs::write(rig.path("log"), "").unwrap();
        rig.kill_and_restart_shim().await;
    }
    assert!(edits_cpus(&mut rig).await);
    rig.reload("[cpu]\nreserved = ''\n[userns]\nauto_namespaces = []")
        .await;
    assert!(!edits_cpus(&mut rig).await);
    assert!(!rig.status("text").await.contains("last good"));
}

#[tokio::test]
async fn systemd_hears_of_readiness_life_reloads_and_the_end() {
    let mut rig = Rig::start("").await;
    let systemd = UnixDatagram::bind(rig.path("notify.sock")).unwrap();
    // The watchdog's variable must name the process itself.
    let mut command = std::process::Command::new("sh");
    let serve = serve_command(&rig.path(""));
    command
        .args(["-c", "WATCHDOG_PID=$$ exec \"$0\" serve 2>/dev/null"])
        .arg(serve.get_program());
    command.envs(
        serve
            .get_envs()
            .filter_map(|(key, value)| Some((key, value?))),
    );
    command
        .env("NOTIFY_SOCKET", rig.path("notify.sock"))
        .env("WATCHDOG_USEC", "300000");
    rig.restart_shim_as(&mut command).await;

    let hear = async |wanted: &str| {
        let mut message = [0; 256];
        loop {
            let length = systemd.recv(&mut message).await.unwrap();
            if message[..length].starts_with(wanted.as_bytes()) {
                break;
            }
        }
    };
    for state in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        soon(hear(state)).await;
    }
    rig.signal(Signal::SIGHUP);
    soon(hear("RELOADING=1\nMONOTONIC_USEC=")).await;
    soon(hear("READY=1")).await;
    rig.signal(Signal::SIGTERM);
    soon(hear("STOPPING=1")).await;
}

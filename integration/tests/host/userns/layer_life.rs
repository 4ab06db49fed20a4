//! A FUSE layer starts with the first container that needs it, and ends with its pod.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::SECRET;
use cri_shim_integration::spec::Container;
use cri_shim_integration::{layer, wait, workspace};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::isolated_pod;
use super::layers::{app, layers, on_node, share};
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

const PATIENCE: Duration = Duration::from_secs(30);
const NONE: Option<&str> = None;

pub(super) fn register(suite: &mut Suite) {
    let all = [V1_7.with_wrapper(), V2, CRIO];
    suite.add(it_outlives_the_shim_and_ends_with_its_pod, &all);
    suite.add(its_death_stops_the_container, &all);
    suite.add(a_hung_server_stalls_its_volume_alone, &[V2]);
    suite.add(without_the_device_the_pod_is_refused, &[V2]);
}

fn none_is_left(node: &Node) -> Result<()> {
    ensure!(layers(node)?.is_empty(), "a process is left");
    ensure!(
        !node.read("/proc/1/mountinfo")?.contains("shim-run-volumes"),
        "a mount is left"
    );
    ensure!(
        fs::read_dir(node.path("shim-run-volumes"))?
            .flatten()
            .all(|entry| entry.file_name() == "locks"),
        "a directory is left"
    );
    Ok(())
}

fn it_outlives_the_shim_and_ends_with_its_pod(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let shim = node.shim();
    let [stopped, forgotten] = [(); 2].map(|()| shim.run_pod(&isolated_pod()));
    let (stopped, forgotten) = (stopped?, forgotten?);
    let first = shim.launch_in(&stopped, &app("first", &share, 0))?;
    shim.launch_in(&forgotten, &app("app", &share, 0))?;

    node.kill_shim();
    assert_eq!(node.direct().exec(&first, "cat /data/secret")?, SECRET);
    node.direct().run(&["stopp", &forgotten.id])?;
    node.start_shim()?;
    node.await_log("ending a FUSE layer", 1)?;
    shim.launch_in(&stopped, &app("second", &share, 0))?;
    assert_eq!(layers(node)?.len(), 1, "a pod's containers share one");

    shim.run(&["stopp", &stopped.id])?;
    node.enter(|| Ok(umount(&share)?))?;
    none_is_left(node)
}

fn its_death_stops_the_container(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let bystander = shim.launch_in(&sandbox, &Container::new("bystander"))?;
    for (name, is_shim_down) in [("first", false), ("second", true)] {
        let id = shim.launch_in(&sandbox, &app(name, &share, 0))?;
        assert_eq!(shim.exec(&id, "cat /data/secret")?, SECRET);
        if is_shim_down {
            node.kill_shim();
        }
        on_node(node, &format!("kill -9 {}", layers(node)?[0].0))?;
        if is_shim_down {
            node.start_shim()?;
        }
        node.direct().await_exit(&id)?;
        wait::until("the clean-up", PATIENCE, || none_is_left(node))?;
    }
    assert_eq!(shim.status(&bystander)?["state"], "CONTAINER_RUNNING");
    Ok(())
}

/// Another layer, stopped, stands for the server.
fn a_hung_server_stalls_its_volume_alone(node: &mut Node) -> Result<()> {
    let (share, server) = (share(node)?, node.path("server"));
    fs::create_dir(&server)?;
    fs::write(server.join("layer.json"), layer::spec(&share, 0))?;
    let serve = format!(
        "{} serve-volume {} >/dev/null 2>&1 & echo $!",
        workspace::product("cri-shim")?.display(),
        server.display()
    );
    let server_pid = on_node(node, &serve)?;
    wait::until("the server", PATIENCE, || {
        Ok(server.join("outcome").metadata()?)
    })?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let id = shim.launch_in(
        &sandbox,
        &app("app", &server.join("mount"), 0).mount(&share, "/healthy"),
    )?;
    assert_eq!(shim.exec(&id, "cat /data/secret")?, SECRET);

    on_node(node, &format!("kill -STOP {server_pid}"))?;
    let _stalled = shim.spawn(&["exec", &id, "cat", "/data/db/rows"])?;
    wait::until("the stall", PATIENCE, || {
        shim.exec(&id, "grep -q request_wait_answer /proc/*/wchan")
    })?;
    assert_eq!(shim.exec(&id, "cat /healthy/secret")?, SECRET);
    shim.run(&["stopp", &sandbox.id])?;
    none_is_left(node)
}

fn without_the_device_the_pod_is_refused(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let sandbox = node.shim().run_pod(&isolated_pod())?;
    node.enter(|| {
        mount(Some("test"), "/dev", Some("tmpfs"), MsFlags::empty(), NONE)?;
        Ok(mknod(
            "/dev/null",
            SFlag::S_IFCHR,
            Mode::from_bits_truncate(0o666),
            makedev(1, 3),
        )?)
    })?;
    let refusal = failure(node.shim().create(&sandbox, &app("app", &share, 0)));
    assert_mentions(
        &refusal,
        &["cri-shim: ", "volume /data", "on ramfs", "no /dev/fuse"],
    );
    let doctor = node.run(
        &workspace::product("cri-shim")?,
        &["doctor", "--config=shim.toml"],
    );
    assert_mentions(
        &doctor.unwrap_or_else(|error| format!("{error:#}")),
        &["there is no /dev/fuse"],
    );
    Ok(())
}

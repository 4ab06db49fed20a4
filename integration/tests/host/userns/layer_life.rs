//! A FUSE layer starts with the first container that needs it, and ends with its pod.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::doctor::Diagnosis;
use cri_shim_integration::host::fixtures::{POOL_POLICY, SECRET};
use cri_shim_integration::host::{BUSYBOX, Node};
use cri_shim_integration::layer::stub::{GETATTR, LOOKUP, STATFS, Stub};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::{tools, wait, workspace};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::{Value, json};

use super::isolated_pod;
use super::layers::{app, layers, on_node, share};
use super::volumes::mount_new;
use crate::insight::report;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

pub(super) const PATIENCE: Duration = Duration::from_secs(30);
pub(super) const NONE: Option<&str> = None;

pub(super) fn register(suite: &mut Suite) {
    let all = [V1_7.with_wrapper(), V2, CRIO];
    suite.add(it_outlives_the_shim_and_ends_with_its_pod, &all);
    suite.add(its_death_stops_the_container, &all);
    suite.add(a_hung_server_stalls_its_volume_alone, &[V2, CRIO]);
    suite.add(a_hung_server_gets_no_new_container, &[V2]);
    suite.add(a_stop_that_is_given_up_still_frees_the_pod, &[V2]);
    suite.add(one_that_is_killed_but_cannot_exit_counts_as_dead, &[V2]);
    suite.add(an_idle_one_is_small, &[V2]);
    suite.add(a_cancelled_create_leaves_one_and_it_is_watched, &[V2]);
    suite.add(one_without_a_readable_spec_goes_with_its_containers, &[V2]);
    suite.add(a_new_mount_below_reaches_those_that_follow_mounts, &all);
    suite.add(so_does_a_mount_within_and_each_loss_is_counted, &[V2]);
    suite.add(a_hundred_start_and_end_and_too_many_are_refused, &[V2]);
    suite.add(
        one_of_the_faulty_release_is_named_and_never_joined,
        &[V2, CRIO],
    );
    suite.add(mountpoint_for_s3_is_refused_by_name, &[V2]);
    suite.add(without_the_device_the_pod_is_refused, &[V2]);
}

pub(crate) fn none_is_left(node: &Node) -> Result<()> {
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

fn a_hung_server_stalls_its_volume_alone(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let volume = node.path("volume");
    let server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let app = app("app", &volume, 0).mount(&share, "/healthy");
    let id = shim.launch_in(&sandbox, &app)?;

    server.hold(Some(LOOKUP));
    let _stalled = shim.spawn(&["exec", &id, "cat", "/data/file"])?;
    server.await_held()?;
    assert_eq!(shim.exec(&id, "cat /healthy/secret")?, SECRET);
    shim.run(&["stopp", &sandbox.id])?;
    assert_eq!(shim.status(&id)?["state"], "CONTAINER_EXITED");
    node.enter(|| Ok([&volume, &share].into_iter().try_for_each(umount)?))?;

    // Only now can the layer's last thread die.
    drop(server);
    wait::until("the clean-up", PATIENCE, || none_is_left(node))
}

fn a_hung_server_gets_no_new_container(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = node.path("volume");
    let server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let sandbox = node.shim().run_pod(&isolated_pod())?;
    server.hold(Some(GETATTR));
    let refusal = failure(node.shim().create(&sandbox, &app("app", &volume, 0)));
    assert_mentions(&refusal, &["volume /data", "answer"]);
    assert_eq!(layers(node)?, []);
    Ok(())
}

fn a_stop_that_is_given_up_still_frees_the_pod(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = node.path("volume");
    let server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    // The runtime stops one container after another, so it never gets to the second.
    let ids = ["first", "second"].map(|name| shim.launch_in(&sandbox, &app(name, &volume, 0)));
    let ids: Vec<_> = ids.into_iter().collect::<Result<_>>()?;
    server.hold(Some(LOOKUP));
    let stall = |id: &String| shim.spawn(&["exec", id, "cat", "/data/file"]);
    let _stalled: Vec<_> = ids.iter().map(stall).collect::<Result<_>>()?;
    server.await_held()?;

    failure(shim.run(&["--timeout=2s", "stopp", &sandbox.id]));
    wait::until("the containers' end", 2 * PATIENCE, || {
        ensure!(shim.run(&["ps", "--quiet"])?.is_empty());
        Ok(())
    })
}

fn an_idle_one_is_small(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let shim = node.shim();
    let id = shim.launch(&isolated_pod(), &app("app", &share, 0))?;
    assert_eq!(shim.exec(&id, "cat /data/secret")?, SECRET);
    let pid = layers(node)?.remove(0).0;
    // Without the program's relocated constants, which are 2 MiB in a debug build alone.
    let measure = format!(
        "ls /proc/{pid}/task | wc -l; awk '/^[0-9a-f]+-/ {{ writable = $2 ~ /w/ }} \
         /^Anonymous:/ && writable {{ sum += $2 }} END {{ print sum }}' /proc/{pid}/smaps"
    );
    wait::until("the layer to be idle", PATIENCE, || {
        let measured = on_node(node, &measure)?;
        let (threads, kib) = measured.split_once('\n').context("no memory")?;
        let is_small = threads.parse::<u32>()? <= 6 && kib.parse::<u32>()? <= 2048;
        ensure!(is_small, "it has {threads} threads and {kib} KiB");
        Ok(())
    })
}

fn one_that_is_killed_but_cannot_exit_counts_as_dead(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = node.path("volume");
    let server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let shim = node.shim();
    let id = shim.launch(&isolated_pod(), &app("app", &volume, 0))?;
    server.hold(Some(LOOKUP));
    let _stalled = shim.spawn(&["exec", &id, "cat", "/data/file"])?;
    server.await_held()?;
    on_node(node, &format!("kill -9 {}", layers(node)?[0].0))?;
    // A change of the mounts brings forward the check that comes each minute.
    mount_new(node, node.path("unrelated"), "tmpfs", "")?;
    node.direct().await_exit(&id)?;
    drop(server);
    wait::until("the clean-up", PATIENCE, || none_is_left(node))
}

fn a_cancelled_create_leaves_one_and_it_is_watched(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = node.path("volume");
    let server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let app = app("app", &volume, 0);
    let file = node.path("app.json").display().to_string();
    fs::write(&file, app.json(BUSYBOX).to_string())?;
    let create = ["create", "--no-pull", &sandbox.id, &file, &sandbox.config];

    // A layer asks this as it starts, and the probe does not.
    server.hold(Some(STATFS));
    let first = shim.spawn(&create)?;
    server.await_held()?;
    drop(first);
    for _ in 0..2 {
        failure(shim.run(&[&["create", "--cancel-timeout=500ms"], &create[1..]].concat()));
    }
    assert_eq!(server.held(), 1, "each retry has started another");
    server.hold(None);
    let id = shim.launch_in(&sandbox, &app)?;
    let running = layers(node)?;
    assert_eq!(running.len(), 1);
    on_node(node, &format!("kill -9 {}", running[0].0))?;
    shim.await_exit(&id)?;
    wait::until("the clean-up", PATIENCE, || none_is_left(node))
}

fn one_without_a_readable_spec_goes_with_its_containers(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let id = shim.launch_in(&sandbox, &app("app", &share, 0))?;
    node.kill_shim();
    let dir = layers(node)?.remove(0).1;
    fs::write(dir.join("layer.json"), "{")?;
    let stray = dir.with_file_name("stray");
    fs::create_dir(&stray)?;
    node.start_shim()?;
    wait::until("the stray directory to go", PATIENCE, || {
        ensure!(!stray.exists());
        Ok(())
    })?;
    assert_eq!(shim.exec(&id, "cat /data/secret")?, SECRET);
    shim.run(&["stopp", &sandbox.id])?;
    wait::until("the clean-up", PATIENCE, || none_is_left(node))
}

/// As the drivers of JuiceFS and Fluid do when their server has died.
fn a_new_mount_below_reaches_those_that_follow_mounts(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = node.path("volume");
    let server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let following = |name| app(name, &volume, 0).mount_option("propagation", 1);
    let plain = shim.launch(&Pod::new("plain"), &following("app"))?;
    let follower = shim.launch_in(&sandbox, &following("follower"))?;
    let private = shim.launch_in(&sandbox, &app("private", &volume, 0))?;

    drop(server);
    node.enter(|| {
        mount(Some("test"), &volume, Some("ramfs"), MsFlags::empty(), NONE)?;
        Ok(fs::write(volume.join("file"), "new")?)
    })?;
    assert_eq!(shim.exec(&plain, "cat /data/file")?, "new");
    shim.await_exit(&follower)?;
    let restarted = shim.launch_in(&sandbox, &following("restarted"))?;
    assert_eq!(shim.exec(&restarted, "cat /data/file")?, "new");

    // It keeps the old mount, as it would without a layer. The old layer goes when it does.
    assert_eq!(shim.status(&private)?["state"], "CONTAINER_RUNNING");
    shim.run(&["rm", "--force", &private])?;
    wait::until("the old layer's end", PATIENCE, || {
        ensure!(layers(node)?.len() == 1);
        Ok(())
    })?;
    assert_eq!(shim.exec(&restarted, "cat /data/file")?, "new");
    Ok(())
}

fn so_does_a_mount_within_and_each_loss_is_counted(node: &mut Node) -> Result<()> {
    const METRICS: &str = "127.0.0.1:9746";
    let share = share(node)?;
    node.set_policy(&format!("metrics_address = '{METRICS}'\n{POOL_POLICY}"))?;
    let (shim, db) = (node.shim(), share.join("db"));
    let sandbox = shim.run_pod(&isolated_pod())?;
    let mut old_layer = None::<PathBuf>;
    let mut restart = |name, listing| -> Result<String> {
        wait::until("the old layer's end", PATIENCE, || {
            ensure!(!old_layer.as_ref().is_some_and(|dir| dir.exists()));
            Ok(())
        })?;
        let app = app(name, &share, 0).mount_option("propagation", 1);
        let id = shim.launch_in(&sandbox, &app)?;
        assert_eq!(shim.exec(&id, "ls /data/db")?, listing);
        old_layer = Some(layers(node)?.remove(0).1);
        Ok(id)
    };
    let id = restart("first", "rows")?;
    node.enter(|| {
        Ok(mount(
            Some("test"),
            &db,
            Some("ramfs"),
            MsFlags::empty(),
            NONE,
        )?)
    })?;
    shim.await_exit(&id)?;
    let id = restart("second", "")?;
    node.enter(|| Ok(umount(&db)?))?;
    shim.await_exit(&id)?;
    let id = restart("third", "rows")?;
    on_node(node, &format!("kill -9 {}", layers(node)?[0].0))?;
    shim.await_exit(&id)?;
    let metrics = on_node(node, &format!("wget -qO- http://{METRICS}/metrics"))?;
    assert_mentions(&metrics, &["cri_shim_layer_losses_total 3\n"]);
    Ok(())
}

fn a_hundred_start_and_end_and_too_many_are_refused(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = |index| mount_new(node, node.path(&format!("v{index}")), "ramfs", "mode=777");
    let volumes: Vec<_> = (0..129).map(volume).collect::<Result<_>>()?;
    let mounting = |name: &str, volumes: &[PathBuf]| {
        let add = |app: Container, (index, volume): (usize, &PathBuf)| {
            app.mount(volume, &format!("/v/{index}"))
        };
        volumes.iter().enumerate().fold(Container::new(name), add)
    };
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let id = shim.launch_in(&sandbox, &mounting("app", &volumes[..100]))?;
    let served = shim.exec(&id, "grep -c fuse.cri-shim /proc/self/mountinfo")?;
    assert_eq!(served, "100");
    let refusal = failure(shim.create(&sandbox, &mounting("more", &volumes[90..])));
    assert_mentions(&refusal, &["ResourceExhausted", "129 volumes", "128"]);
    assert_eq!(layers(node)?.len(), 100);

    shim.run(&["stopp", &sandbox.id])?;
    none_is_left(node)?;
    node.enter(|| Ok(volumes.iter().try_for_each(umount)?))
}

fn one_of_the_faulty_release_is_named_and_never_joined(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let old = shim.launch_in(&sandbox, &app("old", &share, 0))?;
    let named = || -> Result<(Value, Diagnosis)> {
        let program = workspace::product("cri-shim")?.display().to_string();
        let doctor = [
            "sh",
            "-c",
            Diagnosis::SCRIPT,
            &program,
            "--config=shim.toml",
        ];
        let doctor = Diagnosis::parse(&node.run(&tools::busybox()?, &doctor)?)?;
        Ok((
            report(node, &["status"])?["pods_to_recreate"].take(),
            doctor,
        ))
    };

    node.kill_shim();
    let (pid, dir) = layers(node)?.remove(0);
    let mut spec: Value = fs::read_to_string(dir.join("layer.json"))?.parse()?;
    spec["version"] = 1.into();
    spec.as_object_mut().and_then(|spec| spec.remove("mounts"));
    fs::write(dir.join("layer.json"), spec.to_string())?;
    node.start_shim()?;

    let (status, doctor) = named()?;
    assert_eq!(status[0]["pod"], "default/web", "{status}");
    doctor.expect("layers", "fail", "default/web")?;
    let refusal = failure(shim.create(&sandbox, &app("new", &share.join("db"), 0)));
    assert_mentions(&refusal, &["earlier release", "re-create the pod"]);
    assert_eq!(shim.exec(&old, "cat /data/secret")?, SECRET);

    // A container that is the volume's only user gets a new layer when it restarts.
    shim.run(&["stop", "--timeout=0", &old])?;
    let new = shim.launch_in(&sandbox, &app("new", &share, 0))?;
    assert_eq!(shim.exec(&new, "cat /data/secret")?, SECRET);
    let running = layers(node)?;
    assert!(running.len() == 1 && running[0].0 != pid, "{running:?}");
    let (status, doctor) = named()?;
    assert_eq!(status, json!([]));
    doctor.expect("layers", "ok", "no pod")
}

/// The stub has the type and the source that Mountpoint and its CSI driver give their mounts.
fn mountpoint_for_s3_is_refused_by_name(node: &mut Node) -> Result<()> {
    let [bucket, read_only] = ["bucket", "read-only"].map(|name| node.path(name));
    let _bucket = Stub::mount(node, &bucket, "mountpoint-s3", MsFlags::empty())?;
    let _read_only = Stub::mount(node, &read_only, "mountpoint-s3", MsFlags::MS_RDONLY)?;
    let app = app("app", &bucket, 0);
    node.set_policy(&format!("mode = 'audit'\n{POOL_POLICY}"))?;
    node.shim().launch(&isolated_pod(), &app)?;
    node.await_log("Mountpoint for Amazon S3", 1)?;
    let status = report(node, &["status"])?["pods_that_would_be_refused"].to_string();
    assert_mentions(&status, &["Mountpoint for Amazon S3"]);

    node.set_policy(POOL_POLICY)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let refusal = failure(shim.create(&sandbox, &app));
    assert_mentions(&refusal, &["volume /data", "Mountpoint for Amazon S3"]);
    assert_eq!(layers(node)?, []);
    let reader = Container::new("reader").mount(&read_only, "/data");
    shim.launch_in(&sandbox, &reader.mount_option("readonly", true))?;
    assert_eq!(layers(node)?.len(), 1);
    Ok(())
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

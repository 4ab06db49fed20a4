//! One FUSE layer serves a pod's volume, with all its subPaths.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cri_shim_integration::host::fixtures::POOL_POLICY;
use cri_shim_integration::host::{Node, Sandbox};
use cri_shim_integration::layer::stub::Stub;
use cri_shim_integration::spec::Container;
use cri_shim_integration::{wait, workspace};
use nix::mount::{MsFlags, mount, umount};
use serde_json::{Value, json};

use super::isolated_pod;
use super::layer_life::{NONE, PATIENCE, none_is_left};
use super::layers::{app, layers, share};
use super::refusals::tenants;
use super::volumes::mount_new;
use crate::insight::report;
use crate::{CRIO, Suite, V1_7, V2, assert_mentions, failure};

pub(super) fn register(suite: &mut Suite) {
    let all = [V1_7.with_wrapper(), V2, CRIO];
    suite.add(containers_and_sub_paths_share_one, &all);
    suite.add(a_sub_path_is_the_file_that_was_bound, &all);
    suite.add(host_paths_share_one_while_mounts_come_and_go, &[V2]);
    suite.add(a_fresh_fuse_mount_gets_one, &[V2]);
}

fn pod_dir(node: &Node, sandbox: &Sandbox) -> Result<PathBuf> {
    let config: Value = fs::read_to_string(&sandbox.config)?.parse()?;
    let uid = config["metadata"]["uid"].as_str().context("no uid")?;
    Ok(node.path("kubelet/pods").join(uid))
}

/// Binds `source` as the kubelet does for a subPath of the volume `v`.
fn sub_path(node: &Node, sandbox: &Sandbox, source: &Path, index: u32) -> Result<PathBuf> {
    let dir = pod_dir(node, sandbox)?.join("volume-subpaths/v/app");
    let target = dir.join(index.to_string());
    fs::create_dir_all(dir)?;
    node.enter(|| {
        if source.is_dir() {
            fs::create_dir(&target)?;
        } else {
            fs::write(&target, "")?;
        }
        Ok(mount(Some(source), &target, NONE, MsFlags::MS_BIND, NONE)?)
    })?;
    Ok(target)
}

fn containers_and_sub_paths_share_one(node: &mut Node) -> Result<()> {
    node.set_policy(&format!("{POOL_POLICY}\nauto_namespaces = ['tenant-*']"))?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&tenants("web"))?;
    let plugin = pod_dir(node, &sandbox)?.join("volumes/kubernetes.io~nfs");
    fs::create_dir_all(&plugin)?;
    let volume = mount_new(node, plugin.join("v"), "ramfs", "mode=777")?;
    node.enter(|| {
        fs::create_dir_all(volume.join("var/run"))?;
        Ok(fs::write(volume.join("var/settings"), "old\n")?)
    })?;
    let run = sub_path(node, &sandbox, &volume.join("var/run"), 0)?;
    let var = sub_path(node, &sandbox, &volume.join("var"), 1)?;
    let file = sub_path(node, &sandbox, &volume.join("var/settings"), 2)?;

    // syslogd and logger are busybox's only users of a Unix socket.
    let server = Container::new("server")
        .mount(&run, "/sockets")
        .mount(&file, "/settings")
        .script("ln -s /sockets/log /dev/log; exec syslogd -n -O /heard");
    let server = shim.launch_in(&sandbox, &server)?;
    wait::until("the socket", PATIENCE, || {
        shim.exec(&server, "test -S /sockets/log")
    })?;
    for (name, source, var) in [("part", &var, "/data"), ("whole", &volume, "/data/var")] {
        let client = shim.launch_in(&sandbox, &app(name, source, 0))?;
        let script = format!(
            "ln -s {var}/run/log /dev/log; logger from {name}; echo {name} >> {var}/settings"
        );
        shim.exec(&client, &script)?;
        wait::until("the message", PATIENCE, || {
            shim.exec(&server, &format!("grep 'from {name}' /heard"))
        })?;
    }
    assert_eq!(shim.exec(&server, "cat /settings")?, "old\npart\nwhole");
    assert_eq!(layers(node)?.len(), 1);
    let status = report(node, &["status"])?;
    assert_eq!(status["pods_that_would_be_refused"], json!([]));

    // As with a plain pod, none of the kubelet's mounts is busy.
    for point in [&run, &var, &file, &volume] {
        node.enter(|| Ok(umount(point)?))?;
    }
    assert_eq!(shim.exec(&server, "ls /sockets")?, "log");
    shim.run(&["stopp", &sandbox.id])?;
    none_is_left(node)
}

/// Here the volume is a hostPath, of which the kubelet's directory shows nothing.
fn a_sub_path_is_the_file_that_was_bound(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    let volume = share.join("volume");
    for name in ["mine", "other"] {
        let dir = volume.join(name).join("dir");
        node.enter(|| {
            fs::create_dir_all(&dir)?;
            Ok(fs::write(dir.join("name"), name)?)
        })?;
    }
    let bound = sub_path(node, &sandbox, &volume.join("mine/dir"), 0)?;
    let swap = |from: &str, to: &str| {
        node.enter(|| {
            fs::rename(volume.join(from), volume.join(to))?;
            Ok(symlink("other", volume.join(from))?)
        })
    };
    swap("mine", "moved")?;
    let id = shim.create(&sandbox, &app("app", &bound, 0))?;
    swap("moved", "again")?;
    shim.start(&id)?;
    assert_eq!(shim.exec(&id, "cat /data/name")?, "mine");
    let whole = shim.launch_in(&sandbox, &app("whole", &volume, 0))?;
    assert_eq!(shim.exec(&whole, "ls /data")?, "again\nmine\nmoved\nother");
    assert_eq!(layers(node)?.len(), 1);

    // A swap between the shim's look at the mounts and the binding.
    let dir = layers(node)?.remove(0).1;
    let bind = |within: &str| {
        let part = json!({"version": 1, "original": bound, "within": within});
        fs::write(dir.join("part-test.json"), part.to_string())?;
        let args = ["serve-volume", &dir.to_string_lossy(), "--bind=part-test"];
        node.run(&workspace::product("cri-shim")?, &args)
    };
    for within in ["volume/mine/dir", "volume/other/dir"] {
        assert_mentions(&failure(bind(within)), &["moved or replaced"]);
        assert!(!dir.join("part-test").exists());
    }
    bind("volume/again/dir")?;
    shim.run(&["stopp", &sandbox.id])?;
    none_is_left(node)
}

/// Whether a FIFO connects the two, of which each has the directory at its own path.
fn are_connected(node: &Node, [one, other]: [(&str, &str); 2]) -> Result<()> {
    let (shim, pipe) = (node.shim(), format!("pipe-{}", other.0));
    let write = format!(
        "cd {}; mkfifo {pipe}; exec 3<>{pipe}; echo hello >&3",
        one.1
    );
    let script = format!("{write}; touch {pipe}.full; exec sleep 600");
    let _writer = shim.spawn(&["exec", one.0, "sh", "-c", &script])?;
    wait::until("the writer", PATIENCE, || {
        shim.exec(other.0, &format!("test -e {}/{pipe}.full", other.1))
    })?;
    let read = format!(
        "cd {}; exec 3<>{pipe}; echo nothing >&3; head -n 1 <&3",
        other.1
    );
    assert_eq!(shim.exec(other.0, &read)?, "hello");
    Ok(())
}

fn host_paths_share_one_while_mounts_come_and_go(node: &mut Node) -> Result<()> {
    let share = share(node)?;
    let (shim, db, unrelated) = (node.shim(), share.join("db"), share.join("unrelated"));
    let launch = |sandbox: &Sandbox, name| shim.launch_in(sandbox, &app(name, &db, 0));
    let pod = || shim.run_pod(&isolated_pod());
    let (early, late, both) = (pod()?, pod()?, pod()?);
    let first = launch(&early, "first")?;
    node.enter(|| {
        fs::create_dir(&unrelated)?;
        Ok(mount(
            Some("test"),
            &unrelated,
            Some("ramfs"),
            MsFlags::empty(),
            NONE,
        )?)
    })?;
    let second = launch(&early, "second")?;
    are_connected(node, [(&first, "/data"), (&second, "/data")])?;

    // This pod's layer has to leave the other mount out, and so cannot serve the wider path.
    let first = launch(&late, "first")?;
    let refusal = failure(shim.create(&late, &app("wide", &share, 0)));
    assert_mentions(&refusal, &["holds", "share/db", "mount the wider path"]);
    let narrow = shim.launch_in(&both, &app("narrow", &db, 0).mount(&share, "/wide"))?;
    let wide = shim.launch_in(&both, &app("wide", &share, 0))?;
    are_connected(node, [(&narrow, "/data"), (&wide, "/data/db")])?;

    node.enter(|| Ok(umount(&unrelated)?))?;
    let second = launch(&late, "second")?;
    are_connected(node, [(&first, "/data"), (&second, "/data")])?;
    assert_eq!(layers(node)?.len(), 3);
    Ok(())
}

fn a_fresh_fuse_mount_gets_one(node: &mut Node) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let volume = node.path("volume");
    let _server = Stub::mount(node, &volume, "stub", MsFlags::empty())?;
    let shim = node.shim();
    let sandbox = shim.run_pod(&isolated_pod())?;
    for name in ["first", "second"] {
        shim.launch_in(&sandbox, &app(name, &volume, 0))?;
        node.enter(|| Ok(volume.metadata()?))?;
    }
    assert_eq!(layers(node)?.len(), 1);
    Ok(())
}

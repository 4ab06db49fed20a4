//! Isolated pods that share a layered volume fare as pods outside the policy do.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use cri_shim_integration::host::Node;
use cri_shim_integration::host::fixtures::POOL_POLICY;
use cri_shim_integration::shared_volume::{self, Comparison, OBJECT_STORE, POSIX, Stage, Volume};
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::tools::shared_volume::{client, idmap_mount, rclone_path};
use cri_shim_integration::wait;

use super::volumes::mount_new;
use crate::{Suite, V2};

const PATIENCE: Duration = Duration::from_secs(30);
const LOCAL: &[&str] = &["lock-files", "xattrs", "acls"];

pub(super) fn register(suite: &mut Suite) {
    suite.add(on_a_disk, &[V2]);
    suite.add(on_an_overlay, &[V2]);
    suite.add(on_rclone, &[V2]);
}

/// With passthrough, if the kernel has it. ext4 and XFS give a freed inode number out again at once.
fn on_a_disk(node: &mut Node) -> Result<()> {
    let volume = node.path("volume");
    fs::create_dir(&volume)?;
    node.run(&idmap_mount()?, &["volume"])?;
    let release = node.read("/proc/sys/kernel/osrelease")?;
    let has_passthrough = shared_volume::offers_passthrough(&release)?;
    compare(node, &volume, &[POSIX, LOCAL].concat(), has_passthrough)
}

/// The kernel passes nothing through to a stacked filesystem.
fn on_an_overlay(node: &mut Node) -> Result<()> {
    let [lower, upper, work] = ["lower", "store", "work"].map(|name| node.path(name));
    for dir in [&lower, &upper, &work] {
        fs::create_dir(dir)?;
    }
    let [lower, upper, work] = [&lower, &upper, &work].map(|dir| dir.display());
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work}");
    mount_new(node, node.path("volume"), "overlay", &options)?;
    node.run(&idmap_mount()?, &["volume"])?;
    compare(node, &node.path("store"), &[POSIX, LOCAL].concat(), false)
}

fn on_rclone(node: &mut Node) -> Result<()> {
    let path = rclone_path()?;
    Host(node).shell(&format!(
        "mkdir store volume; HOME=$PWD PATH={path} rclone mount store volume >rclone.log 2>&1 &"
    ))?;
    wait::until("rclone", PATIENCE, || {
        Host(node).shell("cat rclone.log; grep -q \" $PWD/volume \" /proc/mounts")
    })?;
    compare(node, &node.path("store"), OBJECT_STORE, false)
}

fn compare(
    node: &mut Node,
    store: &Path,
    parts: &[&'static str],
    has_passthrough: bool,
) -> Result<()> {
    node.set_policy(POOL_POLICY)?;
    let comparison = Comparison {
        program: &client()?,
        scratch: &node.path("boards"),
        volumes: &[Volume {
            name: "volume",
            mount: node.path("volume"),
            store: store.into(),
            parts: parts.into(),
            has_passthrough,
        }],
        pods: 3,
        rounds: 150,
        waits_for_locks: true,
        patience: PATIENCE,
    };
    comparison.run(&Host(node))
}

struct Host<'a>(&'a Node);

impl Stage for Host<'_> {
    type Pod = String;

    fn shell(&self, script: &str) -> Result<String> {
        self.0.run(Path::new("/bin/sh"), &["-c", script])
    }

    fn launch(&self, pod: &Pod, container: Container) -> Result<(String, u64)> {
        let id = self.0.shim().launch(pod, &container)?;
        let pid = self.0.shim().pid(&id)?;
        Ok((id, pid.into()))
    }
}

//! The emulated shim and wrapper, in front of a native containerd and runc.
//!
//! The volume probe, the FUSE layer and the lock on read-only mounts are left out. Each starts its
//! own program again, which takes a binfmt handler.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cri_shim_integration::architecture::Architecture;
use cri_shim_integration::host::fixtures::{
    self, DEVICE, DRIVER_VERSION, HOOKED_DEVICE, POOL_START, RANGE,
};
use cri_shim_integration::host::{self, CLOSED_REGISTRY, Node, Setup};
use cri_shim_integration::package::names;
use cri_shim_integration::spec::{Container, Pod};
use cri_shim_integration::tools::Containerd;
use cri_shim_integration::wait;

use super::passed;
use crate::package;

/// This release injects no device by itself, so it leaves the most to the programs under test.
const SETUP: Setup = Setup::CONTAINERD_1_7.with_wrapper();

pub(super) fn provision() -> Result<()> {
    host::provision()?;
    Containerd::V1_7.bin_dir().map(drop)
}

pub(super) fn check() -> Result<()> {
    type Check = fn(&Node) -> Result<()>;
    let mut node = Node::start(SETUP)?;
    node.set_policy(&fixtures::pool_and_reserved_cpu()?)?;
    for (claim, check) in [
        ("a pod runs and is removed", pod_life as Check),
        ("a container gets its CDI device", device),
        ("the wrapper adds a CDI hook", hook),
        ("a pod gets a user namespace", user_namespace),
        ("a container stays off the reserved CPU", reserved_cpu),
        ("a failed pull names its cause", failed_pull),
        ("containerd finds its platform in the image", image),
    ] {
        check(&node).with_context(|| format!("expected that {claim}\n{}", node.logs()))?;
        passed(&format!("on {SETUP}, {claim}"));
    }
    Ok(())
}

fn pod_life(node: &Node) -> Result<()> {
    let shim = node.shim();
    let sandbox = shim.run_pod(&Pod::new("life"))?;
    let id = shim.launch_in(&sandbox, &Container::new("app"))?;
    let answer = shim.exec(&id, "echo $((6 * 7))")?;
    ensure!(answer == "42", "an exec printed {answer:?}");
    shim.run(&["rmp", "--force", &sandbox.id])?;
    let left = node.direct().run(&["pods", "--quiet"])?;
    ensure!(left.is_empty(), "the runtime still has {left}");
    Ok(())
}

fn device(node: &Node) -> Result<()> {
    let app = Container::new("app").cdi_device(DEVICE);
    let script = "stat -c %t:%T /dev/accel0 && cat /opt/accel/version";
    let [without, with] = [node.direct(), node.shim()].map(|crictl| {
        let id = crictl.launch(&Pod::new("device"), &app)?;
        anyhow::Ok(crictl.exec(&id, script))
    });
    ensure!(without?.is_err(), "it has the device without the shim too");
    let seen = with??;
    ensure!(seen == format!("1:5\n{DRIVER_VERSION}"), "it has {seen:?}");
    Ok(())
}

/// CRI has no field for a hook, so only the wrapper can have added it.
fn hook(node: &Node) -> Result<()> {
    let app = Container::new("app").cdi_device(HOOKED_DEVICE);
    node.shim().launch(&Pod::new("hook"), &app)?;
    let log = fs::read_to_string(fixtures::hook_log(node)).unwrap_or_default();
    ensure!(log == "ran\n", "the hook's log is {log:?}");
    Ok(())
}

fn user_namespace(node: &Node) -> Result<()> {
    let pod = Pod::new("isolated").annotation("cri-shim/userns", "auto");
    let id = node.shim().launch(&pod, &Container::new("app"))?;
    let (first, count) = node.shim().uid_range(&id)?;
    ensure!(
        first >= POOL_START && count == RANGE,
        "its uids are {first}:{count}"
    );
    Ok(())
}

fn reserved_cpu(node: &Node) -> Result<()> {
    let (reserved, _) = fixtures::reserve_first_cpu()?;
    let [without, with] = [node.direct(), node.shim()].map(|crictl| {
        let id = crictl.launch(&Pod::new("cpus"), &Container::new("app"))?;
        anyhow::Ok(fixtures::parse_cpus(&crictl.cpus(&id)?)?.contains(&reserved))
    });
    ensure!(without?, "it is off CPU {reserved} without the shim too");
    ensure!(!with?, "it may use CPU {reserved}");
    Ok(())
}

fn failed_pull(node: &Node) -> Result<()> {
    let outcome = (node.shim()).run(&["pull", &format!("{CLOSED_REGISTRY}/app:1")]);
    let report = outcome.err().context("the pull succeeded")?.to_string();
    ensure!(report.contains("RegistryUnavailable: "), "{report}");
    Ok(())
}

/// A real runtime must accept the index, and start the native program from it.
fn image(node: &Node) -> Result<()> {
    let (archive, reference) = (node.path("image.tar"), names::image_reference());
    let name = names::image_archive(&Architecture::ALL);
    fs::copy(package::out_dir().join(name), &archive)?;
    let archive = archive.to_string_lossy();
    node.ctr(&["images", "import", "--all-platforms", &archive])?;
    let listed = node.ctr(&["images", "list", &format!("name=={reference}")])?;
    for architecture in Architecture::ALL {
        let platform = format!("linux/{architecture}");
        ensure!(listed.contains(&platform), "no {platform} in:\n{listed}");
    }
    let shim = node.shim();
    wait::until("CRI to know the image", Duration::from_secs(60), || {
        shim.run(&["inspecti", &reference])
    })?;
    let id = shim.launch(&Pod::new("image"), &Container::new("app").image(&reference))?;
    shim.await_exit(&id)?;
    // Without arguments, the entry point prints its usage.
    let log = shim.status(&id)?["logPath"].take();
    let log = node.read(log.as_str().context("the container has no log")?)?;
    ensure!(log.contains("Usage: cri-shim"), "it printed {log:?}");
    Ok(())
}
